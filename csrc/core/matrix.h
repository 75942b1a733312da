#pragma once

#include "core/block_format.h"

namespace sennit {

struct StoredType;

// Weights packed as [group][panel][depth][kPanel]; bf16 keeps each pair of depths in one 32-bit word, and
// BlockFormat describes a quantized panel. A gated matrix has the gate in the first half of each panel and
// the matching up outputs in the second.
struct Matrix {
  Byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int groups = 1;  // experts or heads
  int outputs = 0;
  int inputs = 0;
  int depth = 0;  // inputs, padded with zeros to the instruction set's multiple
  bool gated = false;
  int64_t panel_bytes = 0;
  const StoredType* stored = nullptr;   // if it is quantized: what it is packed from
  const BlockFormat* format = nullptr;  // and that type's format

  SENNIT_INLINE int panel_outputs() const { return gated ? kHalfPanel : kPanel; }
  SENNIT_INLINE int64_t panels() const { return ceil_div(outputs, panel_outputs()); }
  SENNIT_INLINE int64_t bytes() const { return groups * panels() * panel_bytes; }
  SENNIT_INLINE Byte* panel(int64_t group, int64_t index) const {
    return data + (group * panels() + index) * panel_bytes;
  }
};

}  // namespace sennit
