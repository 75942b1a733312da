// The gated delta rule, token by token: S <- diag(decay) S; u = beta (v - S'k); S <- S + k u'; o = S'q.
#include "kernels/scan.h"

namespace sennit::SENNIT_ISA {
namespace {

class Delta {
 public:
  // Three registers a vector (u, o and the next token's S'k), and four broadcasts.
  static constexpr int kVectors = kAccumulators / 6;
  static constexpr int kSlice = kVectors * kLanes;
  const int heads, key_dim, value_dim;

  Delta(const DeltaRule& op, Scratch& scratch)
      : heads(op.value_heads),
        key_dim(op.keys.columns / op.key_heads),
        value_dim(op.values.columns / op.value_heads),
        op_(op),
        padded_(round_up(key_dim, kLanes)),
        stride_(kFields * padded_ + kCacheLine / sizeof(float)),
        tokens_(scratch.take<float>((kChunkTokens + 1) * stride_)) {}

  void prepare(Part part, int first_row, int count) {
    part_ = part;
    first_row_ = first_row;
    const int64_t key_head =
        op_.tiled_heads ? part.head % op_.key_heads : part.head / (heads / op_.key_heads);
    const int64_t first_key = key_head * key_dim;
    const bool per_channel = op_.gates.columns != heads;
    const Vec rate = op_.a_log ? exp(splat(op_.a_log.row<float>(0)[part.head])) : Vec{};
    for (int token = 0; token < count; ++token) {
      const int row = first_row + token;
      load_head(op_.queries, row, first_key, op_.scale, field(token, kQuery));
      load_head(op_.keys, row, first_key, 1, field(token, kKey));
      const Vec shared = per_channel ? Vec{} : splat(decay(row, part.head, 1, rate)[0]);
      for_vectors(
          key_dim, SENNIT_VECTOR(channel, lanes) {
            const Vec factor =
                per_channel ? decay(row, int64_t{part.head} * key_dim + channel, lanes, rate) : shared;
            store(field(token, kDecay) + channel, factor);
            store(field(token, kProbe) + channel, factor * load(field(token, kKey) + channel));
          });
      const Vec beta = load_as(op_.betas.row(row), op_.betas.dtype, part.head, 1);
      *field(token, kFields) = op_.beta_range ? op_.beta_range * sigmoid(beta)[0] : beta[0];
      const Byte* values = op_.values.row(row) + first_value() * size_of(op_.values.dtype);
      for (int byte = 0; byte < part.width * size_of(op_.values.dtype); byte += kCacheLine)
        __builtin_prefetch(values + byte, 0, 2);
    }
  }

  void advance(const Run& run) const {
    Vec recalled[kVectors];
    unroll<kVectors>(SENNIT_UNROLLED(v) { recalled[v] = Vec{}; });
    const float* probe = field(run.first, kProbe);
    for (int i = 0; i < key_dim; ++i) {
      unroll<kVectors>(SENNIT_UNROLLED(v) {
        recalled[v] = fma(load(run.from + i * kSlice + v * kLanes), splat(probe[i]), recalled[v]);
      });
    }
    for (int token = run.first; token + 1 < run.end; ++token) update<true>(run, token, recalled);
    update<false>(run, run.end - 1, recalled);
  }

 private:
  // A prepared token is these vectors and then beta. The probe is decay times key.
  enum Field { kQuery, kKey, kDecay, kProbe, kFields };
  float* field(int token, Field which) const { return tokens_ + token * stride_ + which * padded_; }
  int64_t first_value() const { return int64_t{part_.head} * value_dim + part_.first_column; }

  SENNIT_INLINE void load_head(const Tensor& x, int row, int64_t first, float scale, float* out) const {
    Vec squares{};
    for_vectors(
        key_dim, SENNIT_VECTOR(channel, count) {
          const Vec value = load_as(x.row(row), x.dtype, first + channel, count);
          __builtin_prefetch(x.row(row + 4) + (first + channel) * size_of(x.dtype));
          store(out + channel, value);
          squares = fma(value, value, squares);
        });
    if (op_.normalize) scale /= __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
    for (int channel = 0; channel < padded_; channel += kLanes)
      store(out + channel, load(out + channel) * scale);
  }

  SENNIT_INLINE Vec decay(int row, int64_t column, int count, Vec rate) const {
    Vec gate = load_as(op_.gates.row(row), op_.gates.dtype, column, count);
    if (!op_.a_log) return exp(gate);
    if (op_.dt_bias) gate += load_floats(op_.dt_bias.row<float>(0), column, count);
    return exp(op_.lower_bound ? op_.lower_bound * sigmoid(rate * gate) : -rate * softplus(gate));
  }

  // One pass over the slice updates it, reads the output, and with kRecall reads S'k for the next token.
  // The last token has none to read for, and fetches the next slice instead.
  template <bool kRecall>
  SENNIT_INLINE void update(const Run& run, int token, Vec (&recalled)[kVectors]) const {
    const int row = first_row_ + token;
    const int64_t first = first_value() + run.column;
    Vec change[kVectors], out[kVectors];
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      const int count = run.width - v * kLanes;
      const Vec value =
          count > 0 ? load_as(op_.values.row(row), op_.values.dtype, first + v * kLanes, count) : Vec{};
      change[v] = (value - recalled[v]) * *field(token, kFields);
      out[v] = recalled[v] = Vec{};
    });
    const float *from = run.source(token), *query = field(token, kQuery), *key = field(token, kKey);
    const float *decays = field(token, kDecay), *probe = field(token + 1, kProbe);
    float* to = run.target(token);
    const int64_t rows = key_dim;
#pragma GCC unroll 2
    for (int64_t i = 0; i < rows; ++i, from += kSlice, to += kSlice) {
      const Vec d = splat(decays[i]), k = splat(key[i]), q = splat(query[i]);
      const Vec p = kRecall ? splat(probe[i]) : Vec{};
      unroll<kVectors>(SENNIT_UNROLLED(v) {
        if (!kRecall && v * sizeof(Vec) % kCacheLine == 0)
          __builtin_prefetch(from + rows * kSlice + v * kLanes, 1, 2);
        const Vec state = fma(k, change[v], load(from + v * kLanes) * d);
        store(to + v * kLanes, state);
        out[v] = fma(state, q, out[v]);
        if (kRecall) recalled[v] = fma(state, p, recalled[v]);
      });
    }
    unroll<kVectors>(SENNIT_UNROLLED(v) {
      const int count = run.width - v * kLanes;
      if (count > 0) store_as(op_.out.row(row), op_.out.dtype, first + v * kLanes, out[v], count);
    });
  }

  const DeltaRule op_;
  const int64_t padded_, stride_;
  float* const tokens_;
  Part part_{};
  int first_row_ = 0;
};

}  // namespace

void run(const DeltaRule& op, const Step& step, Team& team) {
  scan<Delta>(op, {op.sources ? op.sources : op.states, op.states, op.track, op.packed}, step, team);
}

}  // namespace sennit::SENNIT_ISA
