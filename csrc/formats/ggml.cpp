// GGUF's block types. Each is a struct that says how large a block is, which format holds it, and how to read
// it. Files are little-endian.
#include <algorithm>
#include <bit>
#include <cstring>
#include <initializer_list>

#include "formats/ggml_grids.h"
#include "formats/stored.h"

namespace sennit {
namespace {

uint32_t u16(const Byte* bytes) { return bytes[0] | bytes[1] << 8; }
uint32_t u32(const Byte* bytes) { return u16(bytes) | u16(bytes + 2) << 16; }

// codes[i] = bits `shift` and up of bytes[i]. The two never overlap, so this becomes vector code.
template <int kCount, int kWidth>
void take_bits(const Byte* __restrict bytes, int shift, Byte* __restrict codes) {
  for (int i = 0; i < kCount; ++i) codes[i] = bytes[i] >> shift & ((1 << kWidth) - 1);
}

// The same, as further bits of the codes from bit `place` up.
template <int kCount, int kWidth>
void add_bits(const Byte* __restrict bytes, int shift, int place, Byte* __restrict codes) {
  for (int i = 0; i < kCount; ++i) codes[i] |= (bytes[i] >> shift & ((1 << kWidth) - 1)) << place;
}

// The low halves of kCount bytes, and then their high halves.
template <int kCount>
void take_halves(const Byte* bytes, Byte* codes) {
  take_bits<kCount, 4>(bytes, 0, codes);
  take_bits<kCount, 4>(bytes, 4, codes + kCount);
}

// Two bits for each of a span's inputs: a byte serves inputs that lie 32 apart.
void take_quarters(const Byte* bytes, Byte* codes) {
  for (int block = 0; block < 8; ++block)
    take_bits<32, 2>(bytes + block / 4 * 32, block % 4 * 2, codes + 32 * block);
}

void add_fifth_bits(uint32_t bits, Byte* codes) {
  for (int i = 0; i < 32; ++i) codes[i] |= (bits & uint32_t{1} << i) ? 16 : 0;
}

// For a flat format: the scale of `count` blocks from input `first` on.
void set_scales(const Byte* half, int first, int count, Span& span) {
  std::fill_n(span.scales + first / kBlockInputs, count, u16(half));
}

constexpr BlockFormat with_table(BlockFormat format, std::initializer_list<int> values) {
  format.has_table = true;
  format.bias = -std::min(values);
  format.largest = std::max(values) + format.bias;
  std::transform(values.begin(), values.end(), format.table, [&](int value) { return value + format.bias; });
  return format;
}

// Codes 0 to 7 are these magnitudes, and 8 to 15 their negatives.
constexpr BlockFormat with_signs(BlockFormat format, const int (&size)[8]) {
  return with_table(format, {size[0], size[1], size[2], size[3], size[4], size[5], size[6], size[7], -size[0],
                             -size[1], -size[2], -size[3], -size[4], -size[5], -size[6], -size[7]});
}

constexpr BlockFormat with_iq4_table(BlockFormat format) {
  return with_table(format, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
}

constexpr BlockFormat two_level(int group, float unit = 1) {
  return {.group = group, .sub_scale = SubScale::kInteger, .unit = unit};
}

template <int kBlockInputCount, int kBlockByteCount>
struct Block {
  static constexpr int kInputs = kBlockInputCount, kBytes = kBlockByteCount;
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, maybe an offset, maybe the fifth bits, and the low four.
template <int kBits, bool kOffset>
struct Legacy : Block<32, 2 + 2 * kOffset + 4 * kBits> {
  static constexpr BlockFormat kFormat{.bits = kBits,
                                       .bias = kOffset ? 0 : 1 << (kBits - 1),
                                       .largest = (1 << kBits) - 1,
                                       .has_offsets = kOffset};
  static void read(const Byte* block, int first, Span& span) {
    set_scales(block, first, 1, span);
    if (kOffset) span.offsets[first / kBlockInputs] = u16(block + 2);
    const Byte* codes = block + 2 + 2 * kOffset;
    take_halves<16>(codes + 4 * (kBits - 4), span.codes + first);
    if (kBits == 5) add_fifth_bits(u32(codes), span.codes + first);
  }
};

struct Q8_0 : Block<32, 34> {
  static constexpr BlockFormat kFormat{.bits = 8, .bias = 128, .largest = 255};
  static void read(const Byte* __restrict block, int first, Span& span) {
    set_scales(block, first, 1, span);
    for (int i = 0; i < 32; ++i) span.codes[first + i] = block[2 + i] ^ 128;
  }
};

struct IQ4_NL : Legacy<4, false> {
  static constexpr BlockFormat kFormat = with_iq4_table({});
};

struct MXFP4 : Block<32, 17> {
  static constexpr BlockFormat kFormat =
      with_signs({.scale_type = ScaleType::kPowerOfTwo}, {0, 1, 2, 3, 4, 6, 8, 12});
  static void read(const Byte* block, int first, Span& span) {
    span.scales[first / kBlockInputs] = block[0];
    take_halves<16>(block + 1, span.codes + first);
  }
};

struct NVFP4 : Block<64, 36> {
  static constexpr BlockFormat kFormat = with_signs(
      {.group = 16, .scale_type = ScaleType::kFloat32, .sub_scale = SubScale::kFloat8, .unit = 0.5f},
      {0, 1, 2, 3, 4, 6, 8, 12});
  static void read(const Byte* block, int first, Span& span) {
    for (int group = 0; group < 4; ++group) {
      span.sub_scales[first / 16 + group] =
          block[group] == 0x7F ? 0 : block[group] & 0x7F;  // NaN counts as 0
      take_halves<8>(block + 4 + 8 * group, span.codes + first + 16 * group);
    }
  }
};

struct Q1_0 : Block<128, 18> {
  static constexpr BlockFormat kFormat{.bias = 1, .largest = 2};
  static void read(const Byte* block, int first, Span& span) {
    set_scales(block, first, 4, span);
    for (int i = 0; i < 128; ++i) span.codes[first + i] = (block[2 + i / 8] >> i % 8 & 1) * 2;
  }
};

struct Q2_0 : Block<64, 18> {
  static constexpr BlockFormat kFormat{.bias = 1, .largest = 3};
  static void read(const Byte* block, int first, Span& span) {
    set_scales(block, first, 2, span);
    for (int i = 0; i < 64; ++i) span.codes[first + i] = block[2 + i / 4] >> i % 4 * 2 & 3;
  }
};

// The ternary types have one scale for a span, so their sub-scales are all 1.
void set_lone_scale(const Byte* half, Span& span) {
  span.scales[0] = u16(half);
  std::memset(span.sub_scales, 1, kSpanBlocks);
}

struct TQ2_0 : Block<256, 66> {
  static constexpr BlockFormat kFormat{.bias = 1, .largest = 3, .sub_scale = SubScale::kInteger};
  static void read(const Byte* block, int, Span& span) {
    set_lone_scale(block + 64, span);
    take_quarters(block, span.codes);
  }
};

// A byte is a fraction of 256, and its leading digits in base 3 are the codes.
struct TQ1_0 : Block<256, 54> {
  static constexpr BlockFormat kFormat = TQ2_0::kFormat;
  static void read(const Byte* block, int, Span& span) {
    set_lone_scale(block + 52, span);
    Byte* code = span.codes;
    for (const auto& [count, digits] : {std::pair{32, 5}, {16, 5}, {4, 4}}) {
      for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3) {
        for (int i = 0; i < count; ++i) *code++ = Byte(block[i] * power) * 3 >> 8;
      }
      block += count;
    }
  }
};

struct Q2_K : Block<256, 84> {
  static constexpr BlockFormat kFormat =
      with_table({.group = 16, .sub_scale = SubScale::kInteger, .has_offsets = true}, {0, 1, 2, 3});
  static void read(const Byte* block, int, Span& span) {
    take_bits<16, 4>(block, 0, span.sub_scales);
    take_bits<16, 4>(block, 4, span.sub_offsets);
    take_quarters(block + 16, span.codes);
    span.scales[0] = u16(block + 80);
    span.offsets[0] = u16(block + 82);
  }
};

struct Q3_K : Block<256, 110> {
  static constexpr BlockFormat kFormat = with_table(two_level(16), {-4, -3, -2, -1, 0, 1, 2, 3});
  static void read(const Byte* block, int, Span& span) {
    take_quarters(block + 32, span.codes);
    for (int i = 0; i < 8; ++i) add_bits<32, 1>(block, i, 2, span.codes + 32 * i);
    take_halves<8>(block + 96, span.sub_scales);
    for (int i = 0; i < 4; ++i) add_bits<4, 2>(block + 104, 2 * i, 4, span.sub_scales + 4 * i);
    for (Byte& sub_scale : span.sub_scales) sub_scale -= 32;
    span.scales[0] = u16(block + 108);
  }
};

// Q4_K and Q5_K.
template <int kBits>
struct WithOffsets : Block<256, 16 + 32 * kBits> {
  static constexpr BlockFormat kFormat{
      .bits = kBits, .largest = (1 << kBits) - 1, .sub_scale = SubScale::kInteger, .has_offsets = true};
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    span.offsets[0] = u16(block + 2);
    // Six bits each. The first four have a byte to themselves, whose top two bits belong to the last four.
    for (int i = 0; i < 4; ++i) {
      const int scale = block[4 + i], offset = block[8 + i], rest = block[12 + i];
      span.sub_scales[i] = scale & 63;
      span.sub_offsets[i] = offset & 63;
      span.sub_scales[4 + i] = (rest & 15) | scale >> 6 << 4;
      span.sub_offsets[4 + i] = rest >> 4 | offset >> 6 << 4;
    }
    for (int i = 0; i < 4; ++i) take_halves<32>(block + 16 + 32 * (kBits - 4) + 32 * i, span.codes + 64 * i);
#pragma GCC unroll 8
    for (int i = 0; i < 8 * (kBits - 4); ++i) add_bits<32, 1>(block + 16, i, 4, span.codes + 32 * i);
  }
};

struct Q6_K : Block<256, 210> {
  static constexpr BlockFormat kFormat{
      .bits = 6, .group = 16, .bias = 32, .largest = 63, .sub_scale = SubScale::kInteger};
  static void read(const Byte* block, int, Span& span) {
    for (int i = 0; i < 2; ++i) take_halves<64>(block + 64 * i, span.codes + 128 * i);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) add_bits<32, 2>(block + 128 + i / 4 * 32, i % 4 * 2, 4, span.codes + 32 * i);
    std::memcpy(span.sub_scales, block + 192, 16);
    span.scales[0] = u16(block + 208);
  }
};

struct IQ4_XS : Block<256, 136> {
  static constexpr BlockFormat kFormat = with_iq4_table(two_level(32));
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    for (int i = 0; i < 8; ++i) {
      span.sub_scales[i] = ((block[4 + i / 2] >> i % 2 * 4 & 15) | (u16(block + 2) >> 2 * i & 3) << 4) - 32;
      take_halves<16>(block + 8 + 16 * i, span.codes + 32 * i);
    }
  }
};

