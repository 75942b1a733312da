// Ops that work on each row by itself, fused: a thread takes a row through all of them, in one phase.
#pragma once

#include <functional>
#include <vector>

#include "core/ops.h"
#include "runtime/require.h"

namespace sennit {

class Chain {
 public:
  template <class Op>
  void add(const Op& op, void (*kernel)(const Op&, const Step&, Team&)) {
    if constexpr (requires(Op copy) { skip_rows(copy, 0); }) {
      row_floats_ += row_floats(op);
      links_.push_back([op, kernel](int64_t row, Team& team) {
        Op rest = op;
        skip_rows(rest, row);
        kernel(rest, Step{.num_rows = 1}, team);
      });
    } else {
      require(false, "this op doesn't work on each row by itself, so it can't be in a chain");
    }
  }

  void operator()(const Step& step, Team& team) const {
    team.split(step.num_rows, row_floats_, [this](int64_t row, Scratch scratch) {
      Team alone(scratch);
      for (const auto& link : links_) link(row, alone);
    });
  }

 private:
  template <class... Tensors>
  static void advance(int64_t rows, Tensors&... tensors) {
    ((tensors.data = tensors ? tensors.row(rows) : nullptr), ...);
  }
  static void skip_rows(Norm& op, int64_t rows) { advance(rows, op.x, op.out, op.gate); }
  static void skip_rows(Map& op, int64_t rows) { advance(rows, op.x, op.out, op.factor); }
  static void skip_rows(Rotate& op, int64_t rows) { advance(rows, op.x, op.table); }
  static void skip_rows(Combine& op, int64_t rows) { advance(rows, op.places, op.weights, op.out); }

  static int64_t row_floats(const auto& op) { return op.x.columns; }
  static int64_t row_floats(const Combine& op) { return op.out.columns * op.places.columns / 2; }

  std::vector<std::function<void(int64_t, Team&)>> links_;
  int64_t row_floats_ = 0;
};

}  // namespace sennit
