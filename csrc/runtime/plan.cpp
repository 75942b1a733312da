#include "runtime/plan.h"

#include <algorithm>
#include <cstring>

#include "formats/stored.h"
#include "runtime/clock.h"
#include "runtime/require.h"

namespace sennit {
namespace {

void run_copy(const Copy& copy, Team& team) {
  constexpr int64_t kPiece = 64 << 10;
  team.share(ceil_div(copy.size, kPiece), [&](int64_t piece) {
    std::memcpy(copy.target + piece * kPiece, copy.source + piece * kPiece,
                least(kPiece, copy.size - piece * kPiece));
  });
}

}  // namespace

Matrix make_matrix(const Kernels& kernels, DType dtype, int groups, int outputs, int inputs, bool gated,
                   bool wide, std::string_view ggml_type) {
  require(groups > 0 && outputs > 0 && inputs > 0 && inputs < (1 << 22) &&
              double(groups) * outputs * inputs < 0x1p42,
          "a matrix of ", groups, " by ", outputs, " by ", inputs, " is empty or too large");
  Matrix matrix{nullptr, dtype, groups, outputs, inputs, kernels.depth(dtype, inputs), gated};
  matrix.panel_bytes = int64_t{matrix.depth} * kPanel * size_of(dtype);
  if (is_quantized(dtype)) {
    matrix.stored = &find_type(dtype, wide, ggml_type);
    matrix.format = &matrix.stored->format;
    matrix.panel_bytes = matrix.format->panel_bytes(matrix.depth / kBlockInputs);
  }
  return matrix;
}

PageLayout make_page_layout(const Kernels& kernels, DType dtype, int heads, int key_dim, int value_dim,
                            bool latent, bool quantized) {
  require(least(key_dim, value_dim) > 0 && most(key_dim, value_dim) <= kMaxHeadDim, "the head size is ",
          key_dim, " for keys and ", value_dim, " for values; expected 1 to ", kMaxHeadDim);
  require(heads > 0 && (!latent || value_dim <= key_dim),
          "a cache needs heads, and latent values lie within the keys");
  require(!is_quantized(dtype) && dtype != DType::kInt32, "a cache's dtype is a float type");
  if (quantized) dtype = kernels.input_dtype(dtype);
  return {dtype, heads, key_dim, value_dim, kernels.depth(dtype, key_dim), latent, quantized};
}

void Plan::begin_tail(std::vector<Tensor> carried) {
  require(!chain_, "a chain can't reach into the tail");
  contract_.begin_tail(carried);
  tail_.emplace(body_.size(), std::move(carried), contract_.max_tokens());
}

void Plan::push(Call call) {
  if (condition_) {
    call = [call, point = *condition_](const Step& step, Team& team) {
      const auto is_here = [&](const Tap& tap) { return tap.point == point; };
      if (std::any_of(step.taps, step.taps + step.num_taps, is_here)) call(step, team);
    };
  }
  (max_outputs_ ? head_ : body_).push_back(std::move(call));
}

// Which experts a step will read is unknown until it has routed.
void Plan::announce(const Linear& op) {
  const Matrix& matrix = op.matrix;
  upcoming_.resize(size(), op.offsets
                               ? Upcoming{}
                               : Upcoming{matrix.data, matrix.groups * matrix.panels(), matrix.panel_bytes});
}

void Plan::begin_chain() {
  require(!chain_, "a chain has already begun");
  chain_.emplace();
}

void Plan::end_chain() {
  require(chain_.has_value(), "no chain has begun");
  push(std::move(*chain_));
  chain_.reset();
}

void Plan::begin_head(int max_outputs) {
  require(!chain_, "a chain can't reach into the head");
  contract_.begin_head(max_outputs);
  max_outputs_ = max_outputs;
}

double Plan::run(ThreadPool& pool, Batch& batch, int stop) {
  const double started = now();
  Step step = batch.view(contract_.needs_chunks());
  if (workspace_) step.workspace = workspace_->data();
  const int num_outputs = batch.outputs().size();
  if (stop < 0) stop = size();
  require(num_outputs == 0 || (stop >= size() && contract_.num_logits()),
          "outputs need the whole of a plan that samples");
  contract_.check(step);
  batch.check_outputs(contract_.num_logits());

  const auto job = [&](Team& team) {
    const bool timed = int(seconds_.size()) == size();
    const auto call = [&](const Call& op, int index, const Step& rows) {
      const double before = timed ? now() : 0;
      if (!upcoming_.empty()) team.expect(upcoming_[index < int(upcoming_.size()) ? index : 0]);
      op(rows, team);
      if (timed) seconds_[index] += now() - before;
    };
    for (const Copy& copy : batch.copies()) run_copy(copy, team);
    const int end = least(stop, body_.size());
    const int first_narrow = tail_ && step.num_taps == 0 ? least(end, tail_->first_op()) : end;
    for (int i = 0; i < first_narrow; ++i) call(body_[i], i, step);
    if (first_narrow < end && num_outputs > 0) {
      const Step narrow = tail_->narrow(step, batch.outputs());
      for (int i = first_narrow; i < end; ++i) call(body_[i], i, narrow);
      tail_->widen();
    }
    for (int first = 0; first < num_outputs; first += max_outputs_) {
      const Step slice{.num_rows = int(least(max_outputs_, num_outputs - first)),
                       .outputs = step.outputs + first,
                       .workspace = step.workspace};
      for (size_t i = 0; i < head_.size(); ++i) call(head_[i], body_.size() + i, slice);
    }
  };
  pool.run(std::cref(job));
  return now() - started;
}

}  // namespace sennit
