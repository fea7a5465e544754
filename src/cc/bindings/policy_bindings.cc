#include "bindings/policy_bindings.h"

#include <array>
#include <optional>
#include <utility>
#include <variant>

#include "bindings/bindings.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

// A mean, a scale and a limit; or the offsets of a one-hot; or a convolution.
using Reader =
    std::variant<std::tuple<Array<double>, Array<double>, float>, SparseConv*, Array<int64_t>>;

template <typename T>
std::vector<T> as_vector(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

std::variant<Scaling, OneHot, SparseConv> reader_of(const Reader& given) {
  if (const auto* offsets = std::get_if<Array<int64_t>>(&given)) return OneHot{as_vector(*offsets)};
  if (const auto* conv = std::get_if<SparseConv*>(&given)) {
    require(*conv != nullptr);
    return **conv;
  }
  const auto& [mean, scale, limit] = std::get<0>(given);
  return Scaling{as_vector(mean), as_vector(scale), limit};
}

void load(NativePolicy& policy, const Reader& reader, const ShapedNetwork* torso,
          std::vector<Recurrence> core, const ShapedNetwork& layers,
          const std::optional<std::array<Floats, 3>>& gaussians, int64_t version) {
  PolicyNetwork network{reader_of(reader), {}, std::move(core), layers.network, {}};
  if (torso != nullptr) network.torso = torso->network;
  if (gaussians) {
    const auto& [centre, radius, log_std] = *gaussians;
    network.gaussians = {as_vector(centre), as_vector(radius), as_vector(log_std)};
  }
  policy.load(std::move(network), version);
}

void act(NativePolicy& policy, BatchParts parts, size_t rows, const std::optional<Floats>& noise) {
  policy.act(batch_of(parts), rows,
             noise ? std::optional(noise_of(*noise, 0, rows)) : std::nullopt);
}

// The values of one row.
template <typename T>
size_t row_size(const py::array& array, size_t rows) {
  require(Array<T>::check_(array) && array.ndim() > 0);
  require(static_cast<size_t>(array.shape(0)) == rows);
  return static_cast<size_t>(array.size()) / rows;
}

}  // namespace

PolicyBatch batch_of(BatchParts& parts) {
  auto& [observation, first, state, next_state, action, log_prob] = parts;
  PolicyBatch batch;
  batch.observations = observations_of(observation);
  const size_t rows = batch.observations.rows;
  require(row_size<bool>(first, rows) == 1 && row_size<float>(log_prob, rows) == 1);
  batch.first = static_cast<const bool*>(first.data());
  batch.log_prob = static_cast<float*>(log_prob.mutable_data());
  batch.state_size = state.empty() ? 0 : row_size<float>(state.front(), rows);
  for (const py::array& vector : state) {
    require(row_size<float>(vector, rows) == batch.state_size);
    batch.state.push_back(static_cast<const float*>(vector.data()));
  }
  for (py::array& vector : next_state) {
    require(row_size<float>(vector, rows) == batch.state_size);
    batch.next_state.push_back(static_cast<float*>(vector.mutable_data()));
  }
  batch.actions = action.mutable_data();
  batch.action_bytes = Floats::check_(action) ? row_size<float>(action, rows) * sizeof(float)
                                              : row_size<int64_t>(action, rows) * sizeof(int64_t);
  return batch;
}

Noise noise_of(const Floats& noise, size_t batch, size_t rows) {
  require(noise.ndim() == 3 && static_cast<size_t>(noise.shape(1)) >= rows);
  return {noise.data(batch), static_cast<size_t>(noise.shape(2))};
}

void bind_policy(py::module_& module) {
  py::class_<NativePolicy>(module, "NativePolicy")
      .def(py::init<uint64_t>(), py::arg("seed"))
      .def("load", &load, py::arg("reader"), py::arg("torso"), py::arg("core"), py::arg("layers"),
           py::arg("gaussians"), py::arg("version"))
      .def("suspend", &NativePolicy::suspend)
      .def("act", &act, py::arg("batch"), py::arg("rows"), py::arg("noise"))
      .def_property_readonly("is_current", &NativePolicy::is_current);
}

}  // namespace torchbeast
