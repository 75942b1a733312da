#include "runtime/thread_pool.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "runtime/memory.h"
#include "runtime/require.h"

namespace sennit {
namespace {

// Long enough to bridge the scheduler's work between two steps.
constexpr auto kSpinBetweenJobs = std::chrono::microseconds(1000);
// Some tens of microseconds. After that the thread waited for may need this core.
constexpr int kSpinsBeforeYield = 2000;
// Looking at every other thread's share would cost the square of the thread count.
constexpr int kNeighbours = 8;

void relax(int spins) {
  if (spins > kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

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

// Two lines, because CPUs fetch lines in pairs.
struct alignas(2 * kCacheLine) Counter {
  std::atomic<int64_t> value{0};
};

}  // namespace

struct Team {
  explicit Team(int threads) : count(threads), scratch(threads * kScratchBytes, false), claimed(2 * threads) {
    workers.reserve(count);
    for (int index = 0; index < count; ++index) {
      workers.push_back(
          std::make_unique<Member>(*this, index, count, scratch.data() + index * kScratchBytes));
    }
    // Helpers inherit a full mask, so that signals reach the application's own threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    try {
      for (int index = 1; index < count; ++index) helpers.emplace_back([this, index] { serve(index); });
    } catch (const std::system_error&) {
      stop();
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    require(int(helpers.size()) == count - 1, "the system refused to start ", count,
            " threads; ask for fewer");
  }

  ~Team() { stop(); }

  void stop() {
    publish(nullptr);
    for (std::thread& helper : helpers) helper.join();
    helpers.clear();
  }

  void publish(const std::function<void(Worker&)>* next) {
    job = next;
    {
      const std::lock_guard lock(sleep);
      jobs.value.fetch_add(1, std::memory_order_release);
    }
    wake.notify_all();
  }

  void work(int index) {
    const FloatMode mode;
    (*job)(*workers[index]);
    workers[index]->barrier();
  }

  void serve(int index) {
    for (int64_t done = 0;; ++done) {
      const auto has_job = [&] { return jobs.value.load(std::memory_order_acquire) != done; };
      const auto deadline = std::chrono::steady_clock::now() + kSpinBetweenJobs;
      for (int spins = 0; !has_job() && std::chrono::steady_clock::now() < deadline; ++spins) relax(spins);
      if (!has_job()) {
        std::unique_lock lock(sleep);
        wake.wait(lock, has_job);
      }
      if (!job) return;
      work(index);
    }
  }

  struct alignas(2 * kCacheLine) Member : Worker {
    using Worker::Worker;
  };

  const int count;
  Memory scratch;
  std::vector<std::unique_ptr<Member>> workers;
  std::vector<std::thread> helpers;
  const std::function<void(Worker&)>* job = nullptr;
  std::mutex turn, sleep;
  std::condition_variable wake;
  Counter jobs, arrivals;
  std::vector<Counter> claimed;  // [thread][round parity]: items taken from that thread's share
};

Worker::Worker(Team& team, int index, int count, Byte* scratch)
    : team_(team), index_(index), count_(count), scratch_(scratch) {}

void Worker::barrier() {
  if (count_ == 1) return;
  // Arrivals only ever grow, so a barrier needs no reset: it is passed at the next multiple of the count.
  const int64_t passed = round_up(team_.arrivals.value.fetch_add(1, std::memory_order_acq_rel) + 1, count_);
  for (int spins = 0; team_.arrivals.value.load(std::memory_order_acquire) < passed;
       spins += spins <= kSpinsBeforeYield) {
    relax(spins);
  }
}

void Worker::start_sharing() {
  // The last round's counter is idle until the barrier that ends this one.
  team_.claimed[2 * index_ + round_].value.store(0, std::memory_order_relaxed);
  round_ ^= 1;
  neighbour_ = 0;
}

int64_t Worker::claim(int64_t num_items) {
  for (; neighbour_ < least(count_, kNeighbours); ++neighbour_) {
    const int owner = (index_ + neighbour_) % count_;
    const int64_t taken = team_.claimed[2 * owner + round_].value.fetch_add(1, std::memory_order_relaxed);
    const int64_t item = num_items * owner / count_ + taken;
    if (item < num_items * (owner + 1) / count_) return item;
  }
  return -1;
}

ThreadPool::ThreadPool(int threads) : threads_(threads), process_(getpid()) {
  require(threads >= 1 && threads <= kMaxThreads, "threads is ", threads, "; expected 1 to ", kMaxThreads);
  team_ = std::make_unique<Team>(threads);
}

// A forked child has none of the helpers, and their locks may be held: the old team can only be leaked.
ThreadPool::~ThreadPool() {
  if (process_ != getpid()) static_cast<void>(team_.release());
}

void ThreadPool::replace_team_after_fork() {
  if (process_ == getpid()) return;
  static_cast<void>(team_.release());
  team_ = std::make_unique<Team>(threads_);
  process_ = getpid();
}

void ThreadPool::run(const std::function<void(Worker&)>& job) {
  replace_team_after_fork();
  const std::lock_guard lock(team_->turn);
  team_->publish(&job);
  team_->work(0);
}

}  // namespace sennit