// The rest store indices into grids of magnitudes. A code is a magnitude's number, plus 8 if it is negative.
template <int kCount>
void take_point(uint32_t point, uint32_t signs, Byte* codes) {
  constexpr int kWidth = 16 / kCount;
  for (int i = 0; i < kCount; ++i)
    codes[i] = (point >> kWidth * i & ((1 << kWidth) - 1)) | (signs >> i & 1) << 3;
}

// Seven stored signs, and an eighth that makes the number of negative ones even.
uint32_t with_parity(uint32_t signs) { return (signs & 127) | (std::popcount(signs & 127) & 1) << 7; }

Byte odd(uint32_t sub_scale) { return 2 * sub_scale + 1; }

void take_odd_halves(const Byte* bytes, int count, Span& span) {
  for (int i = 0; i < count; ++i) span.sub_scales[i] = odd(bytes[i / 2] >> i % 2 * 4 & 15);
}

constexpr BlockFormat iq2_format(int group) { return with_signs(two_level(group, 0.125f), {8, 25, 43}); }

struct IQ2_XXS : Block<256, 66> {
  static constexpr BlockFormat kFormat = iq2_format(32);
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    for (int i = 0; i < 32; ++i) {
      const Byte* part = block + 2 + i / 4 * 8;
      take_point<8>(kGridIq2Xxs[part[i % 4]], with_parity(u32(part + 4) >> i % 4 * 7), span.codes + 8 * i);
      span.sub_scales[i / 4] = odd(part[7] >> 4);
    }
  }
};

