#include "runtime/thread_pool.h"

#include <unistd.h>

#include "runtime/require.h"
#include "runtime/thread_state.h"

namespace sennit {
namespace {

void check_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads is ", threads, "; expected 1 to ", kMaxThreads);
}

}  // namespace

ThreadPool::ThreadPool(int threads, std::vector<Cpus> places)
    : threads_(threads), process_(getpid()), places_(std::move(places)) {
  check_threads(threads);
  if (places_.empty()) places_.resize(threads);
  require(int(places_.size()) <= threads, "there are more places than threads");
  crew_ = std::make_unique<Crew>(places_);
}

// A forked child has none of the helpers, and their locks may be held: the old crew can only be leaked.
ThreadPool::~ThreadPool() {
  if (process_ != getpid()) static_cast<void>(crew_.release());
}

Crew& ThreadPool::crew() {
  if (process_ != getpid()) {
    static_cast<void>(crew_.release());
    crew_ = std::make_unique<Crew>(places_);
    process_ = getpid();
  }
  return *crew_;
}

void ThreadPool::run(const std::function<void(Team&)>& job) {
  Crew& crew = this->crew();
  const std::lock_guard lock(crew.turn);
  const FloatMode mode;
  const Placement placement(places_[0]);
  Team team(crew, crew.model ? model_.threads : threads_, crew.team_scratch());
  model_.next_phase = 0;
  const double started = crew.model ? now() : 0;
  job(team);
  if (crew.model) model_.seconds += now() - started;
}

void ThreadPool::begin_model(int threads) {
  check_threads(threads);
  const std::lock_guard lock(crew().turn);
  model_ = {threads};
  crew_->model = &model_;
}

ScalingModel ThreadPool::end_model() {
  const std::lock_guard lock(crew().turn);
  crew_->model = nullptr;
  return model_;
}

}  // namespace sennit
