"""Which stage holds a run back, from where the learner and the acting thread spend their time."""

import math
from collections.abc import Mapping
from typing import Any

LEARNING_COLUMN, INFERENCE_COLUMN = "busy/learning", "busy/inference"
# The weight of a row halves in this many seconds. Stages take turns in bursts.
_HALF_LIFE_SECONDS = 5.0

ADVICE = {
    "envs": "raise --num_servers or --groups_per_server, or add --env_servers",
    "inference": "raise --num_actors, or with a GPU try --acting_device",
    "learning": "try --num_learners or --torch_threads, if a core is idle",
}


class Bottleneck:
    def __init__(self, now: float) -> None:
        self._time = now
        self._seconds = self._learning = self._inference = 0.0

    def add(self, row: Mapping[str, Any]) -> None:
        seconds, self._time = max(0.0, row["_time"] - self._time), row["_time"]
        if math.isfinite(row[LEARNING_COLUMN]):
            kept = 0.5 ** (seconds / _HALF_LIFE_SECONDS)
            self._seconds = kept * self._seconds + seconds
            self._learning = kept * self._learning + seconds * row[LEARNING_COLUMN]
            self._inference = kept * self._inference + seconds * row[INFERENCE_COLUMN]

    @property
    def stage(self) -> str:
        """The busiest. When neither of the other two works, both are waiting for the envs."""
        busy = {"learning": self._learning, "inference": self._inference}
        busy["envs"] = self._seconds - max(busy.values())
        return max(busy, key=busy.__getitem__)
