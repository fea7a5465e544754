"""Actors whose results depend on no speed: each batch waits for all groups, at a fixed point."""

import queue
from collections.abc import Callable, Sequence

from torchbeast.acting.actor import POLL_SECONDS, Actor, Look
from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import as_acting
from torchbeast.acting.policy import PolicySpec
from torchbeast.agents.data import ANY_VERSION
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
        # The thread has one job at a time. None ends it, and is the outcome of a good job.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._is_ahead = False
        self._versions: Sequence[int] = ()
        self._env_options: bytes | None = None

    def publish(self, versions: Sequence[int]) -> None:
        self._versions = versions

    def set_env_options(self, env_options: bytes) -> None:
        self._env_options = env_options

    def wait(
        self, min_versions: Sequence[int], should_stop: Callable[[], bool]
    ) -> list[int] | None:
        if self._is_ahead and not self._repeat(self._has_caught_up, should_stop):
            return None
        if self._env_options is not None:
            super().set_env_options(self._env_options)
        super().publish(self._versions)
        waiting = super().wait(min_versions, should_stop)
        # --max_policy_lag might drop those steps.
        if waiting and min_versions[0] == ANY_VERSION:
            self._act_ahead(should_stop)
        return waiting

    def close(self) -> None:
        self._jobs.put(None)
        super().close()

    def _act_ahead(self, should_stop: Callable[[], bool]) -> None:
        if job := self.policies[0].inference.detach(self._pool, self._num_batches):
            if not self._thread:
                self._start_thread(self._run_jobs)
            self._is_ahead = True
            self._jobs.put(job)
        else:
            all(self._repeat(self._take_turn, should_stop) for _ in range(self._num_batches))

    def _run_jobs(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                with as_acting():
                    job()
            except Exception as error:
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)

    def _has_caught_up(self) -> bool:
        try:
            error = self._outcomes.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return False
        if error:
            self._outcomes.put(error)  # The pool is in mid-batch for good.
            raise error
        self._is_ahead = False
        return True
