"""The life of a server that a learner started. acting/local_servers.py is the learner's side."""

import os
import pickle
import select
import shutil
import sys
from pathlib import Path
from typing import BinaryIO, NamedTuple

from torchbeast.envs.server import EnvServer
from torchbeast.envs.shared_memory import SharedMemorySlot

# The hidden argument of polybeast_env, followed by the descriptor of a pipe from the learner.
FROM_LEARNER = "--from_learner"


class Orders(NamedTuple):
    """What the learner sends down the pipe."""

    learner: int
    module_path: list[str]
    pickled_factory: bytes  # Unpickled once `module_path` is in place.
    socket_path: Path  # In a private folder, which the server removes.
    slots: list[tuple[int, int]]  # Inherited descriptors: memory, wake-up socket.
    listening: int  # An inherited pipe, closed to say that the server listens.


def serve_learner(pipe: BinaryIO) -> None:
    """Serves until the learner writes to the pipe, or dies."""
    orders: Orders = pickle.load(pipe)
    try:
        sys.path[:] = orders.module_path
        slots = {index: SharedMemorySlot(*slot) for index, slot in enumerate(orders.slots)}
        server = EnvServer(
            pickle.loads(orders.pickled_factory), f"unix:{orders.socket_path}", slots
        )
        os.close(orders.listening)
        # A fork of a dead learner may hold the pipe open.
        while os.getppid() == orders.learner and not select.select([pipe], [], [], 1)[0]:
            pass
    finally:
        shutil.rmtree(orders.socket_path.parent, ignore_errors=True)
    server.stop()
