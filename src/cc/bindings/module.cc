#include "bindings/bindings.h"

PYBIND11_MODULE(_core, module) {
  module.doc() = "The actor pool, its links, a gRPC server, and kernels. Private to torchbeast.";
  torchbeast::bind_conv(module);
  torchbeast::bind_dense(module);
  torchbeast::bind_losses(module);
  torchbeast::bind_recurrence(module);
  torchbeast::bind_policy(module);
  torchbeast::bind_links(module);
  torchbeast::bind_pool(module);
#ifdef TORCHBEAST_NATIVE_GRPC
  torchbeast::bind_server(module);
#endif
}
