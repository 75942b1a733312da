// Choosing codes for weights, and moving them into panels.
//
// In the search a lane is a row, and nothing is fused, so every instruction set chooses the same codes.
#include "formats/stored.h"
#include "kernels/kernels.h"

namespace sennit::SENNIT_ISA {
namespace {

using Block = Vec[kBlockInputs];

// weight = step * (code - zero), for codes from 0 to `top`
struct Grid {
  Vec step;
  Vec zero;
};

class Search {
 public:
  Search(const Block& weights, DType dtype, const float* importance)
      : weights_(weights), importance_(importance), is_int4_(dtype == DType::kInt4) {
    for (int i = 0; i < kBlockInputs; ++i) {
      low_ = min(low_, weights[i]), high_ = max(high_, weights[i]);
      total_ += importance[i], sum_ += weights[i] * importance[i];
    }
    best_.zero = splat(is_int4_ ? 0 : 128);
    consider(is_int4_ ? spanning(0, 0) : symmetric(128));
  }

  void improve() {
    if (is_int4_) {
      for (int i = -2; i <= 6; ++i) {
        for (int share = 0; share <= 2; ++share) refine(spanning(0.35f * i, 0.5f * share));
      }
    } else {
      for (int i = 0; i < 24; ++i) consider(symmetric(128.4f - 0.47f * i));
    }
    for (int round = 0; round < 2; ++round) refine(best_);
  }

  // NaN and infinity must show in the results, as they do in a float matrix.
  Vec scale() const { return best_.step + sum_ * 0; }
  Words zero() const { return nearest_integer(best_.zero * (is_int4_ ? 8.0f : 1.0f)); }
  Words code(int input) const {
    return nearest_integer(code(weights_[input], inverse(best_.step), best_.zero));
  }

 private:
  static Vec inverse(Vec step) { return magnitude(step) > 1e-30f ? 1 / step : Vec{}; }

  SENNIT_INLINE Vec code(Vec weight, Vec inverse_step, Vec zero) const {
    return round_nearest(min(max(weight * inverse_step + zero, Vec{}), splat(is_int4_ ? 15 : 255)));
  }

  // Spans the weights but for `clipped` steps, of which `share` come off the low end.
  Grid spanning(float clipped, float share) const {
    const Vec step = (high_ - low_) / (15 + clipped);
    return {step, -low_ * inverse(step) - clipped * share};
  }

  // Puts the largest weight `steps` from zero, on the longer side, where the codes reach -128.
  Grid symmetric(float steps) const { return {(-low_ > high_ ? low_ : high_) / -steps, splat(128)}; }

  Grid storable(Grid grid) const {
    const Vec scale = widen_f16(narrow_f16(min(max(grid.step, splat(-65504)), splat(65504))));
    const Vec zero = round_nearest(min(max(grid.zero * 8, Vec{}), splat(127))) / 8;
    return {scale, is_int4_ ? zero : grid.zero};
  }

  void consider(Grid grid) {
    grid = storable(grid);
    const Vec inverse_step = inverse(grid.step);
    Vec error{};
    for (int i = 0; i < kBlockInputs; ++i) {
      const Vec miss = (code(weights_[i], inverse_step, grid.zero) - grid.zero) * grid.step - weights_[i];
      error += miss * miss * importance_[i];
    }
    const Ints is_better = error < error_;
    best_ = {is_better ? grid.step : best_.step, is_better ? grid.zero : best_.zero};
    error_ = min(error, error_);
  }

  // Considers the least-squares fit to the codes that `grid` gives.
  void refine(Grid grid) {
    const Vec inverse_step = inverse(grid.step);
    Vec sum{}, squares{}, products{};
    for (int i = 0; i < kBlockInputs; ++i) {
      const Vec level = code(weights_[i], inverse_step, grid.zero) - grid.zero,
                weighted = level * importance_[i];
      sum += weighted, squares += weighted * level, products += weighted * weights_[i];
    }
    Grid fit{products * inverse(squares), grid.zero};
    if (is_int4_) {
      const Vec spread = squares - sum * sum / total_;
      const Ints varies = spread > 1e-3f * total_;
      fit.step = varies ? (products - sum * sum_ / total_) * inverse(spread) : fit.step;
      fit.zero += (sum - sum_ * inverse(fit.step)) / total_;
    }
    consider(fit);
  }

