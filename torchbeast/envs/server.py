"""The env server, on grpcio."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import batched_env_pb2_grpc as service
from torchbeast.envs import protocol
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.shared_memory import SharedMemorySlot
from torchbeast.envs.stream import Replies, serve_group
from torchbeast.errors import UsageError

logger = logging.getLogger(__name__)

# How long envs have to finish a step and close before their process ends without them.
CLOSE_SECONDS = 20.0


class EnvServer(service.BatchedEnvServicer):
    """Listens from construction until `stop`. Each stream has a thread and a group of its own."""

    def __init__(
        self, factory: EnvFactory, address: str, slots: dict[int, SharedMemorySlot] | None = None
    ) -> None:
        self._factory = factory
        self._slots = slots or {}
        self._threads = ThreadPoolExecutor(protocol.MAX_GROUPS_PER_SERVER, "group")
        self._server = grpc.server(
            self._threads,
            maximum_concurrent_rpcs=protocol.MAX_GROUPS_PER_SERVER,
            options=[
                ("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES),
                # By default, two servers on one port would share its learners in silence.
                ("grpc.so_reuseport", 0),
            ],
        )
        service.add_BatchedEnvServicer_to_server(self, self._server)
        self.address = self._listen(address)
        self._server.start()

    def Describe(self, request: wire.DescribeRequest, context: object) -> wire.Description:
        return wire.Description(env=self._factory.name)

    def Group(self, requests: Iterator[wire.Request], context: object) -> Replies:
        with contextlib.closing(serve_group(self._factory, requests, self._slots)) as replies:
            for reply in replies:
                if reply.HasField("fault"):
                    logger.info("A group failed: %s", reply.fault.message)
                yield reply

    def wait(self) -> None:
        """Blocks until a signal's handler raises, or another thread calls `stop`."""
        self._server.wait_for_termination()

    def stop(self) -> None:
        """Ends every stream and waits for the envs to close. If one hangs, ends the process."""
        deadline = threading.Timer(CLOSE_SECONDS, _abandon_envs)
        deadline.start()
        # With no grace, a client that is just hanging up would log the cancellation.
        self._server.stop(grace=1).wait()
        self._threads.shutdown()
        deadline.cancel()

    def _listen(self, address: str) -> str:
        """Returns the address, with the port that the system chose in place of port 0."""
        is_unix = address.startswith("unix:")
        # gRPC would replace the socket file of a live server.
        if is_unix and _accepts_connections(address.removeprefix("unix:")):
            raise UsageError(f"Cannot listen on {address}: address in use. Choose another path.")
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError:
            cause = (
                "its folder is missing or read-only, or the path is over 107 bytes"
                if is_unix
                else "address in use, or not an address of this host"
            )
            raise UsageError(f"Cannot listen on {address}: {cause}. Choose another.") from None
        return address if is_unix else f"{address.rpartition(':')[0]}:{port}"


def _accepts_connections(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.settimeout(1)
        probe.connect(path)
        return True
    return False


def _abandon_envs() -> None:
    logger.warning("Some envs did not close within %g s; exiting without them.", CLOSE_SECONDS)
    os._exit(1)
