// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace sennit::SENNIT_ISA {

inline constexpr int kAccumulators = 12;  // + 2 weights + 1 broadcast + 1 product = 16 registers
inline constexpr bool kHasBf16Dot = false;

SENNIT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
SENNIT_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SENNIT_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
SENNIT_INLINE bool any(Ints mask) { return _mm256_movemask_ps((Vec)mask); }
// The mask stays in memory, because a tile has no register to spare.
template <uint32_t kMask>
SENNIT_INLINE Words keep_bits(Words words) {
  static constexpr Words kMasks = Words{} + kMask;
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMasks));
  return words;
}
SENNIT_INLINE Words widen(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
SENNIT_INLINE Vec widen_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
SENNIT_INLINE Halves narrow_f16(Vec value) {
  return (Halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

SENNIT_INLINE Halves narrow_bf16(Vec value) {
  const __m256i words = (__m256i)(round_bf16(value) >> 16);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

// The numbers of the vector registers, as symbols of the assembler.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
    ".set \".Lnumber_%ymm\\n\", \\n\n"
    ".endr");

// `{vex} vpdpbusd`, as bytes: no other code comes to need VNNI, and binutils before 2.36 lack it.
inline constexpr bool kMayHaveByteDot = true;
inline constexpr int kByteDotOffset = 0;
SENNIT_INLINE Ints dot_bytes(Words weights, Words x, Ints sum) {
  asm volatile(
      ".byte 0xC4, 0xE2 ^ ((\".Lnumber_%0\" & 8) << 4) ^ ((\".Lnumber_%2\" & 8) << 2), "
      "0x7D ^ (\".Lnumber_%1\" << 3), 0x50, 0xC0 + ((\".Lnumber_%0\" & 7) << 3) + (\".Lnumber_%2\" & 7)"
      : "+x"(sum)
      : "x"(weights), "x"(x));
  return sum;
}

// Each adds x times two vectors of weights to two sums; byte pairs add up in 16 bits. They are single
// statements, or GCC regroups the additions and spills. Zen 3 runs this order a fifth faster than
// alternating.
inline constexpr bool kHasBytePairs = true;
SENNIT_INLINE void add_byte_pairs(const Words* weights, Words x, Ints* sums) {
  Ints product;
  asm volatile("vpmaddubsw %2, %4, %3\nvpmaddubsw %2, %5, %2\nvpaddw %3, %0, %0\nvpaddw %2, %1, %1"
               : "+x"(sums[0]), "+x"(sums[1]), "+x"(x), "=&x"(product)
               : "x"(weights[0]), "x"(weights[1]));
}
SENNIT_INLINE void set_byte_pairs(const Words* weights, Words x, Ints* sums) {
  asm volatile("vpmaddubsw %2, %3, %0\nvpmaddubsw %2, %4, %1"
               : "=&x"(sums[0]), "=x"(sums[1])
               : "x"(x), "x"(weights[0]), "x"(weights[1]));
}
SENNIT_INLINE void add_short_pairs(const Words* weights, Words x, Ints* sums) {
  Ints product;
  asm volatile("vpmaddwd %2, %4, %3\nvpmaddwd %2, %5, %2\nvpaddd %3, %0, %0\nvpaddd %2, %1, %1"
               : "+x"(sums[0]), "+x"(sums[1]), "+x"(x), "=&x"(product)
               : "x"(weights[0]), "x"(weights[1]));
}
SENNIT_INLINE Ints multiply_short_pairs(Words a, Words b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
SENNIT_INLINE Words widen_bytes(Bytes bytes) {
  return (Words)_mm256_cvtepu8_epi32(__m128i{(long long)bytes});
}
SENNIT_INLINE Ints widen_signed_bytes(Bytes bytes) {
  return (Ints)_mm256_cvtepi8_epi32(__m128i{(long long)bytes});
}
SENNIT_INLINE Words load_table(const Byte* table) {
  return (Words)_mm256_broadcastsi128_si256(load<__m128i>(table));
}
SENNIT_INLINE Words look_up(Words table, Words bytes) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)bytes);
}
SENNIT_INLINE Bytes narrow_bytes(Words words) {
  const __m256i low = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0C080400));
  return (Bytes)_mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1))[0];
}

}  // namespace sennit::SENNIT_ISA
