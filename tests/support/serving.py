"""Servers in the test's own process. Their envs are in workers, as always."""

import contextlib

from torchbeast.envs.factory import EnvFactory
from torchbeast.server.grpc_server import EnvServer


class SeeingSteps(EnvServer):
    """Every reply passes through its `Group`, also on gRPC C++."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._transport.pass_steps = lambda *_: False


@contextlib.contextmanager
def serving(env, server_class=EnvServer, address="127.0.0.1:0", **options):
    server = server_class(EnvFactory(env).pack(), address, **options)
    try:
        yield server.address
    finally:
        server.stop()
