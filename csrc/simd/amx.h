// AVX-512 and the tile instructions. GCC 12's intrinsics for them don't say which memory they touch,
// and binutils before 2.36 lack their names. So they are bytes, with addresses in rax and strides in rdx.
#pragma once

#include "simd/avx512.h"

namespace sennit::SENNIT_ISA {

SENNIT_INLINE void load_tile_config(const void* config) {  // ldtilecfg
  asm volatile(".byte 0xC4, 0xE2, 0x78, 0x49, 0" ::"a"(config) : "memory");
}
SENNIT_INLINE void store_tile_config(void* config) {  // sttilecfg
  asm volatile(".byte 0xC4, 0xE2, 0x79, 0x49, 0" ::"a"(config) : "memory");
}

template <int kTile>
SENNIT_INLINE void zero_tile() {  // tilezero
  asm volatile(".byte 0xC4, 0xE2, 0x7B, 0x49, %c0" ::"i"(0xC0 | kTile << 3));
}

template <int kTile>
SENNIT_INLINE void load_tile(const void* rows, int64_t stride) {  // tileloadd
  asm volatile(".byte 0xC4, 0xE2, 0x7B, 0x4B, %c2, 0x10" ::"a"(rows), "d"(stride), "i"(4 | kTile << 3)
               : "memory");
}

template <int kTile>
SENNIT_INLINE void store_tile(void* rows, int64_t stride) {  // tilestored
  asm volatile(".byte 0xC4, 0xE2, 0x7A, 0x4B, %c2, 0x10" ::"a"(rows), "d"(stride), "i"(4 | kTile << 3)
               : "memory");
}

template <int kPrefix, int kOpcode, int kSums, int kLeft, int kRight>
SENNIT_INLINE void multiply_tiles() {
  asm volatile(".byte 0xC4, 0xE2, %c0, %c1, %c2" ::"i"(kPrefix ^ kRight << 3), "i"(kOpcode),
               "i"(0xC0 | kSums << 3 | kLeft));
}

template <int kSums, int kLeft, int kRight>
SENNIT_INLINE void dot_tiles() {  // tdpbf16ps
  multiply_tiles<0x7A, 0x5C, kSums, kLeft, kRight>();
}

// The left bytes are signed.
template <int kSums, int kLeft, int kRight, bool kIsRightSigned>
SENNIT_INLINE void dot_byte_tiles() {  // tdpbssd or tdpbsud
  multiply_tiles<kIsRightSigned ? 0x7B : 0x7A, 0x5E, kSums, kLeft, kRight>();
}

}  // namespace sennit::SENNIT_ISA