struct IQ2_XS : Block<256, 74> {
  static constexpr BlockFormat kFormat = iq2_format(16);
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    for (int i = 0; i < 32; ++i) {
      const uint32_t entry = u16(block + 2 + 2 * i);
      take_point<8>(kGridIq2Xs[entry & 511], with_parity(entry >> 9), span.codes + 8 * i);
    }
    take_odd_halves(block + 66, 16, span);
  }
};

struct IQ2_S : Block<256, 82> {
  static constexpr BlockFormat kFormat = iq2_format(16);
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    for (int i = 0; i < 32; ++i) {
      const int index = block[2 + i] | (block[66 + i / 4] >> i % 4 * 2 & 3) << 8;
      take_point<8>(kGridIq2S[index], block[34 + i], span.codes + 8 * i);
    }
    take_odd_halves(block + 74, 16, span);
  }
};

struct IQ3_XXS : Block<256, 98> {
  static constexpr BlockFormat kFormat = with_signs(two_level(32, 0.25f), {4, 12, 20, 28, 36, 44, 52, 62});
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    for (int i = 0; i < 64; ++i) {
      const uint32_t word = u32(block + 66 + i / 8 * 4), signs = with_parity(word >> i / 2 % 4 * 7);
      take_point<4>(kGridIq3Xxs[block[2 + i]], signs >> i % 2 * 4, span.codes + 4 * i);
      span.sub_scales[i / 8] = odd(word >> 28);
    }
  }
};

