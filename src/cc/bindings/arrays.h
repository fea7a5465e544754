// What the bindings of kernels share.
#pragma once

#include <pybind11/numpy.h>

#include <vector>

namespace torchbeast {

// An argument in any other order or type is copied.
template <typename T>
using Array = pybind11::array_t<T, pybind11::array::c_style>;
using Floats = Array<float>;
using Shape = std::vector<pybind11::ssize_t>;

inline Shape shape_of(const pybind11::array& array) {
  return {array.shape(), array.shape() + array.ndim()};
}

inline void require(bool holds) {
  if (!holds)
    throw pybind11::value_error("the arrays do not have the shapes that this kernel takes");
}

}  // namespace torchbeast
