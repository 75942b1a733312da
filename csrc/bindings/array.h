// NumPy arrays as Tensors. bf16 travels as uint16, because NumPy can't export it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <vector>

#include "core/types.h"
#include "runtime/require.h"

namespace sennit {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro, nb::device::cpu>;
using OptionalArray = std::optional<Array>;

inline DType dtype_of(const Array& array) {
  const nb::dlpack::dtype dtype = array.dtype();
  if (dtype == nb::dtype<float>()) return DType::kFloat32;
  if (dtype == nb::dtype<uint16_t>()) return DType::kBFloat16;
  if (dtype == nb::dtype<int32_t>()) return DType::kInt32;
  if (dtype == nb::dtype<uint8_t>()) return DType::kBytes;
  require(dtype == nb::dlpack::dtype{uint8_t(nb::dlpack::dtype_code::Float), 16, 1},
          "the array's dtype isn't supported");
  return DType::kFloat16;
}

// In elements. NumPy before 2.4 exports a lone row as contiguous, which hides the padding after it.
inline int64_t row_stride(const Array& array) {
  if (array.ndim() == 1) return array.shape(0);
  const nb::object strides =
      array.shape(0) == 1 ? nb::getattr(nb::cast(array), "strides", nb::none()) : nb::none();
  return strides.is_none() ? array.stride(0) : nb::cast<int64_t>(strides[0]) / int64_t(array.itemsize());
}

// Keeps alive the arrays that native objects point into.
class Keeper {
 public:
  Tensor hold(const Array& array) {
    const size_t rank = array.ndim();
    require(rank == 1 || rank == 2, "the array has ", rank, " axes; expected 1 or 2");
    require(array.stride(rank - 1) == 1 || array.shape(rank - 1) <= 1, "the array's rows must be contiguous");
    const DType dtype = dtype_of(array);
    const int64_t columns = array.shape(rank - 1);
    arrays_.push_back(array);
    return {static_cast<Byte*>(const_cast<void*>(array.data())), rank == 2 ? int64_t(array.shape(0)) : 1,
            columns, row_stride(array) * size_of(dtype), dtype};
  }

  Tensor hold(const OptionalArray& array) { return array ? hold(*array) : Tensor{}; }
  void drop_all() { arrays_.clear(); }

 private:
  std::vector<Array> arrays_;
};

void bind_batch(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_seats(nb::module_& module);

}  // namespace sennit
