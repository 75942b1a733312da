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

template <DType kSource>
void write_whole_vector(const Byte* rows, int64_t stride, int width, const Panel& panel, int column) {
  for_vectors(
      width, SENNIT_VECTOR(depth, count) {
        Vec block[kLanes];
        unroll<kLanes>(SENNIT_UNROLLED(i) { block[i] = load_as(rows + i * stride, kSource, depth, count); });
        transpose(block);
        for (int i = 0; i + 1 < count; i += 2) panel.set_two(depth + i, column, block[i], block[i + 1]);
        if (count % 2) panel.set(depth + count - 1, column, block[count - 1]);
      });
}

}  // namespace

void write_columns(const Rows& rows, const Panel& panel, int first_column) {
  const auto write_vector = rows.dtype == DType::kFloat32    ? write_whole_vector<DType::kFloat32>
                            : rows.dtype == DType::kBFloat16 ? write_whole_vector<DType::kBFloat16>
                                                             : write_whole_vector<DType::kFloat16>;
  for (int i = 0; i < rows.count;) {
    const Byte* row = rows.data + i * rows.stride;
    if (i + kLanes <= rows.count) {
      write_vector(row, rows.stride, rows.width, panel, first_column + i);
      i += kLanes;
    } else {
      write_one_column(row, rows.dtype, rows.width, panel, first_column + i++);
    }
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
  for (int i = 0; i < rows.count; ++i) {
    for_vectors(
        rows.width, SENNIT_VECTOR(channel, count) {
          value_panel(values, layout, channel)
              .set(first_token + i, channel % kPanel,
                   load_as(rows.data + i * rows.stride, rows.dtype, channel, count));
        });
  }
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
