// Plain data shared by the runtime and by the kernels of every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

// A function that several instruction sets include must never be emitted out of line: the linker would
// keep one copy, perhaps the AVX-512 one, for all callers.
#define SENNIT_INLINE inline __attribute__((always_inline))

namespace sennit {

using Byte = unsigned char;

// Outputs in a panel of packed weights. A page of keys is one panel, so this is also the page size.
inline constexpr int kPanel = 32;
inline constexpr int kHalfPanel = kPanel / 2;
inline constexpr int kPageTokens = kPanel;
inline constexpr int kCacheLine = 64;
inline constexpr int kChunkTokens = 64;
// Inputs that share a scale in a quantized matrix, as in GGUF's Q8_0 and Q4_0 and ONNX's MatMulNBits.
inline constexpr int kBlockInputs = 32;

// These limits bound every kernel's use of its thread's scratch memory.
inline constexpr int kMaxHeadDim = 1024;
inline constexpr int kMaxTaps = 16;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxVocab = 1 << 22;
inline constexpr size_t kScratchBytes = size_t{96} << 20;

// Into the first-level cache, or with a `kLocality` of 2 into the second.
template <int kLocality = 3>
SENNIT_INLINE void prefetch(const void* data, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += kCacheLine)
    __builtin_prefetch(static_cast<const Byte*>(data) + line, 0, kLocality);
}

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kInt32, kBytes, kInt8, kInt4, kGgml };

// Only a matrix can be quantized.
SENNIT_INLINE constexpr bool is_quantized(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kInt4 || dtype == DType::kGgml;
}

SENNIT_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::kBytes ? 1 : dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
}
SENNIT_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SENNIT_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
SENNIT_INLINE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
SENNIT_INLINE constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

// A two-dimensional view whose rows are contiguous. An absent optional argument has no data.
struct Tensor {
  Byte* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // bytes between rows
  DType dtype = DType::kFloat32;

  SENNIT_INLINE explicit operator bool() const { return data != nullptr; }
  template <class T = Byte>
  SENNIT_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};

// One layer's share of a page: for each head, a panel of keys [key_depth][kPageTokens] and then panels
// of values [kPageTokens][kPanel], the last of which may be half as wide. A latent cache stores only
// keys, and their first value_dim channels serve as the values.
//
// A quantized page has, for each head, a scale per token for keys and one for values, then int8 keys
// [key_depth][kPageTokens] and values [kPageTokens][value_width]. It is expanded to `dtype` as it is read.
struct PageLayout {
  DType dtype = DType::kFloat32;
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int key_depth = 0;
  bool latent = false;
  bool quantized = false;

  SENNIT_INLINE int64_t value_width() const { return round_up(value_dim, kHalfPanel); }
  SENNIT_INLINE int64_t key_bytes() const { return int64_t{key_depth} * kPageTokens * size_of(dtype); }
  SENNIT_INLINE int64_t value_bytes() const { return value_width() * kPageTokens * size_of(dtype); }
  SENNIT_INLINE int64_t head_bytes() const {
    const int64_t floats = key_bytes() + (latent ? 0 : value_bytes());
    return quantized ? 2 * kPageTokens * sizeof(float) + floats / size_of(dtype) : floats;
  }
  SENNIT_INLINE int64_t bytes() const { return heads * head_bytes(); }
};

// Which earlier keys a query sees: the last `sliding` ones, or those of its own `chunk`. Zero is no limit.
struct Window {
  int sliding = 0;
  int chunk = 0;

  SENNIT_INLINE int first_key(int position) const {
    return most(sliding ? position - sliding + 1 : 0, chunk ? position / chunk * chunk : 0);
  }
};

// The last two are the halves of gpt-oss's SwiGLU. A gated matrix with the first applies the second to its up
// half.
enum class Activation : uint8_t {
  kNone,
  kSilu,
  kSigmoid,
  kGelu,
  kGeluTanh,
  kRelu,
  kTanh,
  kRelu2,
  kClampedGate,
  kClampedUp
};

}  // namespace sennit
