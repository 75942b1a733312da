// The one multiplication that matmul and attention share: a few rows times a packed panel.
//
// A vector lane is an output, and it sums over the depth in ascending order whatever the number of rows.
// That is what makes results independent of the batch.
#pragma once

#include "simd/vector.h"

namespace sennit::SENNIT_ISA {

// AMX multiplies bf16 in tile registers, 32 rows and 32 depths at a time.
inline constexpr bool kHasTiles = SENNIT_TILES;
inline constexpr int kVectorRows = kAccumulators / 2;
inline constexpr int kTileRows = kHasTiles ? 32 : kVectorRows;
inline constexpr int kMaxInterleavingRows = 8;  // a taller tile has no cycles to spare for the addresses
inline constexpr int kBf16DepthMultiple = kHasTiles ? 32 : 2;

struct Tile {
  const Byte* x;  // in the input dtype, and readable up to the padded depth
  int64_t x_stride;
  float* out;
  int64_t out_stride;  // in floats

  // The panel may lie in several blocks along the depth, as values do in pages.
  const Byte* const* blocks;
  int num_blocks;
  int64_t offset;  // added to each block's address
  int depth;
  int last_depth;

  // While it reads block b, the tile prefetches from ahead[b] + ahead_offset at 1 / ahead_slowdown of its
  // own pace, so that several tiles can share the work of fetching what comes next.
  const Byte* const* ahead;
  int64_t ahead_offset;
  int ahead_slowdown;

  bool continues = false;  // the sums start from `out`. Not with kHasTiles.
  // Its requests, as stream.h describes. With vectors, only up to kMaxInterleavingRows.
  bool interleaves = false;
};

// `columns` is kPanel or kHalfPanel, and rows is at most kTileRows.
void multiply(DType weights, int rows, int columns, const Tile& tile);
void multiply_tiles(int rows, int columns, const Tile& tile);  // only with kHasTiles

SENNIT_INLINE constexpr DType input_dtype(DType weights) {
  return weights == DType::kBFloat16 && (kHasBf16Dot || kHasTiles) ? DType::kBFloat16 : DType::kFloat32;
}

// The widest pass whose accumulators, weights, broadcast and mask fit the registers.
constexpr int vectors_per_pass(int rows, int columns) {
  int vectors = columns / kLanes;
  while (vectors > 2 && (rows + 1) * vectors > kAccumulators + 2) vectors /= 2;
  return vectors;
}

// Addresses rows as base + {0, 1, 2} * stride. Left alone, GCC wants a register per row and spills them.
template <int kRows>
struct RowCursor {
  const Byte* bases[ceil_div(kRows, 3)];
  int64_t stride;

  SENNIT_INLINE RowCursor(const Byte* first, int64_t stride) : stride(stride) {
    unroll<ceil_div(kRows, 3)>(SENNIT_UNROLLED(i) { bases[i] = first + 3 * i * stride; });
  }
  SENNIT_INLINE const Byte* operator[](int row) const { return bases[row / 3] + row % 3 * stride; }
  SENNIT_INLINE void advance(int bytes) {
    unroll<ceil_div(kRows, 3)>(SENNIT_UNROLLED(i) {
      const Byte* base = bases[i] + bytes;
      asm("" : "+r"(base));
      bases[i] = base;
    });
  }
};

// Cuts rows into the fewest tiles, of nearly equal height, and calls body(tile, num_tiles, first, height).
template <class Body>
SENNIT_INLINE void for_tiles(int rows, Body body) {
  const int num_tiles = ceil_div(rows, kTileRows);
  const int height = rows / num_tiles, num_taller = rows % num_tiles;
  for (int tile = 0; tile < num_tiles; ++tile) {
    body(tile, num_tiles, tile * height + int(least(tile, num_taller)), height + (tile < num_taller));
  }
}

}  // namespace sennit::SENNIT_ISA
