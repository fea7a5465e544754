"""The places where groups can run: a remote server, a local one, and this process."""

import asyncio
import contextlib
import os
import socket

from torchbeast.envs.factory import EnvFactory, PackedFactory
from torchbeast.fleet.dialing import Dialer
from torchbeast.fleet.events import printable
from torchbeast.fleet.links import (
    Connector,
    InProcessConnector,
    SharedMemoryConnector,
    grpc_connector_class,
)
from torchbeast.fleet.rpcenv import RpcEnvConnector
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import rpcenv
from torchbeast.protocol.addresses import is_private
from torchbeast.server.child_server import ServerProcess, Service
from torchbeast.server.workers import ForkServer

# The time that a hung server's other groups have to close before it is killed.
_HUNG_SECONDS = 2.0
# From a broken link to the exit status that explains it.
_EXIT_SECONDS = 0.5


class Host:
    """A place where groups run. A connection calls `reach`, `connect` for each, and `leave`."""

    name: str
    link_kind: str
    env_name: str | None = None  # What a remote server last said that it serves.
    is_remote = False
    has_deadlines = True

    @property
    def identity(self) -> str:
        """The same for all learners that use this server, and for no other."""
        return f"{socket.gethostname()} {os.getpid()} {self.name}"

    async def reach(self) -> None:
        """Starts or dials the server. Raises ServerFault if it cannot."""

    def connect(self) -> Connector:
        """A new connector, for one group."""
        raise NotImplementedError

    async def inspect(self, group: str, seconds: float) -> wire.Activity | None:
        """What a late group is doing, if the server says so within `seconds`."""
        return None

    async def wait_for_death(self) -> str:
        """Returns how the server died, or never if there is no way to know."""
        return await asyncio.Future()

    async def explain_disconnect(self) -> str | None:
        """Why a link was lost, if the host knows more than the link does."""
        return None

    async def leave(self, is_hung: bool) -> None:
        """Undoes `reach`. A server that `is_hung` gets no time to close its envs."""


class RemoteHost(Host):
    """A server of --env_servers."""

    is_remote = True

    def __init__(self, address: str, dialer: Dialer) -> None:
        self._address, self._dialer = address, dialer
        self._connector_class = grpc_connector_class()
        self.name, self.link_kind = f"server {address}", self._connector_class.kind

    @property
    def identity(self) -> str:
        return f"{socket.gethostname() * is_private(self._address)} {self._address}"

    async def reach(self) -> None:
        served = printable((await self._dialer.describe(self._address)).env)
        self.env_name = None if served == rpcenv.ENV_NAME else served
        self.link_kind = (
            self._connector_class if self.env_name is not None else RpcEnvConnector
        ).kind

    def connect(self) -> Connector:
        if self.env_name is None:
            # A 2019 server hangs up on a client that pings.
            return RpcEnvConnector(self._dialer._replace(keepalive=None), self._address)
        return self._connector_class(self._dialer, self._address)

    async def inspect(self, group: str, seconds: float) -> wire.Activity | None:
        return await self._dialer.inspect(self._address, group, seconds)


class LocalHost(Host):
    """A new fork server for each connection, whose workers share memory with the pool."""

    name = "a local server"
    link_kind = SharedMemoryConnector.kind
    _server: ForkServer | None = None  # From `reach`, if it can start one, until `leave`.

    def __init__(self, factory: PackedFactory) -> None:
        self._factory = factory

    async def reach(self) -> None:
        self._server = ForkServer(self._factory.data)
        self.name = f"local server {self._server.process.pid}"
        await self._server.process.wait_until_ready()

    def connect(self) -> Connector:
        assert self._server
        return SharedMemoryConnector(self._server)

    async def inspect(self, group: str, seconds: float) -> wire.Activity | None:
        assert self._server
        return await self._server.inspect(group, seconds)

    async def wait_for_death(self) -> str:
        assert self._server
        return await self._server.process.wait_for_exit()

    async def explain_disconnect(self) -> str | None:
        return await self._server.explain_disconnect(_EXIT_SECONDS) if self._server else None

    async def leave(self, is_hung: bool) -> None:
        server, self._server = self._server, None
        if server:
            await server.close(_HUNG_SECONDS if is_hung else None)


class LocalGrpcHost(Host):
    """A new gRPC server for each connection, for --transport grpc and --pipes_basename."""

    name = LocalHost.name
    _process: ServerProcess | None = None  # From `reach`, if it can start one, until `leave`.

    def __init__(self, factory: PackedFactory, address: str | None) -> None:
        self._service, self._address = Service(factory), address
        self._connector_class = grpc_connector_class()
        self.link_kind = self._connector_class.kind

    async def reach(self) -> None:
        self._process = ServerProcess(self._service, self._address)
        self.name = f"local server {self._process.pid}"
        await self._process.wait_until_listening()

    def connect(self) -> Connector:
        assert self._process
        return self._connector_class(Dialer(), self._process.address)

    async def inspect(self, group: str, seconds: float) -> wire.Activity | None:
        assert self._process
        return await Dialer().inspect(self._process.address, group, seconds)

    async def wait_for_death(self) -> str:
        assert self._process
        return await self._process.wait_for_exit()

    async def explain_disconnect(self) -> str | None:
        if self._process:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self._process.wait_for_exit(0.005), _EXIT_SECONDS)
        return None

    async def leave(self, is_hung: bool) -> None:
        process, self._process = self._process, None
        if process:
            await process.close(_HUNG_SECONDS if is_hung else None)


class ThisProcess(Host):
    """For --num_servers 0: the envs step on a thread of the learner."""

    name = "the envs in this process"
    link_kind = InProcessConnector.kind
    has_deadlines = False  # Someone may be sitting in a debugger.

    def __init__(self, factory: EnvFactory) -> None:
        self._factory = factory

    def connect(self) -> Connector:
        return InProcessConnector(self._factory)
