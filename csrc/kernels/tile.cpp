#include "kernels/tile.h"

#include "kernels/stream.h"

namespace sennit::SENNIT_ISA {
namespace {

// Adds one word of depth: a pair for bf16, a single input otherwise.
template <DType kWeights, int kRows, int kVectors>
SENNIT_INLINE void accumulate(const RowCursor<kRows>& x, const Byte* weights, Vec (&sums)[kRows][kVectors]) {
  const auto add_products = [&](int input, auto load_weights) __attribute__((always_inline)) {
    Vec w[kVectors];
    unroll<kVectors>(SENNIT_UNROLLED(v) { w[v] = load_weights(v); });
    unroll<kRows>(SENNIT_UNROLLED(r) {
      const Vec value = splat(load<float>(x[r] + input * sizeof(float)));
      unroll<kVectors>(SENNIT_UNROLLED(v) { sums[r][v] = fma(value, w[v], sums[r][v]); });
    });
  };
  if constexpr (kWeights != DType::kBFloat16) {
    add_products(0, [&](int v) { return load_as(weights, kWeights, v * kLanes); });
  } else if constexpr (kHasBf16Dot) {
    Words w[kVectors];
    unroll<kVectors>(SENNIT_UNROLLED(v) { w[v] = load<Words>(weights + v * sizeof(Vec)); });
    unroll<kRows>(SENNIT_UNROLLED(r) {
      const Words pair = Words{} + load<uint32_t>(x[r]);
      unroll<kVectors>(SENNIT_UNROLLED(v) { sums[r][v] = dot_pairs(w[v], pair, sums[r][v]); });
    });
  } else {
    add_products(0, [&](int v) { return (Vec)(load<Words>(weights + v * sizeof(Vec)) << 16); });
    asm("" : "+r"(weights));  // reload: keeping the words would spill accumulators
    add_products(1,
                 [&](int v) { return (Vec)keep_bits<0xFFFF0000>(load<Words>(weights + v * sizeof(Vec))); });
  }
}

template <DType kWeights, int kRows, int kColumns>
void multiply_rows(const Tile& tile) {
  constexpr int kVectors = vectors_per_pass(kRows, kColumns);
  constexpr int kPasses = kColumns / (kVectors * kLanes);
  constexpr int kInputsPerStep = kWeights == DType::kBFloat16 ? 2 : 1;
  constexpr int kColumnBytes = kInputsPerStep * size_of(kWeights);
  constexpr int kStepBytes = kColumns * kColumnBytes;
  // The passes share the prefetching, each with its own part, so that memory is busy all the time.
  const int64_t ahead_step =
      uint32_t(kStepBytes / kPasses + tile.ahead_slowdown - 1) / uint32_t(tile.ahead_slowdown);
  const int64_t out_stride = tile.out_stride;

  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = pass * kVectors * kLanes;
    Vec sums[kRows][kVectors];
    float* const out = tile.out + column;
    unroll<kRows * kVectors>(SENNIT_UNROLLED(i) { sums[i / kVectors][i % kVectors] = Vec{}; });
    if (tile.continues) {
      unroll<kRows * kVectors>(SENNIT_UNROLLED(i) {
        sums[i / kVectors][i % kVectors] = load(out + i / kVectors * out_stride + i % kVectors * kLanes);
      });
    }
    RowCursor<kRows> x(tile.x, tile.x_stride);
    for (int block = 0; block < tile.num_blocks; ++block) {
      const int depth = block + 1 < tile.num_blocks ? tile.depth : tile.last_depth;
      const Byte* weights = tile.blocks[block] + tile.offset + column * kColumnBytes;
      const int64_t steps = ceil_div(depth, kInputsPerStep);
      const Byte* const end = weights + steps * kStepBytes;
      const Byte* ahead = tile.ahead[block] + tile.ahead_offset + pass * steps * ahead_step;
      const auto add_steps = [&](auto prefetch) __attribute__((always_inline)) {
        do {
          prefetch();
          accumulate<kWeights>(x, weights, sums);
          ahead += ahead_step;
          x.advance(kInputsPerStep * size_of(input_dtype(kWeights)));
        } while ((weights += kStepBytes) != end);
      };
      if (kMayInterleave && kColumns == kPanel && kRows <= kMaxInterleavingRows && tile.interleaves) {
        add_steps([&]() __attribute__((always_inline)) { __builtin_prefetch(interleaved(ahead), 0, 2); });
      } else {
        add_steps([&]() __attribute__((always_inline)) {
          unroll<ceil_div(kStepBytes / kPasses, kCacheLine)>(
              SENNIT_UNROLLED(line) { __builtin_prefetch(ahead + line * kCacheLine, 0, 2); });
        });
      }
    }
    unroll<kRows * kVectors>(SENNIT_UNROLLED(i) {
      store(out + i / kVectors * out_stride + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    });
  }
}

template <DType kWeights, int... kIndex>
SENNIT_INLINE void dispatch(int rows, int columns, const Tile& tile, std::integer_sequence<int, kIndex...>) {
  static constexpr void (*kTiles[2][kVectorRows])(const Tile&) = {
      {multiply_rows<kWeights, kIndex + 1, kHalfPanel>...}, {multiply_rows<kWeights, kIndex + 1, kPanel>...}};
  if constexpr (kHasTiles && kWeights == DType::kBFloat16) {
    multiply_tiles(rows, columns, tile);
  } else if constexpr (kHasTiles) {
    for (Tile part = tile; rows > 0; rows -= kVectorRows) {
      kTiles[columns == kPanel][least(rows, kVectorRows) - 1](part);
      part.x += kVectorRows * part.x_stride;
      part.out += kVectorRows * part.out_stride;
    }
  } else {
    kTiles[columns == kPanel][rows - 1](tile);
  }
}

}  // namespace

void multiply(DType weights, int rows, int columns, const Tile& tile) {
  constexpr auto kHeights = std::make_integer_sequence<int, kVectorRows>{};
  switch (weights) {
    case DType::kBFloat16: return dispatch<DType::kBFloat16>(rows, columns, tile, kHeights);
    case DType::kFloat16: return dispatch<DType::kFloat16>(rows, columns, tile, kHeights);
    default: return dispatch<DType::kFloat32>(rows, columns, tile, kHeights);
  }
}

}  // namespace sennit::SENNIT_ISA
