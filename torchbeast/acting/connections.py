"""Opens each of the four links: the handshake in Python, then a C++ link for the pool."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import ClassVar

import grpc

from torchbeast import _core
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import batched_env_pb2_grpc as service
from torchbeast.envs import protocol
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.stream import serve_group
from torchbeast.errors import EnvError, UsageError


class Connection:
    """One group's link, which opens on a thread of its own. `close` wakes that thread."""

    kind: ClassVar[str]
    link: _core.Link  # Ready for the pool once `greeting` holds a welcome.

    def __init__(self) -> None:
        self.greeting: Future[wire.Reply] = Future()

    def open(self, hello: wire.Hello, wait_for_server: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                wait_for_server()
                self._converse(hello)
            except Exception as error:
                self._fail(error)

        thread = threading.Thread(target=run, name=f"torchbeast {self.kind}", daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        self.link.close()

    def _converse(self, hello: wire.Hello) -> None:
        raise NotImplementedError

    def _fail(self, error: Exception) -> None:
        self.greeting.set_exception(EnvError(_describe(error)))


class NativeGrpcConnection(Connection):
    kind = "native gRPC"
    link: "_core.GrpcLink"

    def __init__(self, address: str) -> None:
        super().__init__()
        self.link = _core.GrpcLink(address, protocol.MAX_MESSAGE_BYTES)

    def _converse(self, hello: wire.Hello) -> None:
        reply = self.link.handshake(wire.Request(hello=hello).SerializeToString())
        self.greeting.set_result(wire.Reply.FromString(reply))


class SharedMemoryConnection(Connection):
    """gRPC does the handshake, and its stream then lies idle for as long as the group lives."""

    kind = "shared memory"

    def __init__(self, address: str, slot: int, memory: int, wake_ups: socket.socket) -> None:
        super().__init__()
        self._channel, self._stub = dial(address)
        self._slot, self._memory, self._wake_ups = slot, memory, wake_ups

    def close(self) -> None:
        self._wake_ups.shutdown(socket.SHUT_RDWR)
        self._channel.close()

    def _converse(self, hello: wire.Hello) -> None:
        hello.shared_memory_slot = self._slot
        self._call = self._stub.Group(iter([wire.Request(hello=hello)]))
        reply = next(self._call)
        if reply.HasField("welcome"):
            self.link = _core.SharedMemoryLink(self._memory, self._wake_ups.fileno())
        self.greeting.set_result(reply)


class _BridgedConnection(Connection):
    """Its thread carries every request and reply between the pool and `_stream`."""

    link: _core.BridgeLink

    def __init__(self) -> None:
        super().__init__()
        self.link = _core.BridgeLink()

    def _stream(self, requests: Iterator[wire.Request]) -> Iterator[wire.Reply]:
        raise NotImplementedError

    def _requests(self, hello: wire.Hello) -> Iterator[wire.Request]:
        yield wire.Request(hello=hello)
        while (actions := self.link.next_actions()) is not None:
            yield wire.Request(actions=actions)

    def _converse(self, hello: wire.Hello) -> None:
        for reply in self._stream(self._requests(hello)):
            if not self.greeting.done():
                self.greeting.set_result(reply)
            elif reply.HasField("steps"):
                self.link.reply(reply.steps)
            else:
                self.link.fail(reply.fault.message or "the server's reply holds no steps")
        raise EnvError("the server has gone: it ended the stream")

    def _fail(self, error: Exception) -> None:
        if self.greeting.done():
            self.link.fail(_describe(error))
        else:
            super()._fail(error)


class GrpcioConnection(_BridgedConnection):
    kind = "grpcio"

    def __init__(self, address: str) -> None:
        super().__init__()
        self._channel, self._stub = dial(address)

    def close(self) -> None:
        super().close()
        self._channel.close()

    def _stream(self, requests: Iterator[wire.Request]) -> Iterator[wire.Reply]:
        return self._stub.Group(requests)


class InProcessConnection(_BridgedConnection):
    kind = "in-process"

    def __init__(self, factory: EnvFactory) -> None:
        super().__init__()
        self._factory = factory

    def _stream(self, requests: Iterator[wire.Request]) -> Iterator[wire.Reply]:
        return serve_group(self._factory, requests, slots={})


def grpc_connection(address: str) -> Connection:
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
    return (
        NativeGrpcConnection(address) if is_built and wish != "OFF" else GrpcioConnection(address)
    )


def ask_env_name(address: str, timeout: float) -> str:
    """Waits for the server at `address` to listen, and returns what it serves."""
    channel, stub = dial(address)
    with channel:
        try:
            return stub.Describe(wire.DescribeRequest(), timeout=timeout, wait_for_ready=True).env
        except grpc.RpcError as error:
            timed_out = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            cause = f"within {timeout:g} s" if timed_out else f"({error.code().name})"
            raise UsageError(
                f"No env server answered at {address} {cause}. Start one with "
                f"`polybeast_env --address {address}`, or fix --env_servers or --connect_timeout."
            ) from None


def dial(address: str) -> tuple[grpc.Channel, service.BatchedEnvStub]:
    """The stub is made at once: grpcio crashes if that happens after another thread's close."""
    options = [
        ("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES),
        # Clusters set http_proxy for downloads; env traffic must not follow it.
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    channel = grpc.insecure_channel(address, options)
    return channel, service.BatchedEnvStub(channel)


def _describe(error: Exception) -> str:
    if isinstance(error, grpc.RpcError):
        return f"the server has gone: {error.details()}"
    return str(error) if isinstance(error, EnvError | _core.LinkError) else repr(error)
