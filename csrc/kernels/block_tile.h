// Rows of activations times a quantized panel: quantizing the rows, and walking the panel a span at a time.
#pragma once

#include "core/matrix.h"
#include "core/team.h"
#include "kernels/span_tile.h"

namespace sennit::SENNIT_ISA {

// Quantized activations, as [span][row], so that a tile's rows lie at fixed distances.
struct QuantizedRows {
  Byte* data = nullptr;
  int64_t rows = 0;
};

class BlockProduct {
 public:
  explicit BlockProduct(const Matrix& matrix);

  int64_t num_spans() const { return ceil_div(inputs_, kSpanInputs); }
  int64_t row_bytes() const { return num_spans() * input_bytes(product_); }

  // A flat format's activations have a scale for each block, and a two-level one's for each span.
  void quantize(const float* x, const QuantizedRows& target, int64_t row, int64_t span) const;

  void copy(const QuantizedRows& x, int64_t source, int64_t target, int64_t span) const {
    std::memcpy(record(x, target, span), record(x, source, span), input_bytes(product_));
  }

  // Writes [rows][kPanel] sums, for the rows of x from `first_row` on.
  void multiply(const QuantizedRows& x, int first_row, int rows, const Byte* panel, float* out) const;

 private:
  Byte* record(const QuantizedRows& x, int64_t row, int64_t span) const {
    return x.data + (span * x.rows + row) * input_bytes(product_);
  }
  int start_factor() const { return (product_ == Product::kBytes ? kByteDotOffset : 0) - centre_; }
  template <int kGroup>
  void quantize_groups(const float* x, int blocks, Byte* record) const;
  void decode_scales(const Byte* span, const SpanLayout& layout, int blocks, float* scales,
                     float* span_scales) const;
  void decode_zeros(const Byte* zeros, int blocks, uint32_t* corrections) const;
  void decode_offsets(const Byte* span, const SpanLayout& layout, uint32_t* sub_offsets,
                      float* offsets) const;
  void unpack(const Byte* span, const SpanLayout& layout, int blocks, Byte* levels) const;
  void add_flat_offsets(const SpanTile& tile, int rows, const Byte* offsets) const;
  template <int kPairs>
  void finish_span(const SpanTile& tile, int rows, float* out) const;

  const BlockFormat& format_;
  int inputs_;
  Codes codes_;
  Product product_;
  Scaling scaling_;
  int group_;                  // the inputs that a tile sums before it scales
  int centre_;                 // the level that the integer sums take for zero
  SpanKernels packed_, tall_;  // the latter are for more than `most_packed_rows_`, and read bytes
  int most_packed_rows_;
};

}  // namespace sennit::SENNIT_ISA
