// The vector layer. SENNIT_ISA names the namespace, and SENNIT_TARGET the header that supplies the few
// operations that compilers' vector extensions lack.
#pragma once

#include <cstring>
#include <utility>

#include "core/types.h"

namespace sennit::SENNIT_ISA {

inline constexpr int kLanes = SENNIT_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

inline constexpr float kInfinity = __builtin_inff();

template <class V = Vec>
SENNIT_INLINE V load(const void* source) {
  V value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
SENNIT_INLINE void store(void* target, V value) {
  __builtin_memcpy(target, &value, sizeof value);
}

SENNIT_INLINE Vec splat(float value) { return value - Vec{}; }

// Calls body(index) with compile-time indices, so that arrays of accumulators stay in registers.
template <int kCount, class Body>
SENNIT_INLINE void unroll(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}
#define SENNIT_UNROLLED(index) [&](auto index) __attribute__((always_inline))

// Lane i of the result is lane kPick(i) of a followed by b.
template <auto kPick, class V>
SENNIT_INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
    return __builtin_shuffle(a, b, Ints{kPick(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

SENNIT_INLINE Ints lane_indices() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

SENNIT_INLINE Vec to_floats(Ints value) { return __builtin_convertvector(value, Vec); }

// Ties go to even. The magnitude must be under 2^22.
SENNIT_INLINE Vec round_nearest(Vec value) { return value + 0x1.8p23f - 0x1.8p23f; }

// The integer that round_nearest gives. Unlike a conversion, it is defined for NaN.
SENNIT_INLINE Words nearest_integer(Vec value) { return (Words)(value + 0x1.8p23f) - 0x4B400000; }

SENNIT_INLINE Vec magnitude(Vec value) { return (Vec)((Words)value & 0x7FFFFFFF); }

// The nearest bf16, ties to even, in the upper half of each word.
SENNIT_INLINE Words round_bf16(Vec value) {
  const Words bits = (Words)value;
  const Words rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return (value == value ? rounded : bits | 0x400000) & 0xFFFF0000;
}

}  // namespace sennit::SENNIT_ISA

#include SENNIT_TARGET

namespace sennit::SENNIT_ISA {

// A tail passes through a zero-filled vector, so it gets the same arithmetic as the body.
SENNIT_INLINE Vec load_as(const void* row, DType dtype, int64_t column, int64_t count = kLanes) {
  const Byte* source = static_cast<const Byte*>(row) + column * size_of(dtype);
  Byte padded[sizeof(Vec)];
  if (__builtin_expect(count < kLanes, 0)) {
    store(padded, Vec{});
    std::memcpy(padded, source, count * size_of(dtype));
    source = padded;
  }
  if (dtype == DType::kFloat32) return load(source);
  const Halves halves = load<Halves>(source);
  return dtype == DType::kFloat16 ? widen_f16(halves) : (Vec)(widen(halves) << 16);
}

SENNIT_INLINE void store_as(void* row, DType dtype, int64_t column, Vec value, int64_t count = kLanes) {
  Byte* target = static_cast<Byte*>(row) + column * size_of(dtype);
  Byte padded[sizeof(Vec)];
  Byte* whole = count < kLanes ? padded : target;
  if (dtype == DType::kFloat32) {
    store(whole, value);
  } else {
    store(whole, dtype == DType::kFloat16 ? narrow_f16(value) : narrow_bf16(value));
  }
  if (__builtin_expect(count < kLanes, 0)) std::memcpy(target, padded, count * size_of(dtype));
}

SENNIT_INLINE Vec load_floats(const float* row, int64_t column, int64_t count) {
  return load_as(row, DType::kFloat32, column, count);
}

SENNIT_INLINE void store_floats(float* row, int64_t column, Vec value, int64_t count) {
  store_as(row, DType::kFloat32, column, value, count);
}

// Calls body(column, count) for each vector of a row; count is a constant for all but the tail.
template <class Body>
SENNIT_INLINE void for_vectors(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, int((width - column) & (kLanes - 1)));
}
#define SENNIT_VECTOR(column, count) [&](int64_t column, int count) __attribute__((always_inline))

SENNIT_INLINE Vec first_lanes(Vec value, int count, float rest) {
  return count >= kLanes ? value : lane_indices() < count ? value : splat(rest);
}

template <int kDistance = kLanes / 2, class V, class Combine>
SENNIT_INLINE V fold(V value, Combine combine) {
  value = combine(value, shuffle<[](int lane) { return lane ^ kDistance; }>(value, value));
  if constexpr (kDistance > 1) return fold<kDistance / 2>(value, combine);
  return value;
}

template <class V>
SENNIT_INLINE auto sum_lanes(V value) {
  return fold(value, [](V a, V b) { return a + b; })[0];
}

SENNIT_INLINE float max_lanes(Vec value) {
  return fold(value, [](Vec a, Vec b) { return max(a, b); })[0];
}

inline constexpr auto larger = [](Ints a, Ints b) { return a > b ? a : b; };

// The scale that maps values onto -127 to 127. It is NaN if one of them is NaN or infinite.
template <class Values>
SENNIT_INLINE float byte_scale(Values for_each_vector) {
  Ints largest{};  // as integers, NaN is above all other magnitudes
  for_each_vector([&](Vec value) { largest = larger(largest, (Ints)magnitude(value)); });
  const float size = ((Vec)fold(largest, larger))[0];
  return size * (1.0f / 127) + size * 0;
}

// Zero for a scale too small to invert.
SENNIT_INLINE float inverse_scale(float scale) { return scale > 1e-37f ? 1 / scale : 0; }

SENNIT_INLINE void transpose(Vec (&rows)[kLanes]) {
  unroll<__builtin_ctz(kLanes)>(SENNIT_UNROLLED() {
    Vec zipped[kLanes];
    unroll<kLanes / 2>(SENNIT_UNROLLED(i) {
      const Vec a = rows[i], b = rows[i + kLanes / 2];
      zipped[2 * i] = shuffle<[](int lane) { return lane / 2 + lane % 2 * kLanes; }>(a, b);
      zipped[2 * i + 1] = shuffle<[](int lane) { return (lane + kLanes) / 2 + lane % 2 * kLanes; }>(a, b);
    });
    unroll<kLanes>(SENNIT_UNROLLED(i) { rows[i] = zipped[i]; });
  });
}

}  // namespace sennit::SENNIT_ISA
