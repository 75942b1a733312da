// Keeps memory busy between matmuls: a waiting thread fetches the weights that it will be dealt next.
#pragma once

#include <atomic>

#include "core/team.h"

namespace sennit {

// The leader's notice of them. A late reader may get parts of two notices, which only wastes its prefetches.
class UpcomingNotice {
 public:
  void post(const Upcoming& weights) {
    data_.store(weights.data, std::memory_order_relaxed);
    num_panels_.store(weights.num_panels, std::memory_order_relaxed);
    panel_bytes_.store(weights.panel_bytes, std::memory_order_relaxed);
  }

  Upcoming read() const {
    return {data_.load(std::memory_order_relaxed), num_panels_.load(std::memory_order_relaxed),
            panel_bytes_.load(std::memory_order_relaxed)};
  }

 private:
  std::atomic<const Byte*> data_{nullptr};
  std::atomic<int64_t> num_panels_{0}, panel_bytes_{0};
};

// One thread's progress through the start of its share.
class HeadStart {
 public:
  // Fetches until `is_called` or until there is enough. A later call for the same weights goes on from there.
  template <class Condition>
  void fetch(const Upcoming& weights, int thread, int num_threads, Condition is_called) {
    if (weights.data != data_) {
      data_ = weights.data;
      const auto start = [&](int share) {
        return reinterpret_cast<uintptr_t>(data_) +
               share_start(weights.num_panels, share, num_threads) * weights.panel_bytes;
      };
      next_ = start(thread);
      end_ = next_ + least(start(thread + 1) - next_, kMostBytes);
    }
    for (; next_ < end_ && !is_called(); next_ += kBurstBytes) {
      for (int line = 0; line < kBurstBytes; line += kCacheLine)
        __builtin_prefetch(reinterpret_cast<const void*>(next_ + line), 0, 2);
    }
  }

 private:
  static constexpr int kMostBytes = 128 << 10;  // ten microseconds, and a quarter of a small L2
  static constexpr int kBurstBytes = 1 << 10;   // a tenth of a microsecond

  const Byte* data_ = nullptr;
  uintptr_t next_ = 0, end_ = 0;
};

}  // namespace sennit
