#pragma once

#include <pybind11/pybind11.h>

namespace torchbeast {

void bind_conv(pybind11::module_& module);
void bind_dense(pybind11::module_& module);
void bind_losses(pybind11::module_& module);
void bind_recurrence(pybind11::module_& module);
void bind_links(pybind11::module_& module);
void bind_pool(pybind11::module_& module);
void bind_server(pybind11::module_& module);

}  // namespace torchbeast
