// The one place that decides which instruction set runs.
#pragma once

#include <string>
#include <vector>

#include "core/ops.h"

namespace sennit {

// What this CPU can run, slowest first.
std::vector<const Kernels*> available_kernels();

// The named set; if the name is empty, the one that SENNIT_ISA names, else the fastest.
const Kernels& select_kernels(std::string name = "");

}  // namespace sennit
