"""Counts a run, and sums up all that happened since the last row of the log."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, SupportsFloat

from torchbeast._core import RolloutSummary
from torchbeast.errors import UsageError

_COUNTERS = ("steps", "rollouts", "episodes", "updates", "skipped_updates", "dropped_columns")
# The 2019 columns that come from the loss, kept in their place even if an agent has none.
_LOSS_COLUMNS = ("total_loss", "pg_loss", "baseline_loss", "entropy_loss")


class _Window:
    """What one row covers."""

    def __init__(self) -> None:
        self.opened_at = time.monotonic()
        self.rollouts = 0
        self.steps = 0
        self.episode_step_sum = 0
        self.returns: list[float] = []
        self.length_sum = 0
        self.lag_sum = 0.0
        self.max_lag = 0
        self.values: defaultdict[str, list[float]] = defaultdict(list)


class Metrics:
    def __init__(self) -> None:
        self.steps = self.rollouts = self.episodes = 0
        self.updates = self.skipped_updates = self.dropped_columns = 0
        self._recent_returns: deque[float] = deque(maxlen=100)
        self._queued_columns = 0
        self._window = _Window()
        self._reserved = {"_tick", "_time", *self._row()} - set(_LOSS_COLUMNS)

    @property
    def has_news(self) -> bool:
        return bool(self._window.rollouts or self._window.values)

    @property
    def seconds_since_row(self) -> float:
        return time.monotonic() - self._window.opened_at

    def add_rollout(self, summary: RolloutSummary) -> None:
        window, returns = self._window, summary.episode_returns
        window.rollouts += 1
        window.steps += summary.valid_steps
        window.episode_step_sum += summary.episode_step_sum
        window.returns += returns
        window.length_sum += summary.episode_length_sum
        window.lag_sum += self.rollouts - summary.mean_version
        window.max_lag = max(window.max_lag, self.rollouts - summary.oldest_version)
        self.rollouts += 1
        self.steps += summary.valid_steps
        self.episodes += len(returns)
        self.dropped_columns += summary.dropped_columns
        self._recent_returns += returns
        self._queued_columns = summary.queued_columns

    def add_values(self, values: Mapping[str, SupportsFloat]) -> None:
        if taken := self._reserved.intersection(values):
            raise UsageError(f"The log has its own column {min(taken)}. Name yours otherwise.")
        for name, value in values.items():
            self._window.values[name].append(float(value))

    def take_row(self) -> dict[str, Any]:
        row = self._row()
        self._window = _Window()
        return row

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return counters | {"recent_returns": list(self._recent_returns)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, saved[name])
        self._recent_returns.extend(saved["recent_returns"])

    def _row(self) -> dict[str, Any]:
        window = self._window
        means = {name: sum(values) / len(values) for name, values in window.values.items()}
        return {
            "step": self.steps,
            "episode_returns": tuple(window.returns),
            "mean_episode_return": _ratio(sum(window.returns), len(window.returns)),
            "mean_episode_step": _ratio(window.episode_step_sum, window.steps),
            **dict.fromkeys(_LOSS_COLUMNS),
            "learner_queue_size": self._queued_columns,
            "episodes": len(window.returns),
            "mean_episode_length": _ratio(window.length_sum, len(window.returns)),
            "mean_return_100": _ratio(sum(self._recent_returns), len(self._recent_returns)),
            "total_episodes": self.episodes,
            "updates": self.updates,
            "skipped_updates": self.skipped_updates,
            "steps_per_second": _ratio(window.steps, self.seconds_since_row),
            "mean_policy_lag": _ratio(window.lag_sum, window.rollouts),
            "max_policy_lag": window.max_lag,
            "dropped_columns": self.dropped_columns,
            **means,
        }


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan
