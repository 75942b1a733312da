#include "runtime/isa.h"

#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "runtime/require.h"

#define SENNIT_DECLARE(isa)      \
  namespace sennit::isa {        \
  extern const Kernels kKernels; \
  }
SENNIT_DECLARE(portable)
SENNIT_DECLARE(avx2)
SENNIT_DECLARE(avx512)
SENNIT_DECLARE(avx512_bf16)

namespace sennit {

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found{&portable::kKernels};
#ifdef __x86_64__
  // __builtin_cpu_supports also checks that the system saves the registers.
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(c & bit_F16C)) return found;
  found.push_back(&avx2::kKernels);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back(&avx512::kKernels);
  if (!__builtin_cpu_supports("avx512bf16")) return found;
  found.push_back(&avx512_bf16::kKernels);
#endif
  return found;
}

const Kernels& select_kernels(std::string name) {
  if (const char* forced = std::getenv("SENNIT_ISA"); name.empty() && forced) name = forced;
  const std::vector<const Kernels*> available = available_kernels();
  if (name.empty()) return *available.back();
  std::string names;
  for (const Kernels* kernels : available) {
    if (name == kernels->name) return *kernels;
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw std::invalid_argument("SENNIT_ISA is '" + name +
                              "', which this CPU can't run; unset it or choose from " + names);
}

}  // namespace sennit
