#include <cstddef>
#include <cstdint>
#include <vector>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/conv_dense.h"
#include "kernels/frames.h"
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
  require(conv.takes(images));
  return images;
}

ConvDense make_conv_dense(const SparseConv& conv, const Floats& weight, const Floats& bias) {
  require(weight.ndim() == 2 && static_cast<size_t>(weight.shape(1)) == conv.options().outputs());
  require(bias.size() == weight.shape(0));
  return {conv, static_cast<size_t>(bias.size()), weight.data(), bias.data()};
}

// Unwritten arrays for the gradients of a layer.
struct Gradients {
  explicit Gradients(const std::vector<size_t>& shape) : weight(shape), bias(weight.shape(0)) {}
  explicit Gradients(const ConvOptions& conv)
      : Gradients(std::vector{conv.filters, conv.channels, conv.side, conv.side}) {}

  Floats weight;
  Floats bias;
  float* of_weight = weight.mutable_data();
  float* of_bias = bias.mutable_data();
};

Floats apply_conv(const SparseConv& conv, const py::array& array) {
  const Observations images = images_for(conv, array);
  const ConvOptions& options = conv.options();
  Floats maps({images.rows, options.map_height(), options.map_width(), options.filters});
  float* target = maps.mutable_data();
  run_kernel(images.rows * options.outputs(), [&] { conv.apply(images, target); });
  return maps;
}

py::tuple conv_gradients(const SparseConv& conv, const py::array& array, const Floats& gradient) {
  const Observations images = images_for(conv, array);
  const size_t outputs = conv.options().outputs();
  require(static_cast<size_t>(gradient.size()) == images.rows * outputs);
  const Gradients found(conv.options());
  const auto from = [&](size_t top, size_t /*count*/) { return gradient.data() + (top * outputs); };
  run_kernel(images.rows * outputs,
             [&] { conv.gradients(images, from, found.of_weight, found.of_bias); });
  return py::make_tuple(found.weight, found.bias);
}

Floats apply_both(const ConvDense& layers, const py::array& array) {
  const Observations images = images_for(layers.conv(), array);
  Floats result({images.rows, layers.outputs()});
  float* target = result.mutable_data();
  run_kernel(images.rows * layers.inputs(), [&] { layers.apply(images, target); });
  return result;
}

py::tuple both_gradients(const ConvDense& layers, const py::array& array, const Floats& gradient) {
  const Observations images = images_for(layers.conv(), array);
  require(static_cast<size_t>(gradient.size()) == images.rows * layers.outputs());
  const Gradients conv(layers.conv().options());
  const Gradients dense(std::vector{layers.outputs(), layers.inputs()});
  run_kernel(images.rows * layers.inputs(), [&] {
    layers.conv_gradients(images, gradient.data(), conv.of_weight, conv.of_bias);
    layers.dense_gradients(images, gradient.data(), dense.of_weight, dense.of_bias);
  });
  return py::make_tuple(conv.weight, conv.bias, dense.weight, dense.bias);
}

void write_frames(const Array<uint8_t>& planes, float divisor, Floats& result) {
  require(planes.ndim() == 4);
  const auto size = [&](int dimension) { return static_cast<size_t>(planes.shape(dimension)); };
  require(shape_of(result) ==
          Shape{planes.shape(0), planes.shape(2), planes.shape(3), planes.shape(1)});
  float* target = result.mutable_data();
  run_kernel(static_cast<size_t>(planes.size()), [&] {
    interleave_planes(planes.data(), size(0), size(1), size(2) * size(3), divisor, target);
  });
}

}  // namespace

void bind_conv(py::module_& module) {
  module.attr("LANES") = kLanes;
  module.def("write_frames", &write_frames, py::arg("planes"), py::arg("divisor"),
             py::arg("result").noconvert());
  py::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("TANH", Activation::kTanh)
      .value("RELU", Activation::kRelu)
      .value("NORMALIZED_RELU", Activation::kNormalizedRelu);
  py::class_<SparseConv>(module, "SparseConv")
      .def(py::init(&make_conv), py::arg("weight"), py::arg("bias"), py::arg("padding"),
           py::arg("height"), py::arg("width"), py::arg("channels_last"), py::arg("divisor"),
           py::arg("activation"))
      .def("apply", &apply_conv, py::arg("images"))
      .def("gradients", &conv_gradients, py::arg("images"), py::arg("gradient"));
  py::class_<ConvDense>(module, "ConvDense")
      .def(py::init(&make_conv_dense), py::arg("conv"), py::arg("weight"), py::arg("bias"))
      .def("apply", &apply_both, py::arg("images"))
      .def("gradients", &both_gradients, py::arg("images"), py::arg("gradient"));
}

}  // namespace torchbeast
