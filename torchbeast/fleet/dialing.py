"""Channels to a server, their messages and faults, and questions outside a group's stream."""

import asyncio
import contextlib
import re
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from torchbeast._core import Ending
from torchbeast.envs.factory import is_same_env
from torchbeast.errors import UsageError
from torchbeast.fleet.event_loop import LoopThread
from torchbeast.fleet.events import printable
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import batched_env_pb2_grpc as service
from torchbeast.protocol import messages, rpcenv
from torchbeast.protocol.access import Access, read_access
from torchbeast.protocol.addresses import are_running, check_owner, list_servers_once_ready
from torchbeast.settings.config import Config

M = TypeVar("M", bound=Message)

ANSWER_SECONDS = 5.0
_PATIENT_SECONDS = 3.0
# How gRPC words the TLS failures that a client can see.
_TLS_FAILURE = re.compile(r"(?i)certificate|WRONG_VERSION_NUMBER|peer name|hostname verification")


class ServerFault(Exception):
    """Why a server's groups cannot go on."""

    def __init__(
        self, text: str, ending: Ending = Ending.LOST, is_hung: bool = False, is_final: bool = False
    ) -> None:
        """`is_final` says that another try is unlikely to help."""
        super().__init__(text)
        self.text, self.ending, self.is_hung = text, ending, is_hung
        self.is_final = is_final or ending == Ending.REFUSAL

    @staticmethod
    def in_place_of(expected: str, reply: wire.Reply) -> "ServerFault":
        fault = reply.fault
        if not reply.HasField("fault"):
            return ServerFault(f"the server's reply is malformed: it holds no {expected}")
        if fault.leaving:
            return ServerFault("it is shutting down", Ending.LEFT)
        return ServerFault(fault.message, Ending.REFUSAL if fault.usage else Ending.FAULT)


async def write_message(call: Any, message: Message) -> None:
    # The next read says what is wrong.
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await call.write(message.SerializeToString())


async def read_message(call: Any, kind: type[M]) -> M:
    """Raises ServerFault if the stream ends first. The caller keeps the deadline."""
    try:
        data = await call.read()
    except grpc.aio.AioRpcError as error:
        raise ServerFault(f"the stream ended: {error.details()}") from None
    if not isinstance(data, bytes):
        raise ServerFault("the stream ended: no reason")
    return parse_message(data, kind)


def parse_message(data: bytes, kind: type[M]) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ServerFault(f"the server's reply is malformed: it is no {kind.__name__}") from None


class Dialer(NamedTuple):
    """Opens channels to servers, with this learner's token and certificates."""

    access: Access = Access()
    keepalive: float | None = None

    @staticmethod
    def for_remote_servers(config: Config) -> "Dialer":
        return Dialer(read_access(config, is_server=False), config.keepalive)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return tuple(self.access.metadata.items())

    def channel(self, address: str) -> grpc.aio.Channel:
        options, access = list(messages.client_options(self.keepalive).items()), self.access
        if not access.authorities:
            return grpc.aio.insecure_channel(address, options)
        credentials = grpc.ssl_channel_credentials(
            access.authorities, access.key or None, access.certificate or None
        )
        return grpc.aio.secure_channel(address, credentials, options)

    async def describe(self, address: str, seconds: float = ANSWER_SECONDS) -> wire.Description:
        """Raises ServerFault if the server does not answer, or will not."""
        try:
            check_owner(address)
        except UsageError as error:
            raise ServerFault(str(error), Ending.REFUSAL) from None
        async with self.channel(address) as channel:
            ask = service.BatchedEnvStub(channel).Describe
            try:
                answer = await ask(wire.DescribeRequest(), timeout=seconds, metadata=self.metadata)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    return wire.Description(env=rpcenv.ENV_NAME)
                raise _fault_of(error) from None
        # grpc.aio gives None for bytes that do not parse.
        return answer or wire.Description()

    async def inspect(self, address: str, group: str, seconds: float) -> wire.Activity | None:
        """None if the server does not say."""
        async with self.channel(address) as channel:
            ask, request = service.BatchedEnvStub(channel).Inspect, wire.InspectRequest(group=group)
            with contextlib.suppress(grpc.aio.AioRpcError):
                return await ask(request, timeout=seconds, metadata=self.metadata)
        return None


