#pragma once

#include <functional>
#include <memory>

#include "runtime/crew.h"

namespace sennit {

inline constexpr int kMaxThreads = 1024;

// Runs one job at a time, on the calling thread and with the help of others.
class ThreadPool {
 public:
  // Work is divided for `threads`. As many run, or else one for each entry of `places`, which lists the CPUs
  // that it must keep to, or none.
  explicit ThreadPool(int threads, std::vector<Cpus> places = {});
  ~ThreadPool();

  int threads() const { return threads_; }
  void run(const std::function<void(Team&)>& job);

  // Until `end_model`, jobs run on the calling thread alone, divided as for `threads`.
  void begin_model(int threads);
  ScalingModel end_model();

 private:
  Crew& crew();

  int threads_;
  int process_;
  std::vector<Cpus> places_;
  std::unique_ptr<Crew> crew_;
  ScalingModel model_;
};

}  // namespace sennit
