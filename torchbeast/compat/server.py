"""The 2019 Server, which needs no spaces, and the functions of the 2019 `polybeast_env`."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import optree

from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.old_gym import takes_seed
from torchbeast.errors import UsageError
from torchbeast.protocol import messages, rpcenv
from torchbeast.server.grpc_server import add_2019_service
from torchbeast.server.old_gym import AsOldApi
from torchbeast.server.transports import listen

_lock = threading.Lock()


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
                ThreadPoolExecutor(messages.MAX_GROUPS_PER_SERVER, "env"),
                maximum_concurrent_rpcs=messages.MAX_GROUPS_PER_SERVER,
                options=list(messages.server_options(None).items()),
            )
            add_2019_service(server, lambda actions, _: rpcenv.steps_of(self._make_env, actions))
            address = listen(self._address, server.add_insecure_port)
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

    def _make_env(self) -> Any:
        return _EitherApi(self._env_class())


class _EitherApi:
    """Shows an env of the old Gym API, or of Gymnasium's, as one of the old."""

    def __init__(self, env: Any) -> None:
        self._env, self._is_new = env, False
        self.close = getattr(env, "close", None)

    def reset(self) -> Any:
        result = self._env.reset()
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        # No 2019 nest has an empty dict.
        self._is_new = is_pair and (not result[1] or takes_seed(self._env))
        return optree.tree_map(np.asarray, result[0]) if self._is_new else result

    def step(self, action: Any) -> Any:
        if not self._is_new:
            result = self._env.step(action)
            if len(result) == 5 and isinstance(result[3], bool) and isinstance(result[4], dict):
                raise UsageError(
                    "The env's step returns five values, as in Gymnasium, but its reset is not "
                    "Gymnasium's. Give reset a seed argument, and return (observation, info)."
                )
            return result
        action = optree.tree_map(lambda leaf: leaf[()], action)
        observation, reward, terminated, truncated, _ = self._env.step(action)
        return optree.tree_map(np.asarray, observation), reward, terminated or truncated


def create_env(env_name: str, lock: Any = _lock) -> AsOldApi:
    with lock:
        return AsOldApi(EnvFactory(env_name))


def serve(env_name: str, server_address: str) -> None:
    Server(lambda: create_env(env_name), server_address).run()
