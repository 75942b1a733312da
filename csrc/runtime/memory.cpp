#include "runtime/memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "runtime/require.h"

namespace sennit {
namespace {

// AddressSanitizer takes all of a mapping to be valid, so tell it about the margins around the data.
void guard([[maybe_unused]] void* begin, [[maybe_unused]] void* end, [[maybe_unused]] bool is_on) {
#ifdef __SANITIZE_ADDRESS__
  const size_t size = static_cast<Byte*>(end) - static_cast<Byte*>(begin);
  (is_on ? __asan_poison_memory_region : __asan_unpoison_memory_region)(begin, size);
#endif
}

}  // namespace

size_t system_page_bytes() { return sysconf(_SC_PAGESIZE); }

bool prefer_nodes([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t size,
                  const std::vector<int>& nodes) {
  constexpr int kMaxNodes = 1024, kWordBits = 8 * sizeof(long);
  unsigned long mask[kMaxNodes / kWordBits] = {};
  for (const int node : nodes) {
    require(node >= 0 && node < kMaxNodes, "there is no node ", node);
    mask[node / kWordBits] |= 1ul << node % kWordBits;
  }
#ifdef __linux__
  constexpr int kPreferred = 1, kInterleave = 3;
  return syscall(SYS_mbind, address, size, nodes.size() == 1 ? kPreferred : kInterleave, mask, kMaxNodes + 1,
                 0) == 0;
#else
  return false;
#endif
}

Memory::Memory(size_t size, bool huge_pages) : mapped_(size + 2 * kHugePageBytes), size_(size) {
  if (mapped_ < size) throw std::bad_alloc();
  mapping_ =
      mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<Byte*>(mapping_) + (-reinterpret_cast<uintptr_t>(mapping_) & (kHugePageBytes - 1));
  guard(mapping_, data_, true);
  guard(data_ + size_, static_cast<Byte*>(mapping_) + mapped_, true);
#ifdef MADV_HUGEPAGE
  madvise(mapping_, mapped_, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#else
  (void)huge_pages;
#endif
}

Memory::~Memory() {
  guard(mapping_, data_, false);
  guard(data_ + size_, static_cast<Byte*>(mapping_) + mapped_, false);
  munmap(mapping_, mapped_);
}

void Memory::release(size_t offset, size_t size) {
  const size_t page = system_page_bytes(), end = round_up(size_, page);
  require(offset <= end && size <= end - offset && offset % page == 0 && size % page == 0,
          "the range to release must be whole system pages inside the memory");
#ifdef __linux__
  madvise(data_ + offset, size, MADV_DONTNEED);
#else
  mmap(data_ + offset, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
#endif
}

}  // namespace sennit
