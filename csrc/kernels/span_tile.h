// The innermost integer product: a few rows of 8-bit activations times one span of a quantized panel.
//
// A group's integer sum is exact, whichever instructions make it and whether or not its codes were unpacked
// first. Groups are scaled and added in ascending order. So results don't depend on the batch or on VNNI.
#pragma once

#include <bit>

#include "core/block_format.h"
#include "kernels/stream.h"
#include "kernels/tile.h"

namespace sennit::SENNIT_ISA {

// How a tile multiplies: four bytes at once, pairs of small bytes into 16-bit sums, or pairs of 16 bits.
// kMatrices reads what kBytes reads, and takes several rows with one instruction.
enum class Product { kBytes, kPairs, kShorts, kMatrices };
enum class Codes { kFour, kTable, kFive, kSix, kEight };
// What multiplies a group's sums: the weights' scale and the activations', the weights' alone, or only an
// integer sub-scale, so that a whole span adds up in integers.
enum class Scaling { kFlat, kFloats, kIntegers };

// With AVX-512, Intel's cores multiply 32-bit integers at half the rate of floats. But AMX needs it.
inline constexpr bool kMayScaleInIntegers = kLanes < 16 || kHasTiles;
// With AVX-512 and VNNI a tile's totals stay in registers: 12 sums + 12 totals + 2 weights + 1 broadcast.
// That is a third faster on Zen 5 than 12 rows whose totals are in memory. Such a tile also ends a two-level
// span itself.
constexpr bool holds_totals(Product product) { return kLanes == 16 && product == Product::kBytes; }
inline constexpr int kHeldRows = 6;

// Precedes one row's codes for a span. They are bytes, or for kShorts 16 bits in the order 0 2 1 3.
struct InputHeader {
  float scales[kSpanBlocks];               // for a two-level format, only the first
  uint32_t sum_pairs[kMaxSpanGroups / 2];  // each group's sum of codes in 16 bits, the even group's below
  uint32_t starts[kMaxSpanGroups];  // what a group's integer sums start from, to cancel the levels' centre
};
static_assert(sizeof(InputHeader) + 2 * kSpanInputs == kInputSpanBytes);

constexpr int input_code_size(Product product) { return product == Product::kShorts ? 2 : 1; }
constexpr int input_bytes(Product product) {
  return sizeof(InputHeader) + kSpanInputs * input_code_size(product);
}

struct SpanTile {
  const Byte* x;  // a span for each row
  const Byte* codes;
  int num_blocks;
  const Byte* table;
  const float* scales;       // [groups][kPanel]. With kIntegers, they and `out` hold integers.
  const float* span_scales;  // [kPanel], with kIntegers
  Scaling scaling;
  bool has_starts;  // that aren't all zero
  // Optional, [groups][kPanel]: sum = (sum << shift) + correction * the activations' sum. An odd group's
  // corrections are in the upper half of their words.
  const uint32_t* corrections;
  int shift;
  // Optional, for two levels: [groups / 2][kPanel] pairs of sub-offsets, and [kPanel] factors for their
  // products.
  const uint32_t* sub_offsets;
  const float* offsets;
  float* out;  // [rows][kPanel], which it adds to
  const Byte* ahead;
  int ahead_bytes;    // to prefetch with each block
  bool interleaves;   // those requests
  bool fetches_rows;  // those of the next tile, which follow its own
};
using SpanKernel = void (*)(const SpanTile&);

constexpr int bits_of(Codes codes) {
  return codes == Codes::kEight ? 8 : codes == Codes::kSix ? 6 : codes == Codes::kFive ? 5 : 4;
}

template <int kBits>
SENNIT_INLINE Words shift_left(Words words) {
  if constexpr (kBits < 0)
    return words >> -kBits;
  else
    return words << kBits;
}

// The levels of step kStep of a block, for one vector of outputs. BlockFormat describes the layout.
template <Codes kCodes, int kStep>
SENNIT_INLINE Words load_levels(const Byte* codes, Words table) {
  const auto row = [&](int index)
                       __attribute__((always_inline)) { return load<Words>(codes + index * kWordRowBytes); };
  if constexpr (kCodes == Codes::kEight) return row(kStep);
  const Words low = keep_bits<0x0F0F0F0F>(row(kStep / 2) >> kStep % 2 * 4);
  if constexpr (kCodes == Codes::kFive) return low | keep_bits<0x10101010>(shift_left<4 - kStep>(row(4)));
  if constexpr (kCodes == Codes::kSix)
    return low | keep_bits<0x30303030>(shift_left<4 - kStep % 4 * 2>(row(4 + kStep / 4)));
  if constexpr (kCodes == Codes::kTable) return look_up(table, low);
  return low;
}

// One group's integer sums for kVectors vectors of outputs. `x` points at the first row's codes for the
// block. kPairs sets the sums, and the others add to them.
template <Codes kCodes, Product kProduct, int kFirstStep, int kSteps, int kRows, int kVectors>
SENNIT_INLINE void sum_group(const Byte* x, const Byte* codes, Words table, Ints (&sums)[kRows][kVectors]) {
  const auto add_products = [&](int offset, auto load_weights) __attribute__((always_inline)) {
    const bool is_first = offset == 4 * kFirstStep;
    Words w[kVectors];
    asm volatile("" : "+r"(codes), "+r"(x));  // reload the words: GCC would keep them, and spill
    unroll<kVectors>(SENNIT_UNROLLED(v) { w[v] = load_weights(v); });
    unroll<kRows>(SENNIT_UNROLLED(r) {
      const Words inputs = Words{} + load<uint32_t>(x + r * input_bytes(kProduct) + offset);
      unroll<kVectors / 2>(SENNIT_UNROLLED(pair) {
        constexpr int v = 2 * pair;
        if constexpr (kProduct == Product::kBytes) {
          sums[r][v] = dot_bytes(w[v], inputs, sums[r][v]);
          sums[r][v + 1] = dot_bytes(w[v + 1], inputs, sums[r][v + 1]);
        } else if constexpr (kProduct == Product::kPairs) {
          is_first ? set_byte_pairs(w + v, inputs, sums[r] + v) : add_byte_pairs(w + v, inputs, sums[r] + v);
        } else {
          add_short_pairs(w + v, inputs, sums[r] + v);
        }
      });
    });
  };
  const auto add_step = [&](int step, auto levels) __attribute__((always_inline)) {
    if constexpr (kProduct == Product::kShorts) {
      constexpr int kLow = std::endian::native == std::endian::little ? 0 : 4;
      add_products(8 * step + kLow, [&](int v) { return keep_bits<0x00FF00FF>(levels(v)); });
      add_products(8 * step + 4 - kLow, [&](int v) { return (Words)((Shorts)levels(v) >> 8); });
    } else {
      add_products(4 * step, levels);
    }
  };
  if constexpr (kCodes == Codes::kEight && !kHasBytePairs) {  // only on x86 does GCC spill at a loop's edge
#pragma GCC unroll 1
    for (int step = kFirstStep; step < kFirstStep + kSteps; ++step) {
      add_step(step, [&](int v) { return load<Words>(codes + step * kWordRowBytes + v * sizeof(Vec)); });
    }
  } else {
    unroll<kSteps>(SENNIT_UNROLLED(index) {
      constexpr int kStep = kFirstStep + index;
      add_step(kStep, [&](int v) __attribute__((always_inline)) {
        return load_levels<kCodes, kStep>(codes + v * sizeof(Vec), table);
      });
    });
  }
}

// The same for kMatrices, on Arm.
template <int kFirstStep, int kSteps, int kRows, int kVectors>
SENNIT_INLINE void sum_group_by_matrices(const Byte* x, const Byte* codes, Ints (&sums)[kRows][kVectors]);

// Unless they are `held`, the totals live in `out`, which leaves all accumulators to the group's sums.
template <Product kProduct, bool kMayBeFlat, int kRows, int kVectors>
SENNIT_INLINE void add_group(const SpanTile& tile, int group, int column, Ints (&sums)[kRows][kVectors],
                             Vec (*held)[kVectors] = nullptr) {
  const auto header = [&](int r) __attribute__((always_inline)) {
    return reinterpret_cast<const InputHeader*>(tile.x + r * input_bytes(kProduct));
  };
  const auto for_sums = [&](auto body) __attribute__((always_inline)) {
    unroll<kRows * kVectors>(SENNIT_UNROLLED(i) { body(i / kVectors, i % kVectors); });
  };
  const int first = group * kPanel + column;
  float* out = tile.out + column;
  asm volatile("" : "+r"(out));  // or GCC moves the totals into registers, and spills others

  if (kProduct == Product::kPairs && tile.has_starts) {
    for_sums([&](int r, int v) __attribute__((always_inline)) {
      sums[r][v] = (Ints)((Shorts)sums[r][v] + (Shorts)(Words{} + header(r)->starts[group]));
    });
  }
  if (kMayScaleInIntegers && tile.scaling == Scaling::kIntegers) {
    return unroll<kVectors>(SENNIT_UNROLLED(v) {
      const Words factors = load<Words>(tile.scales + first + v * kLanes);
      unroll<kRows>(SENNIT_UNROLLED(r) {
        const Words sum = (Words)sums[r][v];
        const Words scaled =
            kProduct == Product::kPairs ? (Words)multiply_short_pairs(sum, factors) : sum * factors;
        float* total = out + r * kPanel + v * kLanes;
        held ? void(held[r][v] = (Vec)(scaled + (Words)held[r][v]))
             : store(total, scaled + load<Words>(total));
      });
    });
  }

  if constexpr (kProduct == Product::kPairs) {
    const Words factors = Words{} + (0x00010001u << tile.shift);
    for_sums([&](int r, int v) __attribute__((always_inline)) {
      sums[r][v] = multiply_short_pairs((Words)sums[r][v], factors);
    });
  }
  if (kMayBeFlat && tile.corrections) {
    const int shift = kProduct == Product::kPairs ? 0 : tile.shift;
    for_sums([&](int r, int v) __attribute__((always_inline)) {
      const Words corrections = load<Words>(tile.corrections + first + v * kLanes);
      sums[r][v] = (Ints)((Words)sums[r][v] << shift) +
                   multiply_short_pairs(corrections, Words{} + header(r)->sum_pairs[group / 2]);
    });
  }
  const auto add_scaled = [&](auto scale_of) __attribute__((always_inline)) {
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      const Vec scales = load(tile.scales + first + v * kLanes);
      unroll<kRows>(SENNIT_UNROLLED(r) {
        float* total = out + r * kPanel + v * kLanes;
        const Vec sum = fma(to_floats(sums[r][v]), scale_of(scales, r), held ? held[r][v] : load(total));
        held ? void(held[r][v] = sum) : store(total, sum);
      });
    });
  };
  if (kMayBeFlat && tile.scaling == Scaling::kFlat) {
    add_scaled([&](Vec scales, int r)
                   __attribute__((always_inline)) { return scales * header(r)->scales[group]; });
  } else {
    add_scaled([&](Vec scales, int) __attribute__((always_inline)) { return scales; });
  }
}

