// Logit processing, sampling and logprobs. A row is cut into runs at fixed places, whose results are combined
// in order, so it gives the same bits whether one thread takes it or many.
#include "kernels/kernels.h"

namespace sennit::SENNIT_ISA {
namespace {

// Sums over a run are in fp32 and feed a double, so that a large vocabulary's tail isn't lost to rounding.
constexpr int kRun = 1024;
// An exponential costs as much as this many of the operations that Team::split reckons with.
constexpr int kExpCost = 4;

// Values padded to whole vectors with an element that never counts.
struct Row {
  float* values;
  int size;
  float* peaks = nullptr;  // optional: each run's largest value, so that most runs can be skipped

  int num_runs() const { return ceil_div(size, kRun); }
  Row part(int first, int count) const { return {values + first, int(least(count, size - first))}; }
  Row run(int index) const { return part(index * kRun, kRun); }
  bool is_below(int run, float bound) const { return peaks && peaks[run] < bound; }

  template <class Body>
  SENNIT_INLINE void for_each(Body body) const {
    for (int i = 0; i < size; i += kLanes) body(i, load(values + i));
  }
};

Row take_row(int size, Scratch& scratch) { return {scratch.take<float>(size + kLanes), size}; }

// Calls body(index, first token, run) for each run whose values may reach `bound`, on the team's threads.
template <class Body>
void for_runs(Team& team, Row row, int cost, float bound, Body body) {
  int64_t num_live = 0;
  for (int index = 0; index < row.num_runs(); ++index) num_live += !row.is_below(index, bound);
  team.split(row.num_runs(), cost * kRun * num_live / most(row.num_runs(), 1), [=](int64_t index) {
    if (!row.is_below(index, bound)) body(index, index * kRun, row.run(index));
  });
}

// Also gives the row its peaks. NaN if any value is NaN or plus infinity.
float find_largest(Team& team, Row& logits, Scratch& scratch) {
  float* peaks = scratch.take<float>(logits.num_runs());
  for_runs(team, logits, 1, -kInfinity, [peaks](int index, int, Row run) {
    Vec largest = splat(-kInfinity), poison{};
    run.for_each([&](int, Vec value) {
      largest = max(largest, value);
      poison += max(Vec{}, value) * 0.0f;
    });
    peaks[index] = max_lanes(largest) + sum_lanes(poison);
  });
  logits.peaks = peaks;
  float largest = -kInfinity;
  for (int index = 0; index < logits.num_runs() && largest == largest; ++index) {
    if (!(peaks[index] <= largest)) largest = peaks[index];
  }
  return largest;
}

// Calls body(token) in order for each value that reaches `bound`, which body may raise, until it says stop.
template <class Body>
SENNIT_INLINE void scan(Row row, const float& bound, Body body) {
  for (int index = 0; index < row.num_runs(); ++index) {
    if (row.is_below(index, bound)) continue;
    for (int i = index * kRun, end = least(i + kRun, row.size); i < end; i += kLanes) {
      if (!any(load(row.values + i) >= bound)) continue;
      for (int token = i; token < least(i + kLanes, end); ++token) {
        if (row.values[token] >= bound && !body(token)) return;
      }
    }
  }
}

void apply_penalties(const Sampling& sampling, int length, Row logits, Scratch scratch) {
  // Bit 0: the token has occurred. Higher bits: how often in the reply. Only the history's entries are set.
  int32_t* counts = scratch.take<int32_t>(logits.size);
  const int32_t* history = sampling.history;
  for (int i = 0; i < length; ++i) counts[history[i]] = 1;
  for (int i = sampling.prompt_length; i < length; ++i) counts[history[i]] += 2;
  for (int i = 0; i < length; ++i) {
    int32_t& count = counts[history[i]];
    if (count == 0) continue;
    float& logit = logits.values[history[i]];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    logit -= sampling.frequency_penalty * (count >> 1) + sampling.presence_penalty * (count > 1);
    logit = logit > __FLT_MAX__ ? __FLT_MAX__ : logit;
    count = 0;
  }
}

// Returns the logits after bias, masks and penalties: a copy, unless none of them applies.
Row process(Team& team, const Output& output, Row raw, Scratch& scratch) {
  const Sampling& sampling = *output.sampling;
  const bool penalises =
      sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
  const bool must_continue = output.length < sampling.min_length;
  if (!penalises && !must_continue && !output.allowed && sampling.bias_tokens.size == 0) return raw;

  const Row logits = take_row(raw.size, scratch);
  for_runs(team, raw, 1, -kInfinity, [logits, allowed = output.allowed](int, int first, Row run) {
    run.for_each([&](int offset, Vec value) {
      const int i = first + offset;
      if (allowed) {
        const Words bits = (Words{} + allowed[i / 32]) >> (Words)(lane_indices() + i % 32);
        value = (bits & 1) != 0 ? value : splat(-kInfinity);
      }
      store(logits.values + i, value);
    });
  });
  for (int i = 0; i < sampling.bias_tokens.size; ++i)
    logits.values[sampling.bias_tokens.entries[i]] += sampling.bias_values[i];
  for (int i = 0; must_continue && i < sampling.end_tokens.size; ++i)
    logits.values[sampling.end_tokens.entries[i]] = -kInfinity;
  if (penalises) apply_penalties(sampling, output.length, logits, scratch);
  return logits;
}

// The total weight, or the number, of the entries that reach `bound`.
template <bool kCount>
float measure_part(Row weights, float bound) {
  Vec sum{};
  weights.for_each([&](int, Vec weight) { sum += weight >= bound ? (kCount ? splat(1) : weight) : Vec{}; });
  return sum_lanes(sum);
}

template <bool kCount>
double measure(Team& team, Row weights, float bound, Scratch scratch) {
  float* sums = scratch.take<float>(weights.num_runs());
  for_runs(team, weights, 1, bound,
           [=](int index, int, Row run) { sums[index] = measure_part<kCount>(run, bound); });
  double total = 0;
  for (int index = 0; index < weights.num_runs(); ++index)
    total += weights.is_below(index, bound) ? 0 : sums[index];
  return total;
}

// The highest bound, from `floor` up, whose entries still measure `target`. Ties are all kept.
template <bool kCount>
float find_bound(Team& team, Row weights, float floor, double target, Scratch scratch) {
  // Most of a vocabulary is negligible: find a coarse bound, and bisect among the entries above it.
  float low = 1;
  do {
    low *= 0x1p-6f;
  } while (low > floor && measure<kCount>(team, weights, low, scratch) < target);
  low = low > floor ? low : floor;
  Row kept = take_row(weights.size, scratch);
  kept.size = 0;
  scan(weights, low, [&](int token) {
    kept.values[kept.size++] = weights.values[token];
    return true;
  });
  store(kept.values + kept.size, Vec{});

  // Positive floats are ordered as their bits are.
  uint32_t enough = __builtin_bit_cast(uint32_t, low), too_high = __builtin_bit_cast(uint32_t, 1.0f) + 1;
  while (too_high - enough > 1) {
    const uint32_t middle = enough + (too_high - enough) / 2;
    (measure<kCount>(team, kept, __builtin_bit_cast(float, middle), scratch) >= target ? enough : too_high) =
        middle;
  }
  return __builtin_bit_cast(float, enough);
}

// SplitMix64's finaliser, chained over the key: the same draw whatever came before.
double draw_uniform(uint64_t seed, uint64_t sample_index, uint64_t position) {
  const uint64_t key[] = {seed, sample_index, position};
  uint64_t state = 0;
  for (const uint64_t part : key) {
    state += part + 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    state ^= state >> 31;
  }
  return double(state >> 11) * 0x1p-53;
}

// Walks the cumulative distribution, skipping whole parts first.
int pick(Team& team, Row weights, float bound, double target, Scratch scratch) {
  constexpr int kPart = kRun / 4;
  float* masses = scratch.take<float>(ceil_div(weights.size, kPart));
  for_runs(team, weights, 1, bound, [=](int, int first, Row run) {
    for (int i = 0; i < run.size; i += kPart)
      masses[(first + i) / kPart] = measure_part<false>(run.part(i, kPart), bound);
  });
  int chosen = kNoToken, start = 0;
  double remaining = target;
  for (int first = 0; first < weights.size && target >= 0; first += kPart) {
    const double mass = weights.is_below(first / kRun, bound) ? 0 : masses[first / kPart];
    if (mass > 0) start = first, remaining = target;
    target -= mass;
  }
  scan(weights.part(start, kPart), bound, [&](int token) {
    chosen = start + token;
    return (remaining -= weights.values[chosen]) >= 0;
  });
  return chosen;
}

// Samples a token. If asked, replaces `logits` with those of the distribution that it sampled from.
int choose(Team& team, const Output& output, Row& logits, Scratch& scratch) {
  const Sampling& sampling = *output.sampling;
  const float largest = find_largest(team, logits, scratch);
  int chosen = kNoToken;
  if (!(largest > -kInfinity)) return chosen;
  if (sampling.temperature < __FLT_MIN__) {  // not every CPU takes a denormal for zero
    scan(logits, largest, [&](int token) { return (chosen = token) < 0; });
    return chosen;
  }

  const float inverse = 1 / sampling.temperature;
  Row weights = take_row(logits.size, scratch);
  weights.peaks = scratch.take<float>(weights.num_runs());
  for_runs(team, logits, kExpCost, -kInfinity, [=](int index, int first, Row run) {
    Vec peak{};
    run.for_each([&](int i, Vec logit) {
      const Vec weight = exp((logit - largest) * inverse);
      store(weights.values + first + i, weight);
      peak = max(weight, peak);
    });
    weights.peaks[index] = max_lanes(peak);
  });
  float bound = sampling.min_p > __FLT_MIN__ ? sampling.min_p : __FLT_MIN__;
  const auto total = [&] { return measure<false>(team, weights, bound, scratch); };
  if (sampling.top_k > 0 && sampling.top_k < logits.size)
    bound = find_bound<true>(team, weights, bound, sampling.top_k, scratch);
  if (sampling.top_p < 1) bound = find_bound<false>(team, weights, bound, sampling.top_p * total(), scratch);
  const double uniform = draw_uniform(sampling.seed, sampling.sample_index, output.length);
  chosen = pick(team, weights, bound, uniform * total(), scratch);

  if (output.logprobs && sampling.processed_logprobs) {
    for_runs(team, logits, 1, -kInfinity, [=](int, int first, Row run) {
      run.for_each([&](int i, Vec logit) {
        float* weight = weights.values + first + i;
        store(weight, load(weight) >= bound ? (logit - largest) * inverse : splat(-kInfinity));
      });
    });
    logits = {weights.values, weights.size};
  }
  return chosen;
}

// The best `count` tokens, best first, and the lower id first among equals.
void find_top(Row logits, int count, int32_t* top) {
  int found = 0;
  float bound = -kInfinity;
  scan(logits, bound, [&](int token) {
    const float logit = logits.values[token];
    if (found == count && logit == bound) return true;
    int place = found < count ? found++ : count - 1;
    for (; place > 0 && logits.values[top[place - 1]] < logit; --place) top[place] = top[place - 1];
    top[place] = token;
    if (found == count) bound = logits.values[top[count - 1]];
    return true;
  });
}

void report(Team& team, Output& output, Row logits, Scratch scratch) {
  const float largest = find_largest(team, logits, scratch), chosen = logits.values[output.token];
  if (!(largest > -kInfinity)) {
    output.token = kNoToken;
    return;
  }
  float* sums = scratch.take<float>(logits.num_runs());
  int* counts = scratch.take<int>(logits.num_runs());
  for_runs(team, logits, kExpCost, -kInfinity, [=](int index, int, Row run) {
    Vec sum{};
    Ints better{};
    run.for_each([&](int, Vec logit) {
      sum += exp(logit - largest);
      better -= logit > chosen;
    });
    sums[index] = sum_lanes(sum);
    counts[index] = sum_lanes(better);
  });
  double total = 0;
  int rank = 1;
  for (int index = 0; index < logits.num_runs(); ++index) total += sums[index], rank += counts[index];
  const float log_total = __builtin_log(total);
  output.ids[0] = output.token;
  output.ids[1] = rank;
  output.logprobs[0] = chosen - largest - log_total;
  if (output.num_top) find_top(logits, output.num_top, output.ids + 2);
  for (int i = 0; i < (output.all_logprobs ? logits.size : output.num_top); ++i) {
    output.logprobs[1 + i] = logits.values[output.all_logprobs ? i : output.ids[2 + i]] - largest - log_total;
  }
}

void sample_row(Team& team, const Sample& op, Output& output, int64_t row, Scratch scratch) {
  Row logits{op.logits.row<float>(row), int(op.logits.columns)};
  for (int i = logits.size; i % kLanes; ++i) logits.values[i] = -kInfinity;
  if (output.sampling) {
    Row processed = process(team, output, logits, scratch);
    output.token = choose(team, output, processed, scratch);
    if (output.sampling->processed_logprobs) logits = processed;
  }
  if (output.logprobs && output.token != kNoToken) report(team, output, logits, scratch);
}

}  // namespace

void run(const Sample& op, const Step& step, Team& team) {
  // Sharing a row costs several phases, so it pays only where most threads would have no row.
  if (int64_t{step.num_rows} * step.num_rows < team.count()) {
    for (int row = 0; row < step.num_rows; ++row)
      sample_row(team, op, step.outputs[row], row, team.scratch());
    return;
  }
  team.share(step.num_rows, [&](int64_t row, Scratch scratch) {
    Team alone(scratch);
    sample_row(alone, op, step.outputs[row], row, scratch);
  });
}

}  // namespace sennit::SENNIT_ISA
