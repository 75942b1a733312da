#include "runtime/isa.h"

#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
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
SENNIT_DECLARE(amx)
SENNIT_DECLARE(amx_model)
SENNIT_DECLARE(neon)
SENNIT_DECLARE(neon_bf16)

namespace sennit {
namespace {

using KernelList = std::vector<const Kernels*>;

#if defined(__x86_64__)
constexpr int kTileData = 18;  // the part of a thread's state that holds AMX's tiles

[[maybe_unused]] bool can_use_amx() {
#ifdef __linux__
  constexpr unsigned kTilesBytesAndBf16 = 1 << 24 | 1 << 25 | 1 << 22;
  constexpr int kGetSupported = 0x1021;
  uint64_t supported = 0;
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  return (d & kTilesBytesAndBf16) == kTilesBytesAndBf16 &&
         syscall(SYS_arch_prctl, kGetSupported, &supported) == 0 && supported >> kTileData & 1;
#else
  return false;
#endif
}

bool detect_byte_dot(int vector_bytes) {
  constexpr unsigned kAvxVnni = 1 << 4;
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  return vector_bytes == 64 ? __builtin_cpu_supports("avx512vnni") : a & kAvxVnni;
}

void add_native(KernelList& found) {
  // __builtin_cpu_supports also checks that the system saves the registers.
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(c & bit_F16C)) return;
  found.push_back(&avx2::kKernels);
#ifdef SENNIT_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return;
  }
  found.push_back(&avx512::kKernels);
  if (!__builtin_cpu_supports("avx512bf16") || !has_byte_dot(64)) return;
  // On Intel's cores the bf16 dot product has half the peak of fp32 arithmetic.
  found.insert(found.end() - is_intel(), &avx512_bf16::kKernels);
  if (can_use_amx()) found.push_back(&amx::kKernels);
#endif
}
#elif defined(__aarch64__)
#ifdef __linux__
bool has_bf16() { return getauxval(AT_HWCAP2) & 1 << 14; }
bool is_apple() {
  constexpr unsigned kCanReadIds = 1 << 11, kApple = 0x61;
  uint64_t id = 0;
  if (getauxval(AT_HWCAP) & kCanReadIds) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return (id >> 24 & 0xff) == kApple;
}
bool detect_byte_dot(int) { return getauxval(AT_HWCAP) & 1 << 20; }
#elif defined(__APPLE__)
bool has_bf16() {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_BF16", &value, &size, nullptr, 0) == 0 && value;
}
bool is_apple() { return true; }
bool detect_byte_dot(int) { return true; }
#else
bool has_bf16() { return false; }
bool is_apple() { return false; }
bool detect_byte_dot(int) { return false; }
#endif

void add_native(KernelList& found) {
  found.push_back(&neon::kKernels);
  // On Apple's cores the bf16 dot product has half the peak of fp32 arithmetic.
  if (has_bf16() && has_byte_dot(16)) found.insert(found.end() - is_apple(), &neon_bf16::kKernels);
}
#else
bool detect_byte_dot(int) { return false; }
void add_native(KernelList&) {}
#endif

}  // namespace

bool has_byte_dot(int vector_bytes) {
  static const bool in_widest = detect_byte_dot(64), in_others = detect_byte_dot(32);
  return vector_bytes == 64 ? in_widest : in_others;
}

bool is_intel() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

bool has_byte_matrices() {
#if defined(__aarch64__) && defined(__linux__)
  static const bool has_i8mm = has_byte_dot(16) && getauxval(AT_HWCAP2) & 1 << 13;
  return has_i8mm;
#else
  return false;
#endif
}

KernelList available_kernels() {
  KernelList found{&portable::kKernels};
#ifdef SENNIT_AMX_MODEL
  found.insert(found.begin(), &amx_model::kKernels);
#endif
  add_native(found);
  return found;
}

const Kernels& enabled(const Kernels& kernels) {
#if defined(SENNIT_AVX512) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023;
  require(
      &kernels != &amx::kKernels || syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0,
      "the system refused this process the use of AMX, as Linux does if a thread has a small signal stack; "
      "set SENNIT_ISA=avx512, and start any job anew");
#endif
  return kernels;
}

const Kernels& select_kernels(std::string name) {
  if (const char* forced = std::getenv("SENNIT_ISA"); name.empty() && forced) name = forced;
  const KernelList found = available_kernels();
  std::string names;
  for (const Kernels* kernels : found) {
    if (name == kernels->name) return *kernels;
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  require(name.empty(), "SENNIT_ISA is '", name, "', which this CPU can't run; unset it or choose from ",
          names);
  return *found.back();
}

}  // namespace sennit
