#include "runtime/decode_loop.h"

#include "runtime/require.h"

namespace sennit {

void DecodeLoop::Row::append(int32_t token) {
  const std::vector<int32_t>& ends = sampler->end_tokens;
  tokens.row<int32_t>(0)[length++] = next[0] = token;
  ++position;
  is_finished = token == kNoToken || length == tokens.columns || std::ranges::find(ends, token) != ends.end();
}

void DecodeLoop::add(std::shared_ptr<Sampler> sampler, std::vector<std::vector<int32_t>> tables, int start,
                     Tensor tokens, Tensor logprobs) {
  const int length = sampler->settings.prompt_length;
  require(length > 0 && (start == length - 1 || start == length), "the cache holds ", start,
          " tokens; expected the prompt's ", length, " or one fewer");
  require(tokens.dtype == DType::kInt32 && logprobs.dtype == DType::kFloat32 && tokens.rows == 1 &&
              logprobs.rows == 1 && tokens.columns > 0 && logprobs.columns == tokens.columns,
          "a row needs int32 room for its tokens and as much float32 room for their logprobs");
  sampler->history.resize(length);
  sampler->history.reserve(length + tokens.columns);
  const int32_t last = sampler->history.back();
  Row& row =
      rows_.emplace_back(Row{std::move(sampler), std::move(tables), length - 1, {last}, tokens, logprobs});
  if (start == length) row.append(tokens.row<int32_t>(0)[0]);
}

int DecodeLoop::run(Plan& plan, ThreadPool& pool, int max_steps) {
  for (;; --max_steps, ++num_steps) {
    const int active = std::ranges::count(rows_, false, &Row::is_finished);
    if (active == 0 || max_steps <= 0) return active;
    batch_.clear();
    for (Row& row : rows_) {
      if (row.is_finished) continue;
      const Tensor logprob{row.logprobs.data + row.length * sizeof(float), 1, 1, 0, DType::kFloat32};
      batch_.add_seated(row.next, row.position, row.tables);
      batch_.sample(row.sampler, 1, logprob, {reinterpret_cast<Byte*>(row.ids), 1, 2, 0, DType::kInt32}, {});
    }
    plan.run(pool, batch_);
    auto output = batch_.outputs().begin();
    for (Row& row : rows_) {
      if (!row.is_finished) row.append(output++->token);
    }
    num_computed_tokens += active;
  }
}

std::vector<std::optional<int>> DecodeLoop::lengths() const {
  std::vector<std::optional<int>> lengths;
  for (const Row& row : rows_)
    lengths.push_back(row.next[0] == kNoToken ? std::nullopt : std::optional(row.length));
  return lengths;
}

}  // namespace sennit
