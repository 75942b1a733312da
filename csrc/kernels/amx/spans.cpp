// The integer product on AMX, for formats with integer sub-scales.
//
// Storing a tile register costs more than multiplying, so scaling each group's sums is slower than VNNI. Here
// the sub-scales go into the levels, which then need 16 bits. The low bytes and the high bytes are each a
// plane, and a register sums a whole span of one.
#include "kernels/amx/config.h"
#include "kernels/span_tile.h"

namespace sennit::SENNIT_ISA {
namespace {

constexpr int kRowBytes = input_bytes(Product::kBytes);
constexpr int kPlaneBytes = kSpanInputs * kPanel;
constexpr int kRounds = kSpanInputs / kRegisterBytes, kRoundBlocks = kSpanBlocks / kRounds;
using PlaneSums = int32_t[2][kRegisterRows][kPanel];

// Planes are in the order of unpacked levels, which is the order that a tile register wants.
template <Codes kCodes, bool kByNibbles = false>
void write_planes(const SpanTile& tile, int group_inputs, int bias, Byte* planes) {
  const Words table = kCodes == Codes::kTable ? load_table(tile.table) : Words{};
  const int groups = kBlockInputs / group_inputs;
  for (int block = 0; block < tile.num_blocks; ++block) {
    for (int column = 0; column < kPanel; column += kLanes) {
      const Byte* codes = tile.codes + block * bits_of(kCodes) * kWordRowBytes + 4 * column;
      Shorts factors[2];
      unroll<2>(SENNIT_UNROLLED(half) {
        const Words sub_scales =
            load<Words>(tile.scales + (block * groups + half * (groups - 1)) * kPanel + column);
        factors[half] = (Shorts)((sub_scales & 0xFFFF) | sub_scales << 16);
      });
      Words steps[8];
      unroll<8>(SENNIT_UNROLLED(step) { steps[step] = load_levels<kCodes, step>(codes, table); });
      unroll<8>(SENNIT_UNROLLED(step) {
        Byte* low = planes + (block * 8 + step) * kWordRowBytes + 4 * column;
        const Shorts levels = (Shorts)steps[step], factor = factors[step / 4];
        if constexpr (kByNibbles) {
          store(low, levels * (factor & 15));
          store(low + kPlaneBytes, levels * (factor >> 4));
        } else {
          const Shorts even = ((levels & 0xFF) - uint16_t(bias)) * factor,
                       odd = ((levels >> 8) - uint16_t(bias)) * factor;
          store(low, ((Words)even & 0x00FF00FF) | (Words)(odd << 8));
          store(low + kPlaneBytes, (Words)(even >> 8) | ((Words)odd & 0xFF00FF00));
        }
      });
    }
  }
  if (const int used = tile.num_blocks * kBlockInputs * kPanel; used < kPlaneBytes) {
    for (int plane = 0; plane < 2; ++plane)
      std::memset(planes + plane * kPlaneBytes + used, 0, kPlaneBytes - used);
  }
}

// Adds 64 inputs of 16 rows to the four registers of sums.
template <int kRound>
SENNIT_INLINE void multiply_round(const Byte* x, const Byte* planes) {
  constexpr int kX = kFirstX + kRound % 2;
  load_tile<kX>(x + sizeof(InputHeader) + kRound * kRegisterBytes, kRowBytes);
  unroll<4>(SENNIT_UNROLLED(sums) {
    constexpr int kPlane = sums / 2, kHalf = sums % 2;
    if (kRound == 0) zero_tile<sums>();
    load_tile<kFirstWeights + kHalf>(
        planes + kPlane * kPlaneBytes + kRound * kRegisterRows * kWordRowBytes + kHalf * kRegisterBytes,
        kWordRowBytes);
    dot_byte_tiles<sums, kX, kFirstWeights + kHalf, kPlane == 1>();
  });
}

// The vector units end one tile's rows while the tile unit multiplies the next.
template <int kPairs>
void multiply_planes(SpanTile tile, int rows, const Byte* planes, int high_shift) {
  Words pairs[2][kPairs + 1];
  Vec scales[2], offsets[2];
  unroll<2>(SENNIT_UNROLLED(v) {
    unroll<kPairs>(SENNIT_UNROLLED(pair) {
      pairs[v][pair] = load<Words>(tile.sub_offsets + pair * kPanel + v * kLanes);
    });
    scales[v] = load(tile.span_scales + v * kLanes);
    offsets[v] = kPairs ? load(tile.offsets + v * kLanes) : Vec{};
  });
  alignas(kCacheLine) PlaneSums sums[2];
  const auto end_rows = [&](int first, int end) __attribute__((always_inline)) {
    for (int row = first; row < end; ++row) {
      const auto& header = *reinterpret_cast<const InputHeader*>(tile.x + row * kRowBytes);
      const PlaneSums& own = sums[unsigned(row) / kRegisterRows % 2];
      unroll<2>(SENNIT_UNROLLED(v) {
        const auto plane = [&](int index) __attribute__((always_inline)) {
          return load<Words>(own[index][unsigned(row) % kRegisterRows] + v * kLanes);
        };
        const Vec sum = to_floats((Ints)(plane(0) + (plane(1) << high_shift))) * scales[v];
        end_span<kPairs>(header, pairs[v], offsets[v], sum, tile.out + row * kPanel + v * kLanes);
      });
    }
  };
  int first = 0;
  for (; first < rows; first += kRegisterRows, tile.ahead += kSpanBlocks * tile.ahead_bytes) {
    const Byte* x = tile.x + first * kRowBytes;
    unroll<kRounds>(SENNIT_UNROLLED(round) {
      multiply_round<round>(x, planes);
      unroll<kRoundBlocks>(
          SENNIT_UNROLLED(block) { prefetch_block<Codes::kEight>(tile, round * kRoundBlocks + block); });
      constexpr int kShare = kRegisterRows / kRounds;
      if (first)
        end_rows(first - kRegisterRows + round * kShare, first - kRegisterRows + (round + 1) * kShare);
    });
    unroll<4>(SENNIT_UNROLLED(index) {
      store_tile<index>(sums[first / kRegisterRows % 2][index / 2][0] + index % 2 * kHalfPanel,
                        kWordRowBytes);
    });
  }
  end_rows(first - kRegisterRows, rows);
}

}  // namespace

void multiply_span_by_planes(const BlockFormat& format, Codes codes, const SpanTile& tile, int rows) {
  constexpr int kAll = kRegisterRows;
  configure_tiles({kAll, kAll, kAll, kAll, kAll, kAll, kAll, kAll});
  alignas(kCacheLine) Byte planes[2 * kPlaneBytes];
  // Q4_K's sub-scales are never negative, and a level times half of one fits a byte. That is quicker to
  // write.
  const bool by_nibbles = codes == Codes::kFour && format.bias == 0 && format.has_offsets;
  const auto write = by_nibbles               ? write_planes<Codes::kFour, true>
                     : codes == Codes::kFour  ? write_planes<Codes::kFour>
                     : codes == Codes::kTable ? write_planes<Codes::kTable>
                     : codes == Codes::kFive  ? write_planes<Codes::kFive>
                     : codes == Codes::kSix   ? write_planes<Codes::kSix>
                                              : write_planes<Codes::kEight>;
  write(tile, format.group, format.bias, planes);
  const auto multiply = !format.has_offsets            ? multiply_planes<0>
                        : format.group == kBlockInputs ? multiply_planes<4>
                                                       : multiply_planes<8>;
  multiply(tile, rows, planes, by_nibbles ? 4 : 8);
}

}  // namespace sennit::SENNIT_ISA
