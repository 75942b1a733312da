#include "kernels/block_tile.h"

#include "core/ops.h"

namespace sennit::SENNIT_ISA {
namespace {

// The activations of about this many rows stay in L1 from one panel to the next.
constexpr int kRowsInFirstCache = 16;
// With more rows, arithmetic hides the reading of the weights.
constexpr int kMaxMemoryBoundRows = 32;
// With fewer, writing AMX's planes costs more than they save.
constexpr int kLeastRowsByPlanes = 25;

Codes codes_of(const BlockFormat& format) {
  if (format.has_table) return Codes::kTable;
  return format.bits == 4   ? Codes::kFour
         : format.bits == 5 ? Codes::kFive
         : format.bits == 6 ? Codes::kSix
                            : Codes::kEight;
}

// Half of a group's products meet in 16 bits. They may wrap on the way, but must fit at the end.
bool fits_pairs(const BlockFormat& format, int centre) {
  return most(centre, format.largest - centre) * (format.group / 2) * 127 <= INT16_MAX;
}

Product choose_product(const BlockFormat& format) {
  if (kHasByteDot || (kMayHaveByteDot && has_byte_dot(sizeof(Vec)))) return Product::kBytes;
  return kHasBytePairs && fits_pairs(format, (format.largest + 1) / 2) ? Product::kPairs : Product::kShorts;
}

// Integer totals are exact, so a group whose products don't fit 16 bits can be summed in halves.
int choose_group(const BlockFormat& format, Product product, Scaling scaling) {
  const bool halves =
      scaling == Scaling::kIntegers && product == Product::kPairs && !fits_pairs(format, format.bias);
  return halves ? format.group / 2 : format.group;
}

int choose_centre(const BlockFormat& format, Product product, Scaling scaling) {
  if (product != Product::kPairs) return format.has_zeros ? 128 : format.bias;
  return scaling == Scaling::kIntegers || fits_pairs(format, format.bias) ? format.bias
                                                                          : (format.largest + 1) / 2;
}

SpanKernels find_kernels(Codes codes, int group, Product product) {
  return product == Product::kBytes ? find_dot_kernels(codes, group)
                                    : find_plain_kernels(codes, group, product);
}

SpanKernels find_tall_kernels(int group, Product product) {
  if constexpr (kMayHaveByteMatrices) {
    if (has_byte_matrices()) return find_matrix_kernels(group);
  }
  return find_kernels(Codes::kEight, group, product);
}

// Tiles that hold their totals have cycles to spare, so a few of them each decode the codes. Zeros cost more
// than that.
int choose_packed_rows(const BlockFormat& format, const SpanKernels& packed) {
  if (!packed.ends_spans) return packed.max_rows;
  return format.has_zeros ? 8 : 3 * kHeldRows;
}

Scaling choose_scaling(const BlockFormat& format) {
  if (format.is_flat()) return Scaling::kFlat;
  return kMayScaleInIntegers && format.sub_scale == SubScale::kInteger ? Scaling::kIntegers
                                                                       : Scaling::kFloats;
}

SENNIT_INLINE Vec load_scales(ScaleType type, const Byte* scales, int index) {
  if (type == ScaleType::kFloat16) return widen_f16(load<Halves>(scales + 2 * index));
  if (type == ScaleType::kFloat32) return load(scales + 4 * index);
  const Words exponents = widen_bytes(load<Bytes>(scales + index));
  return (Vec)(exponents > 0 ? (exponents - 1) << 23 : Words{});  // denormals count as zero, as in any step
}

// With `zeros`, a 4-bit code becomes the byte 8 * code - zero + 128.
template <Codes kCodes, bool kZeros = false>
void unpack_levels(const Byte* codes, int blocks, const Byte* table_bytes, const Byte* zeros, Byte* levels) {
  const Words table = kCodes == Codes::kTable ? load_table(table_bytes) : Words{};
  for (int block = 0; block < blocks; ++block) {
    for (int column = 0; column < kPanel; column += kLanes) {
      const Byte* source = codes + block * bits_of(kCodes) * kWordRowBytes + 4 * column;
      Words shift{}, steps[8];
      if (kZeros) shift = (128 - widen_bytes(load<Bytes>(zeros + block * kPanel + column))) * 0x01010101;
      unroll<8>(SENNIT_UNROLLED(step) { steps[step] = load_levels<kCodes, step>(source, table); });
      unroll<8>(SENNIT_UNROLLED(step) {
        store(levels + (block * 8 + step) * kWordRowBytes + 4 * column,
              kZeros ? (steps[step] << 3) + shift : steps[step]);
      });
    }
  }
}

}  // namespace

BlockProduct::BlockProduct(const Matrix& matrix)
    : format_(*matrix.format),
      inputs_(matrix.inputs),
      codes_(codes_of(format_)),
      product_(choose_product(format_)),
      scaling_(choose_scaling(format_)),
      group_(choose_group(format_, product_, scaling_)),
      centre_(choose_centre(format_, product_, scaling_)),
      packed_(find_kernels(codes_, group_, product_)),
      tall_(find_tall_kernels(group_, product_)),
      most_packed_rows_(choose_packed_rows(format_, packed_)) {}

template <int kGroup>
void BlockProduct::quantize_groups(const float* x, int blocks, Byte* record) const {
  constexpr int kVectors = kGroup / kLanes;
  InputHeader& header = *reinterpret_cast<InputHeader*>(record);
  const Product product = product_;
  const bool is_flat = format_.is_flat();
  const int start_factor = this->start_factor();
  const auto scale_of = [&](const float* values, int count) __attribute__((always_inline)) {
    return byte_scale([&](auto take) __attribute__((always_inline)) {
      for (int i = 0; i < count; i += kLanes) take(load(values + i));
    });
  };
  if (!is_flat) header.scales[0] = scale_of(x, blocks * kBlockInputs);
  float inverse = is_flat ? 0 : inverse_scale(header.scales[0]);
  for (int group = 0; group < blocks * kBlockInputs / kGroup; ++group, x += kGroup) {
    if (is_flat) inverse = inverse_scale(header.scales[group % kSpanBlocks] = scale_of(x, kGroup));
    Byte* codes = record + sizeof(InputHeader) + group * kGroup * input_code_size(product);
    Words sums{};
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      const Words code = nearest_integer(load(x + v * kLanes) * inverse);
      sums += code;
      if (product == Product::kShorts) {
        constexpr auto kOrder = [](int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2; };
        store(codes + v * sizeof(Halves), __builtin_convertvector(shuffle<kOrder>(code, code), Halves));
      } else {
        store(codes + v * sizeof(Bytes), narrow_bytes(code));
      }
    });
    const uint32_t sum = int16_t(sum_lanes(sums));
    header.sum_pairs[group / 2] = group % 2 ? header.sum_pairs[group / 2] | sum << 16 : sum & 0xFFFF;
    header.starts[group] = sum * start_factor;
    if (product == Product::kPairs &&
        start_factor) {  // a word's first two inputs add up apart from its last two
      const uint32_t first_two = sum_lanes((lane_indices() & 2) == 0 ? sums : Words{});
      header.starts[group] = (first_two * start_factor & 0xFFFF) | (sum - first_two) * start_factor << 16;
    }
  }
}

