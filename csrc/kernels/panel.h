// Moving rows into and out of the packed layout that tiles read: [depth][width], with bf16 depths paired.
#pragma once

#include "simd/vector.h"

namespace sennit::SENNIT_ISA {

struct Panel {
  Byte* data;
  DType dtype;
  int width;  // kPanel or kHalfPanel

  // Reads or writes kLanes columns at one depth.
  SENNIT_INLINE Vec get(int64_t depth, int column) const {
    if (dtype != DType::kBFloat16) return load_as(data, dtype, depth * width + column);
    const Words pairs = load<Words>(pair(depth, column));
    return (Vec)(depth & 1 ? pairs & 0xFFFF0000 : pairs << 16);
  }

  SENNIT_INLINE void set(int64_t depth, int column, Vec values) const {
    if (dtype != DType::kBFloat16) return store_as(data, dtype, depth * width + column, values);
    const Words old = load<Words>(pair(depth, column)), rounded = widen(narrow_bf16(values));
    store(pair(depth, column), depth & 1 ? (old & 0xFFFF) | rounded << 16 : (old & 0xFFFF0000) | rounded);
  }

  // Writes an even depth and the next one.
  SENNIT_INLINE void set_two(int64_t depth, int column, Vec even, Vec odd) const {
    if (dtype == DType::kBFloat16) {
      store(pair(depth, column), widen(narrow_bf16(even)) | widen(narrow_bf16(odd)) << 16);
    } else {
      set(depth, column, even);
      set(depth + 1, column, odd);
    }
  }

  SENNIT_INLINE Byte* pair(int64_t depth, int column) const {
    return data + ((depth >> 1) * width + column) * 4;
  }
};

// A view of rows that need not be contiguous.
struct Rows {
  const Byte* data;
  DType dtype;
  int64_t stride;
  int count;
  int width;
};

// Row i becomes column first_column + i of the panel. This is how weights and keys are stored.
void write_columns(const Rows& rows, const Panel& panel, int first_column);

// Reads one column as `width` floats.
void read_column(const Panel& panel, int column, int width, float* out);

// The panel that holds `channel` of a page's values, whose depth is the token.
SENNIT_INLINE Panel value_panel(Byte* values, const PageLayout& layout, int channel) {
  const int first = channel / kPanel * kPanel;
  return {values + first * kPageTokens * size_of(layout.dtype), layout.dtype,
          int(least(kPanel, layout.value_width() - first))};
}

// Row i becomes token first_token + i of a page's values.
void write_values(const Rows& rows, Byte* values, const PageLayout& layout, int first_token);

// Fills a page's values with the first channels of its keys.
void transpose_keys(const Panel& keys, Byte* values, const PageLayout& layout);

}  // namespace sennit::SENNIT_ISA
