"""The log's columns for each of several tasks."""

import math
import statistics
from collections import deque
from collections.abc import Collection, Mapping, Sequence


class TaskScores:
    def __init__(self, names: Sequence[str]) -> None:
        self._recent = {name: deque[float](maxlen=100) for name in names if len(names) > 1}

    def add(self, tasks: Sequence[int], returns: Sequence[float]) -> dict[str, float]:
        """Takes a row's episodes, and returns its columns. A run of one task has none."""
        ended: list[list[float]] = [[] for _ in self._recent]
        for task, value in zip(tasks, returns, strict=False):
            ended[task].append(value)
        columns: dict[str, float] = {}
        for (name, recent), own in zip(self._recent.items(), ended, strict=True):
            recent += own
            columns[f"episodes/{name}"] = len(own)
            columns[f"mean_episode_return/{name}"] = _mean(own)
            columns[f"mean_return_100/{name}"] = _mean(recent)
        return columns

    def state_dict(self) -> dict[str, list[float]]:
        return {name: list(recent) for name, recent in self._recent.items()}

    def load_state_dict(self, saved: Mapping[str, Sequence[float]]) -> None:
        for name, recent in self._recent.items():
            recent += saved.get(name, ())


def _mean(values: Collection[float]) -> float:
    return statistics.fmean(values) if values else math.nan
