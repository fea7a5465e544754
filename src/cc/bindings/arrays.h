// What the bindings of kernels share.
#pragma once

#include <pybind11/numpy.h>

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/dense.h"
#include "kernels/sparse_conv.h"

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

// Unwritten. NumPy's own arrays start anywhere in a cache line, which each vector then straddles.
inline Floats aligned_floats(const Shape& shape) {
  size_t size = 1;
  for (const pybind11::ssize_t extent : shape) size *= static_cast<size_t>(extent);
  Floats owner(static_cast<pybind11::ssize_t>(size + kLanes));
  void* start = owner.mutable_data();
  auto room = static_cast<size_t>(owner.nbytes());
  std::align(kLanes * sizeof(float), size * sizeof(float), start, room);
  return Floats(shape, static_cast<float*>(start), owner);
}

inline Element element_of(const pybind11::array& array) {
  if (Array<bool>::check_(array)) return Element::kBool;
  if (Array<uint8_t>::check_(array)) return Element::kByte;
  if (Array<int64_t>::check_(array)) return Element::kInteger;
  if (Array<double>::check_(array)) return Element::kDouble;
  require(Floats::check_(array));
  return Element::kFloat;
}

// Of `array` [rows, ...], which is contiguous.
inline Observations observations_of(const pybind11::array& array) {
  require(array.ndim() > 0 && array.shape(0) > 0);
  const auto rows = static_cast<size_t>(array.shape(0));
  return {array.data(), rows, static_cast<size_t>(array.size()) / rows, element_of(array),
          static_cast<size_t>(array.itemsize())};
}

// A network, and the shapes in which Python wants its gradients.
struct ShapedNetwork {
  DenseNetwork network;
  std::vector<std::array<std::optional<Shape>, 4>> shapes;
  size_t widest = 0;
};

template <typename Work>
void run_kernel(size_t num_results, const Work& work) {
  // Below this many, handing the GIL over takes longer than the work.
  constexpr size_t kResultsWorthTheGil = size_t{1} << 16U;
  std::optional<pybind11::gil_scoped_release> release;
  if (num_results >= kResultsWorthTheGil) release.emplace();
  work();
}

}  // namespace torchbeast
