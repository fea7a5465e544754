#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/dense.h"
#include "kernels/stock_policy.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

Dense layer_of(const Floats& input, const Floats& weight) {
  require(weight.ndim() == 2 && weight.size() > 0 && input.ndim() > 0);
  require(input.shape(input.ndim() - 1) == weight.shape(1));
  const auto outputs = static_cast<size_t>(weight.shape(0));
  const auto inputs = static_cast<size_t>(weight.shape(1));
  return {static_cast<size_t>(input.size()) / inputs, inputs, outputs, input.data(), weight.data()};
}

template <typename Work>
void run(const Dense& layer, const Work& work) {
  run_kernel(layer.rows * layer.outputs, work);
}

template <bool IsNarrow>
Floats forward(const Floats& input, const Floats& weight, const Floats& bias) {
  const Dense layer = layer_of(input, weight);
  require((IsNarrow ? layer.inputs : layer.outputs) % kDenseWidth == 0);
  require(bias.size() == weight.shape(0));
  const auto kernel = IsNarrow ? narrow_dense : dense_tanh;
  Shape shape = shape_of(input);
  shape.back() = weight.shape(0);
  Floats result = aligned_floats(shape);
  run(layer, [&, target = result.mutable_data()] { kernel(layer, bias.data(), target); });
  return result;
}

py::tuple backward(const Floats& input, const Floats& weight, const Floats& result,
                   const Floats& gradient, bool needs_input) {
  const Dense layer = layer_of(input, weight);
  require(layer.outputs % kDenseWidth == 0);
  require(static_cast<size_t>(result.size()) == layer.rows * layer.outputs);
  require(gradient.size() == result.size() && (!needs_input || layer.inputs % kDenseWidth == 0));
  Floats of_input = aligned_floats(needs_input ? shape_of(input) : Shape{0});
  Floats of_weight(shape_of(weight));
  Floats of_bias(weight.shape(0));
  const DenseGradients out{needs_input ? of_input.mutable_data() : nullptr,
                           of_weight.mutable_data(), of_bias.mutable_data()};
  run(layer, [&] { dense_tanh_gradients(layer, result.data(), gradient.data(), out); });
  return py::make_tuple(of_input, of_weight, of_bias);
}

py::tuple narrow_backward(const Floats& input, const Floats& weight, const Floats& gradient) {
  const Dense layer = layer_of(input, weight);
  require(layer.inputs % kDenseWidth == 0);
  require(static_cast<size_t>(gradient.size()) == layer.rows * layer.outputs);
  Floats of_input = aligned_floats(shape_of(input));
  Floats of_weight(shape_of(weight));
  Floats of_bias(weight.shape(0));
  const DenseGradients out{of_input.mutable_data(), of_weight.mutable_data(),
                           of_bias.mutable_data()};
  run(layer, [&] { narrow_dense_gradients(layer, gradient.data(), out); });
  return py::make_tuple(of_input, of_weight, of_bias);
}

void load(StockPolicy& policy, const std::vector<std::pair<Floats, Floats>>& arrays,
          Activation activation, std::optional<SparseConv> conv, int64_t version) {
  std::vector<Weights> layers;
  layers.reserve(arrays.size());
  for (const auto& [weight, bias] : arrays) {
    layers.push_back(
        {{weight.data(), weight.data() + weight.size()}, {bias.data(), bias.data() + bias.size()}});
  }
  const py::gil_scoped_release release;
  auto owned = conv ? std::make_unique<const SparseConv>(std::move(*conv)) : nullptr;
  policy.load({std::move(owned), std::move(layers), activation}, version);
}

}  // namespace

void bind_dense(py::module_& module) {
  py::class_<StockPolicy>(module, "StockPolicy")
      .def(py::init<uint64_t>(), py::arg("seed"))
      .def("load", &load, py::arg("layers"), py::arg("activation"), py::arg("conv"),
           py::arg("version"))
      .def_property_readonly("seconds_in_act", &StockPolicy::seconds_in_act);
  module.attr("DENSE_WIDTH") = kDenseWidth;
  module.def("dense_tanh", &forward<false>, py::arg("input"), py::arg("weight"), py::arg("bias"));
  module.def("narrow_dense", &forward<true>, py::arg("input"), py::arg("weight"), py::arg("bias"));
  module.def("narrow_dense_gradients", &narrow_backward, py::arg("input"), py::arg("weight"),
             py::arg("gradient"));
  module.def("dense_tanh_gradients", &backward, py::arg("input"), py::arg("weight"),
             py::arg("result"), py::arg("gradient"), py::arg("needs_input"));
}

}  // namespace torchbeast
