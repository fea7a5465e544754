"""All the groups of one learner: where they run, and their handshakes."""

import concurrent.futures
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchbeast.acting.connections import (
    Connection,
    InProcessConnection,
    SharedMemoryConnection,
    grpc_connection,
)
from torchbeast.acting.local_servers import LocalServer, pickle_factory
from torchbeast.config import Config
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.faults import describe_envs
from torchbeast.envs.infos import Shapes
from torchbeast.envs.server import CLOSE_SECONDS
from torchbeast.envs.spaces import AnySpace, space_from_wire
from torchbeast.errors import EnvError, UsageError
from torchbeast.learners.share import Share

# One group steps while the agent answers the other.
_GROUPS_PER_SERVER = 2
_MAX_DEFAULT_SERVERS = 16
# A vector env draws one random stream for its group, so groups must not follow the servers.
_DETERMINISTIC_GROUPS = 8
# ale-py takes 32-bit signed seeds, and a vector env adds each env's position to its seed.
_SEED_LIMIT = 2**31 - protocol.MAX_ENVS_PER_GROUP


class Offer(NamedTuple):
    """What the envs are like."""

    observation_space: AnySpace
    action_space: AnySpace
    info_shapes: Shapes
    has_lives: bool

    def __str__(self) -> str:
        info = f" with info {dict(self.info_shapes)}" * bool(self.info_shapes)
        return f"{self[:2]}{info}{' and lives' * self.has_lives}"


class RemoteGroup(NamedTuple):
    name: str
    env_ids: range
    connection: Connection
    step_timeout: float


def env_seed(run_seed: int | None, env_index: int, resumes: int) -> int:
    """With `seed + index`, runs 0 and 1 would share most of their streams."""
    sequence = np.random.SeedSequence(run_seed, spawn_key=(env_index, resumes))
    return int(sequence.generate_state(1)[0]) % _SEED_LIMIT


