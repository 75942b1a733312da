// Decodes rows on a static cache: each step replays the plan, and feeds the sampled tokens to the next.
#pragma once

#include "runtime/plan.h"

namespace sennit {

class DecodeLoop {
 public:
  // The cache holds `start` tokens of the sampler's prompt: all but the last, or all, and then `tokens` and
  // `logprobs` already begin with the first sample. The row ends at an end token, or when `tokens` is full.
  void add(std::shared_ptr<Sampler> sampler, std::vector<std::vector<int32_t>> tables, int start,
           Tensor tokens, Tensor logprobs);

  // Returns how many rows are unfinished.
  int run(Plan& plan, ThreadPool& pool, int max_steps);

  // The tokens that each row has, or nothing where its logits went wrong.
  std::vector<std::optional<int>> lengths() const;

  int64_t num_steps = 0;
  int64_t num_computed_tokens = 0;

 private:
  struct Row {
    std::shared_ptr<Sampler> sampler;
    std::vector<std::vector<int32_t>> tables;
    int position;
    std::vector<int32_t> next;  // the one token at that position
    Tensor tokens;
    Tensor logprobs;
    int length = 0;
    bool is_finished = false;
    int32_t ids[2] = {};

    void append(int32_t token);
  };

  std::vector<Row> rows_;
  Batch batch_;
};

}  // namespace sennit
