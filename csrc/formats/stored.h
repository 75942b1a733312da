// Quantized rows as files store them, and moving them into and out of panels. None of this depends on the
// instruction set, so it is compiled once.
#pragma once

#include <span>
#include <string_view>

#include "core/matrix.h"

namespace sennit {

// Up to kSpanInputs weights of one output, with BlockFormat's meanings and a byte for each code.
struct Span {
  Byte codes[kSpanInputs];
  uint32_t scales[kSpanBlocks];  // the bits of the format's ScaleType
  uint16_t offsets[kSpanBlocks];
  Byte zeros[kSpanBlocks];
  Byte sub_scales[kMaxSpanGroups];
  Byte sub_offsets[kMaxSpanGroups];
};

// Fills the part of `span` that starts at input `first`, from one stored block.
using ReadBlock = void (*)(const Byte* block, int first, Span& span);

struct StoredType {
  std::string_view name;
  int block_inputs;
  int block_bytes;
  ReadBlock read_block;  // null for Sennit's own types, which come as three arrays
  BlockFormat format;
};

std::span<const StoredType> ggml_types();
// `wide` gives int4 and int8 fp32 scales, and int8 zeros. `ggml_type` is the name that goes with kGgml.
const StoredType& find_type(DType dtype, bool wide, std::string_view ggml_type);

// A type of GGUF's has its blocks in `codes`, and NVFP4 may have a float32 scale for each row.
struct StoredRows {
  Tensor codes;
  Tensor scales;
  Tensor zeros;
};

void check_rows(const StoredType& type, const StoredRows& rows, int64_t inputs);

// Writes `count` rows, from `first_row` on, into the columns of a panel from `first_column` on.
void pack_rows(const Matrix& matrix, const StoredRows& rows, int64_t first_row, int count, Byte* panel,
               int first_column);

// Each writes one output's weights as floats.
void expand_row(const StoredType& type, const StoredRows& rows, int64_t row, int64_t inputs, float* out);
void expand_column(const Matrix& matrix, const Byte* panel, int column, float* out);

}  // namespace sennit