def split(items: range, parts: int) -> list[range]:
    """Up to `parts` runs of nearly equal length, none empty."""
    parts = min(parts, len(items))
    return [items[i * len(items) // parts : (i + 1) * len(items) // parts] for i in range(parts)]


class Fleet:
    """Starts the envs in the background. `offer` waits for them."""

    def __init__(self, config: Config, share: Share, factory: EnvFactory, resumes: int) -> None:
        self._config = config
        self._share = share
        self._resumes = resumes
        self._info_keys = list(dict.fromkeys(config.info_keys))
        self._offer: Offer | None = None
        self._started_at = time.monotonic()
        self._threads: list[threading.Thread] = []
        self.groups: list[RemoteGroup] = []
        self.local_servers: list[LocalServer] = []
        try:
            self._start(factory)
        except BaseException:
            self.close()
            raise

    @property
    def spare_cores(self) -> int:
        return self._share.cores - len(self.local_servers)

    def describe(self) -> str:
        servers = len(self._config.env_servers or self.local_servers)
        return (
            f"envs {len(self._share.env_ids)}, groups {len(self.groups)}, servers {servers}, "
            f"link {self.groups[0].connection.kind}"
        )

    def offer(self) -> Offer:
        """The one that all groups must share."""
        self._offer = self._offer or self._wait_for_offers()
        return self._offer

    def _wait_for_offers(self) -> Offer:
        groups = {group.connection.greeting: group for group in self.groups}
        # Someone may be sitting in a debugger inside an in-process env.
        timeout = None
        if self._config.num_servers != 0:
            timeout = self._started_at + self._config.start_timeout - time.monotonic()
        found = {}
        try:
            for greeting in concurrent.futures.as_completed(groups, timeout):
                found[groups[greeting].name] = _read_greeting(groups[greeting], self._info_keys)
        except TimeoutError:
            late = next(group.name for group in self.groups if group.name not in found)
            raise EnvError(
                f"{late}: not built and reset within {self._config.start_timeout:g} s. "
                "Raise --start_timeout if the env is this slow."
            ) from None
        first = self.groups[0].name
        for name, offer in found.items():
            if offer != found[first]:
                raise UsageError(
                    f"All envs must have the same spaces, but {first} have {found[first]} "
                    f"and {name} have {offer}."
                )
        return found[first]

    def close(self) -> None:
        with contextlib.ExitStack() as waits:
            for group in self.groups:
                group.connection.close()
            for server in self.local_servers:
                server.ask_to_stop()
                waits.callback(server.close)
            deadline = time.monotonic() + CLOSE_SECONDS
            for thread in self._threads:
                thread.join(deadline - time.monotonic())
        self.groups.clear()

    def _start(self, factory: EnvFactory) -> None:
        config = self._config
        if config.env_servers:
            by_server = self._deal_groups(len(config.env_servers), _GROUPS_PER_SERVER)
            for address, groups in zip(config.env_servers, by_server, strict=False):
                for group in groups:
                    self._open(group, f"on {address}", grpc_connection(address))
        elif config.num_servers == 0:
            # One group, so that a debugger sees one env thread.
            for group in self._deal_groups(1, 1)[0]:
                self._open(group, "in this process", InProcessConnection(factory))
        else:
            pickled_factory = pickle_factory(factory)
            num_servers = config.num_servers or min(self._share.cores, _MAX_DEFAULT_SERVERS)
            for groups in self._deal_groups(num_servers, _GROUPS_PER_SERVER):
                self._start_local_server(pickled_factory, groups)

    def _deal_groups(self, num_servers: int, groups_each: int) -> list[list[range]]:
        """The groups of up to `num_servers` servers."""
        env_ids = self._share.env_ids
        if not self._config.deterministic:
            return [split(part, groups_each) for part in split(env_ids, num_servers)]
        groups = split(env_ids, _DETERMINISTIC_GROUPS)
        return [groups[part.start : part.stop] for part in split(range(len(groups)), num_servers)]

    def _start_local_server(self, pickled_factory: bytes, groups: list[range]) -> None:
        shares_memory = self._config.transport == "auto"
        server = LocalServer(pickled_factory, len(groups) if shares_memory else 0)
        self.local_servers.append(server)
        for slot, group in enumerate(groups):
            connection = (
                SharedMemoryConnection(server.address, slot, *server.slots[slot])
                if shares_memory
                else grpc_connection(server.address)
            )
            self._open(group, f"on {server.name}", connection, server.wait_until_listening)

    def _open(
        self,
        env_ids: range,
        place: str,
        connection: Connection,
        wait_for_server: Callable[[], None] = lambda: None,
    ) -> None:
        timeout = math.inf if self._config.num_servers == 0 else self._config.step_timeout
        name = f"{describe_envs(env_ids)} {place}"
        self.groups.append(RemoteGroup(name, env_ids, connection, timeout))
        seeds = [env_seed(self._config.seed, index, self._resumes) for index in env_ids]
        hello = wire.Hello(
            version=protocol.VERSION,
            features=[protocol.EPISODIC_LIFE] * self._config.episodic_life,
            env_indices=env_ids,
            seeds=seeds,
            info_keys=self._info_keys,
        )
        self._threads.append(connection.open(hello, wait_for_server))


def _read_greeting(group: RemoteGroup, info_keys: list[str]) -> Offer:
    if error := group.connection.greeting.exception():
        raise EnvError(f"{group.name}: {error}")
    reply = group.connection.greeting.result()
    if reply.fault.usage:
        raise UsageError(reply.fault.message)
    if reply.HasField("fault"):
        raise EnvError(f"{group.name}: {reply.fault.message}")
    welcome = reply.welcome
    if welcome.version != protocol.VERSION:
        raise UsageError(
            f"{group.name}: the server speaks protocol version {welcome.version} and this learner "
            f"{protocol.VERSION}. Install the same torchbeast on both."
        )
    try:
        return Offer(
            space_from_wire(welcome.observation_space),
            space_from_wire(welcome.action_space),
            [
                (k, tuple(shape.sizes))
                for k, shape in zip(info_keys, welcome.info_shapes, strict=True)
            ],
            protocol.EPISODIC_LIFE in welcome.features,
        )
    except (ValueError, TypeError) as malformed:
        raise EnvError(f"{group.name}: the server's spaces are malformed: {malformed}") from None
