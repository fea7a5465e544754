"""All the servers of one learner: which they are, and the thread that watches them."""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from torchbeast import _core
from torchbeast.envs.factory import EnvFactory
from torchbeast.errors import EnvError, UsageError
from torchbeast.fleet.admission import Admission
from torchbeast.fleet.assignment import assign_envs
from torchbeast.fleet.connection import FleetContext
from torchbeast.fleet.dialing import ANSWER_SECONDS
from torchbeast.fleet.event_loop import LoopThread, wait_at_most
from torchbeast.fleet.events import EventLog, printable
from torchbeast.fleet.handshake import EnvSpaces, Handshakes, SpacesVote
from torchbeast.fleet.on_ray import RayServers
from torchbeast.fleet.server_list import ServerList
from torchbeast.fleet.supervisor import ServerSupervisor
from torchbeast.protocol.addresses import count_on_ray
from torchbeast.protocol.messages import check_group_size
from torchbeast.server.workers import allow_descriptors
from torchbeast.settings.config import Config
from torchbeast.settings.sizes import Share

# Deadlines are counted in these, so that they stand still while the process is suspended.
_TICK_SECONDS = 0.25
_MOST_NAMED = 4


class Fleet:
    """Starts the envs in the background. `env_spaces` waits for them."""

    def __init__(
        self,
        config: Config,
        share: Share,
        factory: EnvFactory,
        resumes: int,
        max_game_steps: int = 0,
    ) -> None:
        if config.num_servers == 0:
            # One group, so that a debugger sees one env thread.
            config = config.model_copy(update={"groups_per_server": 1})
        self.event_log, self._admission, self._vote = EventLog(), Admission(), SpacesVote()
        with contextlib.ExitStack() as parts:
            if count := count_on_ray(config.env_servers):
                placed = RayServers(config, factory, share.on_ray or count, self.event_log)
                parts.callback(placed.close)
                config = config.model_copy(update=placed.settings)
            self._server_list = ServerList(config, factory, share)
            self._set_up(config, share, resumes, max_game_steps)
            parts.callback(self._loop.close)
            parts.callback(lambda: self._loop.run(self._stop()))
            self._loop.run(self._start())
            self.close = parts.pop_all().close

    def _set_up(self, config: Config, share: Share, resumes: int, max_game_steps: int) -> None:
        self._config, self._share = config, share
        self._needs_every_server = config.deterministic or not config.env_servers
        self._handshakes = handshakes = Handshakes(config, share.tasks, resumes, max_game_steps)
        self._context = FleetContext(
            config, handshakes, self._vote, self._admission, self.event_log, self._review
        )
        self._supervisors: dict[str, ServerSupervisor] = {}
        self._first_supervisors: list[ServerSupervisor] = []
        self._env_spaces: concurrent.futures.Future[EnvSpaces] = concurrent.futures.Future()
        self._error: Exception | None = None
        self._seconds_with_none = self._seconds_with_votes = 0.0
        self._misses_any_server = False
        self._is_closing = asyncio.Event()
        self._loop = LoopThread()

    @property
    def spare_cores(self) -> int:
        is_local = not self._config.env_servers and self._config.num_servers != 0
        return self._share.cores - len(self._first_supervisors) * is_local

    @property
    def description(self) -> str:
        """The counts and the link, for the run's first line. Read it after `env_spaces`."""
        supervisors = self._first_supervisors
        servers = len(supervisors) * (self._config.num_servers != 0)
        known = [k for k in supervisors if k.connection.is_reached] or supervisors
        links = " and ".join(dict.fromkeys(k.host.link_kind for k in known))
        groups = sum(len(supervisor.groups) for supervisor in supervisors)
        return f"envs {len(self._share.env_ids)}, groups {groups}, servers {servers}, link {links}"

    @property
    def vector_size(self) -> int:
        """The size of the env's vector envs if it is fixed, or 1. Read it after `env_spaces`."""
        return self._vote.vector_size

    def last_fault(self) -> str:
        """With all that the pool has reported by now."""

        async def find() -> str:
            self._admission.pass_on_notices()
            return self.event_log.last_fault

        return self._loop.run(find())

    def live_servers(self) -> dict[str, Any]:
        """The settings for another fleet on those of --env_servers that are up, if any is."""

        async def find() -> list[str]:
            return [name for name, supervisor in self._supervisors.items() if supervisor.is_alive]

        live = tuple(self._loop.run(find())) if self._config.env_servers else ()
        return {"env_servers": live, "token_file": self._config.token_file} if live else {}

    def wait_for_env_spaces(self, seconds: float) -> bool:
        """Returns whether `env_spaces` will now answer at once."""
        return bool(concurrent.futures.wait([self._env_spaces], seconds).done)

    def env_spaces(self) -> EnvSpaces:
        """Waits for the spaces that all groups share. The deadlines of a start bound that."""
        return self._env_spaces.result().with_actions(self._config.num_actions)

    def attach(self, pool: _core.ActorPool, initial_state: Callable[[int], bytes]) -> None:
        """From now on groups join `pool`. `initial_state` packs that of a number of envs."""
        self._loop.run(self._admission.attach(pool, initial_state))

    def detach(self) -> None:
        self._loop.run(self._admission.detach())

    def set_env_options(self, env_options: bytes) -> None:
        if env_options != self._handshakes.env_options:
            self._handshakes.env_options = env_options
            self._loop.run(self._admission.set_env_options(env_options))

    def expect_every_server(self) -> None:
        """From now on it fails if any one server is down for --connect_timeout."""
        self._needs_every_server = self._misses_any_server = True

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    async def _start(self) -> None:
        self._ticks = asyncio.create_task(self._tick())
        await self._admission.set_env_options(self._handshakes.env_options)
        await self._follow_server_list(is_new=False)
        self._first_supervisors = list(self._supervisors.values())
        # Local servers are spawned within two turns. Later, the import of torch holds the GIL.
        for _ in range(2):
            await asyncio.sleep(0)

    async def _stop(self) -> None:
        self._is_closing.set()
        await self._ticks
        await asyncio.gather(*(supervisor.stop() for supervisor in self._supervisors.values()))
        await self._admission.detach()
        self._supervisors.clear()
        self._first_supervisors.clear()

    async def _tick(self) -> None:
        try:
            while not await wait_at_most(self._is_closing, _TICK_SECONDS):
                if await self._server_list.reread(self.event_log):
                    await self._follow_server_list(is_new=True)
                self._count_time()
                self._review()
        except Exception as error:
            self._fail(error)

    async def _follow_server_list(self, is_new: bool) -> None:
        names, before = (
            self._server_list.names,
            {at: k.groups for at, k in self._supervisors.items()},
        )
        assigned = assign_envs(
            self._share.env_ids, names, self._config, before, self._share.vector_size
        )
        for groups in assigned.values():
            check_group_size(max(map(len, groups)))
        allow_descriptors(sum(map(len, assigned.values())))
        if self._config.env_servers and len(assigned) < len(names):
            unused = (
                f"{len(names) - len(assigned)} of --env_servers get no env. Raise --num_actors."
            )
            self.event_log.say(logging.WARNING, unused)
        # An env must leave one server before it joins another.
        changed = [name for name, groups in before.items() if assigned.get(name) != groups]
        await asyncio.gather(*(self._supervisors[name].stop() for name in changed))
        for name in changed:
            host = self._supervisors.pop(name).host
            if name not in names:
                self.event_log.say(logging.INFO, f"Dropped {host.name}, which is no longer listed.")
        for name, groups in assigned.items():
            if name not in self._supervisors:
                self._supervisors[name] = ServerSupervisor(
                    self._server_list.host(name), groups, self._context, is_new
                )

    def _count_time(self) -> None:
        alive = [supervisor.is_alive for supervisor in self._supervisors.values()]
        needs_all = self._misses_any_server or (
            self._needs_every_server and not self._env_spaces.done()
        )
        is_enough = not self._config.env_servers or (any(alive) and (all(alive) or not needs_all))
        self._seconds_with_none = 0 if is_enough else self._seconds_with_none + _TICK_SECONDS
        self._seconds_with_votes += _TICK_SECONDS * bool(self._vote)

    def _review(self) -> bool:
        supervisors = self._supervisors.values()
        self.event_log.servers_up = [
            supervisor.host.identity for supervisor in supervisors if supervisor.connection.is_up
        ]
        errors = [supervisor.error for supervisor in supervisors if supervisor.error]
        is_overdue = self._seconds_with_none > self._config.connect_timeout
        deaf = [
            supervisor.host.name
            for supervisor in supervisors
            if supervisor.connection.ignores_options
        ]
        if deaf and self._handshakes.env_options:
            words = f"The envs of {deaf[0]} take no options. Serve them with polybeast_env."
            self._fail(UsageError(words))
        elif errors and (self._needs_every_server or len(errors) == len(supervisors)):
            self._fail(errors[0])
        elif is_overdue:
            self._fail(self._error_of_absence())
        elif self._vote and not self._env_spaces.done() and self._has_heard_enough():
            favoured = {supervisor.host.name for supervisor in self._serving_our_env()}
            if (refusals := self._vote.decide(favoured)) and self._needs_every_server:
                self._fail(UsageError(refusals[0].text))
            elif self._vote.env_spaces:
                self._env_spaces.set_result(self._vote.env_spaces)
        return self._error is None

    def _error_of_absence(self) -> EnvError:
        down = [supervisor for supervisor in self._supervisors.values() if not supervisor.is_alive]
        is_any_up = len(down) < len(self._supervisors)
        what = "An env server has been down" if is_any_up else "No env server has been up"
        cause = "".join(f"\n{k.host.name}: {printable(k.last_fault)}" for k in down[:_MOST_NAMED])
        return EnvError(
            f"{what} for {self._config.connect_timeout:g} s. "
            f"Start one, or raise --connect_timeout.{cause}"
        )

    def _has_heard_enough(self) -> bool:
        supervisors = self._supervisors.values()
        if self._needs_every_server:
            return all(k.connection.is_welcomed and not k.connection.is_over for k in supervisors)
        is_unanimous = all(k.connection.is_welcomed or k.last_fault for k in supervisors)
        if is_unanimous or self._seconds_with_votes <= ANSWER_SECONDS:
            return is_unanimous
        # A slow server is left to join later, unless only those of another env have been heard.
        right = self._serving_our_env()
        return not right or any(k.connection.is_welcomed for k in right)

    def _serving_our_env(self) -> list[ServerSupervisor]:
        supervisors = self._supervisors.values()
        return [k for k in supervisors if k.is_alive and k.host.env_name == self._config.env]

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        if not self._env_spaces.done():
            self._env_spaces.set_exception(error)
