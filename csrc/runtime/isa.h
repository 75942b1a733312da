// The one place that decides which instruction set runs.
#pragma once

#include <string>
#include <vector>

#include "core/ops.h"

namespace sennit {

// What this CPU can run, slowest first.
std::vector<const Kernels*> available_kernels();

// Asks the system for what a set needs before it can run. AMX enlarges every signal's frame in the process.
const Kernels& enabled(const Kernels& kernels);

// The named set; if the name is empty, the one that SENNIT_ISA names, else the fastest.
const Kernels& select_kernels(std::string name = "");

}  // namespace sennit
