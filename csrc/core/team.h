// A kernel's handle on the threads. The kernel itself runs on one thread, and hands out phases of work items.
#pragma once

#include <type_traits>

#include "core/types.h"

namespace sennit {

// Hands out pieces of one stretch of memory. Copy it to get the pieces back at the end of a scope.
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
  friend class Team;

  Byte* next_;
  Byte* end_;
};

// Items 0 to `num_items`, cut into `num_pieces` equal runs. A piece is what a thread takes at a time.
struct Phase {
  void (*run)(const void* body, int64_t first, int64_t end, Byte* scratch);
  const void* body;
  int64_t num_items;
  int64_t num_pieces;
};

// Where a thread's own share of a phase's pieces begins.
SENNIT_INLINE int64_t share_start(int64_t num_pieces, int thread, int num_threads) {
  return ceil_div(num_pieces * thread, num_threads);
}

SENNIT_INLINE bool ends_share(int64_t num_pieces, int64_t piece, int num_threads) {
  return piece * num_threads / num_pieces != (piece + 1) * num_threads / num_pieces;
}

// Weights that a later phase will share out by the panel.
struct Upcoming {
  const Byte* data = nullptr;
  int64_t num_panels = 0;
  int64_t panel_bytes = 0;
};

class Crew;

// A body is called as body(item) or body(item, scratch), on any thread, with that thread's own scratch
// memory. Both kinds of phase return when every item is done.
class Team {
 public:
  Team(Crew& crew, int count, Byte* scratch) : crew_(&crew), count_(count), scratch_(scratch) {}

  // A team of the calling thread alone, for use inside a work item. Its bodies get the item's scratch memory
  // too, so either they or their kernel may use it, and not both.
  SENNIT_INLINE explicit Team(Scratch scratch) : scratch_(scratch.next_) {}

  // How many threads to divide work for.
  SENNIT_INLINE int count() const { return count_; }

  // For what a kernel prepares before its phases, which their bodies may then read.
  SENNIT_INLINE Scratch scratch() const { return Scratch(scratch_); }

  // From the next `share` on, a thread that waits fetches the start of its part of these weights.
  void expect(const Upcoming& weights) { upcoming_ = weights; }

  // For items that each take a microsecond or more. A thread walks its own contiguous share, so that it reads
  // one stream, and then helps its neighbours.
  template <class Body>
  SENNIT_INLINE void share(int64_t num_items, const Body& body) {
    run({run_items<Body>, &body, num_items, num_items}, &upcoming_);
  }

  // For cheap items that each handle about `item_floats` values. A little work stays on the calling thread.
  template <class Body>
  SENNIT_INLINE void split(int64_t num_items, int64_t item_floats, const Body& body) {
    const int64_t worthwhile = least(num_items * item_floats / kPieceFloats, kPiecesPerThread * count_);
    run({run_items<Body>, &body, num_items, least(most(worthwhile, 1), num_items)}, nullptr);
  }

 private:
  // About a microsecond of work, which is what it costs to hand a piece to another core.
  static constexpr int64_t kPieceFloats = 4096;
  static constexpr int kPiecesPerThread = 4;

  template <class Body>
  static void run_items(const void* given, int64_t first, int64_t end, [[maybe_unused]] Byte* scratch) {
    const Body body = *static_cast<const Body*>(given);  // a copy, so that its captures can stay in registers
    for (int64_t item = first; item < end; ++item) {
      if constexpr (std::is_invocable_v<Body, int64_t>) {
        body(item);
      } else {
        body(item, Scratch(scratch));
      }
    }
  }

  void run(Phase phase, const Upcoming* upcoming);

  Crew* crew_ = nullptr;
  int count_ = 1;
  Byte* scratch_;
  Upcoming upcoming_;
};

}  // namespace sennit
