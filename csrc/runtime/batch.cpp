#include "runtime/batch.h"

#include <algorithm>
#include <utility>

#include "runtime/require.h"

namespace sennit {
namespace {

constexpr int64_t kMaxPosition = 1 << 30;

void check_range(std::span<const int32_t> tokens, int vocab_size) {
  for (const int32_t token : tokens) {
    require(token >= 0 && token < vocab_size, "token id ", token, " is outside the vocabulary of ",
            vocab_size);
  }
}

}  // namespace

const Sampling* Sampler::view() {
  settings.history = history.data();
  settings.end_tokens = {end_tokens.data(), int(end_tokens.size())};
  settings.bias_tokens = {bias_tokens.data(), int(bias_tokens.size())};
  settings.bias_values = bias_values.data();
  return &settings;
}

void Sampler::check_tokens(int vocab_size) {
  if (vocab_size != checked_vocab_size) {
    check_range(end_tokens, vocab_size);
    check_range(bias_tokens, vocab_size);
    num_checked = 0;
  }
  check_range(std::span(history).subspan(std::min(num_checked, history.size())), vocab_size);
  num_checked = history.size();
  checked_vocab_size = vocab_size;
}

void Batch::clear() {
  const auto clear_all = [](auto&... lists) { (lists.clear(), ...); };
  clear_all(sequences_, tokens_, positions_, row_sequences_, copied_tables_, tables_, outputs_, sources_,
            copies_, chunks_, taps_, tap_entries_, bindings_, picked_);
}

void Batch::add_sequence(std::span<const int32_t> tokens, int start,
                         const std::vector<std::vector<int32_t>>& tables) {
  add_seated(tokens, start, copied_tables_.emplace_back(tables));
}

void Batch::add_seated(std::span<const int32_t> tokens, int start,
                       const std::vector<std::vector<int32_t>>& tables) {
  require(!tokens.empty(), "a sequence needs at least one new token");
  require(start >= 0 && start + int64_t(tokens.size()) <= kMaxPosition, "position ", start,
          " is out of range");
  for (size_t i = 0; i < tokens.size(); ++i) {
    positions_.push_back(start + i);
    row_sequences_.push_back(sequences_.size());
  }
  sequences_.push_back({int(tokens_.size()), int(tokens.size()), start, int(tables.size()), nullptr});
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (const std::vector<int32_t>& table : tables) tables_.push_back({table.data(), int(table.size())});
}

Output& Batch::add_output(int offset, int index, Tensor logprobs, Tensor ids, Source source) {
  require(!sequences_.empty() && offset >= 0 && offset < sequences_.back().num_rows,
          "an output must be a row of the last sequence");
  Output output{.row = sequences_.back().first_row + offset, .length = sequences_.back().start + offset + 1};
  if (logprobs) {
    require(logprobs.dtype == DType::kFloat32 && index < logprobs.rows && ids && ids.dtype == DType::kInt32 &&
                index < ids.rows && ids.columns >= 2,
            "each output needs a float32 row of logprobs and an int32 row of ids");
    output.logprobs = logprobs.row<float>(index);
    output.ids = ids.row<int32_t>(index);
    output.num_top = ids.columns - 2;
    output.all_logprobs = logprobs.columns != 1 + output.num_top;
  }
  sources_.push_back(std::move(source));
  return outputs_.emplace_back(output);
}

void Batch::score(int first, const std::vector<int32_t>& targets, Tensor logprobs, Tensor ids) {
  for (size_t i = 0; i < targets.size(); ++i) {
    add_output(first + i, i, logprobs, ids, {nullptr, logprobs.columns, 0}).token = targets[i];
  }
}

void Batch::sample(std::shared_ptr<Sampler> sampler, int count, Tensor logprobs, Tensor ids, Tensor allowed) {
  extend_history(*sampler);
  const int first = sequences_.back().num_rows - count;
  for (int i = 0; i < count; ++i) sample_row(sampler, first + i, i, logprobs, ids, allowed);
}

void Batch::extend_history(Sampler& sampler) const {
  require(!sequences_.empty(), "add a sequence before its outputs");
  const Sequence& sequence = sequences_.back();
  std::vector<int32_t>& history = sampler.history;
  require(sequence.start <= int(history.size()), "the sampler hasn't seen the tokens before position ",
          sequence.start);
  history.resize(sequence.start);
  sampler.num_checked = std::min(sampler.num_checked, history.size());
  history.insert(history.end(), tokens_.begin() + sequence.first_row, tokens_.end());
}

void Batch::sample_row(std::shared_ptr<Sampler> sampler, int offset, int index, Tensor logprobs, Tensor ids,
                       Tensor allowed) {
  require(!allowed || (allowed.dtype == DType::kInt32 && index < allowed.rows),
          "each output needs an int32 row of allowed bits");
  Output& output =
      add_output(offset, index, logprobs, ids, {std::move(sampler), logprobs.columns, allowed.columns});
  if (allowed) output.allowed = allowed.row<uint32_t>(index);
}

void Batch::tap(int point, const std::vector<int32_t>& pages) {
  require(!sequences_.empty(), "add a sequence before its taps");
  taps_.push_back({int(sequences_.size()) - 1, point, {nullptr, int(pages.size())}});
  tap_entries_.insert(tap_entries_.end(), pages.begin(), pages.end());
}

void Batch::bind(const Binding& binding) {
  require(!sequences_.empty(), "add a sequence before its buffers");
  bindings_.push_back(binding);
  ++sequences_.back().num_bindings;
}

void Batch::pick(int first, int count) {
  require(first >= 0 && int64_t{first} + count <= kMaxPosition, "row ", first, " is out of range");
  for (int i = 0; i < count; ++i) picked_.push_back(first + i);
}

void Batch::copy(Tensor pool, int64_t source, int64_t target) {
  require(std::min(source, target) >= 0 && std::max(source, target) < pool.rows && source != target,
          "a copy needs two different rows of the pool");
  copies_.push_back({pool.row(source), pool.row(target), pool.columns * size_of(pool.dtype)});
}

void Batch::build_chunk_table() {
  chunks_.clear();
  for (int index = 0; index < int(sequences_.size()); ++index) {
    Sequence& sequence = sequences_[index];
    sequence.first_chunk = chunks_.size();
    for (int offset = 0; offset < sequence.num_rows; offset += kChunkTokens) {
      chunks_.push_back({index, offset, std::min(kChunkTokens, sequence.num_rows - offset)});
    }
  }
  ++num_chunk_tables_;
}

Step Batch::view(bool with_chunks) {
  if (with_chunks) build_chunk_table();
  const int32_t* entries = tap_entries_.data();
  for (Tap& tap : taps_) tap.pages.entries = std::exchange(entries, entries + tap.pages.size);
  const Table* tables = tables_.data();
  const Binding* bindings = bindings_.data();
  for (Sequence& sequence : sequences_) {
    sequence.tables = std::exchange(tables, tables + sequence.num_tables);
    sequence.bindings = std::exchange(bindings, bindings + sequence.num_bindings);
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (sources_[i].sampler) outputs_[i].sampling = sources_[i].sampler->view();
  }
  return {.num_rows = int(tokens_.size()),
          .num_sequences = int(sequences_.size()),
          .sequences = sequences_.data(),
          .tokens = tokens_.data(),
          .positions = positions_.data(),
          .row_sequences = row_sequences_.data(),
          .outputs = outputs_.data(),
          .num_chunks = int(chunks_.size()),
          .chunks = chunks_.data(),
          .num_taps = int(taps_.size()),
          .taps = taps_.data(),
          .picked = {picked_.data(), int(picked_.size())}};
}

void Batch::check_outputs(int vocab_size) const {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Output& output = outputs_[i];
    const Source& source = sources_[i];
    require(
        output.num_top <= vocab_size && (!output.all_logprobs || source.logprob_columns == 1 + vocab_size),
        "a row of logprobs holds the token's and then the top tokens' or the whole vocabulary's");
    require(!output.allowed || source.allowed_columns * 32 >= vocab_size,
            "the allowed bits don't cover the vocabulary");
    if (!source.sampler) {
      require(output.token >= 0 && output.token < vocab_size, "token id ", output.token,
              " is outside the vocabulary");
      continue;
    }
    require(output.length <= int(source.sampler->history.size()), "two sequences share a sampler");
    source.sampler->check_tokens(vocab_size);
  }
}

}  // namespace sennit
