// Any CPU, through the compiler's vector extensions. It multiplies and adds with two roundings.
#pragma once

namespace sennit::SENNIT_ISA {

inline constexpr int kAccumulators = 12;  // of 16 registers, the fewest that a 64-bit target has
inline constexpr bool kHasBf16Dot = false;

SENNIT_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
// On every target, max and min return b if either is NaN.
SENNIT_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
SENNIT_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
SENNIT_INLINE bool any(Ints mask) {
  int32_t bits = 0;
  unroll<kLanes>(SENNIT_UNROLLED(lane) { bits |= mask[int(lane)]; });
  return bits;
}
SENNIT_INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }
SENNIT_INLINE Halves narrow_bf16(Vec value) {
  return __builtin_convertvector(round_bf16(value) >> 16, Halves);
}

// Neither conversion makes an fp32 denormal, which a step would flush to zero.
SENNIT_INLINE Vec widen_f16(Halves halves) {
  const Words bits = widen(halves), magnitude = bits & 0x7FFF;
  const Words small = (Words)(to_floats((Ints)magnitude) * 0x1p-24f);
  const Words normal = (magnitude << 13) + ((127 - 15) << 23);
  const Words widened = magnitude < 0x400 ? small : magnitude >= 0x7C00 ? normal | 0x7F800000 : normal;
  return (Vec)(widened | (bits & 0x8000) << 16);
}

SENNIT_INLINE Halves narrow_f16(Vec value) {
  const Words bits = (Words)value, magnitude = bits & 0x7FFFFFFF;
  // The spacing of floats next to 0.5 is that of fp16's denormals, so the addition does the rounding.
  const Words small = (Words)((Vec)magnitude + 0.5f) - 0x3F000000;
  const Words normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Words beyond = magnitude > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  const Words narrowed = magnitude < 0x38800000 ? small : magnitude >= 0x47800000 ? beyond : normal;
  return __builtin_convertvector(narrowed | (bits >> 16 & 0x8000), Halves);
}

}  // namespace sennit::SENNIT_ISA
