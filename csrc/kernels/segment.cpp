#include "kernels/segment.h"

#include "kernels/panel.h"
#include "simd/math.h"

namespace sennit::SENNIT_ISA {
namespace {

// An odd number of cache lines, so that a tile's rows spread over the cache's sets.
constexpr int kScoreStride = kSegmentKeys + kCacheLine / sizeof(float);

// Keys [begin, end), counted from the start of the segment.
struct Range {
  int begin;
  int end;

  bool empty() const { return begin >= end; }
  int first_page() const { return begin / kPageTokens; }
  int end_page() const { return ceil_div(end, kPageTokens); }
};

Range visible(const Query& first, const Query& last, const Segment& segment) {
  return {int(most(first.first_key - segment.first_key, 0)),
          int(least(last.last_key + 1 - segment.first_key, kSegmentKeys))};
}

// Caps, biases and masks a row of scores in place, and returns the largest.
SENNIT_INLINE float prepare_scores(const Attention& op, const Query& query, const Segment& segment,
                                   bool plain, Range computed, float* scores) {
  if (!plain) {
    for (int key = computed.begin; key < computed.end; key += kLanes) {
      Vec score = load(scores + key) * op.scale;
      if (op.softcap > 0) score = tanh(score * (1 / op.softcap)) * op.softcap;
      const int first = segment.first_key + key;
      if (query.bias && first <= query.last_key)
        score += load_floats(query.bias, first, query.last_key + 1 - first);
      const Vec distance = to_floats(query.last_key - first - lane_indices());
      store(scores + key, fma(distance, splat(-query.slope), score));
    }
  }
  const Range seen = visible(query, query, segment);
  const auto mask = [&](int begin, int end) {
    for (int key = begin; key < end; key += kLanes) {
      const Ints keys = lane_indices() + key;
      const Vec masked = keys < seen.end ? load(scores + key) : splat(-kInfinity);
      store(scores + key, keys >= seen.begin ? masked : splat(-kInfinity));
    }
  };
  mask(computed.begin, least(seen.begin, computed.end));
  mask(most(seen.end, computed.begin) / kLanes * kLanes, computed.end);

  Vec even = splat(-kInfinity), odd = even;
  for (int key = computed.begin; key < computed.end; key += 2 * kLanes) {
    even = max(even, load(scores + key));
    odd = max(odd, load(scores + key + kLanes));
  }
  // Never minus infinity, which would mark the row as having no key and so hide a NaN.
  return max_lanes(max(splat(-1e30f), max(even, odd)));
}

template <DType kInput>
SENNIT_INLINE void exponentiate(const float* scores, Range computed, float scale, float largest,
                                Byte* weights, float* sums) {
  const Vec shift = splat(-largest);
  Vec sum{};
  for (int key = computed.begin; key < computed.end; key += 2 * kLanes) {
    constexpr bool kCoarse = kInput == DType::kBFloat16;
    const Vec first = exp2_bounded<kCoarse>(fma(load(scores + key), splat(scale), shift));
    const Vec second = exp2_bounded<kCoarse>(fma(load(scores + key + kLanes), splat(scale), shift));
    store_as(weights, kInput, key, first);
    store_as(weights, kInput, key + kLanes, second);
    sum += first + second;
  }
  store(sums, sum);
}

void compute(const Attention& op, const QueryTile& tile, const Segment& segment, Range seen, Partials out,
             Scratch scratch) {
  const PageLayout& layout = op.layout;
  const DType input = input_dtype(layout.dtype);
  const int first_page = seen.first_page(), end_page = seen.end_page();
  const Range computed{first_page * kPageTokens, end_page * kPageTokens};
  float* scores = scratch.take<float>(kTileRows * kScoreStride);
  Byte* weights = scratch.take<Byte>(kTileRows * kScoreStride * sizeof(float));
  const int64_t weight_stride = kSegmentKeys * size_of(input) + kCacheLine;

  Tile keys{tile.x,
            tile.x_stride,
            nullptr,
            kScoreStride,
            nullptr,
            1,
            0,
            layout.key_depth,
            layout.key_depth,
            nullptr,
            tile.index * layout.key_bytes() / tile.num_tiles,
            tile.num_tiles};
  for (int page = first_page; page < end_page; ++page) {
    keys.out = scores + page * kPageTokens;
    keys.blocks = segment.keys + page;
    keys.ahead = (tile.num_tiles == 1 && !layout.latent ? segment.values : segment.next_keys) + page;
    multiply(layout.dtype, tile.rows, kPanel, keys);
  }

  // Plain scores take their scale inside the exponential, which saves a pass.
  const bool plain = op.softcap == 0 && !op.slopes && !tile.queries[0].bias && op.scale > 0;
  const float scale = plain ? op.scale * kLog2E : kLog2E;
  for (int row = 0; row < tile.rows; ++row) {
    out.largest(row) =
        scale * prepare_scores(op, tile.queries[row], segment, plain, computed, scores + row * kScoreStride);
  }
  for (int row = 0; row < tile.rows; ++row) {
    const float* row_scores = scores + row * kScoreStride;
    Byte* row_weights = weights + row * weight_stride;
    if (input == DType::kBFloat16) {
      exponentiate<DType::kBFloat16>(row_scores, computed, scale, out.largest(row), row_weights,
                                     out.weights(row));
    } else {
      exponentiate<DType::kFloat32>(row_scores, computed, scale, out.largest(row), row_weights,
                                    out.weights(row));
    }
  }

  // A lone tile fetches the next keys now. Several have done so already, and fetch the next values.
  const int64_t ahead = tile.num_tiles == 1 || layout.latent ? 0 : layout.key_bytes();
  Tile values{weights + computed.begin * size_of(input),
              weight_stride,
              nullptr,
              Partials::stride(out.width),
              segment.values + first_page,
              end_page - first_page,
              0,
              kPageTokens,
              seen.end - (end_page - 1) * kPageTokens,
              segment.next_keys + first_page,
              0,
              tile.num_tiles};
  for (int channel = 0; channel < out.width; channel += kPanel) {
    const int columns = least(kPanel, out.width - channel);
    const int channel_bytes = kPageTokens * size_of(layout.dtype);
    values.out = out.values(0) + channel;
    values.offset = channel * channel_bytes;
    values.ahead_offset = ahead + values.offset + tile.index * columns * channel_bytes / tile.num_tiles;
    multiply(layout.dtype, tile.rows, columns, values);
  }
}

bool is_finite(const float* values, int width) {
  Vec zeros{};
  for (int channel = 0; channel < width; channel += kLanes) zeros += load(values + channel) * 0.0f;
  return !any(zeros != zeros);
}

const Byte* copy_visible_values(const PageLayout& layout, const Byte* values, Range seen, Scratch& scratch) {
  Byte* copy = scratch.take<Byte>(layout.value_bytes());
  std::memcpy(copy, values, layout.value_bytes());
  for (int token = 0; token < kPageTokens; ++token) {
    if (token >= seen.begin && token < seen.end) continue;
    for (int channel = 0; channel < layout.value_width(); channel += kLanes) {
      value_panel(copy, layout, channel).set(token, channel % kPanel, Vec{});
    }
  }
  return copy;
}

// A masked key has weight zero, but zero times NaN is NaN. Redoes one row without the masked values.
void recompute_alone(const Attention& op, const QueryTile& tile, int row, Segment segment, Partials out,
                     Scratch scratch) {
  const Range seen = visible(tile.queries[row], tile.queries[row], segment);
  const int edges[] = {seen.first_page(), seen.end_page() - 1};
  for (const int page : edges) {
    const Range in_page{seen.begin - page * kPageTokens, seen.end - page * kPageTokens};
    segment.values[page] = copy_visible_values(op.layout, segment.values[page], in_page, scratch);
  }
  const QueryTile alone{tile.x + row * tile.x_stride, tile.x_stride, tile.queries + row, 1, 0, 1};
  compute(op, alone, segment, seen, out.from(row), scratch);
}

}  // namespace

void attend(const Attention& op, const QueryTile& tile, const Segment& segment, Partials out,
            Scratch scratch) {
  const Range seen = visible(tile.queries[0], tile.queries[tile.rows - 1], segment);
  if (!seen.empty()) compute(op, tile, segment, seen, out, scratch);
  for (int row = 0; row < tile.rows; ++row) {
    const Range own = visible(tile.queries[row], tile.queries[row], segment);
    if (own.empty()) {
      out.largest(row) = -kInfinity;
    } else if (own.end - own.begin < kSegmentKeys && !is_finite(out.values(row), out.width)) {
      recompute_alone(op, tile, row, segment, out, scratch);
    }
  }
}

void merge(Partials total, Partials next, int rows) {
  const int width = total.width + kLanes;  // the weight sums follow the values
  for (int row = 0; row < rows; ++row) {
    const float old_score = total.largest(row), new_score = next.largest(row);
    if (new_score == -kInfinity) continue;
    float* into = total.values(row);
    const float* from = next.values(row);
    if (old_score == -kInfinity) {
      for (int i = 0; i < width; i += kLanes) store(into + i, load(from + i));
      total.largest(row) = new_score;
      continue;
    }
    // The side with the smaller score is scaled down to the other's.
    const Vec shrink = exp2_bounded(splat(-__builtin_fabsf(old_score - new_score)));
    const Ints is_higher = splat(new_score) > splat(old_score);
    const Vec old_scale = is_higher ? shrink : splat(1), new_scale = is_higher ? splat(1) : shrink;
    for (int i = 0; i < width; i += kLanes)
      store(into + i, fma(load(from + i), new_scale, load(into + i) * old_scale));
    total.largest(row) = max(splat(new_score), splat(old_score))[0];
  }
}

}  // namespace sennit::SENNIT_ISA
