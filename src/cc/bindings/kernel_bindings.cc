// These keep the GIL: handing it over would take longer than they do.
#include <cstdint>
#include <initializer_list>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/instruction_sets.h"
#include "kernels/kernels.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

void write_tanh(const Floats& values, Floats& result) {
  require(values.size() == result.size());
  tanh_of(values.data(), result.mutable_data(), static_cast<size_t>(values.size()));
}

py::tuple draw(const Floats& logits, const Floats& uniform) {
  require(logits.ndim() > 0);
  const py::ssize_t choices = logits.shape(logits.ndim() - 1);
  require(choices > 0 && logits.size() == uniform.size() * choices);
  Array<int64_t> choice(shape_of(uniform));
  Floats log_prob(shape_of(uniform));
  draw_choices(logits.data(), uniform.data(), static_cast<size_t>(uniform.size()),
               static_cast<size_t>(choices), choice.mutable_data(), log_prob.mutable_data());
  return py::make_tuple(choice, log_prob);
}

py::tuple write_loss_gradients(const Floats& logits, const Floats& value,
                               const Array<int64_t>& action, const Floats& acting_log_prob,
                               const Floats& reward, const Array<bool>& terminated,
                               const Array<bool>& valid, float discount, float trace_lambda,
                               float baseline_cost, float entropy_cost, float clip_ratio,
                               bool is_appo, Floats& logits_gradient, Floats& value_gradient) {
  require(logits.ndim() == 3 && logits.shape(0) > 0 && logits.shape(2) > 0);
  const py::ssize_t length = logits.shape(0) - 1;
  const py::ssize_t width = logits.shape(1);
  for (const py::array& array :
       std::initializer_list<py::array>{action, acting_log_prob, reward, terminated, valid}) {
    require(shape_of(array) == Shape{length, width});
  }
  require(shape_of(value) == Shape{length + 1, width});
  require(logits_gradient.size() == logits.size() && value_gradient.size() == value.size());
  const LossTerms terms =
      stock_loss({static_cast<size_t>(length), static_cast<size_t>(width),
                  static_cast<size_t>(logits.shape(2)), logits.data(), value.data(), action.data(),
                  acting_log_prob.data(), reward.data(), terminated.data(), valid.data(), discount,
                  trace_lambda, baseline_cost, entropy_cost, clip_ratio, is_appo},
                 logits_gradient.mutable_data(), value_gradient.mutable_data());
  return py::make_tuple(py::make_tuple(terms.policy, terms.baseline, terms.entropy),
                        py::make_tuple(terms.mean_entropy, terms.approx_kl, terms.clip_fraction,
                                       terms.explained_variance));
}

void use_instruction_set(InstructionSet chosen) {
  if (chosen > widest_instruction_set()) {
    throw py::value_error("this processor lacks that instruction set");
  }
  instruction_set_in_use = chosen;
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::enum_<InstructionSet>(module, "InstructionSet")
      .value("PORTABLE", InstructionSet::kPortable)
      .value("AVX2", InstructionSet::kAvx2)
      .value("AVX512", InstructionSet::kAvx512);
  module.attr("WIDEST_INSTRUCTION_SET") = widest_instruction_set();
  module.def("use_instruction_set", &use_instruction_set, py::arg("chosen"));
  // A result that was converted would be written to a copy.
  module.def("write_tanh", &write_tanh, py::arg("values"), py::arg("result").noconvert());
  module.def("draw", &draw, py::arg("logits"), py::arg("uniform"));
  module.def("write_loss_gradients", &write_loss_gradients, py::arg("logits"), py::arg("value"),
             py::arg("action"), py::arg("acting_log_prob"), py::arg("reward"),
             py::arg("terminated"), py::arg("valid"), py::arg("discount"), py::arg("trace_lambda"),
             py::arg("baseline_cost"), py::arg("entropy_cost"), py::arg("clip_ratio"),
             py::arg("is_appo"), py::arg("logits_gradient").noconvert(),
             py::arg("value_gradient").noconvert());
}

}  // namespace torchbeast
