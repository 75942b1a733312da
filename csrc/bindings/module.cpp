#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/array.h"
#include "formats/stored.h"
#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

using namespace sennit;
using namespace nb::literals;

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  module.attr("FINGERPRINT") = SENNIT_FINGERPRINT;
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("BLOCK_INPUTS") = kBlockInputs;
  module.attr("MAX_THREADS") = kMaxThreads;
  module.attr("HUGE_PAGE_BYTES") = kHugePageBytes;
  module.def("prefer_nodes", prefer_nodes, "address"_a, "size"_a, "nodes"_a);

  nb::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16)
      .value("int32", DType::kInt32)
      .value("int8", DType::kInt8)
      .value("int4", DType::kInt4)
      .value("ggml", DType::kGgml);

  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("sigmoid", Activation::kSigmoid)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("tanh", Activation::kTanh)
      .value("relu2", Activation::kRelu2)
      .value("clamped_gate", Activation::kClampedGate)
      .value("clamped_up", Activation::kClampedUp);

  nb::class_<Kernels>(module, "Kernels")
      .def_ro("name", &Kernels::name)
      .def("input_dtype", &Kernels::input_dtype, "weights"_a);
  module.def("available_kernels", available_kernels, nb::rv_policy::reference);
  module.def("select_kernels", select_kernels, "name"_a = "", nb::rv_policy::reference);

  nb::class_<ScalingModel>(module, "ScalingModel")
      .def_ro("num_phases", &ScalingModel::num_phases)
      .def_ro("seconds", &ScalingModel::seconds)
      .def_ro("saved_seconds", &ScalingModel::saved_seconds);

  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(nb::init<int, std::vector<Cpus>>(), "threads"_a, "places"_a = std::vector<Cpus>{})
      .def("begin_model", &ThreadPool::begin_model, "threads"_a)
      .def("end_model", &ThreadPool::end_model)
      .def_prop_ro("threads", &ThreadPool::threads);

  nb::class_<Memory>(module, "Memory")
      .def(nb::init<size_t, bool>(), "size"_a, "huge_pages"_a)
      .def("release", &Memory::release, "offset"_a, "size"_a)
      .def(
          "view",
          [](Memory& memory) {
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(memory.data(), {memory.size()});
          },
          nb::rv_policy::reference_internal);

  module.def(
      "expand_blocks",
      [](DType dtype, bool wide, const std::string& ggml_type, const Array& codes,
         const OptionalArray& scales, const OptionalArray& zeros, const Array& out) {
        Keeper keeper;
        const StoredType& type = find_type(dtype, wide, ggml_type);
        const StoredRows rows{keeper.hold(codes), keeper.hold(scales), keeper.hold(zeros)};
        const Tensor floats = keeper.hold(out);
        check_rows(type, rows, floats.columns);
        require(floats.dtype == DType::kFloat32 && floats.rows == rows.codes.rows,
                "out needs a float32 row for each");
        const nb::gil_scoped_release unlocked;
        for (int64_t row = 0; row < floats.rows; ++row)
          expand_row(type, rows, row, floats.columns, floats.row<float>(row));
      },
      "dtype"_a, "wide"_a, "ggml_type"_a, "codes"_a, "scales"_a.none(), "zeros"_a.none(), "out"_a.noconvert(),
      "Writes the exact values of stored rows.");

  bind_batch(module);
  bind_plan(module);
  bind_seats(module);
}
