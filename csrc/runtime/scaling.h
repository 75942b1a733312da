// Estimates how long jobs would take on many threads, from the times of their pieces on one.
#pragma once

#include <algorithm>
#include <array>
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

  // The times of each phase's pieces in the last three jobs, newest first.
  std::vector<std::array<std::vector<double>, 3>> history;
  size_t next_phase = 0;  // of this job

  // Each piece goes to the thread that is free first. A timer's tick delays one piece here, but would delay
  // all threads at once. So where jobs repeat, a piece counts with its median, and the rest slows all pieces
  // alike.
  template <class Run>
  void add_phase(int64_t num_pieces, Run run) {
    const double entered = now();
    if (next_phase == history.size()) history.emplace_back();
    auto& jobs = history[next_phase++];
    std::rotate(jobs.begin(), jobs.end() - 1, jobs.end());
    auto& [times, last, before] = jobs;
    times.resize(num_pieces);
    double started = now(), work = 0;
    for (int64_t piece = 0; piece < num_pieces; ++piece) {
      run(piece);
      const double ended = now();
      work += times[piece] = ended - std::exchange(started, ended);
    }
    std::priority_queue free_at(std::greater<>{}, std::vector<double>(threads));
    const bool repeats = last.size() == times.size() && before.size() == times.size();
    double longest = 0, total = 0;
    for (int64_t piece = 0; piece < num_pieces; ++piece) {
      const double time = repeats ? std::clamp(times[piece], std::min(last[piece], before[piece]),
                                               std::max(last[piece], before[piece]))
                                  : times[piece];
      const double end = free_at.top() + time;
      total += time;
      free_at.pop();
      free_at.push(end);
      longest = std::max(longest, end);
    }
    ++num_phases;
    saved_seconds += (total > 0 ? work * (1 - longest / total) : 0) - (threads > 1 ? kPhaseSeconds : 0);
    seconds -= now() - entered - work;  // the model's own time isn't the job's
  }
};

}  // namespace sennit
