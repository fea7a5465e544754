"""The parent's side of workers: the processes that each run one group, as a program of its own."""

import asyncio
import contextlib
import resource
import socket
import struct
import threading

from torchbeast.errors import EnvError
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol.messages import MAX_FAULT_BYTES
from torchbeast.server.child_process import (
    CLOSE_SECONDS,
    ChildProcess,
    describe_exit,
    kill_process_group,
    socket_pair,
)

# What a worker is to speak on its link.
GROUP, RPCENV = b"G", b"R"
# The first byte of a message on a worker's control socket.
PID, EXIT_STATUS, ACTIVITY, CLOSING = b"P", b"E", b"A", b"C"
_FRAME_SIZE = struct.Struct("<Q")
_POLL_SECONDS = 0.005
_DESCRIPTORS_PER_GROUP, _OTHER_DESCRIPTORS = 8, 512


class ForkServer:
    """A child that has imported our own code, and forks a worker on request."""

    def __init__(self, pickled_factory: bytes) -> None:
        self.process = ChildProcess("torchbeast.server.fork_server", pickled_factory)
        self._lock = threading.Lock()  # Guards the next.
        self._workers: list[Worker] = []

    def start_worker(self, kind: bytes, memory: int | None = None) -> "Worker":
        """With `memory`, a file's descriptor, the group's steps go through that."""
        link, their_link = socket_pair(keeps_messages_apart=False)
        control, their_control = socket_pair(keeps_messages_apart=True)
        with self._lock, their_link, their_control:
            self._workers = [worker for worker in self._workers if not worker.close_if_done()]
            self._workers.append(worker := Worker(link, control))
            descriptors = [their_link.fileno(), their_control.fileno(), memory]
            self.process.control.settimeout(CLOSE_SECONDS)
            try:
                sent = [descriptor for descriptor in descriptors if descriptor is not None]
                socket.send_fds(self.process.control, [kind], sent)
            except OSError as error:
                raise EnvError(f"its fork server takes no request ({error})") from None
            finally:
                self.process.control.setblocking(False)
        return worker

    async def inspect(self, name: str, seconds: float) -> wire.Activity | None:
        """What the worker of that name is doing, or None if it does not say in time."""
        worker = next((worker for worker in self._workers if name and worker.name == name), None)
        return await worker.inspect(seconds) if worker else None

    async def explain_disconnect(self, seconds: float) -> str | None:
        """How the fork server or a worker has died, if one has within `seconds`."""
        for _ in range(round(seconds / _POLL_SECONDS)):
            if status := self.process.exit_status:
                return describe_exit(status)
            for worker in self._workers:
                if (status := worker.exit_status) is not None and not worker.is_closing:
                    return describe_exit(status)
            await asyncio.sleep(_POLL_SECONDS)
        return None

    async def close(self, patience: float | None = None) -> None:
        """Waits while the workers close their envs, or for `patience`. Then kills them."""
        try:
            await self.process.close(patience)
        finally:
            for worker in self._workers:
                worker.kill()


class Worker:
    """It closes its envs and exits once its `link` is shut down."""

    def __init__(self, link: socket.socket, control: socket.socket) -> None:
        self.link, self._control = link, control
        self.name = ""  # The id in its hello.
        self._is_released = False
        self._heard: dict[bytes, bytes] = {}  # The last message of each kind.

    @property
    def exit_status(self) -> int | None:
        status = self._last(EXIT_STATUS)
        return None if status is None else int(status)

    @property
    def is_closing(self) -> bool:
        """Whether it has ended its stream in good order."""
        return self._last(CLOSING) is not None

    def hang_up(self) -> None:
        """Any thread may call it, and one that waits on the link then wakes."""
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        """Hangs up for a caller that will not use the link again."""
        self.hang_up()
        self._is_released = True

    async def inspect(self, seconds: float) -> wire.Activity | None:
        self._last(ACTIVITY)
        self._heard.pop(ACTIVITY, None)
        with contextlib.suppress(OSError):
            self._control.send(ACTIVITY, socket.MSG_DONTWAIT)
            for _ in range(round(seconds / _POLL_SECONDS)):
                await asyncio.sleep(_POLL_SECONDS)
                if (answer := self._last(ACTIVITY)) is not None:
                    return wire.Activity.FromString(answer)
        return None

    def close_if_done(self) -> bool:
        if is_done := self._is_released and self.exit_status is not None:
            self.kill()
        return is_done

    def kill(self) -> None:
        """With the envs' own subprocesses."""
        if self.exit_status is None and (pid := self._last(PID)):
            kill_process_group(int(pid))
        self.link.close()
        self._control.close()

    def _last(self, kind: bytes) -> bytes | None:
        # The first read after its death fails if it left a question unread.
        for _ in range(2):
            with contextlib.suppress(OSError):
                while message := self._control.recv(2 * MAX_FAULT_BYTES, socket.MSG_DONTWAIT):
                    self._heard[message[:1]] = message[1:]
        return self._heard.get(kind)


def allow_descriptors(num_groups: int) -> None:
    """The usual soft limit of 1,024 is too few for many groups."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _OTHER_DESCRIPTORS + _DESCRIPTORS_PER_GROUP * num_groups)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def framed(data: bytes) -> bytes:
    """A message as it crosses a link."""
    return _FRAME_SIZE.pack(len(data)) + data


def receive_frame(link: socket.socket) -> bytes:
    """Waits for a message, or for either side to shut the link down. That raises EOFError."""

    def receive(size: int) -> bytes:
        parts = []
        while size:
            parts.append(part := link.recv(size, socket.MSG_WAITALL))
            if not part:
                raise EOFError
            size -= len(part)
        return b"".join(parts)

    return receive(*_FRAME_SIZE.unpack(receive(_FRAME_SIZE.size)))


async def await_frame(link: socket.socket) -> bytes:
    """As `receive_frame`, for a link that does not block. It reads nothing past the message."""

    async def receive(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += (part := await asyncio.get_running_loop().sock_recv(link, size - len(data)))
            if not part:
                raise EOFError
        return bytes(data)

    return await receive(*_FRAME_SIZE.unpack(await receive(_FRAME_SIZE.size)))
