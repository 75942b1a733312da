// Mixtures of experts: sorting rows by expert before the grouped matmuls, and adding the results after.
#include "kernels/kernels.h"

namespace sennit::SENNIT_ISA {
namespace {

// Plain copies and sums go this much faster than the arithmetic that Team::split reckons with.
constexpr int kCopyEase = 4;

// Ranks are integers in the order of the floats that they stand for. This one is below them all.
constexpr int32_t kTaken = INT32_MIN;

// The two zeros are equal. NaN of either sign is first, so that it reaches the result.
SENNIT_INLINE Ints to_ranks(Vec values) {
  const Ints bits = (Ints)(values + 0.0f);
  return values == values ? bits ^ (bits >> 31 & INT32_MAX) : Ints{} + INT32_MAX;
}

SENNIT_INLINE float from_rank(int32_t rank) { return ((Vec)(Ints{} + (rank ^ (rank >> 31 & INT32_MAX))))[0]; }

// The first of the best entries. `ranks` is scratch memory, and so readable up to a whole vector.
int find_best(const int32_t* ranks, int count) {
  Ints best = Ints{} + kTaken, places{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints indices = lane_indices() + i, next = indices < count ? load<Ints>(ranks + i) : Ints{} + kTaken;
    places = next > best ? indices : places;
    best = larger(best, next);
  }
  const int32_t top = fold(best, larger)[0];
  return -fold(best == top ? -places : Ints{} + kTaken, larger)[0];
}

// Rules out the experts of all but the best groups.
void limit_groups(const Route& op, int32_t* ranks, Scratch scratch) {
  const int size = op.logits.columns / op.groups;
  int32_t *sums = scratch.take<int32_t>(op.groups), *left = scratch.take<int32_t>(size);
  for (int group = 0; group < op.groups; ++group) {
    std::memcpy(left, ranks + group * size, size * sizeof(int32_t));
    float sum = 0;
    for (int i = 0; i < least(op.group_experts, size); ++i) {
      int32_t& best = left[find_best(left, size)];
      sum += from_rank(best);
      best = kTaken;
    }
    sums[group] = to_ranks(splat(sum))[0];
  }
  for (int i = 0; i < op.top_groups; ++i) sums[find_best(sums, op.groups)] = kTaken;
  for (int group = 0; group < op.groups; ++group) {
    for (int i = 0; sums[group] != kTaken && i < size; ++i) ranks[group * size + i] = kTaken;
  }
}

void choose(const Route& op, int row, Scratch scratch) {
  const int experts = op.logits.columns, top_k = op.weights.columns;
  const float* logits = op.logits.row<float>(row);
  float* scores = scratch.take<float>(experts);
  int32_t* ranks = scratch.take<int32_t>(experts);

  Vec largest = splat(-kInfinity), sum{};
  for_vectors(
      experts, SENNIT_VECTOR(i, count) {
        largest = max(largest, first_lanes(load_floats(logits, i, count), count, -kInfinity));
      });
  const float shift = max_lanes(largest);
  for_vectors(
      experts, SENNIT_VECTOR(i, count) {
        const Vec logit = load_floats(logits, i, count);
        const Vec score = op.sigmoid ? sigmoid(logit) : exp(logit - shift);
        sum += first_lanes(score, count, 0);
        store(scores + i, score);
        store(ranks + i, to_ranks(op.bias ? score + load_floats(op.bias.row<float>(0), i, count) : logit));
      });
  if (op.top_groups < op.groups) limit_groups(op, ranks, scratch);

  int32_t* chosen = op.places.row<int32_t>(row);
  float total = op.epsilon;
  for (int i = 0; i < top_k; ++i) {
    chosen[i] = find_best(ranks, experts);
    ranks[chosen[i]] = kTaken;
    total += scores[chosen[i]];
  }
  if (!op.renormalize) total = op.sigmoid ? 1 : sum_lanes(sum);
  for (int i = 0; i < top_k; ++i) {
    const float scale = op.expert_scales ? op.scale * op.expert_scales.row<float>(0)[chosen[i]] : op.scale;
    op.weights.row<float>(row)[i] = scores[chosen[i]] / total * scale;
  }
}

// A counting sort, which turns each choice of an expert into a row of that expert's run.
void place(const Route& op, int num_rows) {
  const int experts = op.logits.columns;
  int32_t* const offsets = op.offsets.row<int32_t>(0);
  const auto for_choices = [&](auto body) {
    for (int row = 0; row < num_rows; ++row) {
      for (int i = 0; i < op.places.columns; ++i) body(op.places.row<int32_t>(row)[i]);
    }
  };
  std::memset(offsets, 0, (experts + 1) * sizeof(int32_t));
  for_choices([&](int32_t expert) { ++offsets[expert]; });
  for (int expert = 0; expert < experts; ++expert) offsets[expert + 1] += offsets[expert];
  for_choices([&](int32_t& choice) { choice = --offsets[choice]; });
}

}  // namespace

void run(const Route& op, const Step& step, Team& team) {
  const int64_t top_k = op.places.columns;
  team.split(step.num_rows, op.logits.columns * top_k,
             [&](int64_t row, Scratch scratch) { choose(op, row, scratch); });
  place(op, step.num_rows);
  if (!op.sorted) return;
  team.split(step.num_rows * top_k, op.x.columns / kCopyEase, [op, top_k](int64_t item) {
    const int64_t row = item / top_k;
    Byte* out = op.sorted.row(op.places.row<int32_t>(row)[item % top_k]);
    const float weight = op.weigh_inputs ? op.weights.row<float>(row)[item % top_k] : 1;
    for_vectors(
        op.x.columns, SENNIT_VECTOR(column, count) {
          store_as(out, op.sorted.dtype, column, load_floats(op.x.row<float>(row), column, count) * weight,
                   count);
        });
  });
}

void run(const Combine& op, const Step& step, Team& team) {
  constexpr int kPartColumns = 256;
  const int64_t parts = ceil_div(op.out.columns, kPartColumns);
  team.split(step.num_rows * parts, kPartColumns * op.places.columns / kCopyEase, [op, parts](int64_t item) {
    const int64_t row = item / parts, first = item % parts * kPartColumns;
    float* out = op.out.row<float>(row);
    for_vectors(
        least(kPartColumns, op.out.columns - first), SENNIT_VECTOR(offset, count) {
          const int64_t column = first + offset;
          Vec sum{};
          for (int i = 0; i < op.places.columns; ++i) {
            const Vec result =
                load_floats(op.sorted.row<float>(op.places.row<int32_t>(row)[i]), column, count);
            sum = fma(result, splat(op.weights ? op.weights.row<float>(row)[i] : 1), sum);
          }
          store_floats(out, column, fma(sum, splat(op.scale), load_floats(out, column, count)), count);
        });
  });
}

}  // namespace sennit::SENNIT_ISA