  const Block& weights_;
  const float* const importance_;
  const bool is_int4_;
  float total_ = 0;  // of the importance
  Vec low_{}, high_{}, sum_{};
  Grid best_{};
  Vec error_ = splat(kInfinity);
};

void load_block(const Tensor& source, int64_t first_row, int rows, int64_t first_input, Block& block) {
  for (int input = 0; input < kBlockInputs; input += kLanes) {
    const int64_t count = source.columns - first_input - input;
    Vec square[kLanes] = {};
    for (int row = 0; row < rows && count > 0; ++row)
      square[row] = load_as(source.row(first_row + row), source.dtype, first_input + input, count);
    transpose(square);
    std::memcpy(block + input, square, sizeof square);
  }
}

}  // namespace

void run(const Quantize& op, const Step&, Team& team) {
  const int64_t blocks = op.scales.columns, code_bytes = op.codes.columns / blocks;
  team.share(ceil_div(op.source.rows, kLanes), [&](int64_t item) {
    const int64_t first = item * kLanes, rows = least(kLanes, op.source.rows - first);
    for (int64_t block = 0; block < blocks; ++block) {
      Block weights;
      load_block(op.source, first, rows, block * kBlockInputs, weights);
      float importance[kBlockInputs];
      for (int64_t i = 0, input = block * kBlockInputs; i < kBlockInputs; ++i, ++input)
        importance[i] = input >= op.source.columns ? 0
                        : op.importance            ? op.importance.row<float>(0)[input]
                                                   : 1;
      Search search(weights, op.dtype, importance);
      if (op.search) search.improve();
      Words bytes[kBlockInputs];
      for (int i = 0; i < code_bytes; ++i)
        bytes[i] =
            op.dtype == DType::kInt4 ? search.code(2 * i) | search.code(2 * i + 1) << 4 : search.code(i);
      for (int row = 0; row < rows; ++row) {
        Byte* codes = op.codes.row(first + row) + block * code_bytes;
        for (int i = 0; i < code_bytes; ++i) codes[i] = bytes[i][row];
        op.scales.row<float>(first + row)[block] = search.scale()[row];
        op.zeros.row(first + row)[block] = search.zero()[row];
      }
    }
  });
}

// Threads that first write to one huge page together each clear a copy of it. So each gets pages of its own.
static void touch_pages(const Matrix& matrix, Team& team) {
  constexpr int64_t kStride = 2 << 20;
  const int64_t bytes = matrix.bytes();
  team.share(ceil_div(bytes, kStride) + 1, [&](int64_t page) {
    __atomic_fetch_or(matrix.data + least(page * kStride, bytes - 1), 0, __ATOMIC_RELAXED);
  });
}

void run(const PackBlocks& op, const Step&, Team& team) {
  const Matrix& matrix = op.matrix;
  if (op.group == 0 && op.first == 0 && !op.up) touch_pages(matrix, team);
  const int64_t width = matrix.panel_outputs(), end = op.first + op.codes.rows,
                first_panel = op.first / width;
  team.share(ceil_div(end, width) - first_panel, [&](int64_t item) {
    const int64_t panel = first_panel + item;
    const int64_t first = most(op.first, panel * width), last = least(end, (panel + 1) * width);
    pack_rows(matrix, {op.codes, op.scales, op.zeros}, first - op.first, last - first,
              matrix.panel(op.group, panel), first % width + (op.up ? kHalfPanel : 0));
  });
}

}  // namespace sennit::SENNIT_ISA
