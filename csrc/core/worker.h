// One thread's handle on the team that replays a plan. Every thread runs every kernel.
#pragma once

#include "core/types.h"

namespace sennit {

struct Team;

// Hands out pieces of a thread's private memory. Copy it to get the pieces back at the end of a scope.
class Scratch {
 public:
  SENNIT_INLINE explicit Scratch(Byte* memory) : next_(memory), end_(memory + kScratchBytes) {}

  template <class T>
  SENNIT_INLINE T* take(int64_t count) {
    Byte* piece = next_;
    next_ += round_up(count * sizeof(T), kCacheLine);
    if (next_ > end_) __builtin_trap();
    return reinterpret_cast<T*>(piece);
  }

 private:
  Byte* next_;
  Byte* end_;
};

class Worker {
 public:
  Worker(Team& team, int index, int count, Byte* scratch);

  SENNIT_INLINE int count() const { return count_; }
  SENNIT_INLINE bool is_leader() const { return index_ == 0; }
  SENNIT_INLINE Scratch scratch() const { return Scratch(scratch_); }

  void barrier();

  // For cheap items of equal cost: a fixed, contiguous share each. Ends with a barrier.
  template <class Body>
  SENNIT_INLINE void split(int64_t num_items, Body body) {
    const int64_t end = num_items * (index_ + 1) / count_;
    for (int64_t item = num_items * index_ / count_; item < end; ++item) body(item);
    barrier();
  }

  // A thread walks its own contiguous share, so that it reads one stream, and then helps its neighbours.
  // Ends with a barrier.
  template <class Body>
  SENNIT_INLINE void share(int64_t num_items, Body body) {
    start_sharing();
    for (int64_t item; (item = claim(num_items)) >= 0;) body(item);
    barrier();
  }

 private:
  void start_sharing();
  int64_t claim(int64_t num_items);

  Team& team_;
  int index_;
  int count_;
  Byte* scratch_;
  int round_ = 0;
  int neighbour_ = 0;
};

}  // namespace sennit
