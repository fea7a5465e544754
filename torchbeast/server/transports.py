"""What carries a server's calls: gRPC C++ if this build has it, and otherwise grpcio.

Both take grpcio's handlers. On the first, a stream's ordinary steps need no Python.
"""

import concurrent.futures
import contextlib
import functools
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import grpc
from google.protobuf.message import DecodeError

from torchbeast import _core
from torchbeast.daemons import start_daemon
from torchbeast.errors import UsageError
from torchbeast.protocol.access import Access, TokenCheck, uses_native_grpc

logger = logging.getLogger(__name__)


class _CallThreads(concurrent.futures.Executor):
    """A daemon for each call. grpcio's may never return from a write to a suspended learner."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the next.
        self._threads: list[threading.Thread] = []

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        thread, future = start_daemon(functools.partial(fn, *args, **kwargs), "group")
        with self._lock:
            self._threads = [*(it for it in self._threads if it.is_alive()), thread]
        return future

    def join(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        for thread in self._threads:
            thread.join(deadline - time.monotonic())


class Transport:
    """Listens from construction, and answers from `start`. Each call has a thread of its own."""

    address: str  # With the port that the system chose in place of port 0.

    def __init__(self) -> None:
        self._threads: Any = _CallThreads()
        self._handlers: list[grpc.GenericRpcHandler] = []

    def add_generic_rpc_handlers(self, handlers: Sequence[grpc.GenericRpcHandler]) -> None:
        """As on a `grpc.Server`, so that the generated stubs can call it."""
        self._handlers += handlers

    def add_registered_method_handlers(self, service: str, handlers: object) -> None:
        """The stubs give the same handlers to both."""

    def start(self) -> None:
        raise NotImplementedError

    def pass_steps(self, context: Any, worker: socket.socket) -> bool:
        """May pass actions to `worker`, and its steps back, until anything else comes.

        Returns whether the worker owes an answer. Otherwise the stream's next request is due.
        """
        return False

    def drain(self) -> None:
        """Has `pass_steps` return at each stream's next request."""

    def stop(self, grace: float, patience: float) -> None:
        """Cancels the calls that are left after `grace` seconds, and waits for that to be done."""
        raise NotImplementedError

    def join(self, patience: float) -> None:
        """Waits for the calls' threads to end, for at most so many seconds."""
        self._threads.join(patience)


def open_transport(
    address: str, access: Access, options: Mapping[str, int], most_calls: int
) -> Transport:
    """`options` are gRPC's channel arguments."""
    return (_Native if uses_native_grpc() else _Grpcio)(address, access, options, most_calls)


def listen(address: str, bind: Callable[[str], int]) -> str:
    """`bind` returns the port, or raises RuntimeError. Returns the address with that port."""
    is_unix = address.startswith("unix:")
    # gRPC would replace the socket file of a live server.
    if is_unix and _accepts_connections(address.removeprefix("unix:")):
        raise UsageError(f"Cannot listen on {address}: address in use. Choose another path.")
    try:
        port = bind(address)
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


class _Grpcio(Transport):
    def __init__(
        self, address: str, access: Access, options: Mapping[str, int], most_calls: int
    ) -> None:
        super().__init__()
        self._server = grpc.server(
            self._threads,
            interceptors=[TokenCheck(access)] if access.token else None,
            maximum_concurrent_rpcs=most_calls,
            options=list(options.items()),
        )
        self.address = listen(address, functools.partial(self._bind, access))

    def start(self) -> None:
        self._server.add_generic_rpc_handlers(self._handlers)
        self._server.start()

    def stop(self, grace: float, patience: float) -> None:
        self._server.stop(grace).wait(patience)

    def _bind(self, access: Access, address: str) -> int:
        if not access.certificate:
            return self._server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials(
            [(access.key, access.certificate)],
            access.authorities or None,
            require_client_auth=bool(access.authorities),
        )
        return self._server.add_secure_port(address, credentials)


class _Native(Transport):
    def __init__(
        self, address: str, access: Access, options: Mapping[str, int], most_calls: int
    ) -> None:
        super().__init__()
        self._check = TokenCheck(access) if access.token else None
        self._places = threading.Semaphore(most_calls)
        self._dispatcher = threading.Thread(target=self._dispatch, name="calls", daemon=True)
        self.address = listen(address, functools.partial(self._bind, access, options))

    def start(self) -> None:
        self._dispatcher.start()

    def pass_steps(self, context: Any, worker: socket.socket) -> bool:
        # Another thread may close `worker`, and its number would then go to a new one.
        with worker.dup() as own:
            return context.call.pass_steps(own.fileno())

    def drain(self) -> None:
        self._server.drain()

    def stop(self, grace: float, patience: float) -> None:
        self._server.stop(grace, patience)
        self._dispatcher.join(patience)

    def _bind(self, access: Access, options: Mapping[str, int], address: str) -> int:
        self._server = _core.GrpcServer(
            address=address,
            channel_arguments=dict(options),
            certificate=access.certificate,
            key=access.key,
            authorities=access.authorities,
        )
        return self._server.port()

    def _dispatch(self) -> None:
        """Until the server stops."""
        contexts: dict[_core.ServerCall, _Context] = {}
        while event := self._server.next_event():
            if event.has_ended:
                contexts.pop(event.call).end()
                continue
            contexts[event.call] = context = _Context(event.call)
            if self._places.acquire(blocking=False):
                self._threads.submit(self._answer, context)
            else:
                context.finish(grpc.StatusCode.RESOURCE_EXHAUSTED, "It has too many calls.")

    def _answer(self, context: "_Context") -> None:
        try:
            find, details = self._find_handler, _Details.of(context.call)
            handler = self._check.intercept_service(find, details) if self._check else find(details)
            if not handler:
                context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
            _run(handler, context)
        except _Aborted:
            pass
        except Exception as error:
            logger.exception("A call failed.")
            context.finish(grpc.StatusCode.UNKNOWN, f"The server raised {type(error).__name__}.")
        finally:
            self._places.release()

    def _find_handler(self, details: Any) -> Any:
        return next(filter(None, (it.service(details) for it in self._handlers)), None)


class _Details(NamedTuple):
    """As grpcio's HandlerCallDetails."""

    method: str
    invocation_metadata: list[tuple[str, str]]

    @staticmethod
    def of(call: "_core.ServerCall") -> "_Details":
        pairs = [(key.decode("latin-1"), it.decode("latin-1")) for key, it in call.metadata()]
        return _Details(call.method().decode("latin-1"), pairs)


class _Aborted(Exception):
    """The call has its status already."""


class _Context:
    """The part of grpcio's ServicerContext that our handlers, and that of health checks, use."""

    def __init__(self, call: "_core.ServerCall") -> None:
        self.call, self.is_active, self.cancel = call, call.is_active, call.cancel
        self.code = grpc.StatusCode.OK
        self._lock = threading.Lock()  # Guards the next.
        self._callbacks: list[Callable[[], None]] | None = []

    def set_code(self, code: grpc.StatusCode) -> None:
        self.code = code

    def finish(self, code: grpc.StatusCode, details: str = "") -> None:
        self.call.finish(code.value[0], details)

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        self.finish(code, details)
        raise _Aborted

    def add_callback(self, callback: Callable[[], None]) -> bool:
        """For the end of the call. Returns False if that has come."""
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
            return self._callbacks is not None

    def end(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks or [], None
        for callback in callbacks:
            callback()


def _run(handler: Any, context: _Context) -> None:
    requests = _requests(handler, context)
    given = requests if handler.request_streaming else next(requests, None)
    if given is None:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "This call takes one request.")
    kinds = handler.unary_unary, handler.unary_stream, handler.stream_unary, handler.stream_stream
    result = next(filter(None, kinds))(given, context)
    for reply in result if handler.response_streaming else [result]:
        if not context.call.write(handler.response_serializer(reply)):
            return
    context.finish(context.code)


def _requests(handler: Any, context: _Context) -> Iterator[Any]:
    for message in iter(context.call.read, None):
        try:
            request = handler.request_deserializer(message)
        except DecodeError:
            context.abort(grpc.StatusCode.INTERNAL, "The request is malformed.")
        yield request