struct IQ3_S : Block<256, 110> {
  static constexpr BlockFormat kFormat = with_signs(two_level(32), {1, 3, 5, 7, 9, 11, 13, 15});
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    for (int i = 0; i < 64; ++i) {
      const int index = block[2 + i] | (block[66 + i / 8] >> i % 8 & 1) << 8;
      take_point<4>(kGridIq3S[index], block[74 + i / 2] >> i % 2 * 4, span.codes + 4 * i);
    }
    take_odd_halves(block + 106, 8, span);
  }
};

// The grid has -1, 0 and 1, and a bit moves all eight up or down by an eighth. That bit takes the sign's
// place.
constexpr BlockFormat iq1_format(int group) {
  return with_table(two_level(group, 0.125f), {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7});
}

struct IQ1_S : Block<256, 50> {
  static constexpr BlockFormat kFormat = iq1_format(32);
  static void read(const Byte* block, int, Span& span) {
    span.scales[0] = u16(block);
    for (int i = 0; i < 32; ++i) {
      const uint32_t high = u16(block + 34 + i / 4 * 2);
      take_point<8>(kGridIq1[block[2 + i] | (high >> i % 4 * 3 & 7) << 8], high >> 15 ? 255 : 0,
                    span.codes + 8 * i);
      span.sub_scales[i / 4] = odd(high >> 12 & 7);
    }
  }
};

struct IQ1_M : Block<256, 56> {
  static constexpr BlockFormat kFormat = iq1_format(16);
  static void read(const Byte* block, int, Span& span) {
    for (int i = 0; i < 32; ++i) {
      const int high = block[32 + i / 2] >> i % 2 * 4;
      take_point<8>(kGridIq1[block[i] | (high & 7) << 8], high & 8 ? 255 : 0, span.codes + 8 * i);
    }
    span.scales[0] = 0;
    for (int i = 0; i < 4; ++i) {  // each word has four sub-scales, and above them a quarter of the scale
      const uint32_t word = u16(block + 48 + 2 * i);
      for (int j = 0; j < 4; ++j) span.sub_scales[4 * i + j] = odd(word >> 3 * j & 7);
      span.scales[0] |= word >> 12 << 4 * i;
    }
  }
};

template <class Type>
constexpr StoredType describe(std::string_view name) {
  return {name, Type::kInputs, Type::kBytes, Type::read, Type::kFormat};
}

constexpr StoredType kTypes[] = {
    describe<Legacy<4, false>>("Q4_0"),
    describe<Legacy<4, true>>("Q4_1"),
    describe<Legacy<5, false>>("Q5_0"),
    describe<Legacy<5, true>>("Q5_1"),
    describe<Q8_0>("Q8_0"),
    describe<Q1_0>("Q1_0"),
    describe<Q2_0>("Q2_0"),
    describe<Q2_K>("Q2_K"),
    describe<Q3_K>("Q3_K"),
    describe<WithOffsets<4>>("Q4_K"),
    describe<WithOffsets<5>>("Q5_K"),
    describe<Q6_K>("Q6_K"),
    describe<IQ1_S>("IQ1_S"),
    describe<IQ1_M>("IQ1_M"),
    describe<IQ2_XXS>("IQ2_XXS"),
    describe<IQ2_XS>("IQ2_XS"),
    describe<IQ2_S>("IQ2_S"),
    describe<IQ3_XXS>("IQ3_XXS"),
    describe<IQ3_S>("IQ3_S"),
    describe<IQ4_NL>("IQ4_NL"),
    describe<IQ4_XS>("IQ4_XS"),
    describe<TQ1_0>("TQ1_0"),
    describe<TQ2_0>("TQ2_0"),
    describe<MXFP4>("MXFP4"),
    describe<NVFP4>("NVFP4"),
};

}  // namespace

std::span<const StoredType> ggml_types() { return kTypes; }

}  // namespace sennit
