#include "runtime/seats.h"

#include <algorithm>

#include "runtime/require.h"

namespace sennit {
namespace {

constexpr int kMaxSeats = 1 << 16;

}  // namespace

void Seats::arrive(int seat, std::shared_ptr<Sampler> sampler) {
  require(seat >= 0 && seat < kMaxSeats, "seat ", seat, " is out of range");
  if (seat >= int(seats_.size())) seats_.resize(seat + 1);
  seats_[seat] = {{}, std::move(sampler)};
}

Seats::Seat& Seats::at(int seat) {
  require(seat >= 0 && seat < int(seats_.size()), "no sequence has arrived at seat ", seat);
  return seats_[seat];
}

void Seats::change_tables(std::span<const int32_t> runs) {
  while (!runs.empty()) {
    require(runs.size() >= 4 && runs[3] >= 0 && size_t(runs[3]) <= runs.size() - 4,
            "a table change is cut short");
    std::vector<Ids>& tables = at(runs[0]).tables;
    const int track = runs[1], first = runs[2], count = runs[3];
    require(track >= 0 && track < int(pools_.size()), "there is no track ", track);
    if (track >= int(tables.size())) tables.resize(track + 1);
    Ids& table = tables[track];
    require(first >= 0 && first <= int(table.size()), "a change from entry ", first,
            " leaves a gap in a table of ", table.size());
    table.resize(first);
    table.insert(table.end(), runs.begin() + 4, runs.begin() + 4 + count);
    runs = runs.subspan(4 + count);
  }
}

void Seats::add_taps(const StepInput& step, int sequence, size_t& next, Batch& batch) {
  const std::vector<Ids>& tables = at(step.seats[sequence]).tables;
  for (; next + 1 < step.taps.size() && step.taps[next] == sequence; next += 2) {
    const int track = step.taps[next + 1];
    require(track >= 0 && track < int(tables.size()), "sequence ", sequence, " has no table for its tap");
    const Ids& pages = tables[track];
    const int64_t first = least(step.positions[sequence] / kPageTokens, pages.size());
    batch.tap(track, Ids(pages.begin() + first, pages.end()));
  }
}

void Seats::add_outputs(const StepInput& step, int sequence, size_t& next, Batch& batch) {
  const std::shared_ptr<Sampler>& sampler = at(step.seats[sequence]).sampler;
  bool has_sampled = false;
  for (; next < step.output_rows.size() && step.output_rows[next] < step.row_starts[sequence + 1]; ++next) {
    require(step.output_rows[next] >= step.row_starts[sequence], "the outputs must be in rising order");
    const int offset = step.output_rows[next] - step.row_starts[sequence];
    const auto& [logprobs, ids, allowed] = step.extras[next];
    if (const int target = step.output_targets[next]; target != kNoToken) {
      batch.score(offset, {target}, logprobs, ids);
      continue;
    }
    require(sampler != nullptr, "sequence ", sequence, " arrived without a sampler");
    if (!has_sampled) batch.extend_history(*sampler);
    has_sampled = true;
    batch.sample_row(sampler, offset, 0, logprobs, ids, allowed);
  }
}

void Seats::fill(const StepInput& step, Batch& batch) {
  const size_t num_sequences = step.seats.size();
  require(step.row_starts.size() == num_sequences + 1 && step.positions.size() == num_sequences &&
              (step.bindings.empty() || step.bindings.size() == num_sequences) && step.row_starts[0] == 0 &&
              step.row_starts.back() == int(step.tokens.size()) && std::ranges::is_sorted(step.row_starts) &&
              step.output_targets.size() == step.output_rows.size() &&
              step.extras.size() == step.output_rows.size() && step.copies.size() % 3 == 0,
          "the step's lists don't agree in length");
  change_tables(step.table_changes);
  for (size_t i = 0; i < step.copies.size(); i += 3) {
    const int track = step.copies[i];
    require(track >= 0 && track < int(pools_.size()), "there is no track ", track);
    batch.copy(pools_[track], step.copies[i + 1], step.copies[i + 2]);
  }
  size_t next_tap = 0, next_output = 0;
  for (size_t sequence = 0; sequence < num_sequences; ++sequence) {
    const auto rows = step.tokens.begin();
    batch.add_seated({rows + step.row_starts[sequence], rows + step.row_starts[sequence + 1]},
                     step.positions[sequence], at(step.seats[sequence]).tables);
    if (!step.bindings.empty()) {
      for (const Binding& binding : step.bindings[sequence]) batch.bind(binding);
    }
    add_taps(step, sequence, next_tap, batch);
    add_outputs(step, sequence, next_output, batch);
  }
  require(next_tap == step.taps.size() && next_output == step.output_rows.size(),
          "a tap or an output belongs to no sequence of the step");
  for (const int row : step.picked_rows) batch.pick(row, 1);
}

}  // namespace sennit
