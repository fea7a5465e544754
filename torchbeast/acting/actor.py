"""Copies of the agents answer the pool's batches."""

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch

from torchbeast import _core
from torchbeast._core import GameResult, RolloutSummary
from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import as_acting, non_finite_policy
from torchbeast.acting.policy import ActingPolicy, PolicySpec
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Rollout
from torchbeast.fleet.fleet import Fleet
from torchbeast.learning.compute import Times, span
from torchbeast.settings.sizes import Share

# How often a learner that waits for a rollout looks for a stop request.
POLL_SECONDS = 0.1
# How long `close` waits for a call of the agent to return.
_STOP_SECONDS = 20.0

# A number that comes back with the result of a game, and the policy that plays each player.
Lineup = tuple[int, Sequence[int]]
# Takes the seconds to wait. Returns the finished columns of each policy, if one has a rollout.
Look = Callable[[float], list[int] | None]
T = TypeVar("T")


class Actor:
    """A `RolloutSource` with a fleet of servers. Acting begins with the first `publish`."""

    # If every batch waits for all groups, the rollouts that acting may make before it stops.
    _lockstep_depth: ClassVar[int]
    _thread: threading.Thread | None = None

    def __init__(
        self,
        specs: Sequence[PolicySpec],
        fleet: Fleet,
        share: Share,
        unroll_length: int,
        devices: Devices,
    ) -> None:
        """The policies that learn come first. Until `set_lineups`, each player has its first."""
        self._fleet, self._devices = fleet, devices
        self._weights_lock = devices.acting_lock  # Guards the copies' weights and their versions.
        self._has_begun = False
        self._acting_seconds = self._waiting_seconds = 0.0
        self._clock_readings = 0.0, 0.0, 0.0
        self.policies = [
            ActingPolicy(spec, share, unroll_length, devices, self._lockstep_depth)
            for spec in specs
        ]
        self.specs, self.path = specs, self.policies[0].inference.path
        parts = [policy.for_pool for policy in self.policies]
        self._pool = _core.ActorPool(parts, lockstep=self._lockstep_depth > 0)
        if players := specs[0].spaces.players:
            self.set_lineups([(0, first_lineup(specs, len(players)))])

    def set_env_options(self, env_options: bytes) -> None:
        self._fleet.set_env_options(env_options)

    def set_lineups(self, lineups: Sequence[Lineup]) -> None:
        """Each env takes these in turn, from its next game on."""
        self._pool.set_lineups(lineups)

    def take_results(self) -> list[GameResult]:
        """Of the games that have ended since the last call, by env."""
        return sorted(self._pool.take_results(), key=lambda result: result.env_id)

    def is_playing(self, policy: int) -> bool:
        """Whether it has a seat in a game that is under way."""
        return self._pool.is_playing(policy)

    def publish(self, versions: Sequence[int]) -> None:
        """Brings the copies of the first policies up to date."""
        for policy, version in enumerate(versions):
            self.publish_one(policy, version)
        if not self._has_begun:
            self._has_begun = True
            self.take_times()
            self._fleet.attach(self._pool, self._initial_state)
            self._begin()

    def publish_one(self, policy: int, version: int = 0) -> None:
        """Copies one policy's weights to acting, between two batches."""
        start = time.monotonic()
        with span("publishing"), self._weights_lock:
            self._waiting_seconds += time.monotonic() - start
            self.policies[policy].publish(version)

    def take_times(self) -> Times:
        acting_seconds = self._acting_seconds + self._pool.seconds_in_policy()
        now = time.monotonic(), self._waiting_seconds, acting_seconds
        wall, waiting, acting = (a - b for a, b in zip(now, self._clock_readings, strict=True))
        self._clock_readings = now
        return Times(wall, wall - waiting, acting)

    def watch_layers(self) -> None:
        for policy in self.policies:
            policy.copy.watch_layers()

    def blank_rollout(self, policy: int) -> Rollout:
        return self._devices.for_learning(self.policies[policy].blank_rollout())

    def copy_agent(self, policy: int) -> Agent:
        acting_copy = self.policies[policy].copy
        with self._weights_lock:
            agent = copy.deepcopy(acting_copy.agent)
        acting_copy.copy_state_to(agent)
        return agent

    def wait(
        self, min_versions: Sequence[int], should_stop: Callable[[], bool]
    ) -> list[int] | None:
        """As `RolloutSource.wait`. Raises whatever has ended acting."""
        stores = [policy.store for policy in self.policies[: len(min_versions)]]
        look = functools.partial(_core.wait_for_rollout, stores, min_versions)
        return self._repeat(functools.partial(self._work_towards, look), should_stop)

    def take(self, policy: int, waiting: int) -> tuple[Rollout, RolloutSummary | None]:
        """As `RolloutSource.take`. The rollout has memory of its own."""
        rollout, summary = self.policies[policy].take(waiting)
        return self._devices.for_learning(rollout), summary

    def close(self) -> None:
        self._pool.close()
        self._fleet.detach()
        # The pool holds the storage and the links, which a closed Learner should not keep.
        if self._thread:
            self._thread.join(_STOP_SECONDS)
        if not (self._thread and self._thread.is_alive()):
            del self._pool
            for policy in self.policies:
                policy.close()

    def _begin(self) -> None:
        pass

    def _repeat(self, attempt: Callable[[], T], should_stop: Callable[[], bool]) -> T | None:
        """Returns its first true result, or None to stop. That time counts as waiting."""
        while not should_stop():
            self._fleet.raise_if_failed()
            start = time.monotonic()
            with span("waiting for a rollout"):
                result = attempt()
            self._waiting_seconds += time.monotonic() - start
            if result:
                return result
        return None

    def _work_towards(self, look: Look) -> list[int] | None:
        """Returns the result of a `look`, soon, whether or not there is a rollout."""
        raise NotImplementedError

    def _start_thread(self, run: Callable[[], None]) -> None:
        """`close` must end it. Python would wait for any but a daemon before it calls that."""
        self._thread = threading.Thread(target=run, name="torchbeast acting", daemon=True)
        self._thread.start()

    def _initial_state(self, num_envs: int) -> bytes:
        """The fleet's thread calls this."""
        if not (with_state := [policy for policy in self.policies if policy.has_state]):
            return b""
        with self._weights_lock:
            return b"".join(policy.initial_state(num_envs) for policy in with_state)

    def _answer_batch(self, timeout: float = math.inf) -> int | None:
        """Waits for a batch, or for `close`. Returns its rows, and None after that."""
        with span("waiting for envs"):
            total = self._pool.next_batch(timeout)
        if not total:
            return total
        asked = [pair for pair in zip(self.policies, self._pool.counts(), strict=True) if pair[1]]
        with span("acting"), self._weights_lock:
            start, versions = time.monotonic(), [policy.version for policy in self.policies]
            for policy, count in asked:
                policy.inference.answer(count)
            self._devices.finish_acting()
            self._acting_seconds += time.monotonic() - start
        for policy, count in asked:
            if not np.isfinite(policy.log_prob[:count]).all():
                raise non_finite_policy()
        self._pool.answer(versions)
        return total


def first_lineup(specs: Sequence[PolicySpec], num_players: int, start: int = 0) -> list[int]:
    """For each player, the first policy from `start` on that may play it."""
    first = {
        player: at for at in reversed(range(start, len(specs))) for player in specs[at].players
    }
    return [first[player] for player in range(num_players)]


class ThreadedActor(Actor):
    """Acts on a thread of its own while the learner updates."""

    _lockstep_depth = 0
    _error: BaseException | None = None

    def _begin(self) -> None:
        self._start_thread(self._run)

    def _work_towards(self, look: Look) -> list[int] | None:
        if self._error:
            raise self._error
        return look(POLL_SECONDS)

    def _run(self) -> None:
        # A new thread would otherwise let MKL use every core, until torch next sets its count.
        torch.set_num_threads(torch.get_num_threads())
        first, *others = self.policies
        try:
            with as_acting(), self._devices.acting_stream():
                while others or first.inference.serve(self._pool):
                    if self._answer_batch() is None:
                        return
        except BaseException as error:
            self._error = error
            self._pool.close()
