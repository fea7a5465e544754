"""The functions of the 2019 `polybeast_env`."""

import threading
from typing import Any

from torchbeast.compat.server import Server
from torchbeast.envs.as_old_api import AsOldApi
from torchbeast.envs.factory import EnvFactory

_lock = threading.Lock()


def create_env(env_name: str, lock: Any = _lock) -> AsOldApi:
    with lock:
        return AsOldApi(EnvFactory(env_name))


def serve(env_name: str, server_address: str) -> None:
    Server(lambda: create_env(env_name), server_address).run()
