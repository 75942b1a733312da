// Measures the machine's limits with the instructions that the tiles use.
#include "kernels/kernels.h"
#include "kernels/stream.h"

namespace sennit::SENNIT_ISA {
namespace {

template <bool kDot, class Pairs = Words>
Vec multiply_registers(int64_t rounds) {
  Vec sums[kAccumulators];
  unroll<kAccumulators>(SENNIT_UNROLLED(i) { sums[i] = splat(float(rounds + i)); });
  const Vec factor = splat(1.0f / float(rounds));
  for (int64_t round = 0; round < rounds; ++round) {
    unroll<kAccumulators>(SENNIT_UNROLLED(i) {
      if constexpr (kDot) {
        sums[i] = dot_pairs((Pairs)factor, (Pairs)factor, sums[i]);
      } else {
        sums[i] = fma(sums[i], factor, factor);
      }
    });
  }
  Vec total{};
  unroll<kAccumulators>(SENNIT_UNROLLED(i) { total += sums[i]; });
  return total;
}

}  // namespace

void run(const Probe& op, const Step&, Team& team) {
  const bool dot = kHasBf16Dot && op.dtype == DType::kBFloat16;
  team.share(op.rounds ? team.count() : 0, [&](int64_t, Scratch scratch) {
    *scratch.take<Vec>(1) =
        dot ? multiply_registers<kHasBf16Dot>(op.rounds) : multiply_registers<false>(op.rounds);
  });
  team.share(op.memory.rows, [&](int64_t row, Scratch scratch) {
    const Byte* bytes = op.memory.row(row);
    Words seen{};
    const int pace = op.pace;
    const bool interleaves = interleaves_pages();
    for (int64_t at = 0; at + kBytesPerRequest <= op.memory.columns; at += kBytesPerRequest) {
      if (interleaves) {
        __builtin_prefetch(interleaved(bytes + at + kWindowBytes), 0, 2);
      } else {
        __builtin_prefetch(bytes + at + kSmallPageBytes, 0, 2);
        __builtin_prefetch(bytes + at + kSmallPageBytes + kCacheLine, 0, 2);
      }
      unroll<kBytesPerRequest / sizeof(Vec)>(
          SENNIT_UNROLLED(i) { seen |= load<Words>(bytes + at + i * sizeof(Vec)); });
      for (int i = 0; i < pace; ++i) seen = (Words)((Vec)seen * 0.5f);
    }
    store(scratch.take<Vec>(1), seen);
  });
  *op.operations.row<int32_t>(0) = kAccumulators * kLanes * (dot ? 4 : 2);
}

}  // namespace sennit::SENNIT_ISA