// Ends a two-level span for one vector of one row: takes the offsets from its sum, and adds that to `total`.
template <int kPairs>
SENNIT_INLINE void end_span(const InputHeader& header, const Words* sub_offsets, Vec offsets, Vec sum,
                            float* total) {
  if constexpr (kPairs > 0) {
    Ints products{};
    unroll<kPairs>(SENNIT_UNROLLED(pair) {
      products += multiply_short_pairs(sub_offsets[pair], Words{} + header.sum_pairs[pair]);
    });
    sum = fma(to_floats(products), offsets, sum);
  }
  store(total, fma(sum, splat(header.scales[0]), load(total)));
}

template <int kPairs, int kRows, int kVectors>
SENNIT_INLINE void end_held_span(const SpanTile& tile, const Vec (&held)[kRows][kVectors]) {
  unroll<kVectors>(SENNIT_UNROLLED(v) {
    Words pairs[kPairs + 1];
    unroll<kPairs>(
        SENNIT_UNROLLED(pair) { pairs[pair] = load<Words>(tile.sub_offsets + pair * kPanel + v * kLanes); });
    const Vec offsets = kPairs ? load(tile.offsets + v * kLanes) : Vec{};
    const bool in_integers = kMayScaleInIntegers && tile.scaling == Scaling::kIntegers;
    unroll<kRows>(SENNIT_UNROLLED(r) {
      const auto* header = reinterpret_cast<const InputHeader*>(tile.x + r * input_bytes(Product::kBytes));
      const Vec sum =
          in_integers ? to_floats((Ints)held[r][v]) * load(tile.span_scales + v * kLanes) : held[r][v];
      end_span<kPairs>(*header, pairs, offsets, sum, tile.out + r * kPanel + v * kLanes);
    });
  });
}

