"""Feeds the log to TensorBoard and Weights & Biases. One that fails or hangs stops only itself."""

import collections
import logging
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# The log has up to ten rows a second, which over days is more than either can show.
SEND_SECONDS = 2.0
CLOSE_SECONDS = 30.0
_MAX_WAITING_STEPS = 10_000

_BINS = 64


class Histogram(NamedTuple):
    counts: list[int]
    edges: list[float]  # One more.


Values = dict[str, float | Histogram]


class Tracker(Protocol):
    def write(self, step: int, values: Values) -> None: ...

    def close(self, is_successful: bool) -> None: ...


class Feed:
    """Builds, feeds and closes one tracker on a thread of its own."""

    def __init__(
        self, name: str, make: Callable[[], Tracker], say: Callable[[str, int], None]
    ) -> None:
        self._name, self._say = name, say
        self._lock = threading.Lock()  # Guards the next two.
        self._latest: dict[str, tuple[int, Any]] = {}  # The step and value of each column.
        self._waiting: collections.deque[dict[str, tuple[int, Any]]] = collections.deque(
            maxlen=_MAX_WAITING_STEPS
        )
        self._is_successful, self._is_closing = False, threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=[make], name=f"torchbeast {name}", daemon=True
        )
        self._thread.start()

    def add(self, row: Mapping[str, Any]) -> None:
        """Each column's last value in an interval is sent, and every row of an evaluation."""
        numbers = {
            name: (row["step"], value)
            for name, value in row.items()
            if isinstance(value, int | float) and math.isfinite(value) and not name.startswith("_")
        }
        with self._lock:
            self._latest |= numbers
            if "eval/mean_return" in row:
                self._waiting.append(self._latest)
                self._latest = {}

    def add_histogram(self, name: str, step: int, values: NDArray[Any]) -> None:
        """`values` must be the caller's own copy. Only the last of an interval is binned."""
        with self._lock:
            self._latest[f"{name}/histogram"] = step, values

    def close(self, is_successful: bool) -> None:
        self._is_successful = is_successful
        self._is_closing.set()
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._say(f"{self._name} did not finish within {CLOSE_SECONDS:g} s.", logging.WARNING)

    def _run(self, make: Callable[[], Tracker]) -> None:
        try:
            tracker, is_last = make(), False
            try:
                while not is_last:
                    is_last = self._is_closing.wait(SEND_SECONDS)
                    for step, values in self._take():
                        tracker.write(step, values)
            finally:
                tracker.close(self._is_successful)
        except Exception as error:
            words = f"{self._name} failed, and the run goes on without it: {error!r}"
            self._say(words, logging.WARNING)

    def _take(self) -> list[tuple[int, Values]]:
        with self._lock:
            parts, self._latest = [*self._waiting, self._latest], {}
            self._waiting.clear()
        by_step: dict[int, Values] = collections.defaultdict(dict)
        for part in parts:
            for name, (step, value) in part.items():
                if name != "step":
                    by_step[step][name] = _binned(value) if np.ndim(value) else value
        return sorted(by_step.items())


def _binned(values: NDArray[Any]) -> Histogram:
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    # NumPy's own edges would refuse values that differ only by rounding.
    counts, edges = np.histogram(finite, np.linspace(low, high, _BINS + 1).clip(low, high))
    return Histogram(counts.tolist(), edges.tolist())
