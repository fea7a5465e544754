"""Opens each of the four links: the handshake in Python, then a C++ link for the pool."""

import asyncio
import concurrent.futures
import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

from torchbeast import _core
from torchbeast.acting.dialing import Dialer
from torchbeast.acting.event_loop import readable
from torchbeast.acting.messages import parse_message, read_message, write_message
from torchbeast.acting.trouble import Trouble
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.closing import CloseDeadline
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.stream import serve_group
from torchbeast.errors import UsageError

_GROUP_METHOD = "/torchbeast.wire.BatchedEnv/Group"


class Connection:
    """One group's link. It lives on the fleet's event loop."""

    kind: ClassVar[str]
    link: _core.Link  # Ready for the pool once `greet` has returned a welcome.

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        raise NotImplementedError

    async def close(self) -> None:
        if hasattr(self, "link"):
            self.link.close()


class NativeGrpcConnection(Connection):
    kind = "native gRPC"

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._dialer, self._address = dialer, address

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        access = self._dialer.access
        self.link = link = _core.GrpcLink(
            address=self._address,
            channel_arguments=protocol.client_options(self._dialer.keepalive),
            authorities=access.authorities,
            key=access.key,
            certificate=access.certificate,
            metadata=access.metadata,
            hello=wire.Request(hello=hello).SerializeToString(),
        )
        await readable(link.descriptor())
        try:
            return parse_message(link.take_greeting(), wire.Reply)
        except _core.LinkError as error:
            raise Trouble(str(error)) from None


class _GrpcioStream(Connection):
    def __init__(self, dialer: Dialer, address: str) -> None:
        self._channel = dialer.channel(address)
        self._call: Any = self._channel.stream_stream(_GROUP_METHOD)(metadata=dialer.metadata)

    async def close(self) -> None:
        await super().close()
        await self._channel.close()

    async def _say_hello(self, hello: wire.Hello) -> wire.Reply:
        await write_message(self._call, wire.Request(hello=hello))
        return await read_message(self._call, wire.Reply)


class SharedMemoryConnection(_GrpcioStream):
    """gRPC does the handshake, and its stream then lies idle for as long as the group lives."""

    kind = "shared memory"

    def __init__(self, address: str, slot: int, memory: int, wake_ups: socket.socket) -> None:
        super().__init__(Dialer(), address)
        self._slot, self._memory, self._wake_ups = slot, memory, wake_ups

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        hello.shared_memory_slot = self._slot
        if (reply := await self._say_hello(hello)).HasField("welcome"):
            self.link = _core.SharedMemoryLink(self._memory, self._wake_ups.fileno())
        return reply

    async def close(self) -> None:
        self._wake_ups.shutdown(socket.SHUT_RDWR)
        await super().close()


class GrpcioConnection(_GrpcioStream):
    kind = "grpcio"
    link: _core.BridgeLink
    _pump: "asyncio.Task[None] | None" = None

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        if (reply := await self._say_hello(hello)).HasField("welcome"):
            self.link = _core.BridgeLink()
            self._pump = asyncio.create_task(self._carry_steps())
        return reply

    async def close(self) -> None:
        if self._pump:
            self._pump.cancel()
            await asyncio.wait([self._pump])
        await super().close()

    async def _carry_steps(self) -> None:
        try:
            while True:
                self.link.reply(_steps_of(await read_message(self._call, wire.Reply)))
                await readable(self.link.far_descriptor())
                if (actions := self.link.next_actions()) is None:
                    return
                await write_message(self._call, wire.Request(actions=actions))
        except Trouble as trouble:
            self.link.fail(trouble.text, trouble.ending)


class InProcessConnection(Connection):
    kind = "in-process"
    link: _core.BridgeLink

    def __init__(self, factory: EnvFactory) -> None:
        self.link, self._factory = _core.BridgeLink(), factory
        self._thread: threading.Thread | None = None
        self._is_closed = threading.Event()

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        loop, greeting = asyncio.get_running_loop(), concurrent.futures.Future[wire.Reply]()
        greeting.set_running_or_notify_cancel()
        self._thread = threading.Thread(
            target=self._serve, args=(hello, greeting), name="torchbeast envs", daemon=True
        )
        self._thread.start()
        return await asyncio.wrap_future(greeting, loop=loop)

    async def close(self) -> None:
        await super().close()
        self._is_closed.set()
        deadline = CloseDeadline()
        while self._thread and self._thread.is_alive() and not deadline.has_passed:
            await asyncio.sleep(0.005)

    def _serve(self, hello: wire.Hello, greeting: "concurrent.futures.Future[wire.Reply]") -> None:
        replies = serve_group(
            self._factory, hello, self._requests(), {}, self._is_closed, self._is_closed
        )
        try:
            with contextlib.closing(replies):
                greeting.set_result(next(replies))
                for reply in replies:
                    self.link.reply(_steps_of(reply))
        except Trouble as trouble:
            self.link.fail(trouble.text, trouble.ending)
        except Exception as error:
            self.link.fail(ascii(error), _core.Ending.FAULT)
            if not greeting.done():
                greeting.set_exception(error)

    def _requests(self) -> Iterator[wire.Request]:
        while (actions := self.link.next_actions()) is not None:
            yield wire.Request(actions=actions)


def grpc_connection_class() -> type[NativeGrpcConnection | GrpcioConnection]:
    """The native link if the build has it, unless TORCHBEAST_NATIVE_GRPC says otherwise."""
    wish = os.environ.get("TORCHBEAST_NATIVE_GRPC", "").upper() or "AUTO"
    is_built = hasattr(_core, "GrpcLink")
    if wish not in ("ON", "OFF", "AUTO"):
        raise UsageError(f"TORCHBEAST_NATIVE_GRPC is {wish}. Set it to ON or OFF, or unset it.")
    if wish == "ON" and not is_built:
        raise UsageError(
            "TORCHBEAST_NATIVE_GRPC is ON, but torchbeast was built without gRPC C++. "
            "Reinstall it with that variable set, or unset it."
        )
    return NativeGrpcConnection if is_built and wish != "OFF" else GrpcioConnection


def _steps_of(reply: wire.Reply) -> bytes:
    if not reply.HasField("steps"):
        raise Trouble.in_place_of("steps", reply)
    return reply.steps
