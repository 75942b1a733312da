// Packed matrices: filling them, multiplying by them, and reading embeddings out of them.
#include "formats/stored.h"
#include "kernels/block_tile.h"
#include "kernels/kernels.h"
#include "kernels/panel.h"
#include "kernels/stream.h"

namespace sennit::SENNIT_ISA {
namespace {

// A block of activations stays in L2 while the panels stream past it.
constexpr int64_t kBlockBytes = 384 << 10;

// A panel's sums for a block of rows stay in the first levels of cache while its spans go by.
constexpr int64_t kMaxQuantizedRows = round_up(128, kTileRows);
// A float matrix with at most this many panels, such as a router, has too few of them to share out. So its
// sums are made in stretches of the depth, which are added in order whoever computes them.
constexpr int kNarrowPanels = 16, kStretchInputs = 256;
constexpr int kMaxSharedStretches = 256;  // whose sums fit the scratch memory
constexpr int kItemsPerThread = 4;
// A slice of a float panel and the next one fit L1. With more rows, arithmetic hides the reading anyway.
constexpr int kSliceBytes = 8 << 10, kMaxSlicedRows = 2 * kTileRows;

struct Block {
  int group;
  int first_row;
  int num_rows;
};

// Applies bias, activation, gate and residual to a tile's sums.
template <bool kGated>
SENNIT_INLINE void finish(const Linear& op, const float* sums, int rows, Byte* out, int64_t first_bias,
                          int width) {
  const Activation activation = op.activation;
  const DType dtype = op.out.dtype;
  const bool accumulate = op.accumulate, multiply = op.multiply;
  const int64_t stride = op.out.stride;
  const float scale = op.scale;
  for_vectors(
      width, SENNIT_VECTOR(column, count) {
        Vec bias{}, up_bias{};
        if (op.bias) bias = load_floats(op.bias.row<float>(0), first_bias + column, count);
        if (op.bias && kGated) up_bias = load_floats(op.bias.row<float>(1), first_bias + column, count);
        for (int row = 0; row < rows; ++row) {
          const float* sum = sums + row * kPanel + column;
          Vec value = activate(activation, load(sum) + bias) * scale;
          if (kGated) {
            const Vec up = load(sum + kHalfPanel) + up_bias;
            value *= activation == Activation::kClampedGate ? activate(Activation::kClampedUp, up) : up;
          }
          if (multiply) value *= load_as(out + row * stride, dtype, column, count);
          if (accumulate) value += load_as(out + row * stride, dtype, column, count);
          store_as(out + row * stride, dtype, column, value, count);
        }
      });
}

// x as the tiles of a quantized matrix read it.
QuantizedRows quantize_rows(const Linear& op, const BlockProduct& product, int rows, const Step& step,
                            Team& team) {
  const int64_t spans = product.num_spans();
  const QuantizedRows x{step.workspace, rows};
  team.split((op.places ? step.num_rows : rows) * spans, kSpanInputs, [&](int64_t item) {
    const int32_t row = item / spans, span = item % spans;
    const int32_t* places = op.places ? op.places.row<int32_t>(row) : &row;
    product.quantize(op.x.row<float>(row), x, places[0], span);
    for (int i = 1; i < op.places.columns; ++i) product.copy(x, places[0], places[i], span);
  });
  return x;
}

// One panel's outputs for some rows of a block.
class Target {
 public:
  Target(const Linear& op, const Block& block, int panel)
      : op_(op),
        first_output_(panel * op.matrix.panel_outputs()),
        width_(least(op.matrix.panel_outputs(), op.matrix.outputs - first_output_)),
        first_bias_(int64_t{block.group} * op.matrix.outputs + first_output_),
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
    op_.matrix.gated ? finish<true>(op_, sums, rows, out, first_bias_, width_)
                     : finish<false>(op_, sums, rows, out, first_bias_, width_);
  }

