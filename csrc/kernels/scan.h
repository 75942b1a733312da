// What the recurrences share: walking a sequence's chunks over slices of the state that stay in L1.
//
// A head's state is [key_dim][value_dim], and its columns never mix. So a slice of columns can take many
// tokens, one at a time, before the next slice starts, and no cut of the work changes a bit.
#pragma once

#include "kernels/kernels.h"

namespace sennit::SENNIT_ISA {

// The columns of a head that share one preparation of the tokens. Their state, 64 KB as a rule, stays in L2.
inline constexpr int kPartColumns = 128;

struct Part {
  int head;
  int first_column;
  int width;
};

// Tokens [first, end) of the prepared chunk, on one slice. The first reads `from`, the last writes `to`,
// and the state is in `local` between them. All three are [key_dim][slice].
struct Run {
  int first;
  int end;
  int column;  // within the part
  int width;
  const float* from;
  float* local;
  float* to;

  SENNIT_INLINE const float* source(int token) const { return token == first ? from : local; }
  SENNIT_INLINE float* target(int token) const { return token + 1 == end ? to : local; }
};

struct States {
  Tensor sources;
  Tensor slots;
  int track;
  bool packed;
};

// One slice in the slots. A packed slot is [head][slice][key_dim][width], so that decoding reads one stream.
template <int kSlice>
struct StoredSlice {
  const States& states;
  int key_dim;
  int width;
  int64_t offset;
  int64_t stride;

  SENNIT_INLINE float* in(int slot) const { return states.slots.row<float>(slot) + offset; }
  SENNIT_INLINE bool is_whole() const { return stride == kSlice && width == kSlice; }

  SENNIT_INLINE const float* read(int slot, float* local) const {
    const float* source = slot == kNoSlot ? nullptr : states.sources.row<float>(slot) + offset;
    if (source && is_whole()) return source;
    if (!source || width < kSlice) std::memset(local, 0, sizeof(float) * key_dim * kSlice);
    if (source) copy(source, stride, local, kSlice);
    return local;
  }

  SENNIT_INLINE void write(const float* state, int slot) const {
    if (state != in(slot)) copy(state, kSlice, in(slot), stride);
  }

 private:
  SENNIT_INLINE void copy(const float* from, int64_t from_stride, float* to, int64_t to_stride) const {
    for (int i = 0; i < key_dim; ++i, from += from_stride, to += to_stride) {
      for_vectors(
          width, SENNIT_VECTOR(column, count) {
            store_floats(to, column, load_floats(from, column, count), count);
          });
    }
  }
};

// A Rule has kSlice, heads, key_dim and value_dim; prepare(part, first_row, count); and advance(run).
template <class Rule>
SENNIT_INLINE void scan_part(Rule& rule, const States& states, const Step& step, const Sequence& sequence,
                             Part part, float* locals) {
  const StateTable table{sequence.tables[states.track]};
  constexpr int kSlice = Rule::kSlice;
  const int64_t key_dim = rule.key_dim;
  for (const Chunk* chunk = step.chunks + sequence.first_chunk;; ++chunk) {
    rule.prepare(part, sequence.first_row + chunk->offset, chunk->num_rows);
    const int end = chunk->offset + chunk->num_rows;
    for (int column = 0; column < part.width; column += kSlice) {
      const int width = least(kSlice, part.width - column);
      const int64_t offset =
          part.head * key_dim * rule.value_dim + (part.first_column + column) * (states.packed ? key_dim : 1);
      const StoredSlice<kSlice> stored{states, int(key_dim), width, offset,
                                       states.packed ? width : rule.value_dim};
      float* const local = locals + column * key_dim;
      const float* from = chunk->offset ? local : stored.read(table.source(), local);
      int next = table.first_store_after(chunk->offset);
      for (int done = chunk->offset; done < end; from = local) {
        const bool stores = next < table.num_stores() && table.offset(next) <= end;
        const int stop = stores ? table.offset(next) : end;
        float* const to =
            stores && stop == sequence.num_rows && stored.is_whole() ? stored.in(table.slot(next)) : local;
        rule.advance({done - chunk->offset, stop - chunk->offset, column, width, from, local, to});
        for (; next < table.num_stores() && table.offset(next) == stop; ++next)
          stored.write(to, table.slot(next));
        done = stop;
      }
    }
    if (end == sequence.num_rows) return;
  }
}

// Each work item makes its own Rule, from the op and its thread's scratch memory.
template <class Rule, class Op>
SENNIT_INLINE void scan(const Op& op, const States& states, const Step& step, Team& team) {
  Scratch unused = team.scratch();
  const Rule shape(op, unused);
  const int64_t heads = shape.heads, sequences = step.num_sequences;
  int width = kPartColumns;
  while (width > Rule::kSlice && heads * ceil_div(shape.value_dim, width) < team.count()) width /= 2;
  const int64_t parts = ceil_div(shape.value_dim, width);
  team.share(sequences * heads * parts, [&](int64_t item, Scratch scratch) {
    Rule rule(op, scratch);
    float* locals = scratch.take<float>(int64_t{rule.key_dim} * kPartColumns);
    const Sequence& sequence = step.sequences[item / (heads * parts)];
    const int first = item % parts * width;
    const Part part{int(item / parts % heads), first, int(least(width, rule.value_dim - first))};
    scan_part(rule, states, step, sequence, part, locals);
  });
}

}  // namespace sennit::SENNIT_ISA
