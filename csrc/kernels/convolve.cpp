// The causal depthwise convolution that precedes a recurrence. Its state is the last rows of its input.
#include "kernels/kernels.h"

namespace sennit::SENNIT_ISA {
namespace {

// A block's taps and the rows under them stay in L1.
constexpr int kBlockChannels = 512;

// The input at `offset` from the sequence's first new row. Earlier rows are in the state, or are zeros.
SENNIT_INLINE const float* input_row(const Convolve& op, const Sequence& sequence, int offset, int first) {
  static constexpr float zeros[kBlockChannels] = {};
  if (offset >= 0) return op.x.row<float>(sequence.first_row + offset) + first;
  const int slot = StateTable{sequence.tables[op.track]}.source();
  return slot == kNoSlot ? zeros
                         : op.states.row<float>(slot) + (op.taps.rows - 1 + offset) * op.x.columns + first;
}

// Only the last store can be to the source, and it moves rows towards the front.
void store_states(const Convolve& op, const Sequence& sequence, int first) {
  const StateTable table{sequence.tables[op.track]};
  const int64_t channels = op.x.columns, num_taps = op.taps.rows;
  for (int store = 0; store < table.num_stores(); ++store) {
    for (int row = 0; row + 1 < num_taps; ++row) {
      std::memcpy(op.states.row<float>(table.slot(store)) + row * channels + first,
                  input_row(op, sequence, table.offset(store) + row + 1 - num_taps, first),
                  least(kBlockChannels, channels - first) * sizeof(float));
    }
  }
}

}  // namespace

void run(const Convolve& op, const Step& step, Team& team) {
  const int64_t channels = op.x.columns, blocks = ceil_div(channels, kBlockChannels);
  const int num_taps = op.taps.rows;
  const int64_t block_floats = num_taps * least(channels, kBlockChannels);

  team.split(
      blocks * step.num_chunks, block_floats * step.num_rows / most(step.num_chunks, 1),
      [&, op](int64_t item) {
        const Chunk& chunk = step.chunks[item % step.num_chunks];
        const Sequence& sequence = step.sequences[chunk.sequence];
        const int first = item / step.num_chunks * kBlockChannels;
        for (int offset = chunk.offset; offset < chunk.offset + chunk.num_rows; ++offset) {
          const float* inputs[kMaxTaps];
          for (int tap = 0; tap < num_taps; ++tap)
            inputs[tap] = input_row(op, sequence, offset + tap + 1 - num_taps, first);
          const int row = sequence.first_row + offset;
          const auto convolve = [&](int taps, Activation activation) __attribute__((always_inline)) {
            for_vectors(
                least(kBlockChannels, channels - first), SENNIT_VECTOR(column, count) {
                  __builtin_prefetch(op.x.row<float>(row + 1) + first + column);
                  Vec sum = op.bias ? load_floats(op.bias.row<float>(0), first + column, count) : Vec{};
                  for (int tap = 0; tap < taps; ++tap) {
                    sum = fma(load_floats(inputs[tap], column, count),
                              load_floats(op.taps.row<float>(tap), first + column, count), sum);
                  }
                  store_floats(op.out.row<float>(row), first + column, activate(activation, sum), count);
                });
          };
          // Constants take the branches out of the case that every published model has.
          num_taps == 4 && op.activation == Activation::kSilu ? convolve(4, Activation::kSilu)
                                                              : convolve(num_taps, op.activation);
        }
        // With one chunk to a sequence, as in decoding, no other item reads these states.
        if (step.num_chunks == step.num_sequences) store_states(op, sequence, first);
      });

  if (step.num_chunks == step.num_sequences) return;
  team.split(blocks * step.num_sequences, block_floats, [&](int64_t item) {
    store_states(op, step.sequences[item % step.num_sequences], item / step.num_sequences * kBlockChannels);
  });
}

}  // namespace sennit::SENNIT_ISA
