// Packed matrices: filling them, multiplying by them, and reading embeddings out of them.
#include "kernels/block_tile.h"
#include "kernels/kernels.h"
#include "kernels/panel.h"
#include "kernels/quantize.h"

namespace sennit::SENNIT_ISA {
namespace {

// A block of activations stays in L2 while the panels stream past it.
constexpr int64_t kBlockBytes = 384 << 10;
// How far a lone tile prefetches ahead of itself: enough to cover the latency of memory.
constexpr int64_t kStreamAhead = 256 * kLanes;

// Up to this many rows, each thread quantises them all for itself, which costs less than a barrier.
constexpr int kPrivateRows = 2;

struct Block {
  int group;
  int first_row;
  int num_rows;
};

// Applies bias, activation, gate and residual to a tile's sums.
template <bool kGated>
SENNIT_INLINE void finish(const Linear& op, const float* sums, int rows, Byte* out, int first_output,
                          int width) {
  const Activation activation = op.activation;
  const DType dtype = op.out.dtype;
  const bool accumulate = op.accumulate;
  const int64_t stride = op.out.stride;
  const float scale = op.scale;
  for_vectors(
      width, SENNIT_VECTOR(column, count) {
        Vec bias{}, up_bias{};
        if (op.bias) bias = load_floats(op.bias.row<float>(0), first_output + column, count);
        if (op.bias && kGated) up_bias = load_floats(op.bias.row<float>(1), first_output + column, count);
        for (int row = 0; row < rows; ++row) {
          const float* sum = sums + row * kPanel + column;
          Vec value = activate(activation, load(sum) + bias) * scale;
          if (kGated) value *= load(sum + kHalfPanel) + up_bias;
          if (accumulate) value += load_as(out + row * stride, dtype, column, count);
          store_as(out + row * stride, dtype, column, value, count);
        }
      });
}

// x as the tiles of a quantised matrix read it.
Tensor quantize_rows(const Linear& op, const Step& step, Worker& worker, Scratch& scratch) {
  const BlockProduct product(op.matrix);
  const int rows = op.offsets ? op.offsets.row<int32_t>(0)[op.matrix.groups] : step.num_rows;
  Tensor x{step.workspace, rows, product.row_bytes(), product.row_bytes(), DType::kBytes};
  const auto quantize = [&](int64_t row) { product.quantize(op.x.row<float>(row), x.row(row)); };
  if (rows > kPrivateRows) {
    worker.split(rows, quantize);
  } else {
    x.data = scratch.take<Byte>(rows * x.stride);
    for (int row = 0; row < rows; ++row) quantize(row);
  }
  return x;
}

void multiply_block(const Linear& op, const Tensor& x, const Block& block, int panel_index) {
  const Matrix& matrix = op.matrix;
  const Byte* panel = matrix.panel(block.group, panel_index);
  const int first_output = panel_index * matrix.panel_outputs();
  const int width = least(matrix.panel_outputs(), matrix.outputs - first_output);
  const int64_t x_offset = int64_t{block.group} * op.x_step * size_of(op.x.dtype);
  const int64_t out_offset = (int64_t{block.group} * op.out_step + first_output) * size_of(op.out.dtype);
  alignas(kCacheLine) float sums[kTileRows * kPanel];

  for_tiles(block.num_rows, [&](int tile, int num_tiles, int first, int rows) {
    const int row = block.first_row + first;
    Byte* out = op.out.row(row) + out_offset;
    for (int i = 0; i < rows; ++i) {
      __builtin_prefetch(out + i * op.out.stride, 1);
      __builtin_prefetch(out + i * op.out.stride + width * size_of(op.out.dtype) - 1, 1);
    }
    const int64_t bytes = matrix.panel_bytes();
    const int64_t ahead = num_tiles == 1 ? kStreamAhead : bytes + bytes * tile / num_tiles;
    if (is_quantized(matrix.dtype)) {
      BlockProduct(matrix).multiply(x.row(row), rows, panel, sums, ahead, num_tiles);
    } else {
      multiply(matrix.dtype, rows, kPanel,
               {x.row(row) + x_offset, x.stride, sums, kPanel, &panel, 1, 0, matrix.depth, matrix.depth,
                &panel, ahead, num_tiles});
    }
    if (matrix.gated) {
      finish<true>(op, sums, rows, out, first_output, width);
    } else {
      finish<false>(op, sums, rows, out, first_output, width);
    }
  });
}

}  // namespace

void run(const Linear& op, const Step& step, Worker& worker) {
  const Matrix& matrix = op.matrix;
  Scratch scratch = worker.scratch();
  const Tensor x = is_quantized(matrix.dtype) ? quantize_rows(op, step, worker, scratch) : op.x;
  const int64_t row_bytes = is_quantized(matrix.dtype) ? x.stride : int64_t{matrix.depth} * size_of(x.dtype);
  const int64_t fitting_tiles = kBlockBytes / (row_bytes * kTileRows);
  const int64_t block_rows = most(fitting_tiles, 4) * kTileRows;

  Block* blocks = scratch.take<Block>(matrix.groups * (1 + op.x.rows / block_rows));
  int64_t num_blocks = 0;
  for (int group = 0; group < matrix.groups; ++group) {
    const int first = op.offsets ? op.offsets.row<int32_t>(0)[group] : 0;
    const int rows = op.offsets ? op.offsets.row<int32_t>(0)[group + 1] - first : step.num_rows;
    if (rows == 0) continue;
    const int height = round_up(ceil_div(rows, ceil_div(rows, block_rows)), kTileRows);
    for (int row = 0; row < rows; row += height) {
      blocks[num_blocks++] = {group, first + row, int(least(height, rows - row))};
    }
  }
  const int64_t panels = matrix.panels();
  worker.share(num_blocks * panels,
               [&](int64_t item) { multiply_block(op, x, blocks[item / panels], item % panels); });
}

void run(const Pack& op, const Step&, Worker& worker) {
  const Matrix& matrix = op.matrix;
  const int64_t width = matrix.panel_outputs(), end = op.first + op.source.rows;
  const int64_t first_panel = op.first / width;
  worker.split(ceil_div(end, width) - first_panel, [&](int64_t item) {
    const int64_t panel = first_panel + item;
    const int64_t first = most(op.first, panel * width), last = least(end, (panel + 1) * width);
    const Rows rows{op.source.row(first - op.first), op.source.dtype, op.source.stride, int(last - first),
                    matrix.inputs};
    write_columns(rows, {matrix.panel(op.group, panel), matrix.dtype, kPanel},
                  first % width + (op.up ? kHalfPanel : 0));
  });
}

void run(const Embed& op, const Step& step, Worker& worker) {
  const Matrix& table = op.table;
  float* values = worker.scratch().take<float>(table.inputs);
  worker.split(step.num_rows, [&](int64_t row) {
    const int id = op.add_positions ? step.positions[row] : step.tokens[row];
    if (is_quantized(table.dtype)) {
      read_quantized_column(table, table.panel(0, id / kPanel), id % kPanel, values);
    } else {
      read_column({table.panel(0, id / kPanel), table.dtype, kPanel}, id % kPanel, table.inputs, values);
    }
    float* out = op.out.row<float>(row);
    for (int i = 0; i < table.inputs; ++i) out[i] = values[i] * op.scale + (op.add_positions ? out[i] : 0);
  });
}

}  // namespace sennit::SENNIT_ISA
