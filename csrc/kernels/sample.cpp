// Logit processing, sampling and logprobs. One thread handles a whole row, in a fixed order.
#include "kernels/kernels.h"

namespace sennit::SENNIT_ISA {
namespace {

// Values padded to whole vectors with an element that never counts.
struct Row {
  float* values;
  int size;

  template <class Body>
  SENNIT_INLINE void for_each(Body body) const {
    for (int i = 0; i < size; i += kLanes) body(i, load(values + i));
  }
};

Row take_row(int size, Scratch& scratch) { return {scratch.take<float>(size + kLanes), size}; }

// NaN if any value is NaN or plus infinity.
float find_largest(Row logits) {
  Vec largest = splat(-kInfinity), poison{};
  logits.for_each([&](int, Vec value) {
    largest = max(largest, value);
    poison += max(Vec{}, value) * 0.0f;
  });
  return max_lanes(largest) + sum_lanes(poison);
}

// Calls body(token) in order for each value that reaches `bound`, which body may raise, until it says stop.
template <class Body>
SENNIT_INLINE void scan(Row row, const float& bound, Body body) {
  for (int i = 0; i < row.size; i += kLanes) {
    if (!any(load(row.values + i) >= bound)) continue;
    for (int token = i; token < least(i + kLanes, row.size); ++token) {
      if (row.values[token] >= bound && !body(token)) return;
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
Row process(const Output& output, Row raw, Scratch& scratch) {
  const Sampling& sampling = *output.sampling;
  const bool penalises =
      sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
  const bool must_continue = output.length < sampling.min_length;
  if (!penalises && !must_continue && !output.allowed && sampling.bias_tokens.size == 0) return raw;

  const Row logits = take_row(raw.size, scratch);
  raw.for_each([&](int i, Vec value) {
    if (output.allowed) {
      const Words bits = (Words{} + output.allowed[i / 32]) >> (Words)(lane_indices() + i % 32);
      value = (bits & 1) != 0 ? value : splat(-kInfinity);
    }
    store(logits.values + i, value);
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
double measure(Row weights, float bound) {
  // Short fp32 runs feed a double, so that a large vocabulary's tail isn't lost to rounding.
  constexpr int kRun = 1024;
  double total = 0;
  for (int first = 0; first < weights.size; first += kRun) {
    Vec sum{};
    Row{weights.values + first, int(least(kRun, weights.size - first))}.for_each(
        [&](int, Vec weight) { sum += weight >= bound ? (kCount ? splat(1) : weight) : Vec{}; });
    total += sum_lanes(sum);
  }
  return total;
}

// The highest bound, from `floor` up, whose entries still measure `target`. Ties are all kept.
template <bool kCount>
float find_bound(Row weights, float floor, double target, Scratch scratch) {
  // Most of a vocabulary is negligible: find a coarse bound, and bisect among the entries above it.
  float low = 1;
  do {
    low *= 0x1p-6f;
  } while (low > floor && measure<kCount>(weights, low) < target);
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
    (measure<kCount>(kept, __builtin_bit_cast(float, middle)) >= target ? enough : too_high) = middle;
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

// Walks the cumulative distribution, skipping whole runs first.
int pick(Row weights, float bound, double target) {
  constexpr int kRun = 256;
  int chosen = kNoToken, start = 0;
  double remaining = target;
  for (int first = 0; first < weights.size && target >= 0; first += kRun) {
    const double mass =
        measure<false>({weights.values + first, int(least(kRun, weights.size - first))}, bound);
    if (mass > 0) start = first, remaining = target;
    target -= mass;
  }
  scan({weights.values + start, int(least(kRun, weights.size - start))}, bound, [&](int token) {
    chosen = start + token;
    return (remaining -= weights.values[chosen]) >= 0;
  });
  return chosen;
}

// Samples a token. If asked, replaces `logits` with those of the distribution that it sampled from.
int choose(const Output& output, Row& logits, Scratch& scratch) {
  const Sampling& sampling = *output.sampling;
  const float largest = find_largest(logits);
  int chosen = kNoToken;
  if (!(largest > -kInfinity)) return chosen;
  if (sampling.temperature < __FLT_MIN__) {  // not every CPU takes a denormal for zero
    scan(logits, largest, [&](int token) { return (chosen = token) < 0; });
    return chosen;
  }

  const float inverse = 1 / sampling.temperature;
  const Row weights = take_row(logits.size, scratch);
  logits.for_each([&](int i, Vec logit) { store(weights.values + i, exp((logit - largest) * inverse)); });
  float bound = sampling.min_p > __FLT_MIN__ ? sampling.min_p : __FLT_MIN__;
  if (sampling.top_k > 0 && sampling.top_k < logits.size)
    bound = find_bound<true>(weights, bound, sampling.top_k, scratch);
  if (sampling.top_p < 1) {
    bound = find_bound<false>(weights, bound, sampling.top_p * measure<false>(weights, bound), scratch);
  }
  const double uniform = draw_uniform(sampling.seed, sampling.sample_index, output.length);
  chosen = pick(weights, bound, uniform * measure<false>(weights, bound));

  if (output.logprobs && sampling.processed_logprobs) {
    weights.for_each([&](int i, Vec weight) {
      store(weights.values + i,
            weight >= bound ? (load(logits.values + i) - largest) * inverse : splat(-kInfinity));
    });
    logits = weights;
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

void report(Output& output, Row logits, Scratch scratch) {
  const float largest = find_largest(logits), chosen = logits.values[output.token];
  if (!(largest > -kInfinity)) {
    output.token = kNoToken;
    return;
  }
  const Row weights = take_row(logits.size, scratch);
  Ints better{};
  logits.for_each([&](int i, Vec logit) {
    store(weights.values + i, exp(logit - largest));
    better -= logit > chosen;
  });
  const float log_total = __builtin_log(measure<false>(weights, 0));
  output.ids[0] = output.token;
  output.ids[1] = sum_lanes(better) + 1;
  output.logprobs[0] = chosen - largest - log_total;
  if (output.num_top) find_top(logits, output.num_top, output.ids + 2);
  for (int i = 0; i < (output.all_logprobs ? logits.size : output.num_top); ++i) {
    output.logprobs[1 + i] = logits.values[output.all_logprobs ? i : output.ids[2 + i]] - largest - log_total;
  }
}

}  // namespace

void run(const Sample& op, const Step& step, Team& team) {
  team.share(step.num_rows, [&](int64_t row, Scratch scratch) {
    Output& output = step.outputs[row];
    Row logits{op.logits.row<float>(row), int(op.logits.columns)};
    for (int i = logits.size; i % kLanes; ++i) logits.values[i] = -kInfinity;
    if (output.sampling) {
      Row processed = process(output, logits, scratch);
      output.token = choose(output, processed, scratch);
      if (output.sampling->processed_logprobs) logits = processed;
    }
    if (output.logprobs && output.token != kNoToken) report(output, logits, scratch);
  });
}

}  // namespace sennit::SENNIT_ISA
