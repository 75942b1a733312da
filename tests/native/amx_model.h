// Stands in for simd/amx.h on any CPU: 16-lane portable vectors, and the tile instructions in software.
// It traps wherever the hardware would fault: on a register that isn't configured, or shapes that disagree.
#pragma once

#include "simd/portable.h"

namespace sennit::SENNIT_ISA {

struct TileFile {
  struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config;
  Words registers[8][16];

  int rows(int tile) const {
    if (config.palette != 1 || config.rows[tile] == 0) __builtin_trap();
    return config.rows[tile];
  }

  void check_product(int sums, int left, int right) const {
    if (rows(sums) != rows(left) || config.bytes[left] != 4 * rows(right) ||
        config.bytes[sums] != config.bytes[right])
      __builtin_trap();
  }
};
inline thread_local TileFile tile_file;

inline void load_tile_config(const void* config) {
  tile_file = {};
  std::memcpy(&tile_file.config, config, sizeof tile_file.config);
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = tile_file.config.rows[tile], bytes = tile_file.config.bytes[tile];
    if (rows > (tile < 8 ? 16 : 0) || bytes > 64 || bytes % 4 || !rows != !bytes) __builtin_trap();
  }
}

inline void store_tile_config(void* config) {
  std::memcpy(config, &tile_file.config, sizeof tile_file.config);
}

template <int kTile>
void zero_tile() {
  for (int row = 0; row < tile_file.rows(kTile); ++row) tile_file.registers[kTile][row] = Words{};
}

template <int kTile>
void load_tile(const void* rows, int64_t stride) {
  zero_tile<kTile>();
  for (int row = 0; row < tile_file.rows(kTile); ++row) {
    std::memcpy(&tile_file.registers[kTile][row], static_cast<const Byte*>(rows) + row * stride,
                tile_file.config.bytes[kTile]);
  }
}

template <int kTile>
void store_tile(void* rows, int64_t stride) {
  for (int row = 0; row < tile_file.rows(kTile); ++row) {
    std::memcpy(static_cast<Byte*>(rows) + row * stride, &tile_file.registers[kTile][row],
                tile_file.config.bytes[kTile]);
  }
}

// The even and the odd products have a sum each, and the two are then added to the register.
template <int kSums, int kLeft, int kRight>
void dot_tiles() {
  TileFile& file = tile_file;
  file.check_product(kSums, kLeft, kRight);
  for (int row = 0; row < file.rows(kSums); ++row) {
    Vec even{}, odd{};
    for (int pair = 0; pair < file.rows(kRight); ++pair) {
      const Words left = Words{} + file.registers[kLeft][row][pair], right = file.registers[kRight][pair];
      even += (Vec)(left << 16) * (Vec)(right << 16);
      odd += (Vec)(left & 0xFFFF0000) * (Vec)(right & 0xFFFF0000);
    }
    file.registers[kSums][row] = (Words)((Vec)file.registers[kSums][row] + (even + odd));
  }
}

template <int kSums, int kLeft, int kRight, bool kIsRightSigned>
void dot_byte_tiles() {
  TileFile& file = tile_file;
  file.check_product(kSums, kLeft, kRight);
  for (int row = 0; row < file.rows(kSums); ++row) {
    for (int step = 0; step < file.rows(kRight); ++step) {
      for (int shift = 0; shift < 32; shift += 8) {
        const int8_t left = file.registers[kLeft][row][step] >> shift;
        const Words top = file.registers[kRight][step] << (24 - shift);
        file.registers[kSums][row] +=
            (Words)((kIsRightSigned ? (Ints)top >> 24 : (Ints)(top >> 24)) * int32_t{left});
      }
    }
  }
}

}  // namespace sennit::SENNIT_ISA
