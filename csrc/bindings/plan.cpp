#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/held.h"

namespace sennit {
namespace {

using namespace nb::literals;

// Binds a method that records an Op, whose fields are the method's arguments in order.
template <class Op, class... Arguments, class... Names>
void def_op(nb::class_<HeldPlan>& plan_class, const char* name, const Names&... names) {
  const auto record = [](HeldPlan& plan, const Arguments&... arguments) {
    const auto field = [&]<class T>(const T& argument) {
      if constexpr (std::is_same_v<T, Array> || std::is_same_v<T, OptionalArray>) {
        return plan.hold(argument);
      } else if constexpr (std::is_same_v<T, HeldMatrix>) {
        require(argument.data, "the matrix has no storage");
        plan.hold(argument.storage);
        return Matrix(argument);
      } else {
        return argument;
      }
    };
    plan.add(Op{field(arguments)...});
  };
  plan_class.def(name, record, names...);
}

void bind_layouts(nb::module_& module) {
  nb::class_<HeldMatrix>(module, "Matrix")
      .def(
          "__init__",
          [](HeldMatrix* self, const Kernels& kernels, DType dtype, int outputs, int inputs, int groups,
             bool gated, bool wide, std::string_view ggml_type) {
            new (self)
                HeldMatrix{make_matrix(kernels, dtype, groups, outputs, inputs, gated, wide, ggml_type), {}};
          },
          "kernels"_a, "dtype"_a, "outputs"_a, "inputs"_a, "groups"_a = 1, "gated"_a = false,
          "wide"_a = false, "ggml_type"_a = "")
      .def(
          "attach",
          [](HeldMatrix& matrix, const Array& storage) {
            const Tensor bytes = Keeper().hold(storage);
            require(bytes.dtype == DType::kBytes && bytes.rows == 1 && bytes.columns == matrix.bytes(),
                    "the matrix needs ", matrix.bytes(), " bytes of storage");
            matrix.storage = storage;
            matrix.data = bytes.data;
          },
          "storage"_a, "Give the matrix `nbytes` zeroed bytes to live in.")
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def_ro("dtype", &Matrix::dtype)
      .def_ro("groups", &Matrix::groups)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("gated", &Matrix::gated);

  nb::class_<PageLayout>(module, "PageLayout")
      .def(nb::new_(&make_page_layout), "kernels"_a, "dtype"_a, "heads"_a, "key_dim"_a, "value_dim"_a,
           "latent"_a = false, "quantized"_a = false)
      .def_prop_ro("nbytes", &PageLayout::bytes);

  nb::class_<Window>(module, "Window").def(nb::init<int, int>(), "sliding"_a = 0, "chunk"_a = 0);
}

void bind_decode_loop(nb::module_& module) {
  nb::class_<HeldDecodeLoop>(module, "DecodeLoop")
      .def(nb::init<>())
      .def(
          "add",
          [](HeldDecodeLoop& loop, std::shared_ptr<Sampler> sampler, std::vector<std::vector<int32_t>> tables,
             int start, const Array& tokens, const Array& logprobs) {
            loop.add(std::move(sampler), std::move(tables), start, loop.hold(tokens), loop.hold(logprobs));
          },
          "sampler"_a, "tables"_a, "start"_a, "tokens"_a.noconvert(), "logprobs"_a.noconvert())
      .def(
          "run",
          [](HeldDecodeLoop& loop, HeldPlan& plan, ThreadPool& pool, int max_steps) {
            const nb::gil_scoped_release unlocked;
            return loop.run(plan, pool, max_steps);
          },
          "plan"_a, "pool"_a, "max_steps"_a)
      .def("lengths", &DecodeLoop::lengths)
      .def_ro("num_steps", &DecodeLoop::num_steps)
      .def_ro("num_computed_tokens", &DecodeLoop::num_computed_tokens);
}

}  // namespace

void bind_plan(nb::module_& module) {
  bind_layouts(module);
  nb::class_<HeldPlan> plan(module, "Plan");
  plan.def(nb::init<const Kernels&, int>(), "kernels"_a, "max_tokens"_a)
      .def("__len__", &Plan::size)
      .def("set_condition", &Plan::set_condition, "point"_a.none())
      .def(
          "begin_tail",
          [](HeldPlan& self, const std::vector<Array>& carried) {
            std::vector<Tensor> tensors;
            for (const Array& rows : carried) tensors.push_back(self.hold(rows));
            self.begin_tail(std::move(tensors));
          },
          "carried"_a)
      .def("begin_chain", &Plan::begin_chain)
      .def("end_chain", &Plan::end_chain)
      .def("begin_head", &Plan::begin_head, "max_outputs"_a)
      .def("set_profiling", &Plan::set_profiling, "on"_a)
      .def("seconds", &Plan::seconds)
      .def(
          "run",
          [](HeldPlan& self, ThreadPool& pool, HeldBatch& batch, std::optional<int> stop) {
            const nb::gil_scoped_release unlocked;
            return self.run(pool, batch, stop.value_or(-1));
          },
          "pool"_a, "batch"_a, "stop"_a = nb::none());

  using A = Array;
  using Maybe = OptionalArray;
  const nb::object none = nb::none();
  const auto no_activation = Activation::kNone;
  def_op<Pack, A, HeldMatrix, int, int, bool>(plan, "pack", "source"_a, "matrix"_a, "group"_a = 0,
                                              "first"_a = 0, "up"_a = false);
  def_op<Quantize, A, DType, A, A, A, Maybe, bool>(plan, "quantize", "source"_a, "dtype"_a, "codes"_a,
                                                   "scales"_a, "zeros"_a, "importance"_a = none,
                                                   "search"_a = true);
  def_op<PackBlocks, A, Maybe, Maybe, HeldMatrix, int, int, bool>(
      plan, "pack_blocks", "codes"_a, "scales"_a.none(), "zeros"_a.none(), "matrix"_a, "group"_a = 0,
      "first"_a = 0, "up"_a = false);
  def_op<Embed, HeldMatrix, A, float, bool>(plan, "embed", "table"_a, "out"_a, "scale"_a = 1.0,
                                            "add_positions"_a = false);
  def_op<Linear, A, HeldMatrix, A, Maybe, Activation, float, bool, Maybe, int, int, bool, Maybe>(
      plan, "linear", "x"_a, "matrix"_a, "out"_a, "bias"_a = none, "activation"_a = no_activation,
      "scale"_a = 1.0, "accumulate"_a = false, "offsets"_a = none, "x_step"_a = 0, "out_step"_a = 0,
      "multiply"_a = false, "places"_a = none);
  def_op<Norm, A, A, Maybe, Maybe, int, float, bool, Maybe, Activation, bool, bool>(
      plan, "norm", "x"_a, "out"_a, "weight"_a.none(), "bias"_a.none(), "width"_a, "epsilon"_a,
      "center"_a = false, "gate"_a = none, "gate_activation"_a = no_activation, "gate_first"_a = false,
      "accumulate"_a = false);
  def_op<Map, A, A, Activation, float, float, Maybe, bool, Maybe>(
      plan, "map", "x"_a, "out"_a, "activation"_a = no_activation, "input_scale"_a = 1.0, "scale"_a = 1.0,
      "factor"_a = none, "accumulate"_a = false, "weight"_a = none);
  def_op<AddSquares, A, A>(plan, "add_squares", "x"_a, "out"_a);
  def_op<RotaryTable, A, A, float>(plan, "rotary_table", "frequencies"_a, "out"_a, "scale"_a = 1.0);
  def_op<TemperatureTable, A, float, float, int>(plan, "temperature_table", "out"_a, "period"_a, "scale"_a,
                                                 "shift"_a = 1);
  def_op<Rotate, A, A, int, bool>(plan, "rotate", "x"_a, "table"_a, "head_dim"_a, "interleaved"_a = false);
  def_op<WriteCache, A, Maybe, Maybe, PageLayout, int>(plan, "write_cache", "keys"_a, "values"_a.none(),
                                                       "pages"_a.none(), "layout"_a, "track"_a);
  def_op<Attention, A, A, Maybe, PageLayout, int, float, Window, float, Maybe, Maybe, Maybe, Maybe, Maybe>(
      plan, "attention", "queries"_a, "out"_a, "pages"_a.none(), "layout"_a, "track"_a, "scale"_a, "window"_a,
      "softcap"_a = 0.0, "slopes"_a = none, "sinks"_a = none, "partials"_a = none, "keys"_a = none,
      "values"_a = none);
  def_op<Convolve, A, A, A, Maybe, Activation, A, int>(
      plan, "convolve", "x"_a, "out"_a, "taps"_a, "bias"_a.none(), "activation"_a, "states"_a, "track"_a);
  def_op<DeltaRule, A, A, A, A, A, A, A, int, int, int, float, bool, Maybe, Maybe, float, float, bool, Maybe,
         bool>(plan, "delta_rule", "queries"_a, "keys"_a, "values"_a, "gates"_a, "betas"_a, "out"_a,
               "states"_a, "track"_a, "key_heads"_a, "value_heads"_a, "scale"_a, "normalize"_a = false,
               "a_log"_a = none, "dt_bias"_a = none, "lower_bound"_a = 0.0, "beta_range"_a = 0.0,
               "packed"_a = true, "sources"_a = none, "tiled_heads"_a = false);
  def_op<MambaScan, A, A, A, A, A, A, int, int, A, A, A, float, float>(
      plan, "mamba_scan", "x"_a, "b"_a, "c"_a, "dt"_a, "out"_a, "states"_a, "track"_a, "groups"_a, "a_log"_a,
      "dt_bias"_a, "skip"_a, "min_step"_a, "max_step"_a);
  def_op<Route, A, A, Maybe, A, A, A, bool, bool, float, Maybe, int, int, bool, int, float, Maybe>(
      plan, "route", "logits"_a, "x"_a, "sorted"_a.none(), "offsets"_a, "places"_a, "weights"_a,
      "sigmoid"_a = false, "renormalize"_a = false, "scale"_a = 1.0, "bias"_a = none, "groups"_a = 1,
      "top_groups"_a = 1, "weigh_inputs"_a = false, "group_experts"_a = 2, "epsilon"_a = 1e-20,
      "expert_scales"_a = none);
  def_op<Combine, A, A, Maybe, A, float>(plan, "combine", "sorted"_a, "places"_a, "weights"_a.none(), "out"_a,
                                         "scale"_a = 1.0);
  def_op<StoreRows, A, A, int>(plan, "store_rows", "x"_a, "pages"_a, "point"_a);
  def_op<GatherPicked, A, A>(plan, "gather_picked", "x"_a, "out"_a);
  def_op<GatherOutputs, A, A>(plan, "gather_outputs", "x"_a, "out"_a);
  def_op<Sample, A>(plan, "sample", "logits"_a);
  def_op<Probe, A, DType, int64_t, A, int>(plan, "probe", "memory"_a, "dtype"_a, "rounds"_a, "operations"_a,
                                           "pace"_a = 0);
  bind_decode_loop(module);
}

}  // namespace sennit
