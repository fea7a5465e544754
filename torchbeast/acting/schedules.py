"""When acting happens: beside the learner, or in turn with it."""

import threading
from collections.abc import Callable

import torch

from torchbeast._core import RolloutSummary
from torchbeast.acting.actor import Actor, as_acting

# How often a learner that waits for a rollout looks for a stop request.
_POLL_SECONDS = 0.1
# How long `close` waits for a call of the agent to return.
_STOP_SECONDS = 20.0


class ThreadedActor(Actor):
    """Acts on a thread of its own while the learner updates."""

    _thread: threading.Thread | None = None
    _error: BaseException | None = None

    def _begin(self) -> None:
        self._thread = threading.Thread(target=self._run, name="torchbeast acting", daemon=True)
        self._thread.start()

    def _work_towards(self, take: Callable[..., RolloutSummary | None]) -> RolloutSummary | None:
        if self._error:
            raise self._error
        return take(timeout=_POLL_SECONDS)

    def _end(self) -> bool:
        if self._thread:
            self._thread.join(_STOP_SECONDS)
        return not (self._thread and self._thread.is_alive())

    def _answer_batches(self) -> None:
        while self._answer_batch():
            pass

    def _run(self) -> None:
        # A new thread would otherwise let MKL use every core, until torch next sets its count.
        torch.set_num_threads(torch.get_num_threads())
        try:
            with as_acting(), self._devices.acting_stream():
                self._answer_batches()
        except BaseException as error:
            self._error = error
            self._pool.close()


class TurnTakingActor(Actor):
    """Acts on the learner's thread, and only until there is a rollout.

    So the policy lag is fixed, and all random numbers are drawn in one order, whoever draws them.
    """

    def _work_towards(self, take: Callable[..., RolloutSummary | None]) -> RolloutSummary | None:
        if summary := take(timeout=0):
            return summary
        with as_acting(), self._devices.acting_stream():
            self._answer_batch(_POLL_SECONDS)
        return None
