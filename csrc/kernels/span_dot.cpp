// The tiles for VNNI and for Arm's dot product.
#include "kernels/span_tile.h"

namespace sennit::SENNIT_ISA {
namespace {

// With more rows than this, unpacking the codes once costs less than decoding them in each tile.
constexpr bool kHolds = holds_totals(Product::kBytes);
constexpr int kPackedRows = kHolds ? kHeldRows : 4, kTallRows = kHolds ? kHeldRows : kVectorRows;

template <Product kProduct>
SpanKernels find(Codes codes, int group) {
  const bool is_whole = group == kBlockInputs;
  if (codes == Codes::kEight) {
    return is_whole ? span_kernels<Codes::kEight, 32, kProduct, kTallRows>()
                    : span_kernels<Codes::kEight, 16, kProduct, kTallRows>();
  }
  if (codes == Codes::kTable) {
    return is_whole ? span_kernels<Codes::kTable, 32, kProduct, kPackedRows>()
                    : span_kernels<Codes::kTable, 16, kProduct, kHolds ? kHeldRows : 2>();
  }
  if (codes == Codes::kFour) return span_kernels<Codes::kFour, 32, kProduct, kPackedRows>();
  if (codes == Codes::kFive) return span_kernels<Codes::kFive, 32, kProduct, kPackedRows>();
  return span_kernels<Codes::kSix, 16, kProduct, kPackedRows>();
}

template <bool kMayRun>
SpanKernels find_if(Codes codes, int group) {
  if constexpr (kMayRun) return find<kMayRun ? Product::kBytes : Product::kShorts>(codes, group);
  return {};
}

}  // namespace

SpanKernels find_dot_kernels(Codes codes, int group) { return find_if<kMayHaveByteDot>(codes, group); }

}  // namespace sennit::SENNIT_ISA
