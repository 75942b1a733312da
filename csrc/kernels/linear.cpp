// Packed matrices: filling them, multiplying by them, and reading embeddings out of them.
#include "formats/stored.h"
#include "kernels/block_tile.h"
#include "kernels/kernels.h"
#include "kernels/panel.h"

namespace sennit::SENNIT_ISA {
namespace {

// A block of activations stays in L2 while the panels stream past it.
constexpr int64_t kBlockBytes = 384 << 10;
// How far a lone tile prefetches ahead of itself: enough to cover the latency of memory.
constexpr int64_t kStreamAhead = 256 * kLanes;

// A panel's sums for a block of rows stay in the first levels of cache while its spans go by.
constexpr int64_t kMaxQuantizedRows = round_up(128, kTileRows);
// Up to this many rows, each thread quantizes them all for itself, which costs less than a barrier.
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
  const bool accumulate = op.accumulate, multiply = op.multiply;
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
          if (multiply) value *= load_as(out + row * stride, dtype, column, count);
          if (accumulate) value += load_as(out + row * stride, dtype, column, count);
          store_as(out + row * stride, dtype, column, value, count);
        }
      });
}

// x as the tiles of a quantized matrix read it.
QuantizedRows quantize_rows(const Linear& op, const BlockProduct& product, const Step& step, Worker& worker,
                            Scratch& scratch) {
  const int rows = op.offsets ? op.offsets.row<int32_t>(0)[op.matrix.groups] : step.num_rows;
  const int64_t spans = product.num_spans();
  QuantizedRows x{step.workspace, rows};
  const auto quantize = [&](int64_t item) {
    product.quantize(op.x.row<float>(item / spans), x, item / spans, item % spans);
  };
  if (rows > kPrivateRows) {
    worker.split(rows * spans, quantize);
  } else {
    x.data = scratch.take<Byte>(rows * product.row_bytes());
    for (int item = 0; item < rows * spans; ++item) quantize(item);
  }
  return x;
}

// One panel's outputs for some rows of a block.
class Target {
 public:
  Target(const Linear& op, const Block& block, int panel)
      : op_(op),
        first_output_(panel * op.matrix.panel_outputs()),
        width_(least(op.matrix.panel_outputs(), op.matrix.outputs - first_output_)),
        out_(op.out.row(block.first_row) +
             (int64_t{block.group} * op.out_step + first_output_) * size_of(op.out.dtype)) {}

  void prefetch(int first, int rows) const {
    for (int row = first; row < first + rows; ++row) {
      __builtin_prefetch(out_ + row * op_.out.stride, 1);
      __builtin_prefetch(out_ + row * op_.out.stride + width_ * size_of(op_.out.dtype) - 1, 1);
    }
  }

  void write(int first, int rows, const float* sums) const {
    Byte* out = out_ + first * op_.out.stride;
    op_.matrix.gated ? finish<true>(op_, sums, rows, out, first_output_, width_)
                     : finish<false>(op_, sums, rows, out, first_output_, width_);
  }

 private:
  const Linear& op_;
  int first_output_, width_;
  Byte* out_;
};

void multiply_floats(const Linear& op, const Block& block, int panel_index) {
  const Matrix& matrix = op.matrix;
  const Byte* panel = matrix.panel(block.group, panel_index);
  const Byte* x = op.x.row(block.first_row) + int64_t{block.group} * op.x_step * size_of(op.x.dtype);
  const Target target(op, block, panel_index);
  alignas(kCacheLine) float sums[kTileRows * kPanel];
  for_tiles(block.num_rows, [&](int tile, int num_tiles, int first, int rows) {
    const int64_t bytes = matrix.panel_bytes;
    const int64_t ahead = num_tiles == 1 ? kStreamAhead : bytes + bytes * tile / num_tiles;
    target.prefetch(first, rows);
    multiply(matrix.dtype, rows, kPanel,
             {x + first * op.x.stride, op.x.stride, sums, kPanel, &panel, 1, 0, matrix.depth, matrix.depth,
              &panel, ahead, num_tiles});
    target.write(first, rows, sums);
  });
}

// Calls body(block, panel) for every block of rows and every panel, shared among the threads.
template <class Body>
void for_blocks(const Linear& op, const Step& step, Worker& worker, Scratch scratch, int64_t block_rows,
                Body body) {
  const Matrix& matrix = op.matrix;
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
  worker.share(num_blocks * panels, [&](int64_t item) { body(blocks[item / panels], item % panels); });
}

int64_t rows_per_block(int64_t row_bytes) {
  return most(kBlockBytes / (row_bytes * kTileRows), 4) * kTileRows;
}

}  // namespace

void run(const Linear& op, const Step& step, Worker& worker) {
  const Matrix& matrix = op.matrix;
  Scratch scratch = worker.scratch();
  if (!is_quantized(matrix.dtype)) {
    return for_blocks(op, step, worker, scratch, rows_per_block(int64_t{matrix.depth} * size_of(op.x.dtype)),
                      [&](const Block& block, int panel) { multiply_floats(op, block, panel); });
  }
  const BlockProduct product(matrix);
  const QuantizedRows x = quantize_rows(op, product, step, worker, scratch);
  const int64_t block_rows = least(rows_per_block(product.row_bytes()), kMaxQuantizedRows);
  float* sums = scratch.take<float>(block_rows * kPanel);
  for_blocks(op, step, worker, scratch, block_rows, [&](const Block& block, int panel) {
    const Target target(op, block, panel);
    target.prefetch(0, block.num_rows);
    product.multiply(x, block.first_row, block.num_rows, matrix.panel(block.group, panel), sums);
    target.write(0, block.num_rows, sums);
  });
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
      expand_column(table, table.panel(0, id / kPanel), id % kPanel, values);
    } else {
      read_column({table.panel(0, id / kPanel), table.dtype, kPanel}, id % kPanel, table.inputs, values);
    }
    float* out = op.out.row<float>(row);
    for (int i = 0; i < table.inputs; ++i) out[i] = values[i] * op.scale + (op.add_positions ? out[i] : 0);
  });
}

}  // namespace sennit::SENNIT_ISA
