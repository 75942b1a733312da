#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/held.h"

namespace sennit {

using namespace nb::literals;
using Ids = std::vector<int32_t>;

void bind_batch(nb::module_& module) {
  nb::class_<Sampler>(module, "Sampler")
      .def(
          "__init__",
          [](Sampler* self, Ids prompt, float temperature, float top_p, float min_p, int top_k,
             float repetition_penalty, float presence_penalty, float frequency_penalty, uint64_t seed,
             uint64_t sample_index, bool processed_logprobs, int min_tokens, Ids end_tokens, Ids bias_tokens,
             std::vector<float> bias_values, const Ids& reply) {
            require(temperature >= 0 && top_p > 0 && min_p <= 1 && min_tokens >= 0 &&
                        min_tokens < (1 << 30) && bias_tokens.size() == bias_values.size(),
                    "the sampling settings are out of range");
            const Sampling settings{temperature,
                                    top_p,
                                    min_p,
                                    top_k,
                                    repetition_penalty,
                                    presence_penalty,
                                    frequency_penalty,
                                    seed,
                                    sample_index,
                                    processed_logprobs,
                                    int(prompt.size()),
                                    int(prompt.size()) + min_tokens};
            prompt.insert(prompt.end(), reply.begin(), reply.end());
            new (self) Sampler{settings, std::move(prompt), std::move(end_tokens), std::move(bias_tokens),
                               std::move(bias_values)};
          },
          "prompt"_a, "temperature"_a = 0.0, "top_p"_a = 1.0, "min_p"_a = 0.0, "top_k"_a = 0,
          "repetition_penalty"_a = 1.0, "presence_penalty"_a = 0.0, "frequency_penalty"_a = 0.0, "seed"_a = 0,
          "sample_index"_a = 0, "processed_logprobs"_a = false, "min_tokens"_a = 0, "end_tokens"_a = Ids{},
          "bias_tokens"_a = Ids{}, "bias_values"_a = std::vector<float>{}, "reply"_a = Ids{});

  nb::class_<HeldBatch>(module, "Batch")
      .def(nb::init<>())
      .def("clear",
           [](HeldBatch& batch) {
             batch.clear();
             batch.drop_all();
           })
      .def(
          "add_sequence",
          [](HeldBatch& batch, const Ids& tokens, int start, const std::vector<Ids>& tables) {
            batch.add_sequence(tokens, start, tables);
          },
          "tokens"_a, "start"_a, "tables"_a)
      .def(
          "score",
          [](HeldBatch& batch, int first, const Ids& targets, const Array& logprobs, const Array& ids) {
            batch.score(first, targets, batch.hold(logprobs), batch.hold(ids));
          },
          "first"_a, "targets"_a, "logprobs"_a.noconvert(), "ids"_a.noconvert())
      .def(
          "sample",
          [](HeldBatch& batch, std::shared_ptr<Sampler> sampler, int count, const OptionalArray& logprobs,
             const OptionalArray& ids, const OptionalArray& allowed) {
            batch.sample(std::move(sampler), count, batch.hold(logprobs), batch.hold(ids),
                         batch.hold(allowed));
          },
          "sampler"_a, "count"_a = 1, "logprobs"_a = nb::none(), "ids"_a = nb::none(),
          "allowed"_a = nb::none())
      .def(
          "copy",
          [](HeldBatch& batch, const Array& pool, int64_t source, int64_t target) {
            batch.copy(batch.hold(pool), source, target);
          },
          "pool"_a, "source"_a, "target"_a)
      .def(
          "bind",
          [](HeldBatch& batch, const Array& keys, const Array& values, const OptionalArray& bias,
             int bias_heads, int bias_row) {
            batch.bind({batch.hold(keys), batch.hold(values), batch.hold(bias), bias_heads, bias_row});
          },
          "keys"_a.noconvert(), "values"_a.noconvert(), "bias"_a = nb::none(), "bias_heads"_a = 1,
          "bias_row"_a = 0)
      .def("pick", &Batch::pick, "first"_a, "count"_a)
      .def("tap", &Batch::tap, "point"_a, "pages"_a)
      .def_prop_ro("num_rows", &Batch::num_rows)
      .def_prop_ro("num_chunk_tables", &Batch::num_chunk_tables)
      .def(
          "chunk_table",
          [](const HeldBatch& batch) {
            std::vector<Ids> table;
            for (const Chunk& chunk : batch.chunks())
              table.push_back({chunk.sequence, chunk.offset / kChunkTokens});
            return table;
          },
          "The (sequence, chunk) rows that the latest run took its work from.")
      .def(
          "output_tokens",
          [](const HeldBatch& batch) {
            std::vector<std::optional<int>> tokens;
            for (const Output& output : batch.outputs()) {
              tokens.push_back(output.token == kNoToken ? std::nullopt : std::optional(output.token));
            }
            return tokens;
          },
          "The token of each output, or None where the logits gave none.");
}

}  // namespace sennit
