#include <pybind11/stl.h>

#include <array>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/recurrence.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

py::ssize_t extent(size_t size) { return static_cast<py::ssize_t>(size); }

// In torch's order: the weights of the input and of h, and then their biases.
std::array<Shape, 4> shapes_of(Cell cell, size_t inputs, size_t size) {
  const py::ssize_t outputs = extent(gates_of(cell) * size);
  return {{{outputs, extent(inputs)}, {outputs, extent(size)}, {outputs}, {outputs}}};
}

Recurrence make_recurrence(Cell cell, const std::array<Floats, 4>& given) {
  require(given[0].ndim() == 2 && given[1].ndim() == 2 && given[0].size() > 0);
  const auto inputs = static_cast<size_t>(given[0].shape(1));
  const auto size = static_cast<size_t>(given[1].shape(1));
  const std::array<Shape, 4> shapes = shapes_of(cell, inputs, size);
  for (size_t at = 0; at < given.size(); ++at) require(shape_of(given.at(at)) == shapes.at(at));
  return {
      cell, inputs, size, {given[0].data(), given[2].data()}, {given[1].data(), given[3].data()}};
}

Sequences sequences_of(const Recurrence& layer, const Floats& input, const Array<bool>& first) {
  require(first.ndim() == 2);
  require(shape_of(input) == Shape{first.shape(0), first.shape(1), extent(layer.inputs())});
  return {static_cast<size_t>(first.shape(0)), static_cast<size_t>(first.shape(1)), input.data(),
          first.data()};
}

Shape state_shape(const Recurrence& layer, const Sequences& in) {
  return {extent(states_of(layer.cell())), extent(in.width), extent(layer.size())};
}

Shape result_shape(const Recurrence& layer, const Sequences& in) {
  return {extent(in.length + states_of(layer.cell()) - 1), extent(in.width), extent(layer.size())};
}

py::tuple apply(const Recurrence& layer, const Floats& input, const Array<bool>& first,
                const Floats& state, const Floats& initial, bool keeps) {
  const Sequences in = sequences_of(layer, input, first);
  require(shape_of(state) == state_shape(layer, in));
  require(shape_of(initial) == Shape{state.shape(0), 1, state.shape(2)});
  Floats result = aligned_floats(result_shape(layer, in));
  const size_t kept_size = layer.kept_size(in.length * in.width);
  Floats kept = aligned_floats({extent(keeps ? kept_size : 0)});
  float* room = keeps ? kept.mutable_data() : nullptr;
  run_kernel(kept_size, [&, target = result.mutable_data()] {
    layer.apply(in, state.data(), initial.data(), target, room);
  });
  return py::make_tuple(result, kept);
}

std::array<Floats, 6> gradients(const Recurrence& layer, const Floats& input,
                                const Array<bool>& first, const Floats& kept,
                                const Floats& of_result) {
  const Sequences in = sequences_of(layer, input, first);
  require(kept.size() == extent(layer.kept_size(in.length * in.width)));
  require(shape_of(of_result) == result_shape(layer, in));
  const std::array<Shape, 4> shapes = shapes_of(layer.cell(), layer.inputs(), layer.size());
  std::array<Floats, 6> found{aligned_floats(shape_of(input)),
                              Floats(state_shape(layer, in)),
                              Floats(shapes[0]),
                              Floats(shapes[1]),
                              Floats(shapes[2]),
                              Floats(shapes[3])};
  std::array<float*, 6> out{};
  for (size_t at = 0; at < out.size(); ++at) out.at(at) = found.at(at).mutable_data();
  run_kernel(static_cast<size_t>(kept.size()), [&] {
    layer.gradients(in, kept.data(), of_result.data(), out[0], out[1], {out[2], out[4]},
                    {out[3], out[5]});
  });
  return found;
}

}  // namespace

void bind_recurrence(py::module_& module) {
  py::enum_<Cell>(module, "Cell").value("GRU", Cell::kGru).value("LSTM", Cell::kLstm);
  py::class_<Recurrence>(module, "Recurrence")
      .def(py::init(&make_recurrence), py::arg("cell"), py::arg("parameters"))
      .def("apply", &apply, py::arg("input"), py::arg("first"), py::arg("state"),
           py::arg("initial"), py::arg("keeps"))
      .def("gradients", &gradients, py::arg("input"), py::arg("first"), py::arg("kept"),
           py::arg("of_result"));
}

}  // namespace torchbeast