void BlockProduct::quantize(const float* x, const QuantizedRows& target, int64_t row, int64_t span) const {
  const int count = least(inputs_ - span * kSpanInputs, kSpanInputs), blocks = ceil_div(count, kBlockInputs);
  x += span * kSpanInputs;
  float padded[kSpanInputs];
  if (count % kBlockInputs) {
    std::memset(padded, 0, sizeof padded);
    x = static_cast<float*>(std::memcpy(padded, x, count * sizeof(float)));
  }
  Byte* record = this->record(target, row, span);
  format_.group == kBlockInputs ? quantize_groups<32>(x, blocks, record)
                                : quantize_groups<16>(x, blocks, record);
}

void BlockProduct::decode_scales(const Byte* span, const SpanLayout& layout, int blocks, float* scales,
                                 float* span_scales) const {
  const ScaleType type = format_.scale_type;
  const float unit = format_.unit;
  if (format_.is_flat()) {
    for (int i = 0; i < blocks * kPanel; i += kLanes) store(scales + i, load_scales(type, span, i) * unit);
    return;
  }
  const int count = layout.sub_offsets - layout.sub_scales;
  if (scaling_ == Scaling::kIntegers) {
    for (int i = 0; i < kPanel; i += kLanes) store(span_scales + i, load_scales(type, span, i) * unit);
    const bool is_doubled = product_ == Product::kPairs;  // for both halves of a word
    const Byte* sub_scales = span + layout.sub_scales;
    const int halvings = group_ < format_.group;
    for (int group = 0; group < count / kPanel << halvings; ++group) {
      const Byte* row = sub_scales + (group >> halvings) * kPanel;
      unroll<kPanel / kLanes>(SENNIT_UNROLLED(v) {
        const Words sub_scale = (Words)widen_signed_bytes(load<Bytes>(row + v * kLanes));
        store(scales + group * kPanel + v * kLanes,
              is_doubled ? (sub_scale & 0xFFFF) | sub_scale << 16 : sub_scale);
      });
    }
    return;
  }
  const bool is_float8 = format_.sub_scale == SubScale::kFloat8;
  for (int column = 0; column < kPanel; column += kLanes) {
    const Vec scale = load_scales(type, span, column) * unit;
    const Byte* sub_scales = span + layout.sub_scales;
    for (int i = column; i < count && !is_float8; i += kPanel) {
      store(scales + i, to_floats(widen_signed_bytes(load<Bytes>(sub_scales + i))) * scale);
    }
    for (int i = column; i < count && is_float8; i += kPanel) {
      const Ints bits = (Ints)widen_bytes(load<Bytes>(sub_scales + i));
      const Vec normal = (Vec)((bits << 20) + ((127 - 7) << 23));
      store(scales + i, (bits < 8 ? to_floats(bits) * 0x1p-9f : normal) * scale);
    }
  }
}

