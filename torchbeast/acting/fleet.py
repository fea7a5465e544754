"""All the servers of one learner, looked after on a thread of their own."""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import Callable

from torchbeast import _core
from torchbeast.acting.attempt import Commons
from torchbeast.acting.dealing import deal
from torchbeast.acting.dialing import ANSWER_SECONDS
from torchbeast.acting.event_loop import LoopThread, wait_at_most
from torchbeast.acting.gate import Gate
from torchbeast.acting.hellos import Hellos
from torchbeast.acting.keeper import Keeper
from torchbeast.acting.offers import Agreement, Offer
from torchbeast.acting.roster import Roster
from torchbeast.config import Config
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.protocol import check_group_size
from torchbeast.envs.workers import allow_descriptors
from torchbeast.errors import EnvError, UsageError
from torchbeast.journal import Journal, printable
from torchbeast.learners.share import Share

# Deadlines are counted in these, so that they stand still while the process is suspended.
_TICK_SECONDS = 0.25
_MOST_NAMED = 4


class Fleet:
    """Starts the envs in the background. `offer` waits for them."""

    def __init__(self, config: Config, share: Share, factory: EnvFactory, resumes: int) -> None:
        if config.num_servers == 0:
            # One group, so that a debugger sees one env thread.
            config = config.model_copy(update={"groups_per_server": 1})
        self._config, self._share = config, share
        self._roster = Roster(config, factory, share)
        self._needs_every_server = config.deterministic or not config.env_servers
        self.journal, self._gate, self._agreement = Journal(), Gate(), Agreement()
        self._hellos = hellos = Hellos(config, share.tasks, resumes)
        self._commons = Commons(
            config, hellos, self._agreement, self._gate, self.journal, self._review
        )
        self._keepers: dict[str, Keeper] = {}
        self._first_keepers: list[Keeper] = []
        self._offer: concurrent.futures.Future[Offer] = concurrent.futures.Future()
        self._error: Exception | None = None
        self._seconds_with_none = self._seconds_with_offers = 0.0
        self._misses_any_server = False
        self._is_closing = asyncio.Event()
        self._loop = LoopThread()
        try:
            self._loop.run(self._start())
        except BaseException:
            self.close()
            raise

    @property
    def spare_cores(self) -> int:
        is_local = not self._config.env_servers and self._config.num_servers != 0
        return self._share.cores - len(self._first_keepers) * is_local

    @property
    def description(self) -> str:
        """Once there is an offer."""
        keepers = self._first_keepers
        servers = len(keepers) * (self._config.num_servers != 0)
        known = [k for k in keepers if k.attempt.is_reached] or keepers
        links = " and ".join(dict.fromkeys(k.host.link_kind for k in known))
        groups = sum(len(keeper.groups) for keeper in keepers)
        return f"envs {len(self._share.env_ids)}, groups {groups}, servers {servers}, link {links}"

    @property
    def vector_size(self) -> int:
        """Once there is an offer: the size of the env's vector envs if it is fixed, or else 1."""
        return self._agreement.vector_size

    def last_fault(self) -> str:
        """With all that the pool has reported by now."""

        async def find() -> str:
            self._gate.pass_on_notices()
            return self.journal.last_fault

        return self._loop.run(find())

    def live_servers(self) -> list[str]:
        """Those that are stepping envs or building them, by their names in the roster."""

        async def find() -> list[str]:
            return [name for name, keeper in self._keepers.items() if keeper.is_alive]

        return self._loop.run(find())

    def wait_for_offer(self, seconds: float) -> bool:
        """Returns whether `offer` will now answer at once."""
        return bool(concurrent.futures.wait([self._offer], seconds).done)

    def offer(self) -> Offer:
        """The one that all groups must share. The deadlines of a start bound this wait."""
        return self._offer.result().with_actions(self._config.num_actions)

    def attach(self, pool: _core.ActorPool, initial_state: Callable[[int], bytes]) -> None:
        """From now on groups join `pool`. `initial_state` packs that of a number of envs."""
        self._loop.run(self._gate.attach(pool, initial_state))

    def detach(self) -> None:
        self._loop.run(self._gate.detach())

    def set_env_options(self, env_options: bytes) -> None:
        if env_options != self._hellos.env_options:
            self._hellos.env_options = env_options
            self._loop.run(self._gate.set_env_options(env_options))

    def expect_every_server(self) -> None:
        """From now on it fails if any one server is down for --connect_timeout."""
        self._needs_every_server = self._misses_any_server = True

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run(self._stop())

    async def _start(self) -> None:
        self._ticks = asyncio.create_task(self._tick())
        await self._gate.set_env_options(self._hellos.env_options)
        await self._follow_roster(is_new=False)
        self._first_keepers = list(self._keepers.values())
        # Local servers are spawned within two turns. Later, the import of torch holds the GIL.
        for _ in range(2):
            await asyncio.sleep(0)

    async def _stop(self) -> None:
        self._is_closing.set()
        await self._ticks
        await asyncio.gather(*(keeper.stop() for keeper in self._keepers.values()))
        await self._gate.detach()
        self._keepers.clear()
        self._first_keepers.clear()

    async def _tick(self) -> None:
        try:
            while not await wait_at_most(self._is_closing, _TICK_SECONDS):
                if self._roster.has_file and self._roster.reread(self.journal):
                    await self._follow_roster(is_new=True)
                self._count_time()
                self._review()
        except Exception as error:
            self._fail(error)

    async def _follow_roster(self, is_new: bool) -> None:
        names, before = self._roster.names, {at: k.groups for at, k in self._keepers.items()}
        dealt = deal(self._share.env_ids, names, self._config, before, self._share.vector_size)
        for groups in dealt.values():
            check_group_size(max(map(len, groups)))
        allow_descriptors(sum(map(len, dealt.values())))
        if self._config.env_servers and len(dealt) < len(names):
            unused = f"{len(names) - len(dealt)} of --env_servers get no env. Raise --num_actors."
            self.journal.say(logging.WARNING, unused)
        # An env must leave one server before it joins another.
        changed = [name for name, groups in before.items() if dealt.get(name) != groups]
        await asyncio.gather(*(self._keepers[name].stop() for name in changed))
        for name in changed:
            host = self._keepers.pop(name).host
            if name not in names:
                self.journal.say(logging.INFO, f"Dropped {host.name}, which is no longer listed.")
        for name, groups in dealt.items():
            if name not in self._keepers:
                self._keepers[name] = Keeper(self._roster.host(name), groups, self._commons, is_new)

    def _count_time(self) -> None:
        alive = [keeper.is_alive for keeper in self._keepers.values()]
        needs_all = self._misses_any_server or (self._needs_every_server and not self._offer.done())
        is_enough = not self._config.env_servers or (any(alive) and (all(alive) or not needs_all))
        self._seconds_with_none = 0 if is_enough else self._seconds_with_none + _TICK_SECONDS
        self._seconds_with_offers += _TICK_SECONDS * bool(self._agreement)

    def _review(self) -> bool:
        keepers = self._keepers.values()
        self.journal.servers_up = [
            keeper.host.identity for keeper in keepers if keeper.attempt.is_up
        ]
        errors = [keeper.error for keeper in keepers if keeper.error]
        is_overdue = self._seconds_with_none > self._config.connect_timeout
        deaf = [keeper.host.name for keeper in keepers if keeper.attempt.ignores_options]
        if deaf and self._hellos.env_options:
            words = f"The envs of {deaf[0]} take no options. Serve them with polybeast_env."
            self._fail(UsageError(words))
        elif errors and (self._needs_every_server or len(errors) == len(keepers)):
            self._fail(errors[0])
        elif is_overdue:
            self._fail(self._error_of_absence())
        elif self._agreement and not self._offer.done() and self._has_heard_enough():
            favoured = {keeper.host.name for keeper in self._serving_our_env()}
            if (refusals := self._agreement.decide(favoured)) and self._needs_every_server:
                self._fail(UsageError(refusals[0].text))
            elif self._agreement.offer:
                self._offer.set_result(self._agreement.offer)
        return self._error is None

    def _error_of_absence(self) -> EnvError:
        down = [keeper for keeper in self._keepers.values() if not keeper.is_alive]
        is_any_up = len(down) < len(self._keepers)
        what = "An env server has been down" if is_any_up else "No env server has been up"
        cause = "".join(f"\n{k.host.name}: {printable(k.last_trouble)}" for k in down[:_MOST_NAMED])
        return EnvError(
            f"{what} for {self._config.connect_timeout:g} s. "
            f"Start one, or raise --connect_timeout.{cause}"
        )

    def _has_heard_enough(self) -> bool:
        keepers = self._keepers.values()
        if self._needs_every_server:
            return all(k.attempt.is_welcomed and not k.attempt.is_over for k in keepers)
        is_unanimous = all(k.attempt.is_welcomed or k.last_trouble for k in keepers)
        if is_unanimous or self._seconds_with_offers <= ANSWER_SECONDS:
            return is_unanimous
        # A slow server is left to join later, unless only those of another env have been heard.
        right = self._serving_our_env()
        return not right or any(k.attempt.is_welcomed for k in right)

    def _serving_our_env(self) -> list[Keeper]:
        keepers = self._keepers.values()
        return [k for k in keepers if k.is_alive and k.host.env_name == self._config.env]

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        if not self._offer.done():
            self._offer.set_exception(error)
