#include <cstddef>
#include <utility>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/sparse_conv.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

SparseConv make_conv(const Floats& weight, const Floats& bias, size_t padding, size_t height,
                     size_t width, bool channels_last, float divisor, Activation activation) {
  require(weight.ndim() == 4 && weight.shape(2) == weight.shape(3));
  require(bias.size() == weight.shape(0));
  const auto size = [&](int dimension) { return static_cast<size_t>(weight.shape(dimension)); };
  return {{size(0), size(1), size(2), padding, height, width, channels_last, divisor, activation},
          weight.data(),
          bias.data()};
}

Observations images_for(const SparseConv& conv, const py::array& array) {
  const Observations images = observations_of(array);
  require(images.size == conv.options().inputs());
  return images;
}

Floats apply(const SparseConv& conv, const py::array& array) {
  const Observations images = images_for(conv, array);
  const ConvOptions& options = conv.options();
  Floats maps({images.rows, options.map_height(), options.map_width(), options.filters});
  float* target = maps.mutable_data();
  run_kernel(images.rows * options.outputs(), [&] { conv.apply(images, target); });
  return maps;
}

std::pair<Floats, Floats> gradients(const SparseConv& conv, const py::array& array,
                                    const Floats& gradient) {
  const Observations images = images_for(conv, array);
  const ConvOptions& options = conv.options();
  require(static_cast<size_t>(gradient.size()) == images.rows * options.outputs());
  Floats of_weight({options.filters, options.channels, options.side, options.side});
  Floats of_bias(of_weight.shape(0));
  run_kernel(images.rows * options.outputs(),
             [&, weight = of_weight.mutable_data(), bias = of_bias.mutable_data()] {
               conv.gradients(images, gradient.data(), weight, bias);
             });
  return {of_weight, of_bias};
}

}  // namespace

void bind_conv(py::module_& module) {
  module.attr("LANES") = kLanes;
  py::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("TANH", Activation::kTanh)
      .value("RELU", Activation::kRelu)
      .value("NORMALIZED_RELU", Activation::kNormalizedRelu);
  py::class_<SparseConv>(module, "SparseConv")
      .def(py::init(&make_conv), py::arg("weight"), py::arg("bias"), py::arg("padding"),
           py::arg("height"), py::arg("width"), py::arg("channels_last"), py::arg("divisor"),
           py::arg("activation"))
      .def("apply", &apply, py::arg("images"))
      .def("gradients", &gradients, py::arg("images"), py::arg("gradient"));
}

}  // namespace torchbeast