def ask_env_names(config: Config) -> dict[str, str]:
    """Waits until one of --env_servers answers. Returns what each that does is serving."""
    if not are_running(config.env_servers):
        return {}
    dialer = Dialer.for_remote_servers(config)
    with contextlib.closing(LoopThread()) as loop:
        return loop.run(_wait_for_names(dialer, config.env_servers, config.connect_timeout))


def choose_env(served: Mapping[str, str], wanted: str | None, is_named: bool) -> str:
    """Of what each server runs: the `wanted` env, or else that of most, unless it `is_named`."""

    # A 2019 server does not say what it serves, so the user may.
    names = [wanted or name if name == rpcenv.ENV_NAME else name for name in served.values()]
    if same := [name for name in names if wanted and is_same_env(name, wanted)]:
        return wanted if wanted in same else statistics.mode(same)
    if is_named:
        raise UsageError(
            f"The server at {next(iter(served))} serves {names[0]}, not {wanted}. A server chooses "
            "what it runs, so drop --env, or give it to polybeast_env."
        )
    return statistics.mode(names)


async def _wait_for_names(dialer: Dialer, entries: Sequence[str], timeout: float) -> dict[str, str]:
    start, has_told = time.monotonic(), False
    faults: dict[str, ServerFault] = {}
    while (left := start + timeout - time.monotonic()) > 0:
        addresses = list_servers_once_ready(entries, left)
        seconds = min(left, ANSWER_SECONDS)
        answers = await asyncio.gather(*(_ask(dialer, at, seconds) for at in addresses))
        pairs = list(zip(addresses, answers, strict=True))
        if names := {at: printable(it.env) for at, it in pairs if isinstance(it, wire.Description)}:
            return names
        # The last round is cut short, so it says the least.
        if left > 1 or not faults:
            faults = {at: it for at, it in pairs if isinstance(it, ServerFault)}
        if faults and all(fault.is_final for fault in faults.values()):
            address, fault = next(iter(faults.items()))
            raise UsageError(f"Cannot use the server at {address}: {fault.text}")
        if not has_told and _PATIENT_SECONDS < time.monotonic() - start < timeout:
            has_told = True
            print(f"Waiting up to {timeout:g} s for {', '.join(entries)}.", file=sys.stderr)
        await asyncio.sleep(0.2)
    if not faults:
        raise UsageError(f"{entries[0]} listed no server within {timeout:g} s. Add one to it.")
    address, fault = next(iter(faults.items()))
    if "Socket closed" in fault.text:
        raise UsageError(
            f"The server at {address} hung up at every try for {timeout:g} s. If it uses TLS, give "
            "--tls_ca, and a --tls_cert that its own --tls_ca signed."
        )
    raise UsageError(
        f"No env server answered at {', '.join(entries)} within {timeout:g} s ({fault.text}). "
        f"Start one with `polybeast_env --address {address}`, or fix --env_servers, "
        "--connect_timeout or, if it uses TLS, --tls_ca and --tls_cert."
    )


async def _ask(dialer: Dialer, address: str, seconds: float) -> wire.Description | ServerFault:
    try:
        return await dialer.describe(address, seconds)
    except ServerFault as fault:
        return fault


def _fault_of(error: grpc.aio.AioRpcError) -> ServerFault:
    details = printable(" ".join((error.details() or error.code().name).split()))
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return ServerFault(details, Ending.REFUSAL)
    cause = details.rpartition("last error: ")[2]
    if _TLS_FAILURE.search(details):
        return ServerFault(f"TLS failed ({cause}). Check --tls_ca and --tls_cert.", Ending.REFUSAL)
    return ServerFault(cause)
