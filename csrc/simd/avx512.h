// AVX-512, with or without its bf16 dot product.
#pragma once

#include <immintrin.h>

namespace sennit::SENNIT_ISA {

inline constexpr int kAccumulators = 24;  // + 2 weights + 1 broadcast + 1 mask = 28 of 32 registers

SENNIT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SENNIT_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(-1, a, b); }
SENNIT_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(-1, a, b); }
SENNIT_INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
template <uint32_t kMask>
SENNIT_INLINE Words keep_bits(Words words) {
  return words & kMask;
}
SENNIT_INLINE Words widen(Halves halves) { return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)halves); }
SENNIT_INLINE Vec widen_f16(Halves halves) { return _mm512_maskz_cvtph_ps(-1, (__m256i)halves); }
SENNIT_INLINE Halves narrow_f16(Vec value) {
  return (Halves)_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT);
}

#ifdef __AVX512BF16__
inline constexpr bool kHasBf16Dot = true;

SENNIT_INLINE Halves narrow_bf16(Vec value) { return (Halves)_mm512_cvtneps_pbh(value); }
SENNIT_INLINE Vec dot_pairs(Words a, Words b, Vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
inline constexpr bool kHasBf16Dot = false;

SENNIT_INLINE Halves narrow_bf16(Vec value) {
  return __builtin_convertvector(round_bf16(value) >> 16, Halves);
}
#endif

// The encoding is spelled out, so that no other code comes to need VNNI.
inline constexpr bool kMayHaveByteDot = true;
inline constexpr int kByteDotOffset = 0;
SENNIT_INLINE Ints dot_bytes(Words weights, Words x, Ints sum) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
}

// Each adds x times two vectors of weights to two sums; byte pairs add up in 16 bits. They are single
// statements, or GCC regroups the additions and spills. Zen 3 runs this order a fifth faster than
// alternating.
inline constexpr bool kHasBytePairs = true;
SENNIT_INLINE void add_byte_pairs(const Words* weights, Words x, Ints* sums) {
  Ints product;
  asm volatile("vpmaddubsw %2, %4, %3\nvpmaddubsw %2, %5, %2\nvpaddw %3, %0, %0\nvpaddw %2, %1, %1"
               : "+v"(sums[0]), "+v"(sums[1]), "+v"(x), "=&v"(product)
               : "v"(weights[0]), "v"(weights[1]));
}
SENNIT_INLINE void set_byte_pairs(const Words* weights, Words x, Ints* sums) {
  asm volatile("vpmaddubsw %2, %3, %0\nvpmaddubsw %2, %4, %1"
               : "=&v"(sums[0]), "=v"(sums[1])
               : "v"(x), "v"(weights[0]), "v"(weights[1]));
}
SENNIT_INLINE void add_short_pairs(const Words* weights, Words x, Ints* sums) {
  Ints product;
  asm volatile("vpmaddwd %2, %4, %3\nvpmaddwd %2, %5, %2\nvpaddd %3, %0, %0\nvpaddd %2, %1, %1"
               : "+v"(sums[0]), "+v"(sums[1]), "+v"(x), "=&v"(product)
               : "v"(weights[0]), "v"(weights[1]));
}
SENNIT_INLINE Ints multiply_short_pairs(Words a, Words b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
SENNIT_INLINE Words widen_bytes(Bytes bytes) { return (Words)_mm512_maskz_cvtepu8_epi32(-1, (__m128i)bytes); }
SENNIT_INLINE Ints widen_signed_bytes(Bytes bytes) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(-1, (__m128i)bytes);
}
SENNIT_INLINE Words load_table(const Byte* table) {
  return (Words)_mm512_maskz_broadcast_i32x4(-1, load<__m128i>(table));
}
SENNIT_INLINE Words look_up(Words table, Words bytes) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes);
}
SENNIT_INLINE Bytes narrow_bytes(Words words) { return __builtin_convertvector(words, Bytes); }

}  // namespace sennit::SENNIT_ISA
