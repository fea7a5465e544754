#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "bindings/bindings.h"
#include "links/bridge_link.h"
#include "links/link.h"
#include "links/shared_memory_link.h"
#ifdef TORCHBEAST_NATIVE_GRPC
#include "links/grpc_link.h"
#endif

namespace py = pybind11;

namespace torchbeast {

void bind_links(py::module_& module) {
  py::register_exception<LinkError>(module, "LinkError");
  py::enum_<Ending>(module, "Ending")
      .value("LOST", Ending::kLost)
      .value("FAULT", Ending::kFault)
      .value("REFUSAL", Ending::kRefusal)
      .value("LEFT", Ending::kLeft);

  py::class_<Link, std::shared_ptr<Link>>(module, "Link")
      .def("descriptor", &Link::descriptor)
      .def("close", &Link::close);

  py::class_<SharedMemoryLink, Link, std::shared_ptr<SharedMemoryLink>>(module, "SharedMemoryLink")
      .def(py::init<int, int>(), py::arg("memory"), py::arg("socket"));

  py::class_<BridgeLink, Link, std::shared_ptr<BridgeLink>>(module, "BridgeLink")
      .def(py::init<>())
      .def("far_descriptor", &BridgeLink::far_descriptor)
      .def("next_actions",
           [](BridgeLink& link) -> std::optional<py::bytes> {
             std::optional<std::string> actions;
             {
               const py::gil_scoped_release release;
               actions = link.next_actions();
             }
             if (!actions) return std::nullopt;
             return py::bytes(*actions);
           })
      .def("reply", &BridgeLink::reply, py::arg("steps"))
      .def(
          "fail",
          [](BridgeLink& link, const std::string& reason, Ending ending) {
            link.fail(LinkError(reason, ending));
          },
          py::arg("reason"), py::arg("ending"));

#ifdef TORCHBEAST_NATIVE_GRPC
  py::class_<GrpcLink, Link, std::shared_ptr<GrpcLink>>(module, "GrpcLink")
      .def(py::init([](std::string address, std::map<std::string, int> channel_arguments,
                       std::string authorities, std::string key, std::string certificate,
                       std::map<std::string, std::string> metadata, const std::string& hello) {
             return std::make_shared<GrpcLink>(
                 GrpcOptions{std::move(address), std::move(channel_arguments),
                             std::move(authorities), std::move(key), std::move(certificate),
                             std::move(metadata)},
                 hello);
           }),
           py::kw_only(), py::arg("address"), py::arg("channel_arguments"), py::arg("authorities"),
           py::arg("key"), py::arg("certificate"), py::arg("metadata"), py::arg("hello"))
      .def("take_greeting", [](GrpcLink& link) { return py::bytes(link.take_greeting()); });
#endif
}

}  // namespace torchbeast
