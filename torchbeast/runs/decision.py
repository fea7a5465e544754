"""What all learners must decide alike. It is summed with the gradients, so it costs no message."""

import math
import time

from torchbeast.runs.metrics import Metrics
from torchbeast.settings.config import Config
from torchbeast.settings.placement import Place
from torchbeast.signals import STOP_SIGNALS, WARNING_SIGNALS, StopSignals

ROW_SECONDS = 0.1
# A row of several learners costs two collectives.
SHARED_ROW_SECONDS = 1.0

_SIGNALS = STOP_SIGNALS + WARNING_SIGNALS


class StopDecision:
    """Decides when to log, save and stop. Its public attributes change on all ranks together."""

    def __init__(
        self,
        metrics: Metrics,
        signals: StopSignals,
        config: Config,
        place: Place,
        started_at: float,
    ) -> None:
        self._metrics, self._signals = metrics, signals
        self._config, self._place = config, place
        self._row_seconds = ROW_SECONDS if place.size == 1 else SHARED_ROW_SECONDS
        self._saved_at = time.monotonic()
        self._deadline = started_at + (config.time_limit or math.inf)
        self._rollouts_at_start = metrics.rollouts
        self._is_leaving = False
        self.is_row_due = self.is_save_due = False
        self.are_statistics_due = True
        self.is_interrupted = self.is_anyone_leaving = self.are_all_leaving = False

    @property
    def is_over(self) -> bool:
        return self.is_interrupted or self.is_anyone_leaving or self.share_done() >= 1

    @property
    def wants_to_stop(self) -> bool:
        """This learner, which the others may not know yet."""
        return self._signals.received is not None or self._is_out_of_time

    @property
    def _is_out_of_time(self) -> bool:
        # Without one rollout, a limit shorter than the start-up would requeue a run for ever.
        has_advanced = self._metrics.rollouts > self._rollouts_at_start
        return has_advanced and time.monotonic() >= self._deadline

    def share_done(self) -> float:
        return self._metrics.steps / self._config.total_steps

    def leave(self) -> None:
        self._is_leaving = True

    def note_save(self) -> None:
        self.is_save_due, self._saved_at = False, time.monotonic()

    def local(self) -> list[int]:
        is_row_due = self._place.rank == 0 and self._metrics.seconds_since_row >= self._row_seconds
        is_save_due = time.monotonic() - self._saved_at >= self._config.checkpoint_interval
        return [
            self._metrics.unsettled_steps,
            is_row_due,
            is_row_due and is_save_due,
            self._is_leaving,
            self._is_out_of_time,
            *(self._signals.received == number for number in _SIGNALS),
        ]

    def settle(self, totals: list[int]) -> None:
        steps, row, save, leaving, out_of_time, *signalled = totals
        self._metrics.settle_steps(steps)
        self.are_statistics_due = True
        self.is_row_due, self.is_save_due = bool(row), bool(save)
        self.is_anyone_leaving, self.are_all_leaving = leaving > 0, leaving == self._place.size
        self.is_interrupted |= bool(out_of_time) and self.share_done() < 1
        for number, count in zip(_SIGNALS, signalled, strict=True):
            if count:
                self.is_interrupted = True
                self._signals.adopt(number)
