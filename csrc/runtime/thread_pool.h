#pragma once

#include <functional>
#include <memory>

#include "core/worker.h"

namespace sennit {

inline constexpr int kMaxThreads = 1024;

// The caller and `threads - 1` helpers. Between jobs the helpers spin briefly and then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Runs `job` on every thread, with denormals flushed to zero. Concurrent calls take turns.
  void run(const std::function<void(Worker&)>& job);

 private:
  void replace_team_after_fork();

  int threads_;
  int process_;
  std::unique_ptr<Team> team_;
};

}  // namespace sennit
