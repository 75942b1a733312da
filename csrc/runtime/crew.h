// The threads behind a Team. The caller leads: it publishes a phase, works on it, and goes on when every
// piece is done. A helper that is slow, asleep or preempted is simply not waited for, unless it holds a
// piece.
//
// Only the leader writes the phase, and each thread has lines of its own for its share and for its progress.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/team.h"
#include "runtime/head_start.h"
#include "runtime/memory.h"
#include "runtime/scaling.h"

namespace sennit {

using Cpus = std::vector<int>;

class Crew {
 public:
  // For each thread, the CPUs that it must keep to, or none. The first is the leader.
  explicit Crew(const std::vector<Cpus>& places);
  ~Crew();

  void run(Phase phase, const Upcoming* upcoming);

  Byte* team_scratch() const { return scratch(size_); }

  std::mutex turn;                // held by whoever leads
  ScalingModel* model = nullptr;  // if set, the leader does all the work, and reports each piece's time

 private:
  // Two lines, because CPUs fetch lines in pairs.
  struct alignas(2 * kCacheLine) Word {
    std::atomic<uint64_t> value{0};
  };

  Byte* scratch(int index) const { return scratch_.data() + index * kScratchBytes; }
  int64_t claim(int owner, uint64_t ticket);
  void work(int index, uint64_t ticket, int num_shares);
  bool is_done() const;
  void wait_until_done();
  uint64_t wait_for_ticket(uint64_t seen);
  void serve(int index, const Cpus& place);
  void stop();

  const int size_;
  Memory scratch_;
  std::vector<Word> claimed_;   // by share: a serial number above how many of its pieces are taken
  std::vector<Word> finished_;  // by thread: pieces, over all phases

  // The leader's own, apart from what helpers read.
  alignas(2 * kCacheLine) uint64_t serial_ = 0;  // phases so far
  uint64_t num_published_ = 0;                   // pieces so far
  HeadStart head_start_;

  // A ticket is a phase's serial number above its number of pieces. The phase is read only by a thread that
  // holds one of those pieces, and so can't change under it.
  alignas(2 * kCacheLine) std::atomic<uint64_t> ticket_{0};
  Phase phase_{};
  UpcomingNotice upcoming_;

  alignas(2 * kCacheLine) std::atomic<int> num_sleeping_{0};
  std::atomic<bool> is_leader_sleeping_{false};
  std::mutex sleep_;
  std::condition_variable wake_helpers_, wake_leader_;
  std::vector<std::thread> helpers_;
};

}  // namespace sennit
