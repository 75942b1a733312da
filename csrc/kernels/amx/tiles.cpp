// The bf16 multiplication on AMX. A packed panel is already in the order that a tile register wants.
#include "kernels/amx/config.h"
#include "kernels/stream.h"
#include "kernels/tile.h"

namespace sennit::SENNIT_ISA {
namespace {

// There are two registers of sums and one of x for each half of the rows. They have exactly the rows in use,
// so that no load passes the end of x.
SENNIT_INLINE void configure(int rows) {
  const int upper = least(rows, kRegisterRows), lower = rows - upper;
  configure_tiles({upper, upper, lower, lower, upper, lower, kRegisterRows, kRegisterRows});
}

// A block's last depth is rounded up. Attention has zero weights there, and checks for NaN afterwards.
template <int kHalves, int kWide>
void multiply_registers(const Tile& tile) {
  constexpr int kRowBytes = kWide * kRegisterBytes, kStepBytes = kRegisterRows * kRowBytes;
  const int64_t ahead_step = ceil_div(kStepBytes, tile.ahead_slowdown);
  unroll<kHalves * kWide>(SENNIT_UNROLLED(i) { zero_tile<i / kWide * 2 + i % kWide>(); });
  const Byte* x = tile.x;
  for (int block = 0; block < tile.num_blocks; ++block) {
    const int depth = block + 1 < tile.num_blocks ? tile.depth : tile.last_depth;
    const Byte *weights = tile.blocks[block] + tile.offset, *ahead = tile.ahead[block] + tile.ahead_offset;
    for (int done = 0; done < depth; done += kBf16DepthMultiple) {
      unroll<kWide>(
          SENNIT_UNROLLED(i) { load_tile<kFirstWeights + i>(weights + i * kRegisterBytes, kRowBytes); });
      unroll<kHalves>(SENNIT_UNROLLED(half) {
        constexpr int kHalf = half;
        load_tile<kFirstX + kHalf>(x + kHalf * kRegisterRows * tile.x_stride, tile.x_stride);
        unroll<kWide>(SENNIT_UNROLLED(i) { dot_tiles<2 * kHalf + i, kFirstX + kHalf, kFirstWeights + i>(); });
      });
      tile.interleaves ? prefetch_interleaved(ahead, ahead_step) : prefetch<2>(ahead, ahead_step);
      x += kRegisterBytes;
      weights += kStepBytes;
      ahead += ahead_step;
    }
  }
  unroll<kHalves * kWide>(SENNIT_UNROLLED(i) {
    store_tile<i / kWide * 2 + i % kWide>(
        tile.out + i / kWide * kRegisterRows * tile.out_stride + i % kWide * kHalfPanel,
        tile.out_stride * sizeof(float));
  });
}

}  // namespace

void multiply_tiles(int rows, int columns, const Tile& tile) {
  static constexpr void (*kShapes[2][2])(const Tile&) = {
      {multiply_registers<1, 1>, multiply_registers<1, 2>},
      {multiply_registers<2, 1>, multiply_registers<2, 2>}};
  configure(rows);
  kShapes[rows > kRegisterRows][columns == kPanel](tile);
}

}  // namespace sennit::SENNIT_ISA
