#include "kernels/block_tile.h"

#include <bit>

#include "core/ops.h"

namespace sennit::SENNIT_ISA {
namespace {

// Precedes the codes of a block of activations, which are bytes, or for kShorts 16 bits in the order 0 2 1 3.
struct InputHeader {
  float scale;
  int32_t sum;
  int32_t start;  // what the integer sums start from, to cancel the weights' offset of 128
};
static_assert(sizeof(InputHeader) + 2 * kBlockInputs == kInputBlockBytes);

constexpr int code_size(Product product) { return product == Product::kShorts ? 2 : 1; }
constexpr int input_bytes(Product product) { return sizeof(InputHeader) + kBlockInputs * code_size(product); }

struct BlockTile {
  const Matrix& matrix;
  const Byte* x;
  int64_t x_stride;
  const Byte* panel;
  float* out;
  int64_t ahead;
  int slowdown;
};

// On x86, GCC spills sums that cross a loop's edge.
constexpr int kUnrolledSteps = kHasBytePairs ? 4 : 1;

// One block's integer sums for kVectors vectors of outputs. `x` points at the headers.
template <DType kWeights, Product kProduct, int kRows, int kVectors>
SENNIT_INLINE void sum_block(RowCursor<kRows> x, const Byte* codes, const Byte* zero_bytes,
                             Ints (&sums)[kRows][kVectors]) {
  constexpr bool kIsInt4 = kWeights == DType::kInt4;
  constexpr int kWordBytes = 4 * kPanel;
  unroll<kRows>(SENNIT_UNROLLED(r) {
    const Ints start =
        kProduct == Product::kNibbles ? Ints{} : Ints{} + load<int32_t>(x[r] + offsetof(InputHeader, start));
    unroll<kVectors>(SENNIT_UNROLLED(v) { sums[r][v] = start; });
  });
  // Outside kNibbles a 4-bit code becomes the byte 8 * code - zero + 128, and goes on as in int8.
  Words offsets[kVectors] = {};
  if constexpr (kIsInt4 && kProduct != Product::kNibbles) {
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      offsets[v] = (128 - widen_bytes(load<Bytes>(zero_bytes + v * kLanes))) * 0x01010101;
    });
  }
  const auto add_products = [&](int offset, auto load_weights) __attribute__((always_inline)) {
    Words w[kVectors];
    // Reload the words and redo the addresses: GCC would keep both, and spill.
    asm volatile("" : "+r"(codes), "+r"(x.stride));
    unroll<kVectors>(SENNIT_UNROLLED(v) { w[v] = load_weights(v); });
    unroll<kRows>(SENNIT_UNROLLED(r) {
      const Words inputs = Words{} + load<uint32_t>(x[r] + sizeof(InputHeader) + offset);
      unroll<kVectors / 2>(SENNIT_UNROLLED(pair) {
        constexpr int v = 2 * pair;
        if constexpr (kProduct == Product::kBytes) {
          sums[r][v] = dot_bytes(w[v], inputs, sums[r][v]);
          sums[r][v + 1] = dot_bytes(w[v + 1], inputs, sums[r][v + 1]);
        } else if constexpr (kProduct == Product::kNibbles) {
          add_byte_pairs(w + v, inputs, sums[r] + v);  // 16 products of at most 15 * 127 fit 16 bits
        } else {
          add_short_pairs(w + v, inputs, sums[r] + v);
        }
      });
    });
  };
#pragma GCC unroll kUnrolledSteps
  for (int step = 0; step < kBlockInputs / 8; ++step) {
    unroll<2>(SENNIT_UNROLLED(half) {
      const auto bytes = [&](int v) __attribute__((always_inline)) {
        const Words word = load<Words>(codes + (kIsInt4 ? 0 : half * kWordBytes) + v * sizeof(Vec));
        if (!kIsInt4) return word;
        if (kProduct == Product::kNibbles) return keep_bits<0x0F0F0F0F>(half ? word >> 4 : word);
        return keep_bits<0x78787878>(half ? word >> 1 : word << 3) + offsets[v];
      };
      if constexpr (kProduct == Product::kShorts) {
        constexpr int kLow = std::endian::native == std::endian::little ? 0 : 4;
        add_products(8 * half + kLow, [&](int v) { return keep_bits<0x00FF00FF>(bytes(v)); });
        add_products(8 * half + 4 - kLow, [&](int v) { return (Words)((Shorts)bytes(v) >> 8); });
      } else {
        add_products(4 * half, bytes);
      }
    });
    codes += (kIsInt4 ? 1 : 2) * kWordBytes;
    x.advance(8 * code_size(kProduct));
  }
}

