"""The env server, on grpcio."""

import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import batched_env_pb2_grpc as service
from torchbeast.envs import protocol, rpcenv
from torchbeast.envs.access import Access, TokenCheck
from torchbeast.envs.activity import activity_of
from torchbeast.envs.as_old_api import AsOldApi
from torchbeast.envs.closing import CLOSE_SECONDS, CloseDeadline
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.listening import listen
from torchbeast.envs.shared_memory import SharedMemorySlot
from torchbeast.envs.stream import Replies, serve_group

logger = logging.getLogger(__name__)

# How long a draining server waits for each learner's next actions, to answer that it is leaving.
DRAIN_SECONDS = 5.0
HELLO_SECONDS = 60.0
# So that a server with all its groups still answers questions.
_SPARE_CALLS = 256
_SERVICE = wire.DESCRIPTOR.services_by_name["BatchedEnv"].full_name


class EnvServer(service.BatchedEnvServicer):
    """Listens from construction until `stop`. Each stream has a thread and a group of its own."""

    def __init__(
        self,
        factory: EnvFactory,
        address: str,
        access: Access | None = None,
        keepalive: float | None = None,
        slots: dict[int, SharedMemorySlot] | None = None,
    ) -> None:
        access = access or Access()
        self._factory = factory
        self._free_slots = dict(slots or {})
        self._slots = list(self._free_slots.values())
        self._draining = threading.Event()
        self._changed = threading.Condition()  # Guards the next.
        self._groups: dict[int, str] = {}  # Each hello's id, by thread.
        calls = protocol.MAX_GROUPS_PER_SERVER + _SPARE_CALLS
        self._threads = ThreadPoolExecutor(calls, "group")
        self._server = grpc.server(
            self._threads,
            interceptors=[TokenCheck(access)] if access.token else None,
            maximum_concurrent_rpcs=calls,
            options=list(protocol.server_options(keepalive).items()),
        )
        service.add_BatchedEnvServicer_to_server(self, self._server)
        rpcenv.add_service(self._server, self._serve_2019_learner)
        self._old_streams = itertools.count()
        self._health = health.HealthServicer()
        self._health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.address = listen(self._server, address, access)
        self._server.start()

    def Describe(self, request: object, context: grpc.ServicerContext) -> wire.Description:
        self._refuse_if_draining(context)
        return wire.Description(env=self._factory.name)

    def Inspect(self, request: wire.InspectRequest, context: object) -> wire.Activity:
        with self._changed:
            threads = [thread for thread, name in self._groups.items() if name == request.group]
        return activity_of(threads[0] if threads and request.group else None)

    def Group(self, requests: Iterator[wire.Request], context: grpc.ServicerContext) -> Replies:
        with self._place_for_group(context):
            hello = _wait_for_hello(requests, context)
            with self._changed:
                self._groups[threading.get_ident()] = hello.id
            context.add_callback((is_abandoned := threading.Event()).set)
            replies = serve_group(
                self._factory, hello, requests, self._free_slots, self._draining, is_abandoned
            )
            with contextlib.closing(replies):
                for reply in replies:
                    if reply.fault.message:
                        logger.info("A group failed: %s", reply.fault.message)
                    yield reply

    def _serve_2019_learner(
        self, actions: Iterator[Any], context: grpc.ServicerContext
    ) -> Iterator[Any]:
        with self._place_for_group(context):
            context.add_callback((is_abandoned := threading.Event()).set)
            make = functools.partial(AsOldApi, self._factory, next(self._old_streams), is_abandoned)
            until_drain = itertools.takewhile(lambda _: not self._draining.is_set(), actions)
            yield from rpcenv.serve_env(make, until_drain, context)

    def stop(self, while_closing: Callable[[], None] = lambda: None) -> bool:
        """Lets each group finish its step and close. Returns False if one hangs."""
        deadline = CloseDeadline()
        self._health.enter_graceful_shutdown()
        self._draining.set()
        for slot in self._slots:
            slot.drain()
        self._wait_for_groups(DRAIN_SECONDS)
        # With no grace, a client that is just hanging up would log the cancellation.
        stopped = self._server.stop(grace=0.5)
        while not self._wait_for_groups(1):
            if deadline.has_passed:
                logger.warning("An env was still busy after %g s; exiting.", CLOSE_SECONDS)
                return False
            while_closing()
        stopped.wait(CLOSE_SECONDS)
        self._threads.shutdown(wait=False)
        return True

    def _wait_for_groups(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._groups, seconds)

    def _refuse_if_draining(self, context: grpc.ServicerContext) -> None:
        if self._draining.is_set():
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is shutting down")

    @contextlib.contextmanager
    def _place_for_group(self, context: grpc.ServicerContext) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._refuse_if_draining(context)
            if len(self._groups) >= (limit := protocol.MAX_GROUPS_PER_SERVER):
                context.abort(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"It has its limit of {limit} streams. Add servers.",
                )
            self._groups[thread] = ""
        try:
            yield
        finally:
            with self._changed:
                del self._groups[thread]
                self._changed.notify_all()


def _wait_for_hello(requests: Iterator[wire.Request], context: grpc.ServicerContext) -> wire.Hello:
    deadline = threading.Timer(HELLO_SECONDS, context.cancel)
    deadline.start()
    try:
        return next(requests, wire.Request()).hello
    finally:
        deadline.cancel()
