// The half of the contract that runs before each step: every index that a kernel will follow.
#include "runtime/contract.h"
#include "runtime/require.h"

namespace sennit {

void Contract::check(const Step& step) const {
  require(step.num_rows <= max_tokens_, "the step has ", step.num_rows, " tokens; the plan takes ",
          max_tokens_);
  for (int row = 0; row < step.num_rows; ++row) {
    require(step.tokens[row] >= 0 && step.tokens[row] < num_embeddings_, "token id ", step.tokens[row],
            " is outside the vocabulary");
    require(step.positions[row] < num_positions_, "position ", step.positions[row], " has no embedding");
  }
  for (int index = 0; index < step.num_sequences; ++index) {
    require(!needs_whole_sequences_ || step.sequences[index].start == 0, "sequence ", index,
            " starts at position ", step.sequences[index].start, "; bidirectional attention needs all of it");
    check_pages(step.sequences[index], index);
    check_bindings(step.sequences[index], index);
    check_states(step.sequences[index], index);
  }
  require(step.picked.size <= max_picked_, "the step picks ", step.picked.size, " rows; the plan takes ",
          max_picked_);
  for (int index = 0; index < step.picked.size; ++index) {
    const int row = step.picked.entries[index];
    require(row >= 0 && row < pickable_rows_, "the step picks row ", row, " of ", pickable_rows_);
  }
  for (int index = 0; index < step.num_taps; ++index) {
    const Tap& tap = step.taps[index];
    const auto found = tap_pages_.find(tap.point);
    require(found != tap_pages_.end(), "the plan has no tap point ", tap.point);
    for (int page = 0; page < tap.pages.size; ++page) {
      require(tap.pages.entries[page] < found->second, "a tap names page ", tap.pages.entries[page],
              "; the cache has ", found->second);
    }
  }
}

void Contract::check_pages(const Sequence& sequence, int index) const {
  const int end = sequence.start + sequence.num_rows;
  for (const PagedTrack& need : paged_tracks_) {
    require(need.track < sequence.num_tables, "sequence ", index, " has no page table");
    const Table& table = sequence.tables[need.track];
    require(int64_t{table.size} * kPageTokens >= end, "sequence ", index, " has ", end, " tokens but only ",
            table.size, " pages");
    const int first_page = Window{need.sliding, need.chunk}.first_key(sequence.start) / kPageTokens;
    for (int page = first_page; page < ceil_div(end, kPageTokens); ++page) {
      require(table.entries[page] >= 0 && table.entries[page] < need.num_pages, "sequence ", index,
              " names page ", table.entries[page], "; the cache has ", need.num_pages);
    }
  }
}

void Contract::check_bindings(const Sequence& sequence, int index) const {
  const int64_t end = sequence.start + sequence.num_rows;
  for (const auto& [track, layout] : bound_tracks_) {
    require(track < sequence.num_bindings, "sequence ", index, " has no buffers for its keys and values");
    const Binding& binding = sequence.bindings[track];
    for (const auto& [buffer, width] :
         {std::pair{binding.keys, layout.key_dim}, {binding.values, layout.value_dim}}) {
      require(buffer.dtype == layout.dtype && buffer.columns == width && buffer.rows % layout.heads == 0,
              "the buffers of sequence ", index, " don't have the cache's dtype, heads or head size");
      require(buffer.rows / layout.heads >= end, "sequence ", index, " has ", end,
              " tokens; its buffers hold ", buffer.rows / layout.heads);
    }
    const Tensor& bias = binding.bias;
    require(!bias || (bias.dtype == DType::kFloat32 && bias.columns >= end && binding.bias_heads > 0 &&
                      binding.bias_row >= 0 &&
                      int64_t{binding.bias_row} + sequence.num_rows <= bias.rows / binding.bias_heads),
            "the bias of sequence ", index, " must be float32, with a row per query and a column per key");
  }
}

void Contract::check_states(const Sequence& sequence, int index) const {
  for (const StateTrack& need : state_tracks_) {
    require(need.track < sequence.num_tables && sequence.tables[need.track].size % 2 == 1, "sequence ", index,
            " has no state table");
    const StateTable table{sequence.tables[need.track]};
    require(table.source() >= kNoSlot && table.source() < need.num_sources, "sequence ", index,
            " starts from slot ", table.source(), "; the cache has ", need.num_sources);
    for (int store = 0, earliest = 1; store < table.num_stores(); earliest = table.offset(store++)) {
      const int slot = table.slot(store);
      require(slot >= 0 && slot < need.num_slots, "sequence ", index, " names slot ", slot,
              "; the cache has ", need.num_slots);
      require(table.offset(store) >= earliest && table.offset(store) <= sequence.num_rows &&
                  (slot != table.source() || store + 1 == table.num_stores()),
              "sequence ", index, " must store states in order, within the step, and over its source last");
    }
  }
}

}  // namespace sennit
