#include "kernels/pages.h"

#include "kernels/kernels.h"
#include "kernels/panel.h"

namespace sennit::SENNIT_ISA {
namespace {

// Codes are stored plus 128.
struct QuantizedPage {
  float *key_scales, *value_scales;
  Byte *keys, *values;

  QuantizedPage(Byte* data, const PageLayout& layout)
      : key_scales(reinterpret_cast<float*>(data)),
        value_scales(key_scales + kPageTokens),
        keys(reinterpret_cast<Byte*>(value_scales + kPageTokens)),
        values(keys + layout.key_depth * kPageTokens) {}
};

// Writes `padded` codes, `stride` bytes apart, and returns their scale.
float quantize_row(const Rows& rows, int index, int padded, Byte* codes, int stride) {
  const Byte* row = rows.data + index * rows.stride;
  const float scale = byte_scale([&](auto take) {
    for_vectors(
        rows.width, SENNIT_VECTOR(channel, count) { take(load_as(row, rows.dtype, channel, count)); });
  });
  for_vectors(
      rows.width, SENNIT_VECTOR(channel, count) {
        const Words code =
            nearest_integer(load_as(row, rows.dtype, channel, count) * inverse_scale(scale)) + 128;
        for (int i = 0; i < count; ++i) codes[(channel + i) * stride] = code[i];
      });
  for (int channel = rows.width; channel < padded; ++channel) codes[channel * stride] = 128;
  return scale;
}

void write_quantized(const Rows& keys, const Rows& values, const PageLayout& layout, Byte* data, int token) {
  const QuantizedPage page(data, layout);
  const int width = layout.value_width();
  for (int i = 0; i < keys.count; ++i, ++token) {
    page.key_scales[token] = quantize_row(keys, i, layout.key_depth, page.keys + token, kPageTokens);
    if (!layout.latent)
      page.value_scales[token] = quantize_row(values, i, width, page.values + token * width, 1);
  }
}

void write_floats(const Rows& keys, const Rows& values, const PageLayout& layout, Byte* data, int token) {
  const Panel panel{data, layout.dtype, kPanel};
  write_columns(keys, panel, token);
  // A page may be reused, and its padding takes part in the products.
  for (int depth = layout.key_dim; depth < layout.key_depth; ++depth) {
    for (int column = 0; column < kPanel; column += kLanes) panel.set(depth, column, Vec{});
  }
  if (!layout.latent) write_values(values, data + layout.key_bytes(), layout, token);
}

// Fills `depth` rows of a panel with codes that lie `stride` bytes apart, times scale(row, column).
template <class Scale>
SENNIT_INLINE void expand_panel(const Byte* codes, int stride, int depth, const Panel& panel, Scale scale) {
  for (int row = 0; row < depth; row += 2) {
    for (int column = 0; column < panel.width; column += kLanes) {
      const auto value = [&](int row) {
        return to_floats((Ints)widen_bytes(load<Bytes>(codes + row * stride + column)) - 128) *
               scale(row, column);
      };
      row + 1 < depth ? panel.set_two(row, column, value(row), value(row + 1))
                      : panel.set(row, column, value(row));
    }
  }
}

template <DType kDType>
void expand(const QuantizedPage page, PageLayout layout, Byte* data) {
  layout.dtype = kDType;
  expand_panel(page.keys, kPageTokens, layout.key_depth, {data, kDType, kPanel},
               [&](int, int column) { return load(page.key_scales + column); });
  for (int channel = 0; !layout.latent && channel < layout.value_width(); channel += kPanel) {
    expand_panel(page.values + channel, layout.value_width(), kPageTokens,
                 value_panel(data + layout.key_bytes(), layout, channel),
                 [&](int token, int) { return splat(page.value_scales[token]); });
  }
}

Rows bound_rows(const Tensor& buffer, int heads, int head, int first, int count) {
  return {buffer.row(head * (buffer.rows / heads) + first), buffer.dtype, buffer.stride, count,
          int(buffer.columns)};
}

Rows step_rows(const Tensor& x, int head, int width, int first, int count) {
  return {x.row(first) + int64_t{head} * width * size_of(x.dtype), x.dtype, x.stride, count, width};
}

void copy_rows(const Rows& source, const Rows& target) {
  for (int i = 0; i < source.count; ++i) {
    for_vectors(
        source.width, SENNIT_VECTOR(channel, count) {
          store_as(const_cast<Byte*>(target.data) + i * target.stride, target.dtype, channel,
                   load_as(source.data + i * source.stride, source.dtype, channel, count), count);
        });
  }
}

}  // namespace

PageView read_page(const Attention& op, const Sequence& sequence, int head, int page, Scratch& scratch) {
  const PageLayout& layout = op.layout;
  const bool is_staged = !op.pages || layout.quantized;
  Byte* keys = is_staged ? scratch.take<Byte>(layout.key_bytes() + layout.value_bytes())
                         : page_data(op, sequence, head, page);
  const int first = page * kPageTokens,
            count = least(kPageTokens, sequence.start + sequence.num_rows - first);
  if (op.keys) {
    const int row = sequence.first_row + first;
    // Whatever the scratch memory held might be NaN, which would send every row down the slow path.
    if (count < kPageTokens) std::memset(keys, 0, layout.head_bytes());
    write_floats(step_rows(op.keys, head, layout.key_dim, row, count),
                 step_rows(op.values, head, layout.value_dim, row, count), layout, keys, 0);
  } else if (!op.pages) {
    const Binding& binding = sequence.bindings[op.track];
    write_floats(bound_rows(binding.keys, layout.heads, head, first, count),
                 bound_rows(binding.values, layout.heads, head, first, count), layout, keys, 0);
  } else if (layout.quantized) {
    const auto expand_as =
        layout.dtype == DType::kBFloat16 ? expand<DType::kBFloat16> : expand<DType::kFloat32>;
    expand_as({page_data(op, sequence, head, page), layout}, layout, keys);
  }
  Byte* values =
      layout.latent && !is_staged ? scratch.take<Byte>(layout.value_bytes()) : keys + layout.key_bytes();
  if (layout.latent) transpose_keys({keys, layout.dtype, kPanel}, values, layout);
  return {keys, values};
}

void run(const WriteCache& op, const Step& step, Team& team) {
  const PageLayout& layout = op.layout;
  constexpr int kScatterFloats = 32;  // a lone key writes to another line for each channel or two
  team.split(int64_t{step.num_rows} * layout.heads, kScatterFloats * layout.key_dim, [&](int64_t item) {
    const int row = item / layout.heads, head = item % layout.heads;
    const Sequence& sequence = step.sequences[step.row_sequences[row]];
    const int position = step.positions[row], token = position % kPageTokens;
    // Neighbouring tokens share words, so the first row in a page writes the others too.
    if (row != sequence.first_row && token != 0) return;
    const int count = least(kPageTokens - token, sequence.first_row + sequence.num_rows - row);
    const Rows keys = step_rows(op.keys, head, layout.key_dim, row, count);
    const Rows values = layout.latent ? Rows{} : step_rows(op.values, head, layout.value_dim, row, count);
    if (op.pages) {
      Byte* data = page_data(op, sequence, head, position / kPageTokens);
      (layout.quantized ? write_quantized : write_floats)(keys, values, layout, data, token);
    } else {
      const Binding& binding = sequence.bindings[op.track];
      copy_rows(keys, bound_rows(binding.keys, layout.heads, head, position, count));
      copy_rows(values, bound_rows(binding.values, layout.heads, head, position, count));
    }
  });
}

}  // namespace sennit::SENNIT_ISA
