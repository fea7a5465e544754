"""Feeds the log to TensorBoard and Weights & Biases. One that fails or hangs stops only itself."""

import collections
import hashlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# The log has up to ten rows a second, which over days is more than either can show.
SEND_SECONDS = 2.0
CLOSE_SECONDS = 30.0
_MAX_WAITING_STEPS = 10_000

_BINS = 64

FOLDER = "tensorboard"


class Histogram(NamedTuple):
    """The values of an array that a loop has logged."""

    counts: list[int]
    edges: list[float]  # One more.


Values = dict[str, float | Histogram]


class Tracker(Protocol):
    """Somewhere that the log's rows also go."""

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


class TensorBoard:
    """Its event files. Its own writers would import TensorFlow where that is installed."""

    def __init__(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        # Imported here, on the tracker's thread, where a failure cannot stop the run.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = Event
        (folder := run_dir / FOLDER).mkdir(exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._writer = RecordWriter((folder / name).open("wb"))
        self._add(file_version="brain.Event:2")
        # This hides what a killed run logged after its checkpoint.
        self._add(step=step + 1, session_log={"status": "START"})
        text = json.dumps(settings, indent=2, sort_keys=True).replace("\n", "\n    ")
        self._add(step=step + 1, summary=text_pb("settings", f"    {text}"))
        simple = (bool, int, float, str)
        flat = {k: v if isinstance(v, simple) else json.dumps(v) for k, v in settings.items()}
        self._add(step=step + 1, summary=hparams_pb(flat))

    def write(self, step: int, values: Values) -> None:
        parts = [{"tag": name, **_as_fields(value)} for name, value in values.items()]
        self._add(step=step, summary={"value": parts})

    def close(self, is_successful: bool) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


def _as_fields(value: float | Histogram) -> dict[str, Any]:
    if not isinstance(value, Histogram):
        return {"simple_value": value}
    counts, edges = value
    # A bucket is known by its right edge, so an empty one gives the first its left.
    extent = {"min": edges[0], "max": edges[-1], "num": sum(counts)}
    return {"histo": extent | {"bucket_limit": edges, "bucket": [0, *counts]}}


class WeightsAndBiases:
    """Its own variables, such as WANDB_MODE and WANDB_ENTITY, apply."""

    def __init__(self, run_dir: Path, metadata: Mapping[str, Any]) -> None:
        import wandb

        settings = metadata["args"]
        # The same for a resume, and another for a new run under an old name.
        identity = f"{metadata['xpid']} {metadata['date_start']}"
        self._run = wandb.init(
            project=settings["wandb_project"],
            name=metadata["xpid"],
            id=hashlib.sha256(identity.encode()).hexdigest()[:16],
            resume="allow",
            reinit="create_new",
            dir=run_dir,
            config=settings,
            allow_val_change=True,
            # Its own metadata has the command line, with any secret.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
        )
        # Its own step may not go back, as ours does on a resume after a kill.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: Values) -> None:
        self._run.log({"step": step, **{name: _as_logged(it) for name, it in values.items()}})

    def close(self, is_successful: bool) -> None:
        self._run.finish(exit_code=int(not is_successful))


def _as_logged(value: Any) -> Any:
    import wandb

    return wandb.Histogram(np_histogram=value) if isinstance(value, tuple) else value
