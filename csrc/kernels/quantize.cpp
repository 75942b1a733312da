// Choosing codes for weights, and moving them into and out of panels.
//
// In the search a lane is a row, and nothing is fused, so every instruction set chooses the same codes.
#include "kernels/quantize.h"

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
  Search(const Block& weights, DType dtype) : weights_(weights), is_int4_(dtype == DType::kInt4) {
    Vec low{}, high{};
    for (const Vec weight : weights) low = min(low, weight), high = max(high, weight), sum_ += weight;
    best_.zero = splat(is_int4_ ? 0 : 128);
    if (is_int4_) {
      // Grids that span the weights, or clip a little off either end or both.
      for (int i = -2; i <= 7; ++i) {
        const Vec step = (high - low) / (15 + 0.3f * i);
        for (int anchor = 0; anchor <= 2; ++anchor) refine({step, -low * inverse(step) - 0.15f * i * anchor});
      }
    } else {
      // The largest weight goes to the longer side, where the codes reach -128.
      const Vec extreme = -low > high ? low : high;
      for (int i = 0; i < 24; ++i) consider(storable({extreme / (0.47f * i - 128.4f), best_.zero}));
    }
    for (int round = 0; round < 2; ++round) refine(best_);
    // NaN and infinity must show in the results, as they do in a float matrix.
    best_.step += sum_ * 0;
  }

  Vec scale() const { return best_.step / units(); }
  Words zero() const { return nearest_integer(best_.zero * units()); }
  Words code(int input) const {
    return nearest_integer(code(weights_[input], inverse(best_.step), best_.zero));
  }

 private:
  static Vec inverse(Vec step) { return magnitude(step) > 1e-30f ? 1 / step : Vec{}; }
  float units() const { return is_int4_ ? 8 : 1; }

  SENNIT_INLINE Vec code(Vec weight, Vec inverse_step, Vec zero) const {
    return round_nearest(min(max(weight * inverse_step + zero, Vec{}), splat(is_int4_ ? 15 : 255)));
  }

  Grid storable(Grid grid) const {
    const Vec scale = widen_f16(narrow_f16(min(max(grid.step / units(), splat(-65504)), splat(65504))));
    const Vec zero = round_nearest(min(max(grid.zero * 8, Vec{}), splat(127))) / 8;
    return {scale * units(), is_int4_ ? zero : grid.zero};
  }

  void consider(Grid grid) {
    const Vec inverse_step = inverse(grid.step);
    Vec error{};
    for (const Vec weight : weights_) {
      const Vec miss = (code(weight, inverse_step, grid.zero) - grid.zero) * grid.step - weight;
      error += miss * miss;
    }
    const Ints is_better = error < error_;
    best_ = {is_better ? grid.step : best_.step, is_better ? grid.zero : best_.zero};
    error_ = min(error, error_);
  }

  // Considers the least-squares fit to the codes that `grid` gives.
  void refine(Grid grid) {
    const Vec inverse_step = inverse(grid.step);
    Vec sum{}, squares{}, products{};
    for (const Vec weight : weights_) {
      const Vec level = code(weight, inverse_step, grid.zero) - grid.zero;
      sum += level, squares += level * level, products += level * weight;
    }
    Grid fit{products * inverse(squares), grid.zero};
    if (is_int4_) {
      const Vec spread = squares - sum * sum / kBlockInputs;
      const Ints varies = spread > 0.25f;
      fit.step = varies ? (products - sum * sum_ / kBlockInputs) * inverse(spread) : fit.step;
      fit.zero += (sum - sum_ * inverse(fit.step)) / kBlockInputs;
    }
    consider(storable(fit));
  }

  const Block& weights_;
  const bool is_int4_;
  Vec sum_{};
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

// The byte that holds an input's code, within a block.
int code_offset(DType dtype, int column, int input) {
  return (input / (dtype == DType::kInt4 ? 8 : 4) * kPanel + column) * 4 + input % 4;
}

}  // namespace

void run(const Quantize& op, const Step&, Worker& worker) {
  const int64_t blocks = op.scales.columns, code_bytes = op.codes.columns / blocks;
  worker.share(ceil_div(op.source.rows, kLanes), [&](int64_t item) {
    const int64_t first = item * kLanes, rows = least(kLanes, op.source.rows - first);
    for (int64_t block = 0; block < blocks; ++block) {
      Block weights;
      load_block(op.source, first, rows, block * kBlockInputs, weights);
      const Search search(weights, op.dtype);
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

void run(const PackBlocks& op, const Step&, Worker& worker) {
  const Matrix matrix = op.matrix;
  const int width = matrix.panel_outputs();
  worker.split(op.codes.rows, [&](int64_t row) {
    const int output = op.first + row, column = output % width + (op.up ? kHalfPanel : 0);
    const Byte* codes = op.codes.row(row);
    Byte* block = matrix.panel(op.group, output / width);
    for (int64_t index = 0; index < matrix.blocks(); ++index, block += matrix.block_bytes()) {
      for (int word = 0; word < matrix.code_bytes() / (4 * kPanel); ++word, codes += 4) {
        Byte bytes[4];
        for (int i = 0; i < 4; ++i) {
          const auto nibble = [&](int input) { return codes[input / 2] >> input % 2 * 4 & 15; };
          bytes[i] = matrix.dtype == DType::kInt4 ? nibble(i) | nibble(i + 4) << 4 : codes[i];
        }
        std::memcpy(block + (word * kPanel + column) * 4, bytes, 4);
      }
      const float scale = op.scales.row<float>(row)[index];
      if (matrix.wide) {
        store(block + matrix.code_bytes() + 4 * column, scale);
      } else {
        store(block + matrix.code_bytes() + 2 * column, narrow_f16(splat(scale))[0]);
      }
      if (matrix.has_zeros())
        block[matrix.zeros_offset() + column] =
            op.zeros.row(row)[index] & (matrix.dtype == DType::kInt4 ? 127 : 255);
    }
  });
}

void read_quantized_column(const Matrix& matrix, const Byte* block, int column, float* out) {
  for (int first = 0; first < matrix.inputs; first += kBlockInputs, block += matrix.block_bytes()) {
    const float scale = load_as(block + matrix.code_bytes(), matrix.scale_dtype(), column, 1)[0];
    const int zero = matrix.has_zeros() ? block[matrix.zeros_offset() + column] : 128;
    for (int i = 0; i < least(kBlockInputs, matrix.inputs - first); ++i) {
      const int byte = block[code_offset(matrix.dtype, column, i)];
      out[first + i] = scale * ((matrix.dtype == DType::kInt4 ? 8 * (byte >> (i & 4) & 15) : byte) - zero);
    }
  }
}

}  // namespace sennit::SENNIT_ISA