SENNIT_INLINE Words input_sum(const Byte* header) {
  return Words{} + load<uint32_t>(header + offsetof(InputHeader, sum));
}

// Corrects one vector of int8 sums, which took every zero for 128.
template <int kRows, int kVectors>
SENNIT_INLINE void subtract_zeros(const RowCursor<kRows>& x, const Byte* zero_bytes,
                                  Ints (&sums)[kRows][kVectors], int v) {
  const Words excess = (widen_bytes(load<Bytes>(zero_bytes)) - 128) & 0xFFFF;
  unroll<kRows>(SENNIT_UNROLLED(r) { sums[r][v] -= multiply_short_pairs(excess, input_sum(x[r])); });
}

// The float sums live in `out`, which leaves all accumulators to the integer ones.
template <DType kWeights, Product kProduct, int kRows>
void multiply_rows(const BlockTile& tile) {
  constexpr int kVectors = vectors_per_pass(kRows, kPanel);
  constexpr int kCodeBytes = kBlockInputs * kPanel / (kWeights == DType::kInt4 ? 2 : 1);
  const Matrix& matrix = tile.matrix;
  const bool wide = matrix.wide;
  const int64_t block_bytes = matrix.block_bytes(), ahead_step = ceil_div(block_bytes, tile.slowdown);
  const int zeros_offset = matrix.zeros_offset();
  const Byte *ahead = tile.panel + tile.ahead, *fetched = ahead;
  float* out = tile.out;
  for (int i = 0; i < kRows * kPanel; i += kLanes) store(out + i, Vec{});

  RowCursor<kRows> x(tile.x, tile.x_stride);
  const Byte* const end = tile.panel + matrix.panel_bytes();
  for (const Byte* block = tile.panel; block != end; block += block_bytes, x.advance(input_bytes(kProduct))) {
    for (ahead += ahead_step; fetched < ahead; fetched += kCacheLine) __builtin_prefetch(fetched, 0, 2);
#pragma GCC unroll 1
    for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Ints sums[kRows][kVectors];
      asm volatile("" : "+r"(out));  // or GCC moves the float sums into registers, and spills others
      const Byte* zero_bytes = block + zeros_offset + column;
      sum_block<kWeights, kProduct>(x, block + 4 * column, zero_bytes, sums);
      unroll<kVectors>(SENNIT_UNROLLED(v) {
        if (kWeights == DType::kInt8 && wide) subtract_zeros(x, zero_bytes + v * kLanes, sums, v);
        const int first = column + v * kLanes;
        const Byte* scale_bytes = block + kCodeBytes;
        const Vec scales =
            wide ? load(scale_bytes + 4 * first) : widen_f16(load<Halves>(scale_bytes + 2 * first));
        const Words zeros =
            kProduct == Product::kNibbles ? widen_bytes(load<Bytes>(zero_bytes + v * kLanes)) : Words{};
        unroll<kRows>(SENNIT_UNROLLED(r) {
          Ints sum = sums[r][v];
          if constexpr (kProduct == Product::kNibbles) {
            sum = multiply_short_pairs((Words)sum, Words{} + 0x00080008) -
                  multiply_short_pairs(zeros, input_sum(x[r]));
          }

          float* total = out + r * kPanel + first;
          store(total,
                fma(to_floats(sum), scales * load<float>(x[r] + offsetof(InputHeader, scale)), load(total)));
        });
      });
    }
  }
}

