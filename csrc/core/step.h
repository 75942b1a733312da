// What the kernels see of one step. Batch owns the memory and has checked every index.
#pragma once

#include "core/types.h"

namespace sennit {

struct Table {
  const int32_t* entries = nullptr;
  int size = 0;
};

// A sequence's table for a recurrent track: the slot that its state starts from, then (offset, slot) pairs
// in order, each of which stores the state that the first `offset` new tokens lead to.
struct StateTable {
  Table table;

  SENNIT_INLINE int source() const { return table.entries[0]; }
  SENNIT_INLINE int num_stores() const { return table.size / 2; }
  SENNIT_INLINE int offset(int store) const { return table.entries[1 + 2 * store]; }
  SENNIT_INLINE int slot(int store) const { return table.entries[2 + 2 * store]; }
  SENNIT_INLINE int first_store_after(int tokens) const {
    int store = 0;
    while (store < num_stores() && offset(store) <= tokens) ++store;
    return store;
  }
};
inline constexpr int kNoSlot = -1;  // as a source: start from zeros

// Up to kChunkTokens of one sequence's new rows, from `offset` on.
struct Chunk {
  int sequence;
  int offset;
  int num_rows;
};

// One layer's keys and values in a caller's buffers, each [heads * capacity, head size].
struct Binding {
  Tensor keys;
  Tensor values;
  Tensor bias;  // optional, added to the scores: [bias_heads * queries, keys]
  int bias_heads;
  int bias_row;  // among one head's, for the sequence's first row
};

struct Sequence {
  int first_row = 0;
  int num_rows = 0;
  int start = 0;  // tokens computed before this step, and so the position of the first row
  int num_tables = 0;
  const Table* tables = nullptr;  // one per cache track
  int first_chunk = 0;
  int num_bindings = 0;
  const Binding* bindings = nullptr;
};

// Asks for a sequence's new rows at one point of the plan. The table starts at the first new row's page.
// Rows beyond it, or in a negative page, aren't stored.
struct Tap {
  int sequence;
  int point;
  Table pages;
};

struct Sampling {
  float temperature = 1;
  float top_p = 1;
  float min_p = 0;
  int top_k = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  uint64_t seed = 0;
  uint64_t sample_index = 0;
  bool processed_logprobs = false;  // report the sampled distribution, not the raw logits'
  int prompt_length = 0;
  int min_length = 0;  // end tokens are masked while the sequence is shorter
  Table end_tokens;
  Table bias_tokens;
  const float* bias_values = nullptr;
  const int32_t* history = nullptr;  // the sequence so far
};

// A row whose logits are wanted, either to sample a token or to score a known one.
struct Output {
  int row = 0;
  int length = 0;                      // tokens up to and including this row
  const Sampling* sampling = nullptr;  // absent: score `token`
  const uint32_t* allowed = nullptr;   // optional, a bit per token
  int token = 0;                       // becomes kNoToken if the logits are NaN or nothing is allowed
  int num_top = 0;
  bool all_logprobs = false;
  float* logprobs = nullptr;  // optional: the token's, then the top tokens' or the whole vocabulary's
  int32_t* ids = nullptr;     // the token, its rank, then the top tokens
};
inline constexpr int kNoToken = -1;

struct Step {
  int num_rows = 0;  // tokens in the body of a plan, outputs of the current slice in its head
  int num_sequences = 0;
  const Sequence* sequences = nullptr;
  const int32_t* tokens = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* row_sequences = nullptr;
  Output* outputs = nullptr;
  int num_chunks = 0;  // the table exists only for plans with recurrent layers
  const Chunk* chunks = nullptr;
  int num_taps = 0;
  const Tap* taps = nullptr;
  Table picked;
  Byte* workspace = nullptr;  // shared by the threads, for use within one op
};

}  // namespace sennit
