// Where attention finds keys and values: in float pages, in int8 pages, in a caller's buffers, or in the
// step's rows.
#pragma once

#include "core/ops.h"
#include "simd/vector.h"

namespace sennit::SENNIT_ISA {

// One head's share of a page, as tiles read it.
struct PageView {
  const Byte* keys;
  const Byte* values;
};

// What isn't stored in that form is staged in `scratch`.
PageView read_page(const Attention& op, const Sequence& sequence, int head, int page, Scratch& scratch);

template <class Op>
SENNIT_INLINE Byte* page_data(const Op& op, const Sequence& sequence, int head, int page) {
  return op.pages.row(sequence.tables[op.track].entries[page]) + head * op.layout.head_bytes();
}

}  // namespace sennit::SENNIT_ISA
