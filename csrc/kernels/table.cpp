#include "kernels/kernels.h"
#include "kernels/tile.h"

#define SENNIT_QUOTE(name) #name
#define SENNIT_NAME(name) SENNIT_QUOTE(name)
#define SENNIT_ENTRY(Op) run,

namespace sennit::SENNIT_ISA {

const Kernels kKernels = {SENNIT_NAME(SENNIT_ISA), input_dtype(DType::kBFloat16) == DType::kBFloat16,
                          kBf16DepthMultiple, SENNIT_FOR_EACH_OP(SENNIT_ENTRY)};

}  // namespace sennit::SENNIT_ISA
