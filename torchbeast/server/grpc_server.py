"""The env server. It passes each stream on to a worker, and runs no env itself."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from torchbeast.envs.factory import PackedFactory
from torchbeast.envs.faults import describe_envs
from torchbeast.errors import EnvError
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import batched_env_pb2_grpc as service
from torchbeast.protocol import messages, rpcenv
from torchbeast.protocol.access import Access
from torchbeast.server import workers
from torchbeast.server.child_process import describe_exit
from torchbeast.server.transports import Transport, open_transport
from torchbeast.server.worker import STEP
from torchbeast.server.workers import ForkServer, Worker

logger = logging.getLogger(__name__)

LOG_FORMAT = "%(asctime)s %(message)s"
# How long a draining server waits for each learner's next actions, to answer that it is leaving.
DRAIN_SECONDS = 5.0
HELLO_SECONDS = 60.0
# How long a worker may take to say what it is doing, and its fork server how it died.
_ANSWER_SECONDS = 1.5
# So that a server with all its groups still answers questions.
_SPARE_CALLS = 256
_SERVICE = wire.DESCRIPTOR.services_by_name["BatchedEnv"].full_name

# gRPC refuses a status of over 8 KiB, and escapes each byte to up to three.
_MAX_STATUS_BYTES = 2000


class _Leaving(Exception):
    """The server, or the whole job, has been told to stop."""


class EnvServer(service.BatchedEnvServicer):
    """Listens from construction until `stop`. Each stream has a thread here, and a worker."""

    def __init__(
        self,
        factory: PackedFactory,
        address: str,
        access: Access | None = None,
        keepalive: float | None = None,
    ) -> None:
        access = access or Access()
        self._factory = factory
        self._draining = threading.Event()
        self._changed = threading.Condition()  # Guards the next two.
        self._num_streams = 0
        self._forks: ForkServer
        self._transport = transport = open_transport(
            address,
            access,
            messages.server_options(keepalive),
            messages.MAX_GROUPS_PER_SERVER + _SPARE_CALLS,
        )
        service.add_BatchedEnvServicer_to_server(self, transport)
        add_2019_service(transport, self._serve_2019_learner)
        self._old_streams = itertools.count()
        self._health = health.HealthServicer()
        self._health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, transport)
        self.address = transport.address
        self._forks = ForkServer(factory.data)
        transport.start()

    def Describe(self, request: object, context: grpc.ServicerContext) -> wire.Description:
        self._refuse_if_draining(context)
        return wire.Description(env=self._factory.name)

    def Inspect(self, request: wire.InspectRequest, context: object) -> wire.Activity:
        return asyncio.run(self._forks.inspect(request.group, _ANSWER_SECONDS)) or wire.Activity()

    def Group(
        self, requests: Iterator[wire.Request], context: grpc.ServicerContext
    ) -> Iterator[wire.Reply]:
        with self._place_for_stream(context):
            hello = _wait_for_hello(requests, context)
            frames = (request.SerializeToString() for request in requests)
            try:
                # The hello gets a welcome, and then the reset.
                for answer in self._relay(workers.GROUP, hello, 2, frames, context):
                    yield (reply := wire.Reply.FromString(answer))
                    if reply.HasField("fault"):
                        logger.info("A group failed: %s", reply.fault.message)
                        return
            except _Leaving:
                yield wire.Reply(fault=wire.Fault(leaving=True))
            except EnvError as error:
                logger.info("A group failed: %s", error)
                yield wire.Reply(fault=wire.Fault(message=str(error)))

    def _serve_2019_learner(
        self, actions: Iterator[Any], context: grpc.ServicerContext
    ) -> Iterator[Any]:
        with self._place_for_stream(context), contextlib.suppress(_Leaving):
            index, tasks = next(self._old_streams), self._factory.name.count(",") + 1
            seed = secrets.randbits(30)
            hello = wire.Hello(env_indices=[index], seeds=[seed], tasks=[index % tasks])
            frames = (action.SerializeToString() for action in actions)
            for answer in self._relay(workers.RPCENV, hello, 1, frames, context):
                if not answer.startswith(STEP):
                    raise EnvError(answer[1:].decode())
                yield rpcenv.Step.FromString(answer[1:])

    def stop(self, while_closing: Callable[[], None] = lambda: None) -> None:
        """Lets each group finish its step and close."""
        self._health.enter_graceful_shutdown()
        with self._changed:
            self._draining.set()
            self._transport.drain()
            self._changed.wait_for(lambda: not self._num_streams, DRAIN_SECONDS)
        # With no grace, a client that is just hanging up would log the cancellation.
        self._transport.stop(grace=0.5, patience=DRAIN_SECONDS)

        async def close_workers() -> None:
            closing = asyncio.create_task(self._forks.close())
            while not (await asyncio.wait([closing], timeout=1))[0]:
                while_closing()

        asyncio.run(close_workers())
        self._transport.join(DRAIN_SECONDS)

    def _relay(
        self,
        kind: bytes,
        hello: wire.Hello,
        first_answers: int,
        frames: Iterator[bytes],
        context: grpc.ServicerContext,
    ) -> Iterator[bytes]:
        """Yields a new worker's answers: so many to the hello, and one to each later message.

        It leaves out those that the transport has passed on by itself.
        """
        worker = self._start_worker(kind)
        worker.name = hello.id
        try:
            # This ends any wait for the worker.
            if not context.add_callback(worker.hang_up):
                return
            worker.link.sendall(workers.framed(hello.SerializeToString()))
            for _ in range(first_answers):
                yield workers.receive_frame(worker.link)
            while kind == workers.GROUP and self._transport.pass_steps(context, worker.link):
                yield workers.receive_frame(worker.link)
            for frame in frames:
                if self._draining.is_set():
                    raise _Leaving
                worker.link.sendall(workers.framed(frame))
                yield workers.receive_frame(worker.link)
        except (EOFError, OSError):
            if context.is_active():
                raise _cause_of_loss(worker, hello) from None
        finally:
            worker.release()

    def _start_worker(self, kind: bytes) -> Worker:
        with self._changed:
            if self._draining.is_set():
                raise _Leaving
            if self._forks.process.exit_status is not None:
                asyncio.run(self._forks.close())
                self._forks = ForkServer(self._factory.data)
            workers.allow_descriptors(self._num_streams)
            return self._forks.start_worker(kind)

    def _refuse_if_draining(self, context: grpc.ServicerContext) -> None:
        if self._draining.is_set():
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is shutting down")

    @contextlib.contextmanager
    def _place_for_stream(self, context: grpc.ServicerContext) -> Iterator[None]:
        with self._changed:
            self._refuse_if_draining(context)
            if self._num_streams >= (limit := messages.MAX_GROUPS_PER_SERVER):
                context.abort(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"It has its limit of {limit} streams. Add servers.",
                )
            self._num_streams += 1
        try:
            yield
        finally:
            with self._changed:
                self._num_streams -= 1
                self._changed.notify_all()


def _cause_of_loss(worker: Worker, hello: wire.Hello) -> Exception:
    deadline = time.monotonic() + _ANSWER_SECONDS
    while worker.exit_status is None and not worker.is_closing and time.monotonic() < deadline:
        time.sleep(0.005)
    # One that a signal has told to stop shuts its link at once, even in the midst of a step.
    if (status := worker.exit_status) is None or worker.is_closing:
        return _Leaving()
    envs = describe_envs(hello.env_indices or [0])
    return EnvError(f"the process of {envs} ended: {describe_exit(status)}")


def _wait_for_hello(requests: Iterator[wire.Request], context: grpc.ServicerContext) -> wire.Hello:
    deadline = threading.Timer(HELLO_SECONDS, context.cancel)
    deadline.start()
    try:
        return next(requests, wire.Request()).hello
    finally:
        deadline.cancel()


def add_2019_service(
    server: grpc.Server | Transport, steps_of: Callable[[Any, Any], Iterator[Any]]
) -> None:
    """`steps_of` takes the actions and the context. Its EnvError ends that stream alone."""

    def handle(actions: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        try:
            yield from steps_of(actions, context)
        except EnvError as error:
            logger.error("%s", error)
            ending = str(error).encode(errors="backslashreplace")[-_MAX_STATUS_BYTES:]
            context.abort(grpc.StatusCode.INTERNAL, ending.decode(errors="ignore"))

    handler = grpc.stream_stream_rpc_method_handler(
        handle, rpcenv.Action.FromString, rpcenv.Step.SerializeToString
    )
    handlers = grpc.method_handlers_generic_handler(rpcenv.SERVICE, {"StreamingEnv": handler})
    server.add_generic_rpc_handlers([handlers])
