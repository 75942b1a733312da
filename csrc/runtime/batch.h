// The host's description of one step, and the tables that all layers read.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "core/step.h"

namespace sennit {

// One sequence's sampling settings and the tokens it has so far.
struct Sampler {
  Sampling settings;  // its pointers are set by view()
  std::vector<int32_t> history;
  std::vector<int32_t> end_tokens;
  std::vector<int32_t> bias_tokens;
  std::vector<float> bias_values;
  size_t num_checked = 0;  // leading tokens of the history that are known to lie below `checked_vocab_size`
  int checked_vocab_size = 0;

  const Sampling* view();
  void check_tokens(int vocab_size);
};

struct Copy {
  const Byte* source;
  Byte* target;
  int64_t size;
};

class Batch {
 public:
  void clear();

  // Appends a sequence that has `start` computed tokens. `tables` has a list per cache track.
  void add_sequence(std::span<const int32_t> tokens, int start,
                    const std::vector<std::vector<int32_t>>& tables);

  // The same without copying the tables, which must stay as they are until the batch is cleared.
  void add_seated(std::span<const int32_t> tokens, int start,
                  const std::vector<std::vector<int32_t>>& tables);

  // Both ask for logits of the last sequence added, and fill a row of `logprobs` and `ids` per output.
  // `score` rates `targets` at the rows from `first` on. `sample` draws a token at each of the last `count`.
  void score(int first, const std::vector<int32_t>& targets, Tensor logprobs, Tensor ids);
  void sample(std::shared_ptr<Sampler> sampler, int count, Tensor logprobs, Tensor ids, Tensor allowed);

  // The two halves of `sample`. The first gives the sampler the last sequence's tokens, and the second draws
  // at that sequence's row `offset`, with row `index` of the tensors.
  void extend_history(Sampler& sampler) const;
  void sample_row(std::shared_ptr<Sampler> sampler, int offset, int index, Tensor logprobs, Tensor ids,
                  Tensor allowed);

  // Asks for the last sequence's rows at a tap point.
  void tap(int point, const std::vector<int32_t>& pages);

  // Gives the last sequence its next pair of buffers.
  void bind(const Binding& binding);

  // Adds rows to those that GatherPicked copies.
  void pick(int first, int count);

  // Copies one row of a pool to another before the step.
  void copy(Tensor pool, int64_t source, int64_t target);

  // Points the tables at their final places. Valid until the batch changes.
  Step view(bool with_chunks);

  int num_rows() const { return tokens_.size(); }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  int64_t num_chunk_tables() const { return num_chunk_tables_; }

  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<Copy>& copies() const { return copies_; }

  // Refuses a token, or a destination, that doesn't fit logits of this width.
  void check_outputs(int vocab_size) const;

 private:
  struct Source {
    std::shared_ptr<Sampler> sampler;
    int64_t logprob_columns;
    int64_t allowed_columns;
  };

  void build_chunk_table();
  Output& add_output(int offset, int index, Tensor logprobs, Tensor ids, Source source);

  std::vector<Sequence> sequences_;
  std::vector<int32_t> tokens_, positions_, row_sequences_;
  std::deque<std::vector<std::vector<int32_t>>> copied_tables_;
  std::vector<Table> tables_;
  std::vector<Output> outputs_;
  std::vector<Source> sources_;
  std::vector<Copy> copies_;
  std::vector<Tap> taps_;
  std::vector<int32_t> tap_entries_;
  std::vector<Binding> bindings_;
  std::vector<int32_t> picked_;
  std::vector<Chunk> chunks_;
  int64_t num_chunk_tables_ = 0;
};

}  // namespace sennit
