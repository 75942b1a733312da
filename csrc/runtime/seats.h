// What stays in an executor between steps: each running sequence's tables and sampler.
#pragma once

#include <span>

#include "runtime/batch.h"

namespace sennit {

using Ids = std::vector<int32_t>;

// What one output wants beside its token. Each tensor has one row, or is absent.
struct OutputExtras {
  Tensor logprobs;
  Tensor ids;
  Tensor allowed;
};

// The fields of sennit.program.step.StepInput, which documents them.
struct StepInput {
  Ids tokens, row_starts, positions, seats;
  Ids table_changes, copies, taps, picked_rows;
  Ids output_rows, output_targets;
  std::vector<OutputExtras> extras;            // by output
  std::vector<std::vector<Binding>> bindings;  // by sequence, or empty
};

class Seats {
 public:
  // `pools` are by track, with a row for each unit.
  void set_pools(std::vector<Tensor> pools) { pools_ = std::move(pools); }

  // A new sequence takes the seat, with empty tables. The sampler may be null.
  void arrive(int seat, std::shared_ptr<Sampler> sampler);

  // Applies the step's table changes, and makes `batch` describe the step.
  void fill(const StepInput& step, Batch& batch);

 private:
  struct Seat {
    std::vector<Ids> tables;  // by track
    std::shared_ptr<Sampler> sampler;
  };

  Seat& at(int seat);
  void change_tables(std::span<const int32_t> runs);
  void add_taps(const StepInput& step, int sequence, size_t& next, Batch& batch);
  void add_outputs(const StepInput& step, int sequence, size_t& next, Batch& batch);

  std::vector<Tensor> pools_;
  std::vector<Seat> seats_;
};

}  // namespace sennit
