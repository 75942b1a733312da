// Settings of a thread that hold while it computes, and that a caller's thread gets back afterwards.
#pragma once

#include <sched.h>

#include <cfenv>
#include <cstdint>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace sennit {

// Round to nearest, no traps and no denormals, whatever the caller had set.
class FloatMode {
 public:
#if defined(__x86_64__)
  FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9FC0); }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  FloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
#if defined(__aarch64__)
    asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
#endif
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// Keeps the thread to these CPUs. With none, or if the system refuses, it stays free.
class Placement {
 public:
#ifdef __linux__
  explicit Placement(const std::vector<int>& cpus) {
    if (cpus.empty() || sched_getaffinity(0, sizeof saved_, &saved_)) return;
    cpu_set_t wanted;
    CPU_ZERO(&wanted);
    for (const int cpu : cpus) CPU_SET(cpu, &wanted);
    is_placed_ = sched_setaffinity(0, sizeof wanted, &wanted) == 0;
  }
  ~Placement() {
    if (is_placed_) sched_setaffinity(0, sizeof saved_, &saved_);
  }

 private:
  cpu_set_t saved_;
  bool is_placed_ = false;
#else
  explicit Placement(const std::vector<int>&) {}
#endif
};

}  // namespace sennit
