#include "formats/stored.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/require.h"

namespace sennit {
namespace {

template <class T>
T get(const Byte* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
void put(Byte* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

float from_half(uint32_t bits) {
  const uint32_t size = bits & 0x7FFF, normal = (size << 13) + ((127 - 15) << 23);
  const float value =
      size < 0x400 ? size * 0x1p-24f : std::bit_cast<float>(normal | (size >= 0x7C00 ? 0x7F800000 : 0));
  return bits & 0x8000 ? -value : value;
}

uint16_t to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;
  if (size >= 0x47800000) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
  // The spacing of floats next to 0.5 is that of fp16's denormals, so the addition does the rounding.
  if (size < 0x38800000) return sign | (std::bit_cast<uint32_t>(std::fabs(value) + 0.5f) - 0x3F000000);
  return sign | (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
}

float scale_value(const BlockFormat& format, uint32_t bits) {
  if (format.scale_type == ScaleType::kFloat16) return from_half(bits);
  return format.scale_type == ScaleType::kFloat32 ? std::bit_cast<float>(bits)
                                                  : std::ldexp(1.0f, int(bits) - 128);
}

float sub_scale_value(const BlockFormat& format, Byte bits) {
  if (format.sub_scale == SubScale::kInteger) return int8_t(bits);
  return from_half(bits << 7) * 256;  // e4m3 is the top of an fp16 whose exponent is 8 less
}

int blocks_in_span(int64_t inputs, int64_t first) {
  return ceil_div(least(inputs - first, kSpanInputs), kBlockInputs);
}

void read_own(const BlockFormat& format, const StoredRows& rows, int64_t row, int64_t first, int blocks,
              Span& span) {
  const Byte* codes = rows.codes.row(row) + first * format.bits / 8;
  if (format.bits == 8) std::memcpy(span.codes, codes, blocks * kBlockInputs);
  for (int i = 0; format.bits == 4 && i < blocks * kBlockInputs / 2; ++i) {
    span.codes[2 * i] = codes[i] & 15;
    span.codes[2 * i + 1] = codes[i] >> 4;
  }
  for (int block = 0; block < blocks; ++block) {
    const float scale = rows.scales.row<float>(row)[first / kBlockInputs + block];
    span.scales[block] =
        format.scale_type == ScaleType::kFloat32 ? std::bit_cast<uint32_t>(scale) : to_half(scale);
    span.zeros[block] = rows.zeros.row(row)[first / kBlockInputs + block] & (format.bits == 4 ? 127 : 255);
  }
}

void read_stored(const StoredType& type, const StoredRows& rows, int64_t row, int64_t first, int blocks,
                 Span& span) {
  if (!type.read_block) return read_own(type.format, rows, row, first, blocks, span);
  if (type.format.sub_scale == SubScale::kFloat8)
    span.scales[0] = std::bit_cast<uint32_t>(rows.scales ? *rows.scales.row<float>(row) : 1.0f);
  const Byte* block = rows.codes.row(row) + first / type.block_inputs * type.block_bytes;
  for (int input = 0; input < blocks * kBlockInputs; input += type.block_inputs, block += type.block_bytes) {
    type.read_block(block, input, span);
  }
}

// The bit that a group's sub-offset starts at, within its word.
int sub_offset_shift(int group) { return group % 2 * 16 + group / 2 % 2 * 8; }

// Rows are packed four at a time, so that a word of each makes one store.
constexpr int kRowsAtOnce = 4;
using FourWords = uint32_t __attribute__((vector_size(4 * kRowsAtOnce)));

// Puts word i of row j at steps[i][j], for four words from byte `first` of the codes on.
inline void gather_steps(const Span* spans, int first, FourWords* steps) {
  const auto row = [&](int index) { return get<FourWords>(spans[index].codes + first); };
  for (int half = 0; half < 2; ++half) {
    const auto pair = [&](FourWords a, FourWords b) {
      return half ? FourWords{a[2], b[2], a[3], b[3]} : FourWords{a[0], b[0], a[1], b[1]};
    };
    const FourWords a = pair(row(0), row(1)), b = pair(row(2), row(3));
    steps[2 * half] = FourWords{a[0], a[1], b[0], b[1]};
    steps[2 * half + 1] = FourWords{a[2], a[3], b[2], b[3]};
  }
}

// Of the first `count` of kRowsAtOnce spans.
template <int kBits>
void write_codes(const Span* spans, int count, int blocks, Byte* words) {
  for (int block = 0; block < blocks; ++block, words += kBits * kWordRowBytes) {
    FourWords steps[8], rows[kBits] = {};
    gather_steps(spans, block * kBlockInputs, steps);
    gather_steps(spans, block * kBlockInputs + sizeof(FourWords), steps + 4);
#pragma GCC unroll 8
    for (int step = 0; step < 8; ++step) {
      const FourWords word = steps[step];
      if constexpr (kBits == 8) rows[step] = word;
      if constexpr (kBits < 8) rows[step / 2] |= (kBits == 4 ? word : word & 0x0F0F0F0F) << step % 2 * 4;
      if constexpr (kBits == 5) rows[4] |= (word >> 4 & 0x01010101) << step;
      if constexpr (kBits == 6) rows[4 + step / 4] |= (word >> 4 & 0x03030303) << step % 4 * 2;
    }
#pragma GCC unroll 8
    for (int row = 0; row < kBits; ++row) {
      const FourWords value = rows[row];
      if (count == kRowsAtOnce) {
        put(words + row * kWordRowBytes, value);
      } else {
        std::memcpy(words + row * kWordRowBytes, &value, 4 * count);
      }
    }
  }
}

void read_codes(int bits, const Byte* words, int blocks, Byte* codes) {
  for (int block = 0; block < blocks; ++block, codes += kBlockInputs, words += bits * kWordRowBytes) {
    const auto row = [&](int index) { return get<uint32_t>(words + index * kWordRowBytes); };
    for (int step = 0; step < 8; ++step) {
      uint32_t word = bits == 8 ? row(step) : row(step / 2) >> step % 2 * 4 & 0x0F0F0F0F;
      if (bits == 5) word |= (row(4) >> step & 0x01010101) << 4;
      if (bits == 6) word |= (row(4 + step / 4) >> step % 4 * 2 & 0x03030303) << 4;
      put(codes + 4 * step, word);
    }
  }
}

// All of a span but its codes.
void write_scales(const BlockFormat& format, const SpanLayout& layout, const Span& span, int blocks,
                  Byte* packed, int column) {
  for (int row = 0; row < (format.is_flat() ? blocks : 1); ++row) {
    const int index = row * kPanel + column;
    if (format.scale_size() == 4) put<uint32_t>(packed + 4 * index, span.scales[row]);
    if (format.scale_size() == 2) put<uint16_t>(packed + 2 * index, span.scales[row]);
    if (format.scale_size() == 1) packed[index] = span.scales[row];
    if (format.has_offsets) put(packed + layout.offsets + 2 * index, span.offsets[row]);
    if (format.has_zeros) packed[layout.zeros + index] = span.zeros[row];
  }
  const int groups = (layout.sub_offsets - layout.sub_scales) / kPanel;
  for (int group = 0; group < groups; ++group)
    packed[layout.sub_scales + group * kPanel + column] = span.sub_scales[group];
  for (int group = 0; format.has_offsets && group < groups; group += 4) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= uint32_t{span.sub_offsets[group + i]} << sub_offset_shift(i);
    put(packed + layout.sub_offsets + group * kPanel + 4 * column, word);
  }
}

void read_packed(const BlockFormat& format, const Byte* packed, int blocks, int column, Span& span) {
  const SpanLayout layout = format.span(blocks);
  for (int row = 0; row < (format.is_flat() ? blocks : 1); ++row) {
    const int index = row * kPanel + column;
    span.scales[row] = format.scale_size() == 4   ? get<uint32_t>(packed + 4 * index)
                       : format.scale_size() == 2 ? get<uint16_t>(packed + 2 * index)
                                                  : packed[index];
    if (format.has_offsets) span.offsets[row] = get<uint16_t>(packed + layout.offsets + 2 * index);
    if (format.has_zeros) span.zeros[row] = packed[layout.zeros + index];
  }
  for (int group = 0; group < (layout.sub_offsets - layout.sub_scales) / kPanel; ++group) {
    span.sub_scales[group] = packed[layout.sub_scales + group * kPanel + column];
    if (!format.has_offsets) continue;
    const Byte* word = packed + layout.sub_offsets + group / 4 * kWordRowBytes + 4 * column;
    span.sub_offsets[group] = get<uint32_t>(word) >> sub_offset_shift(group);
  }
  read_codes(format.bits, packed + layout.codes + 4 * column, blocks, span.codes);
}

void expand(const BlockFormat& format, const Span& span, int inputs, float* out) {
  for (int first = 0, group = 0; first < inputs; first += format.group, ++group) {
    const int row = format.is_flat() ? group : 0;
    float scale = scale_value(format, span.scales[row]) * format.unit;
    float offset = format.has_offsets ? from_half(span.offsets[row]) : 0;
    if (!format.is_flat()) {
      scale *= sub_scale_value(format, span.sub_scales[group]);
      if (format.has_offsets) offset *= -span.sub_offsets[group];
    }
    const int zero = format.has_zeros ? span.zeros[row] : format.bias;
    for (int i = first; i < least(first + format.group, inputs); ++i) {
      const int level = format.has_table ? format.table[span.codes[i]] : span.codes[i];
      out[i] = scale * ((level << format.shift) - zero) + offset;
    }
  }
}

constexpr StoredType own(std::string_view name, int bits, bool wide) {
  const BlockFormat format{.bits = bits,
                           .bias = bits == 8 ? 128 : 0,
                           .largest = (1 << bits) - 1,
                           .scale_type = wide ? ScaleType::kFloat32 : ScaleType::kFloat16,
                           .unit = bits == 8 ? 1 : 0.125f,
                           .has_zeros = wide || bits == 4,
                           .shift = bits == 8 ? 0 : 3};
  return {name, kBlockInputs, kBlockInputs * bits / 8, nullptr, format};
}

}  // namespace

const StoredType& find_type(DType dtype, bool wide, std::string_view ggml_type) {
  if (dtype == DType::kGgml) {
    const auto found = std::ranges::find(ggml_types(), ggml_type, &StoredType::name);
    require(found != ggml_types().end(), "there is no block type '", ggml_type, "'");
    return *found;
  }
  static constexpr StoredType kTypes[2][2] = {{own("int8", 8, false), own("int8", 8, true)},
                                              {own("int4", 4, false), own("int4", 4, true)}};
  require(dtype == DType::kInt8 || dtype == DType::kInt4, "blocks are int8 or int4");
  return kTypes[dtype == DType::kInt4][wide];
}

void check_rows(const StoredType& type, const StoredRows& rows, int64_t inputs) {
  const auto has_shape = [&](const Tensor& tensor, DType dtype, int64_t columns) {
    return tensor && tensor.dtype == dtype && tensor.rows >= rows.codes.rows && tensor.columns == columns;
  };
  const int64_t blocks = ceil_div(inputs, type.block_inputs);
  require(has_shape(rows.codes, DType::kBytes, blocks * type.block_bytes), "codes must be bytes, ",
          blocks * type.block_bytes, " a row");
  if (type.read_block) {
    require(inputs % type.block_inputs == 0, "a row of ", type.name, " has a multiple of ", type.block_inputs,
            " inputs");
    require(!rows.zeros && (!rows.scales || (type.format.sub_scale == SubScale::kFloat8 &&
                                             has_shape(rows.scales, DType::kFloat32, 1))),
            "only NVFP4 takes scales beside its blocks, as one float32 a row");
  } else {
    require(has_shape(rows.scales, DType::kFloat32, blocks), "scales must be float32, ", blocks, " a row");
    require(has_shape(rows.zeros, DType::kBytes, blocks), "zeros must be bytes, ", blocks, " a row");
  }
}

void pack_rows(const Matrix& matrix, const StoredRows& rows, int64_t first_row, int count, Byte* panel,
               int first_column) {
  const BlockFormat format = *matrix.format;
  const auto write = format.bits == 4   ? write_codes<4>
                     : format.bits == 5 ? write_codes<5>
                     : format.bits == 6 ? write_codes<6>
                                        : write_codes<8>;
  const int span_bytes = kSpanInputs / matrix.stored->block_inputs * matrix.stored->block_bytes;
  Span spans[kRowsAtOnce]{};
  // A span at a time for all the rows, so that what is written stays in the first-level cache.
  for (int64_t first = 0; first < matrix.inputs; first += kSpanInputs) {
    const int blocks = blocks_in_span(matrix.inputs, first);
    const SpanLayout layout = format.span(blocks);
    const int share = ceil_div(layout.bytes, count);
    for (int i = 0; i < count; ++i) {
      // Each row fetches its next span, and a share of where they all go.
      prefetch(rows.codes.row(first_row + i) + (first / kSpanInputs + 1) * span_bytes, span_bytes);
      prefetch(panel + layout.bytes + i * share, share);
      const int place = i % kRowsAtOnce;
      read_stored(*matrix.stored, rows, first_row + i, first, blocks, spans[place]);
      write_scales(format, layout, spans[place], blocks, panel, first_column + i);
      if (place + 1 == kRowsAtOnce || i + 1 == count)
        write(spans, place + 1, blocks, panel + layout.codes + 4 * (first_column + i - place));
    }
    panel += layout.bytes;
  }
}

void expand_row(const StoredType& type, const StoredRows& rows, int64_t row, int64_t inputs, float* out) {
  Span span{};
  for (int64_t first = 0; first < inputs; first += kSpanInputs) {
    read_stored(type, rows, row, first, blocks_in_span(inputs, first), span);
    expand(type.format, span, least(inputs - first, kSpanInputs), out + first);
  }
}

void expand_column(const Matrix& matrix, const Byte* panel, int column, float* out) {
  const BlockFormat& format = *matrix.format;
  Span span{};
  for (int64_t first = 0; first < matrix.inputs;
       first += kSpanInputs, panel += format.span(kSpanBlocks).bytes) {
    read_packed(format, panel, blocks_in_span(matrix.inputs, first), column, span);
    expand(format, span, least(matrix.inputs - first, kSpanInputs), out + first);
  }
}

}  // namespace sennit
