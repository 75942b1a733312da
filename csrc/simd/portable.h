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
template <uint32_t kMask>
SENNIT_INLINE Words keep_bits(Words words) {
  return words & kMask;
}
SENNIT_INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }
SENNIT_INLINE Halves narrow_bf16(Vec value) {
  return __builtin_convertvector(round_bf16(value) >> 16, Halves);
}

// Neither conversion makes an fp32 denormal, which a step would flush to zero.
SENNIT_INLINE Vec widen_f16(Halves halves) {
  const Words bits = widen(halves), size = bits & 0x7FFF;
  const Words small = (Words)(to_floats((Ints)size) * 0x1p-24f);
  const Words normal = (size << 13) + ((127 - 15) << 23);
  const Words widened = size < 0x400 ? small : size >= 0x7C00 ? normal | 0x7F800000 : normal;
  return (Vec)(widened | (bits & 0x8000) << 16);
}

SENNIT_INLINE Halves narrow_f16(Vec value) {
  const Words bits = (Words)value, size = bits & 0x7FFFFFFF;
  // The spacing of floats next to 0.5 is that of fp16's denormals, so the addition does the rounding.
  const Words small = (Words)((Vec)size + 0.5f) - 0x3F000000;
  const Words normal = (size - ((127 - 15) << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
  const Words beyond = size > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  const Words narrowed = size < 0x38800000 ? small : size >= 0x47800000 ? beyond : normal;
  return __builtin_convertvector(narrowed | (bits >> 16 & 0x8000), Halves);
}

// The AMX model takes the path of VNNI, so that any CPU can test it.
inline constexpr bool kMayHaveByteDot = SENNIT_TILES;
inline constexpr int kByteDotOffset = 0;
SENNIT_INLINE Ints dot_bytes(Words weights, Words x, Ints sum) {
  unroll<4>(
      SENNIT_UNROLLED(i) { sum += (Ints)(weights >> 8 * i & 0xFF) * ((Ints)(x << (24 - 8 * i)) >> 24); });
  return sum;
}

inline constexpr bool kHasBytePairs = false;
SENNIT_INLINE Ints multiply_short_pairs(Words a, Words b) {
  return ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
SENNIT_INLINE void add_short_pairs(const Words* weights, Words x, Ints* sums) {
  for (int i = 0; i < 2; ++i) sums[i] += multiply_short_pairs(weights[i], x);
}
SENNIT_INLINE Words widen_bytes(Bytes bytes) { return __builtin_convertvector(bytes, Words); }
SENNIT_INLINE Ints widen_signed_bytes(Bytes bytes) { return (Ints)(widen_bytes(bytes) << 24) >> 24; }

// A table has 16 bytes, and each byte of `bytes` is an index into it.
SENNIT_INLINE Words load_table(const Byte* table) {
  Words words{};
  std::memcpy(&words, table, 16);
  return words;
}
inline __attribute__((noinline)) Words look_up(Words table, Words bytes) {
  Byte* each = reinterpret_cast<Byte*>(&bytes);
  for (size_t i = 0; i < sizeof bytes; ++i) each[i] = reinterpret_cast<const Byte*>(&table)[each[i]];
  return bytes;
}
SENNIT_INLINE Bytes narrow_bytes(Words words) { return __builtin_convertvector(words, Bytes); }

}  // namespace sennit::SENNIT_ISA
