"""The three places where groups can run: a remote server, a local one, and this process."""

import asyncio
import contextlib

from torchbeast.acting.connections import (
    Connection,
    InProcessConnection,
    SharedMemoryConnection,
    grpc_connection_class,
)
from torchbeast.acting.dialing import Dialer
from torchbeast.acting.rpcenv_connection import RpcEnvConnection
from torchbeast.config import Config
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import rpcenv
from torchbeast.envs.child_server import Service
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.server_process import ServerProcess
from torchbeast.journal import printable

# The time that a hung server's other groups have to close before it is killed.
_HUNG_SECONDS = 2.0


class Host:
    """Each attempt calls `reach`, then `connect` for each group, and last of all `leave`."""

    name: str
    link_kind: str
    env_name: str | None = None  # What a remote server last said that it serves.
    is_remote = False
    has_deadlines = True

    async def reach(self, num_groups: int) -> None:
        pass

    def connect(self, slot: int) -> Connection:
        raise NotImplementedError

    async def inspect(self, group: str, seconds: float) -> wire.Activity | None:
        return None

    async def wait_for_death(self) -> str:
        """Returns how the server died, or never if there is no way to know."""
        return await asyncio.Future()

    async def explain_loss(self) -> str | None:
        return None

    async def leave(self, is_hung: bool) -> None:
        pass


class RemoteHost(Host):
    is_remote = True

    def __init__(self, address: str, dialer: Dialer) -> None:
        self._address, self._dialer = address, dialer
        self._connection_class = grpc_connection_class()
        self.name, self.link_kind = f"server {address}", self._connection_class.kind

    async def reach(self, num_groups: int) -> None:
        served = printable((await self._dialer.describe(self._address)).env)
        self.env_name = None if served == rpcenv.ENV_NAME else served
        self.link_kind = (
            self._connection_class if self.env_name is not None else RpcEnvConnection
        ).kind

    def connect(self, slot: int) -> Connection:
        if self.env_name is None:
            # A 2019 server hangs up on a client that pings.
            return RpcEnvConnection(self._dialer._replace(keepalive=None), self._address)
        return self._connection_class(self._dialer, self._address)

    async def inspect(self, group: str, seconds: float) -> wire.Activity | None:
        return await self._dialer.inspect(self._address, group, seconds)


class LocalHost(Host):
    """A new process for each attempt."""

    name = "a local server"
    _process: ServerProcess | None = None  # From `reach`, if it can start one, until `leave`.

    def __init__(self, pickled_factory: bytes, config: Config, address: str | None) -> None:
        self._address = address
        # By then a learner that is alive has given up on it.
        patience = 2 * max(config.start_timeout, config.step_timeout)
        self._service = Service(pickled_factory, stall_seconds=patience)
        self._grpc_class = None if config.transport == "auto" else grpc_connection_class()
        self.link_kind = (self._grpc_class or SharedMemoryConnection).kind

    async def reach(self, num_groups: int) -> None:
        self._process = ServerProcess(
            self._service, self._address, 0 if self._grpc_class else num_groups
        )
        self.name = f"local server {self._process.pid}"
        await self._process.wait_until_listening()

    def connect(self, slot: int) -> Connection:
        assert self._process
        if self._grpc_class:
            return self._grpc_class(Dialer(), self._process.address)
        return SharedMemoryConnection(self._process.address, slot, *self._process.slots[slot])

    async def inspect(self, group: str, seconds: float) -> wire.Activity | None:
        assert self._process
        return await Dialer().inspect(self._process.address, group, seconds)

    async def wait_for_death(self) -> str:
        assert self._process
        # A link would not show it if a fork of the server holds its socket.
        return await self._process.wait_for_exit()

    async def explain_loss(self) -> str | None:
        if self._process:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self._process.wait_for_exit(0.005), 0.5)
        return None

    async def leave(self, is_hung: bool) -> None:
        process, self._process = self._process, None
        if process:
            await process.close(_HUNG_SECONDS if is_hung else None)


class ThisProcess(Host):
    name = "the envs in this process"
    link_kind = InProcessConnection.kind
    has_deadlines = False  # Someone may be sitting in a debugger.

    def __init__(self, factory: EnvFactory) -> None:
        self._factory = factory

    def connect(self, slot: int) -> Connection:
        return InProcessConnection(self._factory)
