// AVX-512 and the tile instructions. GCC 12's intrinsics for them don't say which memory they touch.
#pragma once

#include "simd/avx512.h"

namespace sennit::SENNIT_ISA {

SENNIT_INLINE void load_tile_config(const void* config) {
  asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}
SENNIT_INLINE void store_tile_config(void* config) {
  asm volatile("sttilecfg (%0)" ::"r"(config) : "memory");
}

template <int kTile>
SENNIT_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
SENNIT_INLINE void load_tile(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
SENNIT_INLINE void store_tile(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
}

template <int kSums, int kLeft, int kRight>
SENNIT_INLINE void dot_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

// The left bytes are signed, and the right ones unsigned.
template <int kSums, int kLeft, int kRight>
SENNIT_INLINE void dot_byte_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace sennit::SENNIT_ISA