// A tile of packed codes that is alone on its panel fetches a whole block: the codes, and two lines of
// scales.
template <Codes kCodes, bool kMayShare = false>
SENNIT_INLINE void prefetch_block(const SpanTile& tile, int block) {
  const Byte* ahead = tile.ahead + block * tile.ahead_bytes;
  if (kIsForZen) return prefetch_once(ahead, tile.ahead_bytes);
  if (kMayInterleave && tile.interleaves) return prefetch_interleaved(ahead, tile.ahead_bytes);
  if constexpr (kCodes == Codes::kEight || kMayShare) {
    for (int offset = 0; offset < tile.ahead_bytes; offset += kCacheLine)
      __builtin_prefetch(ahead + offset, 0, 2);
  } else {
    unroll<bits_of(kCodes) * kWordRowBytes / kCacheLine + 2>(
        SENNIT_UNROLLED(line) { __builtin_prefetch(ahead + line * kCacheLine, 0, 2); });
  }
}

template <Codes kCodes, int kGroup, Product kProduct, int kRows>
void multiply_span(const SpanTile& given) {
  constexpr int kVectors = kProduct == Product::kMatrices ? 2 : vectors_per_pass(kRows, kPanel),
                kGroups = kBlockInputs / kGroup, kSteps = kGroup / 4;
  const SpanTile tile = given;
  const Words table = kCodes == Codes::kTable ? load_table(tile.table) : Words{};
  const Byte* codes = tile.codes;
  constexpr bool kHolds = holds_totals(kProduct);
  const bool is_flat = kGroup == kBlockInputs && tile.scaling == Scaling::kFlat;
  Vec held[kRows][kVectors];
  const auto for_held = [&](auto body) __attribute__((always_inline)) {
    unroll<kHolds * kRows * kVectors>(
        SENNIT_UNROLLED(i) { body(held[i / kVectors][i % kVectors], tile.out + i * kLanes); });
  };
  for_held([&](Vec& total, float* out)
               __attribute__((always_inline)) { total = is_flat ? load(out) : Vec{}; });
  for (int block = 0; block < tile.num_blocks; ++block, codes += bits_of(kCodes) * kWordRowBytes) {
    prefetch_block<kCodes, kHolds && (kRows > 2)>(tile, block);
    if (kCodes == Codes::kEight && kRows > 4 && tile.fetches_rows) {
      constexpr int kBytes = kRows * input_bytes(kProduct);
      unroll<ceil_div(kBytes / kSpanBlocks, kCacheLine)>(SENNIT_UNROLLED(line) {
        __builtin_prefetch(tile.x + kBytes + block * (kBytes / kSpanBlocks) + line * kCacheLine);
      });
    }
    const Byte* x = tile.x + sizeof(InputHeader) + block * kBlockInputs * input_code_size(kProduct);
#pragma GCC unroll 1
    for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      unroll<kGroups>(SENNIT_UNROLLED(part) {
        const int group = block * kGroups + part;
        Ints sums[kRows][kVectors];
        unroll<kRows>(SENNIT_UNROLLED(r) {
          const Byte* starts = tile.x + r * input_bytes(kProduct) + offsetof(InputHeader, starts);
          const Ints start = Ints{} + load<int32_t>(starts + 4 * group);
          unroll<kVectors>(SENNIT_UNROLLED(v) { sums[r][v] = start; });
        });
        if constexpr (kProduct == Product::kMatrices) {
          sum_group_by_matrices<part * kSteps, kSteps>(x, codes + 4 * column, sums);
        } else {
          sum_group<kCodes, kProduct, part * kSteps, kSteps>(x, codes + 4 * column, table, sums);
        }
        add_group<kProduct, kGroup == kBlockInputs>(tile, group, column, sums, kHolds ? held : nullptr);
      });
    }
  }
  if constexpr (kHolds) {
    static_assert(kRows <= kHeldRows && kVectors * kLanes == kPanel);
    if (is_flat)
      return for_held([](Vec total, float* out) __attribute__((always_inline)) { store(out, total); });
    tile.sub_offsets ? end_held_span<kSpanInputs / kGroup / 2>(tile, held) : end_held_span<0>(tile, held);
  }
}