// Without `zeros`, every output has the format's bias.
void BlockProduct::decode_zeros(const Byte* zeros, int blocks, uint32_t* corrections) const {
  for (int i = 0; i < blocks * kPanel; i += kLanes) {
    const Words zero = zeros ? widen_bytes(load<Bytes>(zeros + i)) : Words{} + uint32_t(format_.bias);
    store(corrections + i, ((uint32_t(centre_ << format_.shift) - zero) & 0xFFFF) << i / kPanel % 2 * 16);
  }
}

void BlockProduct::unpack(const Byte* span, const SpanLayout& layout, int blocks, Byte* levels) const {
  const bool folds_zeros = format_.has_zeros && product_ != Product::kPairs;
  const auto run = folds_zeros               ? unpack_levels<Codes::kFour, true>
                   : codes_ == Codes::kFour  ? unpack_levels<Codes::kFour>
                   : codes_ == Codes::kTable ? unpack_levels<Codes::kTable>
                   : codes_ == Codes::kFive  ? unpack_levels<Codes::kFive>
                                             : unpack_levels<Codes::kSix>;
  run(span + layout.codes, blocks, format_.table, span + layout.zeros, levels);
}

void BlockProduct::add_flat_offsets(const SpanTile& tile, int rows, const Byte* offsets) const {
  for (int row = 0; row < rows; ++row) {
    const InputHeader& header = *reinterpret_cast<const InputHeader*>(tile.x + row * input_bytes(product_));
    Vec totals[kPanel / kLanes];
    unroll<kPanel / kLanes>(SENNIT_UNROLLED(v) { totals[v] = load(tile.out + row * kPanel + v * kLanes); });
    for (int block = 0; block < tile.num_blocks; ++block) {
      const Vec sum = splat(header.scales[block] * int16_t(header.sum_pairs[block / 2] >> block % 2 * 16));
      unroll<kPanel / kLanes>(SENNIT_UNROLLED(v) {
        totals[v] =
            fma(load_scales(ScaleType::kFloat16, offsets, block * kPanel + v * kLanes), sum, totals[v]);
      });
    }
    unroll<kPanel / kLanes>(SENNIT_UNROLLED(v) { store(tile.out + row * kPanel + v * kLanes, totals[v]); });
  }
}

