#include "bindings/bindings.h"

PYBIND11_MODULE(_core, module) {
  module.doc() = "The actor pool and its links. Private to torchbeast.";
  torchbeast::bind_links(module);
  torchbeast::bind_pool(module);
}
