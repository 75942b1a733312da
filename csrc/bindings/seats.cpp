#include "runtime/seats.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/held.h"

namespace sennit {
namespace {

using namespace nb::literals;

struct HeldSeats : Seats, Keeper {
  HeldBatch batch;
};

OutputExtras& extras_of(StepInput& step, nb::handle output) {
  const int index = nb::cast<int>(output);
  require(index >= 0 && index < int(step.extras.size()), "the step has no output ", index);
  return step.extras[index];
}

// `keeper` holds the arrays that the result points into.
StepInput read_step(nb::handle given, const nb::dict& logprobs, Keeper& keeper) {
  const auto ids = [&](const char* name) { return nb::cast<Ids>(given.attr(name)); };
  const auto hold = [&](nb::handle array) { return keeper.hold(nb::cast<Array>(array, false)); };
  StepInput step{ids("tokens"),        ids("row_starts"),    ids("positions"), ids("seats"),
                 ids("table_changes"), ids("copies"),        ids("taps"),      ids("picked_rows"),
                 ids("output_rows"),   ids("output_targets")};
  step.extras.resize(step.output_rows.size());
  for (const auto [output, pair] : logprobs) {
    OutputExtras& extras = extras_of(step, output);
    extras.logprobs = hold(pair[0]);
    extras.ids = hold(pair[1]);
  }
  for (const auto [output, bits] : nb::cast<nb::dict>(given.attr("allowed"))) {
    extras_of(step, output).allowed = hold(bits);
  }
  for (const nb::handle layers : nb::cast<nb::list>(given.attr("bindings"))) {
    std::vector<Binding>& bindings = step.bindings.emplace_back();
    for (const nb::handle pair : layers) bindings.push_back({hold(pair[0]), hold(pair[1]), {}, 1, 0});
  }
  return step;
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
            new (self) HeldSeats{{}, std::move(keeper), {}};
            self->set_pools(std::move(pools));
          },
          "pools"_a)
      .def("arrive", &Seats::arrive, "seat"_a, "sampler"_a.none())
      .def(
          "run",
          [](HeldSeats& seats, HeldPlan& plan, ThreadPool& pool, nb::handle step, const nb::dict& logprobs,
             std::optional<int> stop) {
            HeldBatch& batch = seats.batch;
            batch.clear();
            batch.drop_all();
            seats.fill(read_step(step, logprobs, batch), batch);
            std::pair<Ids, double> result;
            {
              const nb::gil_scoped_release unlocked;
              result.second = plan.run(pool, batch, stop.value_or(-1));
            }
            for (const Output& output : batch.outputs()) result.first.push_back(output.token);
            batch.drop_all();
            return result;
          },
          "plan"_a, "pool"_a, "step"_a, "logprobs"_a, "stop"_a.none(),
          "Runs a StepInput up to op `stop`, and fills `logprobs`. Returns the outputs' tokens and the "
          "seconds.")
      .def_prop_ro("num_chunk_tables", [](const HeldSeats& seats) { return seats.batch.num_chunk_tables(); });
}

}  // namespace sennit
