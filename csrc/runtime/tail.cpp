#include "runtime/tail.h"

#include <cstring>

namespace sennit {

Tail::Tail(int first_op, std::vector<Tensor> carried, int max_rows)
    : first_op_(first_op), carried_(std::move(carried)) {
  const auto reserve_all = [&](auto&... lists) { (lists.reserve(max_rows), ...); };
  reserve_all(sequences_, origins_, tokens_, positions_, row_sequences_);
}

Step Tail::narrow(const Step& step, std::span<const Output> outputs) {
  const auto clear_all = [](auto&... lists) { (lists.clear(), ...); };
  clear_all(sequences_, origins_, tokens_, positions_, row_sequences_);
  // A batch lists its outputs sequence by sequence.
  for (auto output = outputs.begin(); output != outputs.end();) {
    const int index = step.row_sequences[output->row];
    int first = output->row, last = first;
    for (; output != outputs.end() && step.row_sequences[output->row] == index; ++output) {
      first = least(first, output->row);
      last = most(last, output->row);
    }
    Sequence sequence = step.sequences[index];
    sequence.first_row = origins_.size();
    sequence.num_rows = last + 1 - first;
    sequence.start = step.positions[first];
    for (int row = first; row <= last; ++row) {
      move_row(row, origins_.size());
      origins_.push_back(row);
      tokens_.push_back(step.tokens[row]);
      positions_.push_back(step.positions[row]);
      row_sequences_.push_back(sequences_.size());
    }
    sequences_.push_back(sequence);
  }
  return {.num_rows = int(origins_.size()),
          .num_sequences = int(sequences_.size()),
          .sequences = sequences_.data(),
          .tokens = tokens_.data(),
          .positions = positions_.data(),
          .row_sequences = row_sequences_.data(),
          .workspace = step.workspace};
}

void Tail::widen() const {
  for (int row = int(origins_.size()) - 1; row >= 0; --row) move_row(row, origins_[row]);
}

void Tail::move_row(int from, int to) const {
  if (from == to) return;
  for (const Tensor& rows : carried_)
    std::memcpy(rows.row(to), rows.row(from), rows.columns * size_of(rows.dtype));
}

}  // namespace sennit
