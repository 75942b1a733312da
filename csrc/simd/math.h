// Elementary functions on vectors. A lane's result never depends on its neighbours.
#pragma once

#include "simd/vector.h"

namespace sennit::SENNIT_ISA {

inline constexpr float kLog2E = 1.44269504f;

template <class... Rest>
SENNIT_INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, rest...), x, splat(constant));
  }
}

// 2^x for x <= 128, and exactly 0 below -126.5. Minimax fits on [-0.5, 0.5]: the relative error is 1e-7,
// or 1e-4 for a coarse result that is about to be rounded to bf16.
template <bool kCoarse = false>
SENNIT_INLINE Vec exp2_bounded(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the sum's low bits
  x = max(splat(-127), x);
  const Vec rounded = x + kRounder;
  const Vec fraction = x - (rounded - kRounder);
  const Vec power = (Vec)((Words)rounded << 23);
  if constexpr (kCoarse) return power * polynomial(fraction, 1, 0.693282928f, 0.242210969f, 0.0550089309f);
  return power *
         polynomial(fraction, 1, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151281f, 0.00132647272f);
}

SENNIT_INLINE Vec exp(Vec x) { return exp2_bounded(min(splat(128), x * kLog2E)); }
SENNIT_INLINE Vec abs(Vec x) { return (Vec)((Words)x & 0x7FFFFFFF); }
SENNIT_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }
SENNIT_INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

SENNIT_INLINE Vec tanh(Vec x) {
  const Vec series = x * polynomial(x * x, 1, -1 / 3.0f, 2 / 15.0f, -17 / 315.0f, 62 / 2835.0f);
  return abs(x) < 0.25f ? series : 1.0f - 2.0f / (1.0f + exp(x + x));
}

// max(x, 0) + log1p(t) with t = exp(-|x|), and log1p(t) = 2 atanh(t / (2 + t)) by its series.
SENNIT_INLINE Vec softplus(Vec x) {
  const Vec t = exp(-abs(x));
  const Vec s = t / (2.0f + t);
  const Vec series = polynomial(s * s, 2, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f, 2 / 11.0f, 2 / 13.0f);
  return fma(s, series, max(Vec{}, x));
}

// The normal distribution's tail by Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
SENNIT_INLINE Vec gelu(Vec x) {
  const Vec z = abs(x) * 0.707106781f;
  const Vec t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  const Vec fit = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Vec tail = 0.5f * t * fit * exp(-z * z);
  return x * (x < 0 ? tail : 1.0f - tail);
}

SENNIT_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kNone: return x;
    case Activation::kSilu: return silu(x);
    case Activation::kSigmoid: return sigmoid(x);
    case Activation::kGelu: return gelu(x);
    case Activation::kGeluTanh: return x * sigmoid(x * polynomial(x * x, 1.59576912f, 0.0713548163f));
    case Activation::kRelu: return max(Vec{}, x);
    case Activation::kTanh: return tanh(x);
    case Activation::kRelu2: return max(Vec{}, x) * max(Vec{}, x);
    case Activation::kClampedGate: return min(splat(7), x) * sigmoid(1.702f * min(splat(7), x));
    case Activation::kClampedUp: return min(splat(7), max(splat(-7), x)) + 1.0f;
  }
  return x;
}

}  // namespace sennit::SENNIT_ISA