 private:
  const Linear& op_;
  int first_output_, width_;
  int64_t first_bias_;
  Byte* out_;
};

int count_stretches(const Matrix& matrix) {
  const bool is_narrow =
      matrix.groups == 1 && matrix.panels() <= kNarrowPanels && matrix.depth >= 4 * kStretchInputs;
  return is_narrow ? ceil_div(matrix.depth, kStretchInputs) : 1;
}

// Sums `depth` inputs from `first_input` on, for some rows of a block. It prefetches `ahead` bytes further on
// than a lone stream would.
void multiply_depth(const Linear& op, const Block& block, int panel_index, int first_row, int rows,
                    int first_input, int depth, int64_t ahead, int slowdown, float* sums,
                    bool continues = false) {
  const Matrix& matrix = op.matrix;
  const Byte* panel =
      matrix.panel(block.group, panel_index) + int64_t{first_input} * kPanel * size_of(matrix.dtype);
  const Byte* x = op.x.row(block.first_row + first_row) +
                  (int64_t{block.group} * op.x_step + first_input) * size_of(op.x.dtype);
  const bool is_bound_by_memory =
      kHasTiles && matrix.dtype == DType::kBFloat16
          ? block.num_rows <= kTileRows
          : block.num_rows <= 2 * kMaxInterleavingRows && rows <= kMaxInterleavingRows;
  const bool interleaves = is_bound_by_memory && interleaves_pages();
  multiply(matrix.dtype, rows, kPanel,
           {x, op.x.stride, sums, kPanel, &panel, 1, 0, depth, depth, &panel,
            ahead + stream_ahead(interleaves), slowdown, continues, interleaves});
}

void multiply_stretch(const Linear& op, const Block& block, int panel, int first_row, int rows, int stretch,
                      float* sums) {
  const int first_input = stretch * kStretchInputs,
            depth = least(kStretchInputs, op.matrix.depth - first_input);
  multiply_depth(op, block, panel, first_row, rows, first_input, depth, 0, 1, sums);
}

void add_sums(float* sums, const float* more, int rows) {
  for (int i = 0; i < rows * kPanel; i += kLanes) store(sums + i, load(sums + i) + load(more + i));
}

// A few rows need several passes over the panel. They all take one slice of it while the next is fetched, so
// that the panel is still read as one stream. Each sum goes on where it stopped, and so keeps its bits.
void multiply_sliced(const Linear& op, const Block& block, int panel) {
  const Target target(op, block, panel);
  const int input_bytes = kPanel * size_of(op.matrix.dtype), slice_inputs = kSliceBytes / input_bytes;
  alignas(kCacheLine) float sums[kMaxSlicedRows * kPanel];
  target.prefetch(0, block.num_rows);
  for (int input = 0; input < op.matrix.depth; input += slice_inputs) {
    const int depth = least(slice_inputs, op.matrix.depth - input);
    for_tiles(block.num_rows, [&](int tile, int num_tiles, int first, int rows) {
      const int64_t ahead = kSliceBytes + depth * input_bytes * tile / num_tiles;
      multiply_depth(op, block, panel, first, rows, input, depth, ahead, num_tiles, sums + first * kPanel,
                     input > 0);
    });
  }
  target.write(0, block.num_rows, sums);
}

void multiply_floats(const Linear& op, const Block& block, int panel) {
  const int64_t bytes = op.matrix.panel_bytes, stretches = count_stretches(op.matrix);
  const bool is_one_pass =
      block.num_rows <= kTileRows && vectors_per_pass(block.num_rows, kPanel) == kPanel / kLanes;
  if (!kHasTiles && !is_one_pass && block.num_rows <= kMaxSlicedRows && stretches == 1)
    return multiply_sliced(op, block, panel);
  const Target target(op, block, panel);
  alignas(kCacheLine) float sums[kTileRows * kPanel], more[kTileRows * kPanel];
  for_tiles(block.num_rows, [&](int tile, int num_tiles, int first, int rows) {
    target.prefetch(first, rows);
    const int64_t ahead = num_tiles == 1 ? 0 : bytes + bytes * tile / num_tiles;
    multiply_depth(op, block, panel, first, rows, 0, stretches > 1 ? kStretchInputs : op.matrix.depth, ahead,
                   num_tiles, sums);
    for (int stretch = 1; stretch < stretches; ++stretch) {
      multiply_stretch(op, block, panel, first, rows, stretch, more);
      add_sums(sums, more, rows);
    }
    target.write(first, rows, sums);
  });
}

// For one tile of rows: a work item for each stretch of each panel.
void multiply_narrow(const Linear& op, int rows, Team& team) {
  const Block block{0, 0, rows};
  const int64_t stretches = count_stretches(op.matrix), panels = op.matrix.panels(), size = rows * kPanel;
  float* sums = team.scratch().take<float>(panels * stretches * size);
  team.share(panels * stretches, [&](int64_t item) {
    multiply_stretch(op, block, item / stretches, 0, rows, item % stretches, sums + item * size);
  });
  for (int panel = 0; panel < panels; ++panel, sums += stretches * size) {
    for (int stretch = 1; stretch < stretches; ++stretch) add_sums(sums, sums + stretch * size, rows);
    Target(op, block, panel).write(0, rows, sums);
  }
}

// Rows whose activations fit kBlockBytes, or fewer if the threads would otherwise lack work items.
int64_t rows_per_block(const Linear& op, int64_t row_bytes, int rows, int threads) {
  const int64_t fitting = most(kBlockBytes / (row_bytes * kTileRows), 4) * kTileRows;
  const int64_t wanted_blocks = ceil_div(kItemsPerThread * threads, op.matrix.groups * op.matrix.panels());
  return least(fitting, round_up(most(ceil_div(rows, wanted_blocks), 1), kTileRows));
}

// Calls body(block, panel, scratch) for every block of rows and every panel, shared among the threads.
template <class Body>
void for_blocks(const Linear& op, const Step& step, Team& team, int64_t block_rows, Body body) {
  const Matrix& matrix = op.matrix;
  const int32_t* offsets = op.offsets ? op.offsets.row<int32_t>(0) : nullptr;
  const int64_t total_rows = offsets ? offsets[matrix.groups] : int64_t{matrix.groups} * step.num_rows;
  Block* blocks = team.scratch().take<Block>(matrix.groups + total_rows / block_rows);
  int64_t num_blocks = 0;
  for (int group = 0; group < matrix.groups; ++group) {
    const int first = offsets ? offsets[group] : 0,
              rows = offsets ? offsets[group + 1] - first : step.num_rows;
    if (rows == 0) continue;
    const int height = round_up(ceil_div(rows, ceil_div(rows, block_rows)), kTileRows);
    for (int row = 0; row < rows; row += height) {
      blocks[num_blocks++] = {group, first + row, int(least(height, rows - row))};
    }
  }
  const int64_t panels = matrix.panels();
  team.share(num_blocks * panels,
             [=](int64_t item, Scratch scratch) { body(blocks[item / panels], item % panels, scratch); });
}

}  // namespace