// A kernel for each height from 1 to `max_rows`. With none, the codes must be unpacked to bytes first.
struct SpanKernels {
  const SpanKernel* by_height = nullptr;
  int max_rows = 0;
  bool ends_spans = false;
};

template <Codes kCodes, int kGroup, Product kProduct, int kMaxRows>
SpanKernels span_kernels() {
  return []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    static constexpr SpanKernel kKernels[] = {multiply_span<kCodes, kGroup, kProduct, kIndex + 1>...};
    return SpanKernels{kKernels, kMaxRows, holds_totals(kProduct)};
  }(std::make_integer_sequence<int, kMaxRows>{});
}

// Every CPU with a bf16 dot product has one for bytes too.
inline constexpr bool kHasByteDot = kHasBf16Dot || kHasTiles;

// One for CPUs with a dot product of bytes, and one for those without. Each has a file, to compile in
// parallel.
SpanKernels find_dot_kernels(Codes codes, int group);
SpanKernels find_plain_kernels(Codes codes, int group, Product product);

// For unpacked codes and many rows, with Arm's i8mm.
inline constexpr bool kMayHaveByteMatrices = SENNIT_MATRICES;
SpanKernels find_matrix_kernels(int group);

// On AMX, with kIntegers: ends a span of packed codes for any number of rows, as kRegisterRows at a time.
void multiply_span_by_planes(const BlockFormat& format, Codes codes, const SpanTile& tile, int rows);

}  // namespace sennit::SENNIT_ISA
