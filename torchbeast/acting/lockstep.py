"""Actors whose results depend on no speed: every batch has all envs, and comes at a fixed point."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

from torchbeast.acting.actor import POLL_SECONDS, Actor, Look
from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import as_acting
from torchbeast.acting.policy import PolicySpec
from torchbeast.fleet.fleet import Fleet
from torchbeast.settings.sizes import Share


class TurnTakingActor(Actor):
    """Acts on the learner's thread, and only until there is a rollout.

    So the policy lag is fixed, and all random numbers are drawn in one order, whoever draws them.
    """

    _lockstep_depth = 1

    def _work_towards(self, look: Look) -> list[int] | None:
        if waiting := look(0):
            return waiting
        self._take_turn()
        return None

    def _take_turn(self) -> bool:
        """Returns whether it has answered a batch."""
        with as_acting(), self._devices.acting_stream():
            return bool(self._answer_batch(POLL_SECONDS))


class AheadActor(TurnTakingActor):
    """Before it hands out a rollout, it takes as many steps again, with the same weights.

    If those need no Python, they go on beside the update, with the same results. New weights and
    options therefore reach acting only in the next `wait`. Its envs have no players.
    """

    _lockstep_depth = 2

    def __init__(
        self,
        specs: Sequence[PolicySpec],
        fleet: Fleet,
        share: Share,
        unroll_length: int,
        devices: Devices,
    ) -> None:
        super().__init__(specs, fleet, share, unroll_length, devices)
        self._num_batches = share.batch_size * unroll_length // len(share.env_ids)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "torchbeast acting")
        self._ahead: concurrent.futures.Future[Any] | None = None
        self._versions: Sequence[int] = ()
        self._env_options: bytes | None = None

    def publish(self, versions: Sequence[int]) -> None:
        self._versions = versions

    def set_env_options(self, env_options: bytes) -> None:
        self._env_options = env_options

    def wait(
        self, min_versions: Sequence[int], should_stop: Callable[[], bool]
    ) -> list[int] | None:
        if self._ahead and not self._repeat(self._has_caught_up, should_stop):
            return None
        if self._env_options is not None:
            super().set_env_options(self._env_options)
        super().publish(self._versions)
        waiting = super().wait(min_versions, should_stop)
        # --max_policy_lag might drop those steps.
        if waiting and not any(min_versions):
            self._act_ahead(should_stop)
        return waiting

    def _act_ahead(self, should_stop: Callable[[], bool]) -> None:
        if job := self.policies[0].inference.detach(self._pool, self._num_batches):
            self._ahead = self._thread.submit(job)
        else:
            all(self._repeat(self._take_turn, should_stop) for _ in range(self._num_batches))

    def _has_caught_up(self) -> bool:
        assert self._ahead
        if not (self._ahead.done() or concurrent.futures.wait([self._ahead], POLL_SECONDS).done):
            return False
        with as_acting():
            self._ahead.result()
        self._ahead = None
        return True

    def _end(self) -> bool:
        self._thread.shutdown()  # Closing the pool has woken it.
        return True
