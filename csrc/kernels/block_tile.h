// A few rows of 8-bit activations times a quantised panel.
//
// A block's integer sum is exact, and blocks are scaled and added in ascending order. So results don't depend
// on the batch, nor on which integer instructions the CPU has.
#pragma once

#include "kernels/tile.h"

namespace sennit::SENNIT_ISA {

// How a tile multiplies: four bytes at once, pairs of 4-bit codes into 16-bit sums, or pairs of 16 bits.
enum class Product { kBytes, kNibbles, kShorts };

class BlockProduct {
 public:
  explicit BlockProduct(const Matrix& matrix);

  // Of a row of quantised activations.
  int64_t row_bytes() const;
  void quantize(const float* x, Byte* row) const;

  // Writes [rows][kPanel] sums. `ahead` and `slowdown` steer prefetching, as in Tile.
  void multiply(const Byte* x, int rows, const Byte* panel, float* out, int64_t ahead, int slowdown) const;

 private:
  const Matrix& matrix_;
  Product product_;
};

}  // namespace sennit::SENNIT_ISA
