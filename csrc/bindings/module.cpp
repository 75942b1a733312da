#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/array.h"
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
  module.def("system_page_bytes", system_page_bytes);

  nb::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16)
      .value("int32", DType::kInt32)
      .value("int8", DType::kInt8)
      .value("int4", DType::kInt4);

  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("sigmoid", Activation::kSigmoid)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("tanh", Activation::kTanh);

  nb::class_<Kernels>(module, "Kernels")
      .def_ro("name", &Kernels::name)
      .def("input_dtype", &Kernels::input_dtype, "weights"_a);
  module.def("available_kernels", available_kernels, nb::rv_policy::reference);
  module.def("select_kernels", select_kernels, "name"_a = "", nb::rv_policy::reference);

  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(nb::init<int>(), "threads"_a)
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

  bind_batch(module);
  bind_plan(module);
  bind_seats(module);
}
