// Every file in this folder is compiled once per instruction set, into that set's namespace.
#pragma once

#include "core/ops.h"
#include "simd/math.h"

namespace sennit::SENNIT_ISA {

#define SENNIT_DECLARE(Op) void run(const Op& op, const Step& step, Team& team);
SENNIT_FOR_EACH_OP(SENNIT_DECLARE)
#undef SENNIT_DECLARE

extern const Kernels kKernels;

}  // namespace sennit::SENNIT_ISA