void run(const Linear& op, const Step& step, Team& team) {
  const Matrix& matrix = op.matrix;
  const int rows = op.offsets ? op.offsets.row<int32_t>(0)[matrix.groups] : step.num_rows;
  if (rows == 0) return;
  if (is_quantized(matrix.dtype)) {
    const BlockProduct product(matrix);
    const QuantizedRows x = quantize_rows(op, product, rows, step, team);
    const int64_t block_rows =
        least(rows_per_block(op, product.row_bytes(), rows, team.count()), kMaxQuantizedRows);
    return for_blocks(
        op, step, team, block_rows, [&op, product, x](const Block& block, int panel, Scratch scratch) {
          float* sums = scratch.take<float>(block.num_rows * kPanel);
          const Target target(op, block, panel);
          target.prefetch(0, block.num_rows);
          product.multiply(x, block.first_row, block.num_rows, op.matrix.panel(block.group, panel), sums);
          target.write(0, block.num_rows, sums);
        });
  }
  if (const int stretches = count_stretches(matrix);
      stretches > 1 && rows <= kTileRows && stretches <= kMaxSharedStretches) {
    return multiply_narrow(op, rows, team);
  }
  const int64_t block_rows =
      rows_per_block(op, int64_t{matrix.depth} * size_of(op.x.dtype), rows, team.count());
  for_blocks(op, step, team, block_rows,
             [&op](const Block& block, int panel, Scratch) { multiply_floats(op, block, panel); });
}

void run(const Pack& op, const Step&, Team& team) {
  const Matrix& matrix = op.matrix;
  const int64_t width = matrix.panel_outputs(), end = op.first + op.source.rows;
  const int64_t first_panel = op.first / width;
  team.share(ceil_div(end, width) - first_panel, [&](int64_t item) {
    const int64_t panel = first_panel + item;
    const int64_t first = most(op.first, panel * width), last = least(end, (panel + 1) * width);
    const Rows rows{op.source.row(first - op.first), op.source.dtype, op.source.stride, int(last - first),
                    matrix.inputs};
    write_columns(rows, {matrix.panel(op.group, panel), matrix.dtype, kPanel},
                  first % width + (op.up ? kHalfPanel : 0));
  });
}

void run(const Embed& op, const Step& step, Team& team) {
  const Matrix& table = op.table;
  team.share(step.num_rows, [&](int64_t row, Scratch scratch) {
    float* values = scratch.take<float>(table.inputs);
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
