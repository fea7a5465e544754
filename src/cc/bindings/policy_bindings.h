// A NativePolicy's arrays as Python gives them, for its own bindings and those of the pool.
#pragma once

#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "bindings/arrays.h"
#include "kernels/native_policy.h"

namespace torchbeast {

// The observation, `first`, the state, the next state, the action and its log-probability. Each
// array is [rows, ...]. None is converted, because a result would then be written to a copy.
using BatchParts = std::tuple<pybind11::array, pybind11::array, std::vector<pybind11::array>,
                              std::vector<pybind11::array>, pybind11::array, pybind11::array>;

PolicyBatch batch_of(BatchParts& parts);

// Of one batch among `noise` [batches, at least `rows`, width].
Noise noise_of(const Floats& noise, size_t batch, size_t rows);

}  // namespace torchbeast
