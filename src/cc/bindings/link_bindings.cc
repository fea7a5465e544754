#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <string>

#include "bindings/bindings.h"
#include "links/bridge_link.h"
#include "links/link.h"
#include "links/shared_memory_link.h"
#ifdef TORCHBEAST_NATIVE_GRPC
#include "links/grpc_link.h"
#endif

namespace py = pybind11;

namespace torchbeast {
namespace {

template <typename Call>
auto without_gil(const Call& call) {
  const py::gil_scoped_release release;
  return call();
}

}  // namespace

void bind_links(py::module_& module) {
  py::register_exception<LinkError>(module, "LinkError");

  py::class_<Link, std::shared_ptr<Link>>(module, "Link").def("close", &Link::close);

  py::class_<SharedMemoryLink, Link, std::shared_ptr<SharedMemoryLink>>(module, "SharedMemoryLink")
      .def(py::init<int, int>(), py::arg("memory"), py::arg("socket"));

  py::class_<BridgeLink, Link, std::shared_ptr<BridgeLink>>(module, "BridgeLink")
      .def(py::init<>())
      .def("next_actions",
           [](BridgeLink& link) -> std::optional<py::bytes> {
             const auto actions = without_gil([&] { return link.next_actions(); });
             if (!actions) return std::nullopt;
             return py::bytes(*actions);
           })
      .def("reply", &BridgeLink::reply, py::arg("steps"))
      .def("fail", &BridgeLink::fail, py::arg("reason"));

#ifdef TORCHBEAST_NATIVE_GRPC
  py::class_<GrpcLink, Link, std::shared_ptr<GrpcLink>>(module, "GrpcLink")
      .def(py::init<const std::string&, int>(), py::arg("address"), py::arg("max_message_bytes"))
      .def(
          "handshake",
          [](GrpcLink& link, const std::string& request) {
            return py::bytes(without_gil([&] { return link.handshake(request); }));
          },
          py::arg("request"));
#endif
}

}  // namespace torchbeast
