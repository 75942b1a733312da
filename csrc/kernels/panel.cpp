#include "kernels/panel.h"

namespace sennit::SENNIT_ISA {
namespace {

// The size of a piece, a pair or one element, is a constant so that each copy is a single move.
template <int kPieceBytes>
SENNIT_INLINE void scatter(const void* pieces, int count, Byte* target, int64_t stride) {
  for (int i = 0; i < count; ++i) {
    __builtin_memcpy(target + i * stride, static_cast<const Byte*>(pieces) + i * kPieceBytes, kPieceBytes);
  }
}

void write_one_column(const Byte* row, DType dtype, int width, const Panel& panel, int column) {
  for_vectors(
      width, SENNIT_VECTOR(depth, count) {
        const Vec values = load_as(row, dtype, depth, count);
        if (panel.dtype == DType::kBFloat16) {
          const Halves halves = narrow_bf16(values);
          for (int i = 0; i < count; i += 2) {
            store(panel.pair(depth + i, column), uint32_t{halves[i]} | uint32_t{halves[i + 1]} << 16);
          }
        } else if (panel.dtype == DType::kFloat16) {
          const Halves halves = narrow_f16(values);
          scatter<2>(&halves, count, panel.data + (depth * panel.width + column) * 2, panel.width * 2);
        } else {
          scatter<4>(&values, count, panel.data + (depth * panel.width + column) * 4, panel.width * 4);
        }
      });
}

// Calls body(source, target), with constants for the common pairs, which takes the branches out of its loops.
template <class Body>
SENNIT_INLINE void with_dtypes(DType source, DType target, Body body) {
  using enum DType;
  if (source == kFloat32 && target == kFloat32) return body(kFloat32, kFloat32);
  if (source == kFloat32 && target == kBFloat16) return body(kFloat32, kBFloat16);
  if (source == kBFloat16 && target == kBFloat16) return body(kBFloat16, kBFloat16);
  if (source == kFloat16 && target == kFloat16) return body(kFloat16, kFloat16);
  body(source, target);
}

// Also fetches the same place in the next page's rows.
SENNIT_INLINE Vec load_ahead(const Rows& rows, int row, int64_t column, int count) {
  const Byte* data = rows.data + row * rows.stride;
  __builtin_prefetch(data + kPageTokens * rows.stride + column * size_of(rows.dtype), 0, 2);
  return load_as(data, rows.dtype, column, count);
}

// Turns kLanes rows, from `first` on, into the columns from `column` on.
SENNIT_INLINE void write_whole_vector(const Rows& rows, int first, const Panel& panel, int column) {
  for_vectors(
      rows.width, SENNIT_VECTOR(depth, count) {
        Vec block[kLanes];
        unroll<kLanes>(SENNIT_UNROLLED(i) { block[i] = load_ahead(rows, first + i, depth, count); });
        transpose(block);
        unroll<kLanes / 2>(SENNIT_UNROLLED(pair) {
          constexpr int i = 2 * pair;
          if (i + 1 < count) panel.set_two(depth + i, column, block[i], block[i + 1]);
          if (i + 1 == count) panel.set(depth + i, column, block[i]);
        });
      });
}

}  // namespace

void write_columns(const Rows& rows, const Panel& panel, int first_column) {
  const int whole = rows.count / kLanes * kLanes;
  with_dtypes(rows.dtype, panel.dtype, [&](DType from, DType to) __attribute__((always_inline)) {
    const Rows source{rows.data, from, rows.stride, whole, rows.width};
    const Panel target{panel.data, to, panel.width};
    for (int i = 0; i < whole; i += kLanes) write_whole_vector(source, i, target, first_column + i);
  });
  for (int i = whole; i < rows.count; ++i) {
    write_one_column(rows.data + i * rows.stride, rows.dtype, rows.width, panel, first_column + i);
  }
}

void read_column(const Panel& panel, int column, int width, float* out) {
  const int aligned = column / kLanes * kLanes;
  for (int depth = 0; depth < width; ++depth) {
    if (panel.dtype == DType::kBFloat16) {
      const uint32_t pair = load<uint32_t>(panel.pair(depth, column));
      store(out + depth, depth & 1 ? pair & 0xFFFF0000 : pair << 16);
    } else {
      out[depth] = panel.get(depth, aligned)[column - aligned];
    }
  }
}

void write_values(const Rows& rows, Byte* values, const PageLayout& layout, int first_token) {
  with_dtypes(rows.dtype, layout.dtype, [&](DType from, DType to) __attribute__((always_inline)) {
    const Rows source{rows.data, from, rows.stride, rows.count, rows.width};
    for (int channel = 0; channel < source.width; channel += kPanel) {
      Panel target = value_panel(values, layout, channel);
      target.dtype = to;
      for (int i = 0; i < source.count; ++i) {
        for_vectors(
            least(kPanel, source.width - channel), SENNIT_VECTOR(column, count) {
              target.set(first_token + i, column, load_ahead(source, i, channel + column, count));
            });
      }
    }
  });
}

void transpose_keys(const Panel& keys, Byte* values, const PageLayout& layout) {
  const auto transpose_as = [&](DType dtype) __attribute__((always_inline)) {
    const Panel source{keys.data, dtype, kPanel};
    for_vectors(
        layout.value_dim, SENNIT_VECTOR(channel, count) {
          Panel target = value_panel(values, layout, channel);
          target.dtype = dtype;
          for (int token = 0; token < kPageTokens; token += kLanes) {
            Vec block[kLanes];
            unroll<kLanes>(SENNIT_UNROLLED(i) {
              block[i] = i < count ? source.get(channel / 2 * 2 + i, token) : Vec{};
            });
            transpose(block);
            unroll<kLanes / 2>(SENNIT_UNROLLED(i) {
              target.set_two(token + 2 * i, channel % kPanel, block[2 * i], block[2 * i + 1]);
            });
          }
        });
  };
  // A constant dtype takes the branches out of the common case.
  keys.dtype == DType::kBFloat16 ? transpose_as(DType::kBFloat16) : transpose_as(keys.dtype);
  for (int channel = round_up(layout.value_dim, kLanes); channel < layout.value_width(); channel += kLanes) {
    const Panel target = value_panel(values, layout, channel);
    for (int token = 0; token < kPageTokens; token += 2)
      target.set_two(token, channel % kPanel, Vec{}, Vec{});
  }
}

}  // namespace sennit::SENNIT_ISA
