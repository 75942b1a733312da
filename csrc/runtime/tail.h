// The last ops of a body, if they store nothing. They then matter only for the rows whose logits are wanted.
#pragma once

#include <span>
#include <vector>

#include "core/step.h"

namespace sennit {

class Tail {
 public:
  // `carried` are the buffers that the ops before the tail leave for it.
  Tail(int first_op, std::vector<Tensor> carried, int max_rows);

  int first_op() const { return first_op_; }

  // A step with each sequence's rows from its first output to its last. They move to the front of the
  // buffers.
  Step narrow(const Step& step, std::span<const Output> outputs);

  // Moves those rows back, to where the head looks for them.
  void widen() const;

 private:
  void move_row(int from, int to) const;

  int first_op_;
  std::vector<Tensor> carried_;
  std::vector<Sequence> sequences_;
  std::vector<int32_t> origins_, tokens_, positions_, row_sequences_;  // by row that is kept
};

}  // namespace sennit