void BlockProduct::decode_offsets(const Byte* span, const SpanLayout& layout, uint32_t* sub_offsets,
                                  float* offsets) const {
  for (int column = 0; column < kPanel; column += kLanes) {
    store(offsets + column, -load_scales(ScaleType::kFloat16, span + layout.offsets, column));
    for (int row = 0; row < kSpanInputs / format_.group / 4; ++row) {
      const Words words = load<Words>(span + layout.sub_offsets + row * kWordRowBytes + 4 * column);
      store(sub_offsets + 2 * row * kPanel + column, words & 0x00FF00FF);
      store(sub_offsets + (2 * row + 1) * kPanel + column, words >> 8 & 0x00FF00FF);
    }
  }
}

// For a tile that doesn't end its span: adds its sums to `out`, and clears them.
template <int kPairs>
void BlockProduct::finish_span(const SpanTile& tile, int rows, float* out) const {
  constexpr int kVectors = kPairs > 4 ? 1 : 2;  // whose pairs and scales fit 16 registers
  const int stride = input_bytes(product_);
  const bool in_integers = kMayScaleInIntegers && scaling_ == Scaling::kIntegers;
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    Words pairs[kVectors][kPairs + 1];
    Vec scales[kVectors], offsets[kVectors];
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      const int column = first + v * kLanes;
      unroll<kPairs>(
          SENNIT_UNROLLED(pair) { pairs[v][pair] = load<Words>(tile.sub_offsets + pair * kPanel + column); });
      scales[v] = in_integers ? load(tile.span_scales + column) : Vec{};
      offsets[v] = kPairs ? load(tile.offsets + column) : Vec{};
    });
    const Byte* x = tile.x;
    float *sums = tile.out + first, *totals = out + first;
    for (int row = 0; row < rows; ++row, x += stride, sums += kPanel, totals += kPanel) {
      const InputHeader& header = *reinterpret_cast<const InputHeader*>(x);
      unroll<kVectors>(SENNIT_UNROLLED(v) {
        Vec sum = load(sums + v * kLanes);
        if (in_integers) sum = to_floats((Ints)sum) * scales[v];
        end_span<kPairs>(header, pairs[v], offsets[v], sum, totals + v * kLanes);
        store(sums + v * kLanes, Vec{});
      });
    }
  }
}

