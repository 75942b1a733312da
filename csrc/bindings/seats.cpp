#include "runtime/seats.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/held.h"

namespace sennit {
namespace {

using namespace nb::literals;

struct HeldSeats : Seats, Keeper {
  StepInput step;  // these two keep their memory from step to step
  HeldBatch batch;
};

OutputExtras& extras_of(StepInput& step, nb::handle output) {
  const int index = nb::cast<int>(output);
  require(index >= 0 && index < int(step.extras.size()), "the step has no output ", index);
  return step.extras[index];
}

// The places of a StepInput's fields. A step finds the caches cold, and names would cost it microseconds
// each.
enum Field {
  kTokens,
  kRowStarts,
  kPositions,
  kSeats,
  kArrivals,
  kTableChanges,
  kCopies,
  kTaps,
  kPickedRows,
  kOutputRows,
  kOutputTargets,
  kNumTop,
  kAllowed,
  kBindings,
  kLastTap,
  kNumFields
};

// `keeper` holds the arrays that `step` points into.
void read_step(const nb::tuple& given, const nb::dict& logprobs, StepInput& step, Keeper& keeper) {
  require(given.size() == kNumFields, "a StepInput has ", int(kNumFields), " fields");
  const auto field = [&](Field index) { return nb::handle(PyTuple_GET_ITEM(given.ptr(), index)); };
  const auto hold = [&](nb::handle array) { return keeper.hold(nb::cast<Array>(array, false)); };
  const std::pair<Field, Ids*> lists[] = {{kTokens, &step.tokens},
                                          {kRowStarts, &step.row_starts},
                                          {kPositions, &step.positions},
                                          {kSeats, &step.seats},
                                          {kTableChanges, &step.table_changes},
                                          {kCopies, &step.copies},
                                          {kTaps, &step.taps},
                                          {kPickedRows, &step.picked_rows},
                                          {kOutputRows, &step.output_rows},
                                          {kOutputTargets, &step.output_targets}};
  for (const auto& [index, ids] : lists) {
    ids->clear();
    for (const nb::handle value : nb::cast<nb::list>(field(index))) ids->push_back(nb::cast<int32_t>(value));
  }
  step.extras.assign(step.output_rows.size(), {});
  step.bindings.clear();
  for (const auto [output, pair] : logprobs) {
    OutputExtras& extras = extras_of(step, output);
    extras.logprobs = hold(pair[0]);
    extras.ids = hold(pair[1]);
  }
  for (const auto [output, bits] : nb::cast<nb::dict>(field(kAllowed))) {
    extras_of(step, output).allowed = hold(bits);
  }
  for (const nb::handle layers : nb::cast<nb::list>(field(kBindings))) {
    std::vector<Binding>& bindings = step.bindings.emplace_back();
    for (const nb::handle pair : layers) bindings.push_back({hold(pair[0]), hold(pair[1]), {}, 1, 0});
  }
}

}  // namespace

void bind_seats(nb::module_& module) {
  nb::class_<HeldSeats>(module, "Seats")
      .def(
          "__init__",
          [](HeldSeats* self, const std::vector<Array>& arrays) {
            Keeper keeper;
            std::vector<Tensor> pools;
            for (const Array& array : arrays) pools.push_back(keeper.hold(array));
            new (self) HeldSeats{{}, std::move(keeper), {}, {}};
            self->set_pools(std::move(pools));
          },
          "pools"_a)
      .def("arrive", &Seats::arrive, "seat"_a, "sampler"_a.none())
      .def(
          "run",
          [](HeldSeats& seats, HeldPlan& plan, ThreadPool& pool, const nb::tuple& step,
             const nb::dict& logprobs, std::optional<int> stop) {
            HeldBatch& batch = seats.batch;
            batch.clear();
            batch.drop_all();
            read_step(step, logprobs, seats.step, batch);
            seats.fill(seats.step, batch);
            double seconds;
            {
              const nb::gil_scoped_release unlocked;
              seconds = plan.run(pool, batch, stop.value_or(-1));
            }
            nb::list tokens;
            for (const Output& output : batch.outputs()) tokens.append(output.token);
            batch.drop_all();
            return std::pair(std::move(tokens), seconds);
          },
          "plan"_a, "pool"_a, "step"_a, "logprobs"_a, "stop"_a.none(),
          "Runs a StepInput up to op `stop`, and fills `logprobs`. Returns the outputs' tokens and the "
          "seconds.")
      .def_prop_ro("num_chunk_tables", [](const HeldSeats& seats) { return seats.batch.num_chunk_tables(); });
}

}  // namespace sennit
