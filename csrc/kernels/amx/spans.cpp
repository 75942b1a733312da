// The integer product on AMX. Unpacked levels are already in the order that a tile register wants.
#include "kernels/amx/config.h"
#include "kernels/span_tile.h"

namespace sennit::SENNIT_ISA {
namespace {

constexpr int kRowBytes = input_bytes(Product::kBytes);
using GroupSums = int32_t[kRegisterRows][kPanel];

// Even and odd groups have registers of their own, so that one is multiplied while the other is stored.
template <int kGroup, int kParity>
SENNIT_INLINE void multiply_group(const SpanTile& tile, int group) {
  load_tile<kFirstX + kParity>(tile.x + sizeof(InputHeader) + group * kGroup, kRowBytes);
  unroll<2>(SENNIT_UNROLLED(half) {
    constexpr int kSums = 2 * kParity + half, kWeights = kFirstWeights + half;
    load_tile<kWeights>(tile.codes + group * kGroup * kPanel + half * kRegisterBytes, kWordRowBytes);
    zero_tile<kSums>();
    dot_byte_tiles<kSums, kFirstX + kParity, kWeights>();
  });
}

template <int kParity>
SENNIT_INLINE void store_group(GroupSums& sums) {
  unroll<2>(
      SENNIT_UNROLLED(half) { store_tile<2 * kParity + half>(sums[0] + half * kHalfPanel, sizeof sums[0]); });
}

template <int kGroup>
SENNIT_INLINE void scale_group(SpanTile tile, int rows, int group, const GroupSums& products) {
  for (int row = 0; row < rows; ++row, tile.x += kRowBytes, tile.out += kPanel) {
    const int32_t start = reinterpret_cast<const InputHeader*>(tile.x)->starts[group];
    Ints sums[1][2] = {{load<Ints>(products[row]) + start, load<Ints>(products[row] + kHalfPanel) + start}};
    add_group<Product::kBytes, kGroup == kBlockInputs>(tile, group, 0, sums);
  }
}

// The vector units scale each group while the tile unit multiplies the next.
template <int kGroup>
__attribute__((noinline)) void multiply_groups(const SpanTile& tile, int rows) {
  constexpr int kGroups = kBlockInputs / kGroup, kSteps = kGroup / 4;
  configure_tiles({rows, rows, rows, rows, rows, rows, kSteps, kSteps}, kGroup);
  const int num_groups = tile.num_blocks * kGroups;
  alignas(kCacheLine) GroupSums sums[2];
  multiply_group<kGroup, 0>(tile, 0);
  for (int even = 0; even < num_groups; even += 2) {
    unroll<2>(SENNIT_UNROLLED(parity) {
      const int group = even + parity;
      if (group == num_groups) return;
      if (group % kGroups == 0) prefetch_block<Codes::kEight>(tile, group / kGroups);
      store_group<parity>(sums[parity]);
      if (group + 1 < num_groups) multiply_group<kGroup, 1 - parity>(tile, group + 1);
      scale_group<kGroup>(tile, rows, group, sums[parity]);
    });
  }
}

template <int kGroup, int... kIndex>
SpanKernels by_height(std::integer_sequence<int, kIndex...>) {
  static constexpr SpanKernel kKernels[] = {
      [](const SpanTile& tile) { multiply_groups<kGroup>(tile, kIndex + 1); }...};
  return {kKernels, sizeof...(kIndex)};
}

}  // namespace

SpanKernels find_matrix_kernels(int group) {
  static_assert(kRegisterRows <= kMaxSpanRows);
  constexpr auto kHeights = std::make_integer_sequence<int, kRegisterRows>{};
  return group == kBlockInputs ? by_height<32>(kHeights) : by_height<16>(kHeights);
}

}  // namespace sennit::SENNIT_ISA
