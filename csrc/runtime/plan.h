// A flat list of kernel calls on fixed buffers, replayed once a step.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/batch.h"
#include "runtime/chain.h"
#include "runtime/contract.h"
#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/tail.h"
#include "runtime/thread_pool.h"

namespace sennit {

// Shapes as an instruction set packs them. The caller sets `data`.
Matrix make_matrix(const Kernels& kernels, DType dtype, int groups, int outputs, int inputs, bool gated,
                   bool wide, std::string_view ggml_type);
PageLayout make_page_layout(const Kernels& kernels, DType dtype, int heads, int key_dim, int value_dim,
                            bool latent, bool quantized);

// The body runs once, on the step's tokens. The head runs on each slice of the step's outputs.
class Plan {
 public:
  Plan(const Kernels& kernels, int max_tokens) : kernels_(enabled(kernels)), contract_(kernels, max_tokens) {}

#define SENNIT_ADD(Op) \
  void add(const Op& op) { append(op, kernels_.run_##Op); }
  SENNIT_FOR_EACH_OP(SENNIT_ADD)
#undef SENNIT_ADD

  // Ops added from now on run only in steps that have a tap at `point`. Without a point, in all steps.
  void set_condition(std::optional<int> point) { condition_ = point; }

  // The rest of the body runs only on the rows that outputs need, unless the step has a tap.
  void begin_tail(std::vector<Tensor> carried);

  // The ops that are added between these two count as one. None may read a row that another writes, but its
  // own.
  void begin_chain();
  void end_chain();

  void begin_head(int max_outputs);
  int size() const { return body_.size() + head_.size(); }

  // Replays the first `stop` ops, or all if it is negative, and returns the seconds taken.
  double run(ThreadPool& pool, Batch& batch, int stop = -1);

  // While on, the time of each op adds up. Switching clears the totals.
  void set_profiling(bool on) { seconds_.assign(on ? size() : 0, 0); }
  const std::vector<double>& seconds() const { return seconds_; }

 private:
  using Call = std::function<void(const Step&, Team&)>;

  template <class Op>
  void append(const Op& op, void (*kernel)(const Op&, const Step&, Team&)) {
    contract_.add(op);
    if (contract_.workspace_bytes() > int64_t(workspace_ ? workspace_->size() : 0))
      workspace_ = std::make_shared<Memory>(contract_.workspace_bytes(), false);
    if constexpr (std::is_same_v<Op, Linear>) announce(op);
    if (chain_) return chain_->add(op, kernel);
    push([op, kernel](const Step& step, Team& team) { kernel(op, step, team); });
  }

  void push(Call call);
  void announce(const Linear& op);

  const Kernels& kernels_;
  Contract contract_;
  std::vector<Call> body_, head_;
  std::vector<Upcoming> upcoming_;  // by call, up to the last matmul: the weights of the next one
  std::optional<Tail> tail_;
  int max_outputs_ = 0;
  std::optional<int> condition_;
  std::optional<Chain> chain_;
  std::vector<double> seconds_;
  std::shared_ptr<Memory> workspace_;
};

}  // namespace sennit
