// Arm's Advanced SIMD, with or without its bf16 dot product.
#pragma once

#include <arm_neon.h>

namespace sennit::SENNIT_ISA {

inline constexpr int kAccumulators = 24;  // + 2 weights + 1 broadcast + 1 mask = 28 of 32 registers

SENNIT_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
// Not FMAX and FMIN, which would return NaN where every other target returns b.
SENNIT_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
SENNIT_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
SENNIT_INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
template <uint32_t kMask>
SENNIT_INLINE Words keep_bits(Words words) {
  return words & kMask;
}
SENNIT_INLINE Words widen(Halves halves) { return (Words)vmovl_u16((uint16x4_t)halves); }
SENNIT_INLINE Vec widen_f16(Halves halves) { return (Vec)vcvt_f32_f16((float16x4_t)halves); }
SENNIT_INLINE Halves narrow_f16(Vec value) { return (Halves)vcvt_f16_f32((float32x4_t)value); }

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
inline constexpr bool kHasBf16Dot = true;

SENNIT_INLINE Halves narrow_bf16(Vec value) {
  return (Halves)vreinterpret_u16_bf16(vcvt_bf16_f32((float32x4_t)value));
}
SENNIT_INLINE Vec dot_pairs(Words a, Words b, Vec sum) {
  return (Vec)vbfdotq_f32((float32x4_t)sum, vreinterpretq_bf16_u32((uint32x4_t)a),
                          vreinterpretq_bf16_u32((uint32x4_t)b));
}
#else
inline constexpr bool kHasBf16Dot = false;

SENNIT_INLINE Halves narrow_bf16(Vec value) { return (Halves)vshrn_n_u32((uint32x4_t)round_bf16(value), 16); }
#endif

// Later instructions are given by their encodings, with these symbols as the registers' numbers. GNU as knows
// their names only for later versions, and changing `.arch` would hold for the rest of the file.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".set .Lnumber_v\\n, \\n\n"
    ".endr");

// SDOT takes signed weights.
inline constexpr bool kMayHaveByteDot = true;
inline constexpr int kByteDotOffset = 128;
#ifdef __ARM_FEATURE_DOTPROD
SENNIT_INLINE Ints dot_bytes(Words weights, Words x, Ints sum) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)(weights ^ 0x80808080), (int8x16_t)x);
}
#else
SENNIT_INLINE Ints dot_bytes(Words weights, Words x, Ints sum) {
  asm(".inst 0x4E809400 | .Lnumber_%0 | (.Lnumber_%1 << 5) | (.Lnumber_%2 << 16)"
      : "+w"(sum)
      : "w"(weights ^ 0x80808080), "w"(x));
  return sum;
}
#endif

// SMMLA. Each operand has two runs of 8 signed bytes, and lane 2 * i + j adds run i of x times run j of the
// weights.
SENNIT_INLINE Ints dot_byte_matrices(Words x, Words weights, Ints sums) {
  asm(".inst 0x4E80A400 | .Lnumber_%0 | (.Lnumber_%1 << 5) | (.Lnumber_%2 << 16)"
      : "+w"(sums)
      : "w"(x), "w"(weights));
  return sums;
}

inline constexpr bool kHasBytePairs = false;
SENNIT_INLINE Ints multiply_short_pairs(Words a, Words b) {
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}
SENNIT_INLINE void add_short_pairs(const Words* weights, Words x, Ints* sums) {
  for (int i = 0; i < 2; ++i) sums[i] += multiply_short_pairs(weights[i], x);
}
SENNIT_INLINE Words widen_bytes(Bytes bytes) { return __builtin_convertvector(bytes, Words); }
SENNIT_INLINE Ints widen_signed_bytes(Bytes bytes) { return (Ints)(widen_bytes(bytes) << 24) >> 24; }
SENNIT_INLINE Words load_table(const Byte* table) { return load<Words>(table); }
SENNIT_INLINE Words look_up(Words table, Words bytes) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
}
SENNIT_INLINE Bytes narrow_bytes(Words words) { return __builtin_convertvector(words, Bytes); }

}  // namespace sennit::SENNIT_ISA
