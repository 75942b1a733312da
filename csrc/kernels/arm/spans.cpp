// The integer product with Arm's i8mm, which takes two rows by two outputs by eight inputs at once.
#include "kernels/span_tile.h"

namespace sennit::SENNIT_ISA {
namespace {

// The lower or the upper halves of a and b, side by side.
template <int kHalf>
SENNIT_INLINE Ints join_halves(Ints a, Ints b) {
  return shuffle<[](int lane) { return lane / 2 * kLanes + 2 * kHalf + lane % 2; }>(a, b);
}

// Two outputs' words from two steps, as a run of eight inputs for each.
template <int kHalf>
SENNIT_INLINE Words join_steps(Words first, Words second) {
  return shuffle<[](int lane) { return lane % 2 * kLanes + 2 * kHalf + lane / 2; }>(first, second);
}

}  // namespace

// A last odd row is paired with itself.
template <int kFirstStep, int kSteps, int kRows, int kVectors>
SENNIT_INLINE void sum_group_by_matrices(const Byte* x, const Byte* codes, Ints (&sums)[kRows][kVectors]) {
  constexpr int kPairs = ceil_div(kRows, 2), kRowBytes = input_bytes(Product::kMatrices);
  const auto for_squares = [&](auto body) __attribute__((always_inline)) {
    unroll<kPairs * kVectors>(SENNIT_UNROLLED(i) {
      constexpr int pair = i / kVectors;
      body(pair, i % kVectors, 2 * pair, least(2 * pair + 1, kRows - 1));
    });
  };
  Ints squares[kPairs][kVectors][2];
  for_squares([&](int pair, int v, int upper, int lower) __attribute__((always_inline)) {
    squares[pair][v][0] = join_halves<0>(sums[upper][v], sums[lower][v]);
    squares[pair][v][1] = join_halves<1>(sums[upper][v], sums[lower][v]);
  });
#pragma GCC unroll 1
  for (int step = kFirstStep; step < kFirstStep + kSteps; step += 2) {
    Words weights[kVectors][2];
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      const Byte* words = codes + step * kWordRowBytes + v * sizeof(Vec);
      const Words first = load<Words>(words) ^ 0x80808080,
                  second = load<Words>(words + kWordRowBytes) ^ 0x80808080;
      weights[v][0] = join_steps<0>(first, second);
      weights[v][1] = join_steps<1>(first, second);
    });
    for_squares([&](int pair, int v, int upper, int lower) __attribute__((always_inline)) {
      const Byte* inputs = x + 4 * step;
      const Words rows =
          (Words)vcombine_u8(vld1_u8(inputs + upper * kRowBytes), vld1_u8(inputs + lower * kRowBytes));
      unroll<2>(SENNIT_UNROLLED(half) {
        squares[pair][v][half] = dot_byte_matrices(rows, weights[v][half], squares[pair][v][half]);
      });
    });
  }
  for_squares([&](int pair, int v, int upper, int lower) __attribute__((always_inline)) {
    sums[lower][v] = join_halves<1>(squares[pair][v][0], squares[pair][v][1]);
    sums[upper][v] = join_halves<0>(squares[pair][v][0], squares[pair][v][1]);
  });
}

SpanKernels find_matrix_kernels(int group) {
  return group == kBlockInputs ? span_kernels<Codes::kEight, 32, Product::kMatrices, kVectorRows>()
                               : span_kernels<Codes::kEight, 16, Product::kMatrices, kVectorRows>();
}

}  // namespace sennit::SENNIT_ISA
