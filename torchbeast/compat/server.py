"""The 2019 Server, which needs no spaces and passes any nest of arrays through."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from torchbeast.envs import protocol, rpcenv
from torchbeast.envs.access import Access
from torchbeast.envs.listening import listen


class Server:
    def __init__(
        self, env_class: Callable[[], Any], server_address: str = "unix:/tmp/polybeast"
    ) -> None:
        self._env_class, self._address = env_class, server_address
        self._lock = threading.Lock()  # Guards the next.
        self._server: grpc.Server | None = None

    def run(self) -> None:
        """Blocks until `stop`, or until a signal's handler raises."""
        with self._lock:
            if self._server:
                raise RuntimeError("Server already running")
            server = grpc.server(
                ThreadPoolExecutor(protocol.MAX_GROUPS_PER_SERVER, "env"),
                maximum_concurrent_rpcs=protocol.MAX_GROUPS_PER_SERVER,
                options=list(protocol.server_options(None).items()),
            )
            rpcenv.add_service(server, lambda *call: rpcenv.serve_env(self._env_class, *call))
            address = listen(server, self._address, Access())
            server.start()
            self._server = server
        shown = address if self._address.endswith(":0") else self._address
        print(f"Server listening on {shown}", flush=True)
        try:
            server.wait_for_termination()
        finally:
            server.stop(None)

    def stop(self) -> None:
        with self._lock:
            if not self._server:
                raise RuntimeError("Server not running")
            self._server.stop(None)
