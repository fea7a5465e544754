#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/dense.h"
#include "kernels/instruction_sets.h"
#include "kernels/newton_schulz.h"
#include "kernels/products.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

// The weight, the bias, the gain and the shift.
using Parameters = std::array<std::optional<Floats>, 4>;
// The source, the parameters, the layer norm's epsilon and the activation.
using LayerArguments = std::tuple<size_t, Parameters, std::optional<float>, Activation>;

ShapedNetwork make_network(size_t inputs, const std::vector<LayerArguments>& arguments) {
  std::vector<DenseLayer> layers;
  std::vector<std::array<std::optional<Shape>, 4>> shapes;
  size_t widest = 0;
  for (const auto& [source, parameters, epsilon, activation] : arguments) {
    const std::optional<Floats>& weight = parameters.front();
    require(!weight || weight->ndim() == 2);
    const size_t outputs = weight ? static_cast<size_t>(weight->shape(0)) : inputs;
    const size_t depth = weight ? static_cast<size_t>(weight->shape(1)) : inputs;
    std::array<const float*, 4> data{};
    shapes.emplace_back();
    for (size_t at = 0; at < data.size(); ++at) {
      if (const std::optional<Floats>& array = parameters.at(at)) {
        require(at == 0 || static_cast<size_t>(array->size()) == outputs);
        data.at(at) = array->data();
        shapes.back().at(at) = shape_of(*array);
      }
    }
    layers.push_back(
        {source, depth, outputs, {data[0], data[1], data[2], data[3]}, epsilon, activation});
    widest = std::max(widest, outputs);
  }
  return {DenseNetwork(inputs, layers), std::move(shapes), widest};
}

size_t count_rows(const DenseNetwork& network, const Floats& input) {
  require(input.ndim() > 0 && static_cast<size_t>(shape_of(input).back()) == network.inputs());
  return static_cast<size_t>(input.size()) / network.inputs();
}

py::tuple apply(const ShapedNetwork& self, const Floats& input, bool keeps) {
  const DenseNetwork& network = self.network;
  const size_t rows = count_rows(network, input);
  py::list results;
  std::vector<float*> targets;
  Shape shape = shape_of(input);
  for (const size_t width : network.result_widths()) {
    shape.back() = static_cast<py::ssize_t>(width);
    Floats result = aligned_floats(shape);
    targets.push_back(result.mutable_data());
    results.append(result);
  }
  Floats kept = aligned_floats({static_cast<py::ssize_t>(network.kept_size(keeps ? rows : 1))});
  run_kernel(rows * self.widest, [&, room = kept.mutable_data()] {
    network.apply(input.data(), rows, targets, room, keeps);
  });
  return py::make_tuple(results, kept);
}

py::tuple gradients(const ShapedNetwork& self, const Floats& input, const Floats& kept,
                    const std::vector<Floats>& of_results, bool needs_input) {
  const DenseNetwork& network = self.network;
  const size_t rows = count_rows(network, input);
  require(static_cast<size_t>(kept.size()) == network.kept_size(rows));
  require(of_results.size() == network.result_widths().size());
  std::vector<const float*> given;
  for (const Floats& gradient : of_results) {
    require(static_cast<size_t>(gradient.size()) == rows * network.result_widths()[given.size()]);
    given.push_back(gradient.data());
  }
  py::list found;
  std::vector<DenseParameters<float>> targets;
  for (const auto& shapes : self.shapes) {
    std::array<float*, 4> data{};
    for (size_t at = 0; at < data.size(); ++at) {
      if (const std::optional<Shape>& shape = shapes.at(at)) {
        Floats gradient(*shape);
        data.at(at) = gradient.mutable_data();
        found.append(gradient);
      }
    }
    targets.push_back({data[0], data[1], data[2], data[3]});
  }
  Floats of_input = aligned_floats(needs_input ? shape_of(input) : Shape{0});
  run_kernel(rows * self.widest, [&, target = needs_input ? of_input.mutable_data() : nullptr] {
    network.gradients(input.data(), rows, kept.data(), given, target, targets);
  });
  return py::make_tuple(of_input, found);
}

Floats orthogonalized(const Floats& matrix, const std::array<float, 3>& coefficients, size_t rounds,
                      float negligible) {
  require(matrix.ndim() == 2 && matrix.size() > 0);
  const auto height = static_cast<size_t>(matrix.shape(0));
  const auto width = static_cast<size_t>(matrix.shape(1));
  Floats result(shape_of(matrix));
  run_kernel(3 * rounds * height * width, [&, target = result.mutable_data()] {
    NewtonSchulz{coefficients, rounds, negligible}.apply(matrix.data(), height, width, target);
  });
  return result;
}

void use_instruction_set(InstructionSet chosen) {
  if (chosen > widest_instruction_set()) {
    throw py::value_error("this processor lacks that instruction set");
  }
  instruction_set_in_use = chosen;
}

}  // namespace

void bind_dense(py::module_& module) {
  py::enum_<InstructionSet>(module, "InstructionSet")
      .value("PORTABLE", InstructionSet::kPortable)
      .value("AVX2", InstructionSet::kAvx2)
      .value("AVX512", InstructionSet::kAvx512);
  module.attr("WIDEST_INSTRUCTION_SET") = widest_instruction_set();
  module.def("use_instruction_set", &use_instruction_set, py::arg("chosen"));
  module.attr("DENSE_WIDTH") = kDenseWidth;
  module.def("orthogonalized", &orthogonalized, py::arg("matrix"), py::arg("coefficients"),
             py::arg("rounds"), py::arg("negligible"));
  py::class_<ShapedNetwork>(module, "DenseNetwork")
      .def(py::init(&make_network), py::arg("inputs"), py::arg("layers"))
      .def("apply", &apply, py::arg("input"), py::arg("keeps"))
      .def("gradients", &gradients, py::arg("input"), py::arg("kept"), py::arg("of_results"),
           py::arg("needs_input"));
}

}  // namespace torchbeast
