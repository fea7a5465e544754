"""The timing rule of every side. It runs in the peers' environments too, with no package."""

import math
import time
from typing import Any

WARM_UP_SECONDS = 1.0
_WARM_UP_CYCLES = 3


class Meter:
    """Steps that were trained on, a second, from the end of a warm-up.

    Envs finish their columns in bursts, so the clock starts and stops on whole cycles: as many
    columns as there are envs.
    """

    def __init__(
        self, num_envs: int, batch_size: int, seconds: float, warm_up: float = WARM_UP_SECONDS
    ) -> None:
        self._num_envs, self._batch_size = num_envs, batch_size
        self._seconds, self._warm_up = seconds, warm_up
        self._columns = self._cycles = self._timed_updates = 0
        self._first_update = self._start = math.inf
        # On a GPU these become tensors, which are only read at the end.
        self._steps: Any = 0
        self._lag_sum: Any = 0

    @property
    def is_timing(self) -> bool:
        return self._start < math.inf

    def add_update(
        self, steps: Any, lag: Any = math.nan, may_start: bool = True
    ) -> dict[str, float] | None:
        """Returns the figures, at the end of each cycle once there are enough."""
        now = time.monotonic()
        self._first_update = min(self._first_update, now)
        if self.is_timing:
            self._steps += steps
            self._lag_sum += lag
            self._timed_updates += 1
        self._columns += self._batch_size
        if self._columns < self._num_envs:
            return None
        self._columns %= self._num_envs
        self._cycles += 1
        is_warm = self._cycles >= _WARM_UP_CYCLES and now - self._first_update >= self._warm_up
        if is_warm and may_start:
            self._start = min(self._start, now)
        if now - self._start < self._seconds:
            return None
        return {
            "steps_per_second": int(self._steps) / (time.monotonic() - self._start),
            "policy_lag": float(self._lag_sum) / self._timed_updates,
        }
