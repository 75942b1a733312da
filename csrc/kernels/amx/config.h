// The shapes of AMX's eight tile registers.
#pragma once

#include "core/block_format.h"
#include "simd/vector.h"

namespace sennit::SENNIT_ISA {

inline constexpr int kRegisterBytes = 64;
// Registers 0 to 3 hold sums. Two hold rows of x, and two hold weights.
inline constexpr int kFirstX = 4, kFirstWeights = 6;

// Loading a configuration is slow, and another library on this thread may have loaded its own, so compare
// with the one in force.
SENNIT_INLINE void configure_tiles(const int (&heights)[8]) {
  struct alignas(kCacheLine) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } wanted, current;
  unroll<8>(SENNIT_UNROLLED(i) {
    wanted.rows[i] = heights[i];
    wanted.bytes[i] = heights[i] == 0 ? 0 : kRegisterBytes;
  });
  store_tile_config(&current);
  if (std::memcmp(&wanted, &current, sizeof wanted)) load_tile_config(&wanted);
}

}  // namespace sennit::SENNIT_ISA
