"""The server's end of the shared-memory link. src/cc/links/shared_memory_link.h has the other."""

import contextlib
import mmap
import os
import socket
import struct

from torchbeast.envs.faults import fault_text
from torchbeast.envs.group import Group
from torchbeast.envs.protocol import MAX_OPTIONS_EVENT_BYTES, padded
from torchbeast.errors import EnvError, UsageError

_HEADER = struct.Struct("<QQ")  # The size of the actions or the reply, and where that starts.
_STEPS, _FAULT, _REFUSAL, _LEFT = b"\0", b"\1", b"\2", b"\3"


class SharedMemory:
    """A memory file and a wake-up socket, which the learner gave for one group."""

    def __init__(self, memory: int, wake_ups: socket.socket) -> None:
        self._memory, self._socket = memory, wake_ups

    def map(self, group: Group) -> memoryview:
        """Sizes the memory for `group`, and returns the part that holds its replies."""
        self._reply_start = padded(_HEADER.size + group.actions_size + MAX_OPTIONS_EVENT_BYTES)
        size = self._reply_start + group.max_reply_size
        try:
            # Pages that were only promised would end in SIGBUS when they could not be had.
            os.posix_fallocate(self._memory, 0, size)
            self._region = memoryview(mmap.mmap(self._memory, size))
        except OSError as error:
            raise UsageError(
                f"A group needs {size:,} bytes of shared memory ({error.strerror}). "
                "Allow that, lower --num_actors, or use --transport grpc."
            ) from None
        os.close(self._memory)
        return self._region[self._reply_start :]

    def serve(self, group: Group, first_reply: memoryview) -> None:
        """Steps `group` until it fails, or until either side shuts the socket down."""
        request = self._region[_HEADER.size : self._reply_start]
        with contextlib.suppress(ConnectionError):
            self._announce(_STEPS, len(first_reply))
            try:
                while self._socket.recv(1):
                    size, _ = _HEADER.unpack_from(self._region)
                    self._announce(_STEPS, len(group.step(request[:size])))
                # The learner may not have read the last header yet.
                self._socket.send(_LEFT)
            except (EnvError, UsageError) as error:
                text = fault_text(error).encode()
                self._region[self._reply_start : self._reply_start + len(text)] = text
                self._announce(_REFUSAL if isinstance(error, UsageError) else _FAULT, len(text))

    def _announce(self, kind: bytes, size: int) -> None:
        _HEADER.pack_into(self._region, 0, size, self._reply_start)
        self._socket.send(kind)
