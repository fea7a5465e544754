#include <optional>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/dense.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

// Below this many results, handing the GIL over takes longer than the work.
constexpr size_t kResultsWorthTheGil = size_t{1} << 16U;

Dense layer_of(const Floats& input, const Floats& weight) {
  require(weight.ndim() == 2 && weight.size() > 0 && input.ndim() > 0);
  require(input.shape(input.ndim() - 1) == weight.shape(1));
  const auto outputs = static_cast<size_t>(weight.shape(0));
  const auto inputs = static_cast<size_t>(weight.shape(1));
  require(outputs % kDenseWidth == 0);
  return {static_cast<size_t>(input.size()) / inputs, inputs, outputs, input.data(), weight.data()};
}

template <typename Work>
void run(const Dense& layer, const Work& work) {
  std::optional<py::gil_scoped_release> release;
  if (layer.rows * layer.outputs >= kResultsWorthTheGil) release.emplace();
  work();
}

Floats forward(const Floats& input, const Floats& weight, const Floats& bias) {
  const Dense layer = layer_of(input, weight);
  require(bias.size() == weight.shape(0));
  Shape shape = shape_of(input);
  shape.back() = weight.shape(0);
  Floats result(shape);
  run(layer, [&, target = result.mutable_data()] { dense_tanh(layer, bias.data(), target); });
  return result;
}

py::tuple backward(const Floats& input, const Floats& weight, const Floats& result,
                   const Floats& gradient, bool needs_input) {
  const Dense layer = layer_of(input, weight);
  require(static_cast<size_t>(result.size()) == layer.rows * layer.outputs);
  require(gradient.size() == result.size() && (!needs_input || layer.inputs % kDenseWidth == 0));
  Floats of_input(needs_input ? shape_of(input) : Shape{0});
  Floats of_weight(shape_of(weight));
  Floats of_bias(weight.shape(0));
  const DenseGradients out{needs_input ? of_input.mutable_data() : nullptr,
                           of_weight.mutable_data(), of_bias.mutable_data()};
  run(layer, [&] { dense_tanh_gradients(layer, result.data(), gradient.data(), out); });
  return py::make_tuple(of_input, of_weight, of_bias);
}

}  // namespace

void bind_dense(py::module_& module) {
  module.attr("DENSE_WIDTH") = kDenseWidth;
  module.def("dense_tanh", &forward, py::arg("input"), py::arg("weight"), py::arg("bias"));
  module.def("dense_tanh_gradients", &backward, py::arg("input"), py::arg("weight"),
             py::arg("result"), py::arg("gradient"), py::arg("needs_input"));
}

}  // namespace torchbeast
