// The tiles for CPUs that have no dot product of bytes.
#include "kernels/span_tile.h"

namespace sennit::SENNIT_ISA {
namespace {

// These products take two instructions or more, so taller tiles would gain little. For more rows, unpacking
// the codes once costs less than decoding them in each tile.
constexpr int kRows = 6;

template <Product kProduct>
SpanKernels find(Codes codes, int group) {
  constexpr bool kIsPairs = kProduct == Product::kPairs;
  const bool is_whole = group == kBlockInputs;
  if (codes == Codes::kEight) {
    return is_whole ? span_kernels<Codes::kEight, 32, kProduct, kRows>()
                    : span_kernels<Codes::kEight, 16, kProduct, kRows>();
  }
  if constexpr (kHasBytePairs) {
    if (codes == Codes::kTable && is_whole)
      return span_kernels<Codes::kTable, 32, kProduct, kIsPairs ? kRows : 1>();
  }
  if constexpr (kIsPairs) {
    if (codes == Codes::kTable) return span_kernels<Codes::kTable, 16, kProduct, 1>();
    if (codes == Codes::kFour) return span_kernels<Codes::kFour, 32, kProduct, kRows>();
    if constexpr (kMayScaleInIntegers) {
      if (codes == Codes::kFive && !is_whole) return span_kernels<Codes::kFive, 16, kProduct, kRows>();
    }
    if (codes == Codes::kFive) return span_kernels<Codes::kFive, 32, kProduct, 4>();
    return span_kernels<Codes::kSix, 16, kProduct, kRows>();
  }
  return {};
}

template <bool kMayRun>
SpanKernels find_if(Codes codes, int group, Product product) {
  if constexpr (kMayRun) {
    constexpr Product kBest = kMayRun && kHasBytePairs ? Product::kPairs : Product::kShorts;
    return product == kBest ? find<kBest>(codes, group)
                            : find<kMayRun ? Product::kShorts : kBest>(codes, group);
  }
  return {};
}

}  // namespace

SpanKernels find_plain_kernels(Codes codes, int group, Product product) {
  return find_if<!kHasByteDot>(codes, group, product);
}

}  // namespace sennit::SENNIT_ISA
