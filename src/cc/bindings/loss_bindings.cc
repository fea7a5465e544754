// These keep the GIL: handing it over would take longer than they do.
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <tuple>

#include "bindings/arrays.h"
#include "bindings/bindings.h"
#include "kernels/losses.h"
#include "kernels/softmax.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

// The fields of LossInputs from `value` on. Only PPO has the last three.
using Steps = std::tuple<Floats, Floats, Floats, Array<bool>, Array<bool>,
                         std::optional<std::array<Floats, 3>>>;

py::tuple draw(const Floats& logits, const Floats& uniform) {
  require(logits.ndim() > 0);
  const py::ssize_t choices = logits.shape(logits.ndim() - 1);
  require(choices > 0 && logits.size() == uniform.size() * choices);
  Array<int64_t> choice(shape_of(uniform));
  Floats log_prob(shape_of(uniform));
  draw_choices(logits.data(), uniform.data(), 1, static_cast<size_t>(uniform.size()),
               static_cast<size_t>(choices), choice.mutable_data(), log_prob.mutable_data());
  return py::make_tuple(choice, log_prob);
}

// `others` must be [T, B] too.
LossInputs inputs_of(const LossSettings& settings, const Steps& steps,
                     std::initializer_list<py::array> others) {
  const auto& [value, acting_log_prob, reward, terminated, valid, anchor] = steps;
  require(value.ndim() == 2 && value.shape(0) > 0);
  require(anchor.has_value() == (settings.kind == LossKind::kPpo));
  require(anchor || settings.barrier_cost == 0);
  const Shape shape{value.shape(0) - 1, value.shape(1)};
  const auto require_shape = [&](const auto& arrays) {
    for (const auto& array : arrays) require(shape_of(array) == shape);
  };
  require_shape(others);
  require_shape(std::initializer_list<py::array>{acting_log_prob, reward, terminated, valid});
  LossInputs in{settings,
                static_cast<size_t>(shape[0]),
                static_cast<size_t>(shape[1]),
                value.data(),
                acting_log_prob.data(),
                reward.data(),
                terminated.data(),
                valid.data()};
  if (anchor) {
    require_shape(*anchor);
    in.anchor_log_prob = (*anchor)[0].data();
    in.advantage_size = (*anchor)[1].data();
    in.share_left = (*anchor)[2].data();
  }
  return in;
}

py::tuple results_of(const LossTerms& terms, const Floats& of_policy, const Floats& of_value) {
  return py::make_tuple(py::make_tuple(terms.policy, terms.baseline, terms.entropy, terms.barrier),
                        py::make_tuple(terms.mean_entropy, terms.approx_kl, terms.clip_fraction,
                                       terms.explained_variance),
                        of_policy, of_value);
}

py::tuple any_loss(const LossSettings& settings, const Steps& steps, const Floats& log_prob,
                   const Floats& entropy) {
  const LossInputs in = inputs_of(settings, steps, {log_prob, entropy});
  Floats of_log_prob(shape_of(log_prob));
  Floats of_value(shape_of(std::get<0>(steps)));
  const LossTerms terms = stock_loss(in, log_prob.data(), entropy.data(),
                                     of_log_prob.mutable_data(), of_value.mutable_data());
  return results_of(terms, of_log_prob, of_value);
}

py::tuple loss_of_logits(const LossSettings& settings, const Steps& steps, const Floats& logits,
                         const Array<int64_t>& action) {
  const LossInputs in = inputs_of(settings, steps, {action});
  const Floats& value = std::get<0>(steps);
  require(logits.ndim() == 3 && logits.shape(2) > 0);
  require(shape_of(value) == Shape{logits.shape(0), logits.shape(1)});
  Floats of_logits(shape_of(logits));
  Floats of_value(shape_of(value));
  const LossTerms terms =
      categorical_loss(in, logits.data(), static_cast<size_t>(logits.shape(2)), action.data(),
                       of_logits.mutable_data(), of_value.mutable_data());
  return results_of(terms, of_logits, of_value);
}

}  // namespace

void bind_losses(py::module_& module) {
  py::enum_<LossKind>(module, "LossKind")
      .value("IMPALA", LossKind::kImpala)
      .value("APPO", LossKind::kAppo)
      .value("PPO", LossKind::kPpo);
  py::class_<LossSettings>(module, "LossSettings")
      .def(py::init<LossKind, float, float, float, float, float, float, float>());
  module.def("draw", &draw, py::arg("logits"), py::arg("uniform"));
  module.def("stock_loss", &any_loss, py::arg("settings"), py::arg("steps"), py::arg("log_prob"),
             py::arg("entropy"));
  module.def("categorical_loss", &loss_of_logits, py::arg("settings"), py::arg("steps"),
             py::arg("logits"), py::arg("action"));
}

}  // namespace torchbeast
