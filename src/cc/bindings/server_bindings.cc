#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "bindings/bindings.h"
#include "server/grpc_server.h"

namespace py = pybind11;

namespace torchbeast {
namespace {

std::optional<py::bytes> read(ServerCall& call) {
  std::optional<std::string> message;
  {
    const py::gil_scoped_release release;
    message = call.read();
  }
  if (!message) return std::nullopt;
  return py::bytes(*message);
}

py::list metadata(const ServerCall& call) {
  py::list pairs;
  for (const auto& [name, value] : call.metadata()) {
    pairs.append(py::make_tuple(py::bytes(name), py::bytes(value)));
  }
  return pairs;
}

}  // namespace

void bind_server(py::module_& module) {
  py::class_<ServerCall, std::shared_ptr<ServerCall>>(module, "ServerCall")
      .def("method", [](const ServerCall& call) { return py::bytes(call.method()); })
      .def("metadata", &metadata)
      .def("is_active", &ServerCall::is_active)
      .def("read", &read)
      .def("write", &ServerCall::write, py::arg("message"), WithoutGil())
      .def("finish", &ServerCall::finish, py::arg("code"), py::arg("details"), WithoutGil())
      .def("cancel", &ServerCall::cancel, WithoutGil())
      .def("pass_steps", &ServerCall::pass_steps, py::arg("worker"), WithoutGil());

  py::class_<GrpcServer::Event>(module, "ServerEvent")
      .def_readonly("call", &GrpcServer::Event::call)
      .def_readonly("has_ended", &GrpcServer::Event::has_ended);

  py::class_<GrpcServer>(module, "GrpcServer")
      .def(py::init([](std::string address, std::map<std::string, int> channel_arguments,
                       std::string certificate, std::string key, std::string authorities) {
             return std::make_unique<GrpcServer>(
                 ServerOptions{std::move(address), std::move(channel_arguments),
                               std::move(certificate), std::move(key), std::move(authorities)});
           }),
           py::kw_only(), py::arg("address"), py::arg("channel_arguments"), py::arg("certificate"),
           py::arg("key"), py::arg("authorities"))
      .def("port", &GrpcServer::port)
      .def("next_event", &GrpcServer::next_event, WithoutGil())
      .def("drain", &GrpcServer::drain)
      .def("stop", &GrpcServer::stop, py::arg("grace_seconds"), py::arg("patience_seconds"),
           WithoutGil());
}

}  // namespace torchbeast
