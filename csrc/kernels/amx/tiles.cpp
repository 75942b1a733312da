// The bf16 multiplication on AMX. A packed panel is already in the order that a tile register wants.
#include "kernels/tile.h"

namespace sennit::SENNIT_ISA {
namespace {

constexpr int kRegisterRows = 16, kRegisterBytes = 64;
// Registers 0 to 3 hold sums, two for each half of the rows.
constexpr int kFirstX = 4, kFirstWeights = 6;

struct alignas(kCacheLine) Config {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

// Registers have exactly the rows in use, so that no load passes the end of x. Loading a configuration is
// slow, and another library on this thread may have loaded its own, so compare with the one in force.
SENNIT_INLINE void configure(int rows) {
  const int upper = least(rows, kRegisterRows), lower = rows - upper;
  const int heights[] = {upper, upper, lower, lower, upper, lower, kRegisterRows, kRegisterRows};
  Config wanted, current;
  unroll<8>(SENNIT_UNROLLED(i) {
    wanted.rows[i] = heights[i];
    wanted.bytes[i] = heights[i] ? kRegisterBytes : 0;
  });
  store_tile_config(&current);
  if (std::memcmp(&wanted, &current, sizeof wanted)) load_tile_config(&wanted);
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
      for (int64_t line = 0; line < ahead_step; line += kCacheLine) __builtin_prefetch(ahead + line, 0, 2);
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