template <DType kWeights, Product kProduct, int... kIndex>
SENNIT_INLINE void dispatch(int rows, BlockTile tile, std::integer_sequence<int, kIndex...>) {
  static constexpr void (*kTiles[])(const BlockTile&) = {multiply_rows<kWeights, kProduct, kIndex + 1>...};
  for (; rows > 0; rows -= kVectorRows) {
    kTiles[least(rows, kVectorRows) - 1](tile);
    tile.x += kVectorRows * tile.x_stride;
    tile.out += kVectorRows * kPanel;
  }
}

constexpr Product plain_product(DType weights) {
  return weights == DType::kInt4 && kHasBytePairs ? Product::kNibbles : Product::kShorts;
}

// Every CPU with a bf16 dot product has one for bytes too.
constexpr bool kHasByteDot = kHasBf16Dot || kHasTiles;

template <DType kWeights>
SENNIT_INLINE void dispatch(Product product, int rows, const BlockTile& tile) {
  constexpr auto kHeights = std::make_integer_sequence<int, kVectorRows>{};
  if constexpr (kMayHaveByteDot) {
    if (product == Product::kBytes) return dispatch<kWeights, Product::kBytes>(rows, tile, kHeights);
  }
  if constexpr (!kHasByteDot) dispatch<kWeights, plain_product(kWeights)>(rows, tile, kHeights);
}

}  // namespace

BlockProduct::BlockProduct(const Matrix& matrix)
    : matrix_(matrix),
      product_(kHasByteDot || (kMayHaveByteDot && has_byte_dot(sizeof(Vec))) ? Product::kBytes
                                                                             : plain_product(matrix.dtype)) {}

int64_t BlockProduct::row_bytes() const { return matrix_.blocks() * input_bytes(product_); }

void BlockProduct::quantize(const float* x, Byte* row) const {
  constexpr int kVectors = kBlockInputs / kLanes;
  const Product product = product_;
  const float unit = matrix_.dtype == DType::kInt4 ? 0.125f : 1;  // int4 sums count eighths
  for (int first = 0, inputs = matrix_.inputs; first < inputs; first += kBlockInputs) {
    float padded[kBlockInputs];
    const float* source = x + first;
    if (inputs - first < kBlockInputs) {
      std::memset(padded, 0, sizeof padded);
      source = static_cast<float*>(std::memcpy(padded, source, (inputs - first) * sizeof(float)));
    }
    Vec values[kVectors];
    unroll<kVectors>(SENNIT_UNROLLED(v) { values[v] = load(source + v * kLanes); });
    const float scale =
        byte_scale([&](auto take) { unroll<kVectors>(SENNIT_UNROLLED(v) { take(values[v]); }); });
    const float inverse = inverse_scale(scale);
    Byte* codes = row + sizeof(InputHeader);
    Words sums{};
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      const Words code = nearest_integer(values[v] * inverse);
      sums += code;
      if (product == Product::kShorts) {
        constexpr auto kOrder = [](int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2; };
        store(codes + v * sizeof(Halves), __builtin_convertvector(shuffle<kOrder>(code, code), Halves));
      } else {
        store(codes + v * sizeof(Bytes), narrow_bytes(code));
      }
    });
    const int32_t sum = int16_t(sum_lanes(sums));
    store(row,
          InputHeader{scale * unit, sum, sum * ((product == Product::kBytes ? kByteDotOffset : 0) - 128)});
    row += input_bytes(product);
  }
}

void BlockProduct::multiply(const Byte* x, int rows, const Byte* panel, float* out, int64_t ahead,
                            int slowdown) const {
  const BlockTile tile{matrix_, x, row_bytes(), panel, out, ahead, slowdown};
  if (matrix_.dtype == DType::kInt4) return dispatch<DType::kInt4>(product_, rows, tile);
  dispatch<DType::kInt8>(product_, rows, tile);
}

}  // namespace sennit::SENNIT_ISA
