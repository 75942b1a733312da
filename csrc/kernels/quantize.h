// Reading weights back out of a quantised panel.
#pragma once

#include "simd/vector.h"

namespace sennit::SENNIT_ISA {

// Writes one output's matrix.inputs weights.
void read_quantized_column(const Matrix& matrix, const Byte* panel, int column, float* out);

}  // namespace sennit::SENNIT_ISA
