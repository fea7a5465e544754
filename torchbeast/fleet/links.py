"""Opens a link: the handshake in Python, then a C++ link for the pool. rpcenv.py has one more."""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from torchbeast import _core
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.members import Members
from torchbeast.files import create_memory_file
from torchbeast.fleet.dialing import Dialer, ServerFault, parse_message, read_message, write_message
from torchbeast.fleet.event_loop import readable
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import messages
from torchbeast.protocol.access import uses_native_grpc
from torchbeast.server import workers
from torchbeast.server.child_process import CLOSE_SECONDS
from torchbeast.server.stream import serve_group

_GROUP_METHOD = "/torchbeast.wire.BatchedEnv/Group"


class Connector:
    """One group's link. It lives on the fleet's event loop."""

    kind: ClassVar[str]
    link: _core.Link  # Ready for the pool once `greet` has returned a welcome.

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        """Opens the link and returns the first reply. Raises ServerFault, and must not block."""
        raise NotImplementedError

    async def close(self) -> None:
        """Ends the link, whether or not `greet` has finished."""
        if hasattr(self, "link"):
            self.link.close()


class NativeGrpcConnector(Connector):
    """To a gRPC server, in C++."""

    kind = "native gRPC"

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._dialer, self._address = dialer, address

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        access = self._dialer.access
        self.link = link = _core.GrpcLink(
            address=self._address,
            channel_arguments=messages.client_options(self._dialer.keepalive),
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
            raise ServerFault(str(error)) from None


class SharedMemoryConnector(Connector):
    """To a worker of a local server. After the handshake its socket carries only wake-ups."""

    kind = "shared memory"

    def __init__(self, server: workers.ForkServer) -> None:
        # Memory files have no name to leave behind, and do not count against a small /dev/shm.
        self._memory = os.fdopen(create_memory_file("torchbeast"), "rb")
        self._worker = server.start_worker(workers.GROUP, self._memory.fileno())

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        self._worker.name, link = hello.id, self._worker.link
        link.setblocking(False)
        try:
            greeting = workers.framed(hello.SerializeToString())
            await asyncio.get_running_loop().sock_sendall(link, greeting)
            reply = parse_message(await workers.await_frame(link), wire.Reply)
        except (EOFError, ConnectionError):
            raise ServerFault("the server has gone") from None
        if reply.HasField("welcome"):
            self.link = _core.SharedMemoryLink(self._memory.fileno(), link.fileno())
        return reply

    async def close(self) -> None:
        self._worker.release()
        self._memory.close()
        await super().close()


class GrpcioConnector(Connector):
    """To a gRPC server, in Python, for a build without gRPC C++."""

    kind = "grpcio"
    link: _core.BridgeLink
    _pump: "asyncio.Task[None] | None" = None

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._channel = dialer.channel(address)
        self._call: Any = self._channel.stream_stream(_GROUP_METHOD)(metadata=dialer.metadata)

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        await write_message(self._call, wire.Request(hello=hello))
        if (reply := await read_message(self._call, wire.Reply)).HasField("welcome"):
            self.link = _core.BridgeLink()
            self._pump = asyncio.create_task(self._carry_steps())
        return reply

    async def close(self) -> None:
        if self._pump:
            self._pump.cancel()
            await asyncio.wait([self._pump])
        await super().close()
        await self._channel.close()

    async def _carry_steps(self) -> None:
        try:
            while True:
                self.link.reply(_steps_of(await read_message(self._call, wire.Reply)))
                await readable(self.link.far_descriptor())
                if (actions := self.link.next_actions()) is None:
                    return
                await write_message(self._call, wire.Request(actions=actions))
        except ServerFault as fault:
            self.link.fail(fault.text, fault.ending)


class InProcessConnector(Connector):
    """To a group on a thread of this process."""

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
        self._renew_deadline()
        while self._thread and self._thread.is_alive() and time.monotonic() < self._deadline:
            await asyncio.sleep(0.005)

    def _renew_deadline(self) -> None:
        """With each env that closes, so that any number have time."""
        self._deadline = time.monotonic() + CLOSE_SECONDS

    def _serve(self, hello: wire.Hello, greeting: "concurrent.futures.Future[wire.Reply]") -> None:
        members = Members(
            hello.env_indices, hello.seeds, self._is_closed.is_set, self._renew_deadline
        )
        replies = serve_group(lambda: self._factory, hello, self._requests(), members)
        try:
            greeting.set_result(next(replies))
            for reply in replies:
                self.link.reply(_steps_of(reply))
        except ServerFault as fault:
            self.link.fail(fault.text, fault.ending)
        except Exception as error:
            self.link.fail(ascii(error), _core.Ending.FAULT)
            if not greeting.done():
                greeting.set_exception(error)
        finally:
            members.close()

    def _requests(self) -> Iterator[wire.Request]:
        while (actions := self.link.next_actions()) is not None:
            yield wire.Request(actions=actions)


def grpc_connector_class() -> type[NativeGrpcConnector | GrpcioConnector]:
    return NativeGrpcConnector if uses_native_grpc() else GrpcioConnector


def _steps_of(reply: wire.Reply) -> bytes:
    if not reply.HasField("steps"):
        raise ServerFault.in_place_of("steps", reply)
    return reply.steps
