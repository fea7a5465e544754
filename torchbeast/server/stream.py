"""The server's side of one group's stream, in messages or in shared memory.

src/cc/links/shared_memory_link.h has the other end of the shared memory.
"""

import contextlib
import mmap
import os
import socket
import struct
from collections.abc import Callable, Generator, Iterator

from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.members import Members
from torchbeast.envs.spaces import padded
from torchbeast.errors import EnvError, UsageError
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import messages
from torchbeast.protocol.messages import MAX_OPTIONS_EVENT_BYTES, fault_text
from torchbeast.server.game_group import GameGroup
from torchbeast.server.group import Group

_HEADER = struct.Struct("<QQ")  # The size of the actions or the reply, and where that starts.
_STEPS, _FAULT, _REFUSAL, _LEFT = b"\0", b"\1", b"\2", b"\3"

AnyGroup = Group | GameGroup
Replies = Generator[wire.Reply, None, None]


class SharedMemory:
    """A memory file and a wake-up socket, which the learner gave for one group."""

    def __init__(self, memory: int, wake_ups: socket.socket) -> None:
        self._memory, self._socket = memory, wake_ups

    def map(self, group: AnyGroup) -> memoryview:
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

    def serve(self, group: AnyGroup, first_reply: memoryview) -> None:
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


def serve_group(
    load_factory: Callable[[], EnvFactory],
    hello: wire.Hello,
    requests: Iterator[wire.Request],
    members: Members,
    memory: SharedMemory | None = None,
) -> Replies:
    """Answers the `requests` after `hello` until they end or the group fails.

    The caller closes `members`, which may take long, once it has sent the last reply.
    """
    try:
        _check_hello(hello)
        members.build(load_factory(), hello.tasks)
        group: AnyGroup = (GameGroup if members.players else Group)(hello, members)
        first_reply = group.first_reply(memory.map(group) if memory else _private_buffer(group))
        yield _welcome(group, hello, members)
        if memory:
            memory.serve(group, first_reply)
        else:
            yield from _steps(group, requests)
    except (UsageError, EnvError) as error:
        is_usage = isinstance(error, UsageError)
        yield wire.Reply(fault=wire.Fault(message=fault_text(error), usage=is_usage))


def _steps(group: AnyGroup, requests: Iterator[wire.Request]) -> Replies:
    yield wire.Reply(steps=group.last_reply())
    for request in requests:
        if not request.HasField("actions"):
            raise UsageError("After its hello, a stream takes only actions.")
        group.step(request.actions)
        yield wire.Reply(steps=group.last_reply())


def _check_hello(hello: wire.Hello) -> None:
    if hello.version < 1:
        raise UsageError(
            f"A stream must open with a hello that gives a protocol version; "
            f"this server speaks version {messages.VERSION}."
        )
    messages.check_group_size(len(hello.env_indices))
    if len(hello.seeds) != len(hello.env_indices):
        raise UsageError("A hello must give one seed for each env.")
    if len(hello.tasks) not in (0, len(hello.env_indices)):
        raise UsageError("A hello must give a task for each env, or for none.")
    if len(hello.info_keys) > messages.MAX_INFO_KEYS:
        raise UsageError(f"--info_keys takes at most {messages.MAX_INFO_KEYS} keys.")
    if hello.HasField("shared_memory_slot"):
        raise UsageError("Only the learner that started a server can share memory with it.")


def _private_buffer(group: AnyGroup) -> memoryview:
    for what, size, limit in (
        ("A reply", group.max_reply_size, messages.MAX_REPLY_BYTES),
        ("The actions", group.actions_size, messages.MAX_REQUEST_BYTES),
    ):
        if size > limit:
            raise UsageError(
                f"{what} of this group could take {size} bytes, over the limit of {limit}. "
                "Lower --num_actors, or raise --groups_per_server."
            )
    return memoryview(bytearray(group.max_reply_size))


def _welcome(group: AnyGroup, hello: wire.Hello, members: Members) -> wire.Reply:
    welcome = group.welcome()
    welcome.version, welcome.vector_size = messages.VERSION, members.vector_size
    welcome.features.extend([messages.OPTIONS] * (messages.OPTIONS in hello.features))
    welcome.notes.extend(members.notes)
    return wire.Reply(welcome=welcome)
