// Estimates how long jobs would take on many threads, from the times of their pieces on one.
#pragma once

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>
#include <vector>

#include "runtime/clock.h"

namespace sennit {

struct ScalingModel {
  // Assumed for each phase: the ticket, the body and the count of finished pieces each cross between cores.
  static constexpr double kPhaseSeconds = 0.5e-6;

  int threads = 0;
  int64_t num_phases = 0;
  double seconds = 0;        // as measured, on one thread
  double saved_seconds = 0;  // by sharing the phases out

  // Each piece goes to the thread that is free first.
  template <class Run>
  void add_phase(int64_t num_pieces, Run run) {
    std::vector<double> times(num_pieces);
    const double entered = now();
    double started = entered, work = 0;
    for (int64_t piece = 0; piece < num_pieces; ++piece) {
      run(piece);
      const double ended = now();
      work += times[piece] = ended - std::exchange(started, ended);
    }
    std::priority_queue free_at(std::greater<>{}, std::vector<double>(threads));
    double longest = 0;
    for (const double time : times) {
      const double end = free_at.top() + time;
      free_at.pop();
      free_at.push(end);
      longest = std::max(longest, end);
    }
    ++num_phases;
    saved_seconds += work - longest - kPhaseSeconds;
    seconds -= now() - started;  // the model's own time isn't the job's
  }
};

}  // namespace sennit
