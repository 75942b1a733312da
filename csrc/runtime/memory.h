#pragma once

#include <vector>

#include "core/types.h"

namespace sennit {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

size_t system_page_bytes();

// Asks that untouched pages come from this NUMA node, or from these in turn. Returns whether the system
// agreed.
bool prefer_nodes(uintptr_t address, size_t size, const std::vector<int>& nodes);

// Zero-filled address space that costs memory only where it has been written.
class Memory {
 public:
  Memory(size_t size, bool huge_pages);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  Byte* data() const { return data_; }
  size_t size() const { return size_; }

  // Returns whole system pages to the system. Their contents are lost.
  void release(size_t offset, size_t size);

 private:
  void* mapping_;
  size_t mapped_;
  Byte* data_;
  size_t size_;
};

}  // namespace sennit
