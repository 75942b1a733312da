#include "runtime/crew.h"

#include <pthread.h>
#include <signal.h>

#include "runtime/clock.h"
#include "runtime/require.h"
#include "runtime/thread_state.h"

namespace sennit {
namespace {

constexpr int kPieceBits = 20;
constexpr uint64_t kPieceMask = (1 << kPieceBits) - 1;
constexpr uint64_t kStop = ~kPieceMask;  // a ticket without pieces
// Looking at every other thread's share would cost the square of the thread count. Only the leader does.
constexpr int kNeighbours = 8;
// Some microseconds. After that, a thread that this one is waiting for may need its core.
constexpr int kSpinsBeforeYield = 200;
// Long enough to bridge the host's work between two steps, with hundreds of sequences.
constexpr double kHelperSpinSeconds = 2e-3;
// A piece that takes this long has probably lost its core. Sleeping lets the system give it the leader's.
constexpr double kLeaderSpinSeconds = 3e-4;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether the condition came true in time.
template <class Condition>
bool spin_until(Condition condition, double seconds) {
  for (int spins = 0; spins < kSpinsBeforeYield; ++spins, relax()) {
    if (condition()) return true;
  }
  for (const double deadline = now() + seconds; now() < deadline; std::this_thread::yield()) {
    if (condition()) return true;
  }
  return false;
}

void run_piece(const Phase& phase, int64_t piece, Byte* scratch) {
  const auto first_item = [&](int64_t index) { return phase.num_items * index / phase.num_pieces; };
  phase.run(phase.body, first_item(piece), first_item(piece + 1), scratch);
}

}  // namespace

void Team::run(Phase phase, const Upcoming* upcoming) {
  crew_ ? crew_->run(phase, upcoming) : phase.run(phase.body, 0, phase.num_items, scratch_);
}

Crew::Crew(const std::vector<Cpus>& places)
    : size_(places.size()), scratch_((size_ + 1) * kScratchBytes, false), claimed_(size_), finished_(size_) {
  // Helpers inherit a full mask, so that signals reach the application's own threads.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  try {
    for (int index = 1; index < size_; ++index)
      helpers_.emplace_back(&Crew::serve, this, index, places[index]);
  } catch (const std::system_error&) {
    stop();
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  require(int(helpers_.size()) == size_ - 1, "the system refused to start ", size_,
          " threads; ask for fewer");
}

Crew::~Crew() { stop(); }

void Crew::stop() {
  ticket_ = kStop;
  {
    const std::lock_guard lock(sleep_);
    wake_helpers_.notify_all();
  }
  for (std::thread& helper : helpers_) helper.join();
  helpers_.clear();
}

void Crew::run(Phase phase, const Upcoming* upcoming) {
  phase.num_pieces = least(phase.num_pieces, kPieceMask);
  if (model && phase.num_pieces > 1) {
    return model->add_phase(phase.num_pieces, [&](int64_t piece) { run_piece(phase, piece, scratch(0)); });
  }
  if (size_ == 1 || phase.num_pieces <= 1) return phase.run(phase.body, 0, phase.num_items, scratch(0));
  phase_ = phase;
  if (upcoming) upcoming_.post(*upcoming);
  num_published_ += phase.num_pieces;
  const uint64_t ticket = ++serial_ << kPieceBits | phase.num_pieces;
  ticket_ = ticket;
  if (num_sleeping_ > 0) {
    const std::lock_guard lock(sleep_);
    num_sleeping_ = 0;
    wake_helpers_.notify_all();
  }
  work(0, ticket, size_);
  wait_until_done();
}

// The next piece of a thread's share, or -1 if all are taken or the phase is over.
int64_t Crew::claim(int owner, uint64_t ticket) {
  const int64_t num_pieces = ticket & kPieceMask;
  const int64_t first = share_start(num_pieces, owner, size_),
                end = share_start(num_pieces, owner + 1, size_);
  const uint64_t serial = ticket & ~kPieceMask;
  std::atomic<uint64_t>& claimed = claimed_[owner].value;
  for (uint64_t seen = claimed.load(std::memory_order_acquire);;) {
    // Another serial is an earlier phase's, if this one is still on. It can't end without changing the word.
    const bool is_begun = (seen & ~kPieceMask) == serial;
    if (!is_begun && ticket_.load(std::memory_order_acquire) != ticket) return -1;
    const int64_t taken = is_begun ? seen & kPieceMask : 0;
    if (first + taken == end) return -1;
    if (claimed.compare_exchange_weak(seen, serial | (taken + 1), std::memory_order_acq_rel))
      return first + taken;
  }
}

void Crew::work(int index, uint64_t ticket, int num_shares) {
  for (int distance = 0; distance < num_shares; ++distance) {
    uint64_t count = 0;
    for (int64_t piece; (piece = claim((index + distance) % size_, ticket)) >= 0; ++count) {
      run_piece(phase_, piece, scratch(index));
    }
    if (count) finished_[index].value += count;
  }
}

bool Crew::is_done() const {
  uint64_t total = 0;
  for (const Word& finished : finished_) total += finished.value;
  return total == num_published_;
}

void Crew::wait_until_done() {
  head_start_.fetch(upcoming_.read(), 0, size_, [&] { return is_done(); });
  if (spin_until([&] { return is_done(); }, kLeaderSpinSeconds)) return;
  std::unique_lock lock(sleep_);
  is_leader_sleeping_ = true;
  wake_leader_.wait(lock, [&] { return is_done(); });
  is_leader_sleeping_ = false;
}

uint64_t Crew::wait_for_ticket(uint64_t seen) {
  if (!spin_until([&] { return ticket_.load(std::memory_order_acquire) != seen; }, kHelperSpinSeconds)) {
    std::unique_lock lock(sleep_);
    while (++num_sleeping_, ticket_ == seen) wake_helpers_.wait(lock);
  }
  return ticket_.load(std::memory_order_acquire);
}

void Crew::serve(int index, const Cpus& place) {
  const FloatMode mode;
  const Placement placement(place);
  HeadStart head_start;
  for (uint64_t ticket = 0; (ticket = wait_for_ticket(ticket)) != kStop;) {
    work(index, ticket, least(size_, kNeighbours));
    if (is_leader_sleeping_) {
      const std::lock_guard lock(sleep_);
      wake_leader_.notify_one();
    }
    head_start.fetch(upcoming_.read(), index, size_,
                     [&] { return ticket_.load(std::memory_order_relaxed) != ticket; });
  }
}

}  // namespace sennit
