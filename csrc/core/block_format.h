// How a quantized matrix holds its weights. Every stored type is repacked into one of these, without loss.
#pragma once

#include "core/types.h"

namespace sennit {

// Inputs that may share a scale, in the weights and in the activations: eight blocks, as in GGUF's K types.
inline constexpr int kSpanInputs = 256;
inline constexpr int kSpanBlocks = kSpanInputs / kBlockInputs;
inline constexpr int kMaxSpanGroups = 2 * kSpanBlocks;
// Room for a span of quantized activations with its scales and sums, in any kernel's form.
inline constexpr int kInputSpanBytes = 2 * kCacheLine + 2 * kSpanInputs;
// AMX reads this many rows of them at a time, even past the last.
inline constexpr int kRegisterRows = 16;
// Four inputs of each of a panel's outputs.
inline constexpr int kWordRowBytes = 4 * kPanel;

enum class ScaleType : uint8_t { kFloat16, kFloat32, kPowerOfTwo };  // the last is 2^(byte - 128)
enum class SubScale : uint8_t { kNone, kInteger, kFloat8 };          // int8, or unsigned e4m3

// Where the parts of a span lie, in bytes from its start, which has the scales. Each part is [row][kPanel].
struct SpanLayout {
  int offsets;      // fp16, as many rows as the scales
  int zeros;        // a byte for each block
  int sub_scales;   // a byte for each group
  int sub_offsets;  // a word for each four groups, with those of groups 0, 2, 1 and 3 from its lowest byte up
  int codes;
  int bytes;
};

// A code stands for a level: itself, or its entry in `table`. There are two kinds of format.
//
// Flat, with a scale for each block:
//   weight = unit * scale * (level - bias) + offset,  or with zeros  unit * scale * ((level << shift) - zero)
// Two-level, with a scale for each span and a sub-scale for each group:
//   weight = unit * scale * sub_scale * (level - bias) - offset * sub_offset
//
// A panel is a run of spans, of which the last may have fewer blocks. A block's codes are rows of words,
// [row][kPanel][4 bytes], and a word has four neighbouring inputs: call those a step. With 8 bits, step s is
// row s. Otherwise its low four bits are the low or high halves of row s / 2. The fifth bits of step s are
// bit s of row 4, and the fifth and sixth are bits 2 * (s % 4) and up of row 4 + s / 4.
struct BlockFormat {
  int bits = 4;
  int group = kBlockInputs;  // or half of that
  int bias = 0;
  int largest = 15;  // level
  ScaleType scale_type = ScaleType::kFloat16;
  SubScale sub_scale = SubScale::kNone;
  float unit = 1;  // a power of two
  bool has_offsets = false;
  bool has_zeros = false;
  int shift = 0;
  bool has_table = false;
  Byte table[16] = {};

  SENNIT_INLINE constexpr bool is_flat() const { return sub_scale == SubScale::kNone; }
  SENNIT_INLINE constexpr int block_code_bytes() const { return bits * kWordRowBytes; }
  SENNIT_INLINE constexpr int scale_size() const {
    return scale_type == ScaleType::kFloat32 ? 4 : scale_type == ScaleType::kFloat16 ? 2 : 1;
  }

  SENNIT_INLINE constexpr SpanLayout span(int blocks) const {
    const int scales = is_flat() ? blocks : 1, groups = is_flat() ? 0 : blocks * kBlockInputs / group;
    SpanLayout layout{};
    layout.offsets = scales * scale_size() * kPanel;
    layout.zeros = layout.offsets + (has_offsets ? scales * 2 * kPanel : 0);
    layout.sub_scales = layout.zeros + (has_zeros ? blocks * kPanel : 0);
    layout.sub_offsets = layout.sub_scales + groups * kPanel;
    layout.codes = layout.sub_offsets + (has_offsets ? round_up(groups, 4) * kPanel : 0);
    layout.bytes = layout.codes + blocks * block_code_bytes();
    return layout;
  }

  SENNIT_INLINE constexpr int64_t panel_bytes(int64_t blocks) const {
    const int rest = blocks % kSpanBlocks;
    return blocks / kSpanBlocks * span(kSpanBlocks).bytes + (rest ? span(rest).bytes : 0);
  }
};

}  // namespace sennit
