#pragma once

#include <pybind11/pybind11.h>

namespace torchbeast {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

void bind_conv(pybind11::module_& module);
void bind_dense(pybind11::module_& module);
void bind_losses(pybind11::module_& module);
void bind_recurrence(pybind11::module_& module);
void bind_policy(pybind11::module_& module);
void bind_links(pybind11::module_& module);
void bind_pool(pybind11::module_& module);
void bind_server(pybind11::module_& module);

}  // namespace torchbeast