void BlockProduct::multiply(const QuantizedRows& x, int first_row, int rows, const Byte* panel,
                            float* out) const {
  alignas(kCacheLine) Byte levels[kSpanInputs * kPanel];
  alignas(kCacheLine) float scales[kMaxSpanGroups * kPanel], span_sums[kVectorRows * kPanel];
  alignas(kCacheLine) float offsets[kPanel], span_scales[kPanel];
  alignas(kCacheLine) uint32_t corrections[kSpanBlocks * kPanel], sub_offsets[kMaxSpanGroups / 2 * kPanel];
  const BlockFormat& format = format_;
  const bool by_planes = kHasTiles && scaling_ == Scaling::kIntegers && rows >= kLeastRowsByPlanes;
  const bool is_tall = rows > most_packed_rows_, unpacks = codes_ != Codes::kEight && is_tall && !by_planes;
  const bool has_sub_offsets = format.has_offsets && !format.is_flat();
  const bool is_corrected =
      format.has_zeros ? !unpacks || product_ == Product::kPairs : centre_ != format.bias;
  const SpanKernels& kernels = is_tall ? tall_ : packed_;
  const int num_tiles = ceil_div(rows, by_planes ? kRegisterRows : kernels.max_rows),
            height = rows / num_tiles, num_taller = rows % num_tiles;
  const int stride = input_bytes(product_), num_blocks = ceil_div(inputs_, kBlockInputs);
  for (int i = 0; i < rows * kPanel; i += kLanes) store(out + i, Vec{});
  const bool adds_to_out = format.is_flat() || kernels.ends_spans;
  for (int i = 0; !adds_to_out && i < (height + (num_taller > 0)) * kPanel; i += kLanes)
    store(span_sums + i, Vec{});
  if (is_corrected && !format.has_zeros) decode_zeros(nullptr, kSpanBlocks, corrections);

  SpanLayout layout = format.span(kSpanBlocks);
  SpanTile tile{.num_blocks = kSpanBlocks,
                .table = format.table,
                .scales = scales,
                .span_scales = span_scales,
                .scaling = scaling_,
                .has_starts = start_factor() != 0,
                .corrections = is_corrected ? corrections : nullptr,
                .shift = is_corrected ? format.shift : 0,
                .sub_offsets = has_sub_offsets ? sub_offsets : nullptr,
                .offsets = offsets,
                .ahead_bytes = int(ceil_div(layout.bytes, kSpanBlocks * num_tiles)),
                .interleaves = rows <= kMaxMemoryBoundRows && interleaves_pages(),
                .fetches_rows = rows > kRowsInFirstCache};
  // Several tiles share the fetching, and all that they fetch must arrive before the first of them needs it.
  const int64_t distance = codes_ahead(tile.interleaves) + (num_tiles == 1 && !unpacks ? 0 : layout.bytes);
  const Byte *span = panel, *inputs = x.data + int64_t{first_row} * stride;
  for (int block = 0; block < num_blocks;
       block += kSpanBlocks, span += layout.bytes, inputs += x.rows * stride) {
    if (num_blocks - block < kSpanBlocks) layout = format.span(tile.num_blocks = num_blocks - block);
    decode_scales(span, layout, tile.num_blocks, scales, span_scales);
    if (is_corrected && format.has_zeros) decode_zeros(span + layout.zeros, tile.num_blocks, corrections);
    if (has_sub_offsets) decode_offsets(span, layout, sub_offsets, offsets);
    if (unpacks) unpack(span, layout, tile.num_blocks, levels);
    tile.codes = unpacks ? levels : span + layout.codes;
    tile.ahead = span + distance;
    if constexpr (kHasTiles) {
      if (by_planes) {
        tile.x = inputs;
        tile.out = out;
        multiply_span_by_planes(format, codes_, tile, rows);
        continue;
      }
    }
    for (int index = 0, row = 0; index < num_tiles; ++index) {
      const int count = height + (index < num_taller);
      tile.x = inputs + row * stride;
      tile.out = adds_to_out ? out + row * kPanel : span_sums;
      kernels.by_height[count - 1](tile);
      if (adds_to_out) {
        if (format.is_flat() && format.has_offsets) add_flat_offsets(tile, count, span + layout.offsets);
      } else if (!format.has_offsets) {
        finish_span<0>(tile, count, out + row * kPanel);
      } else if (format.group == kBlockInputs) {
        finish_span<4>(tile, count, out + row * kPanel);
      } else {
        finish_span<8>(tile, count, out + row * kPanel);
      }
      tile.ahead += tile.num_blocks * tile.ahead_bytes;
      row += count;
    }
  }
}

}  // namespace sennit::SENNIT_ISA
