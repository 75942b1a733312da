// Mamba2's scan, token by token: S <- S exp(-rate dt) + B (dt x)'; y = S'C + skip x.
//
// The heads of a group share B and C, so a group is one wide state whose columns decay at their own rates.
#include "kernels/scan.h"

namespace sennit::SENNIT_ISA {
namespace {

class Mamba {
 public:
  static constexpr int kVectors = 4;  // decay, input and output: 12 registers, and two broadcasts
  static constexpr int kSlice = kVectors * kLanes;
  const int heads, key_dim, value_dim;  // of the scan, whose heads are Mamba's groups

  Mamba(const MambaScan& op, Scratch& scratch)
      : heads(op.groups),
        key_dim(op.b.columns / op.groups),
        value_dim(op.x.columns / op.groups),
        op_(op),
        tokens_(scratch.take<Token>(kChunkTokens)) {}

  void prepare(Part part, int first_row, int count) {
    part_ = part;
    first_row_ = first_row;
    const int head_dim = op_.x.columns / op_.dt.columns;
    const int first = first_channel(), first_head = first / head_dim;
    const int num_heads = (first + part.width - 1) / head_dim + 1 - first_head;
    for (int token = 0; token < count; ++token) {
      float steps[kPartColumns], decays[kPartColumns];
      for_vectors(
          num_heads, SENNIT_VECTOR(i, lanes) {
            const auto of_heads = [&](const Tensor& x, int row) {
              return load_floats(x.row<float>(row), first_head + i, lanes);
            };
            const Vec raw = softplus(of_heads(op_.dt, first_row + token) + of_heads(op_.dt_bias, 0));
            const Vec step = min(splat(op_.max_step), max(splat(op_.min_step), raw));
            store(steps + i, step);
            store(decays + i, exp(-exp(of_heads(op_.a_log, 0)) * step));
          });
      const float* x = op_.x.row<float>(first_row + token) + first;
      Token& prepared = tokens_[token];
      for (int i = 0, column = 0; i < num_heads; ++i) {
        const int end = least(part.width, (first_head + i + 1) * head_dim - first);
        const float skip = op_.skip.row<float>(0)[first_head + i];
        // A head's last vector may run into the next head's columns, which are written afterwards.
        for_vectors(
            end - column, SENNIT_VECTOR(offset, lanes) {
              const Vec value = load_floats(x, column + offset, lanes);
              store(prepared.decay + column + offset, splat(decays[i]));
              store(prepared.input + column + offset, value * steps[i]);
              store(prepared.skipped + column + offset, value * skip);
            });
        column = end;
      }
    }
  }

  void advance(const Run& run) const {
    for (int token = run.first; token < run.end; ++token) {
      const int row = first_row_ + token;
      Vec decay[kVectors], input[kVectors], out[kVectors];
      unroll<kVectors>(SENNIT_UNROLLED(v) {
        decay[v] = load(tokens_[token].decay + run.column + v * kLanes);
        input[v] = load(tokens_[token].input + run.column + v * kLanes);
        out[v] = load(tokens_[token].skipped + run.column + v * kLanes);
      });
      const int64_t rows = key_dim;
      const float *b = op_.b.row<float>(row) + part_.head * rows,
                  *c = op_.c.row<float>(row) + part_.head * rows;
      const float* from = run.source(token);
      float* to = run.target(token);
      const auto pass = [&](bool is_streaming) __attribute__((always_inline)) {
        for (int64_t i = 0; i < rows; ++i, from += kSlice, to += kSlice) {
          const Vec key = splat(b[i]), query = splat(c[i]);
          unroll<kVectors>(SENNIT_UNROLLED(v) {
            if (is_streaming && v * sizeof(Vec) % kCacheLine == 0)
              __builtin_prefetch(from + 1024 + v * kLanes, 1, 2);
            const Vec state = fma(key, input[v], load(from + v * kLanes) * decay[v]);
            store(to + v * kLanes, state);
            out[v] = fma(state, query, out[v]);
          });
        }
      };
      from == run.local ? pass(false) : pass(true);
      unroll<kVectors>(SENNIT_UNROLLED(v) {
        const int count = run.width - v * kLanes;
        if (count > 0)
          store_floats(op_.out.row<float>(row), first_channel() + run.column + v * kLanes, out[v], count);
      });
    }
  }

 private:
  struct Token {
    float decay[kPartColumns + kHalfPanel], input[kPartColumns + kHalfPanel],
        skipped[kPartColumns + kHalfPanel];
  };

  int first_channel() const { return part_.head * value_dim + part_.first_column; }

  const MambaScan op_;
  Token* const tokens_;
  Part part_{};
  int first_row_ = 0;
};

}  // namespace

void run(const MambaScan& op, const Step& step, Team& team) {
  scan<Mamba>(op, {op.states, op.states, op.track, true}, step, team);
}

}  // namespace sennit::SENNIT_ISA
