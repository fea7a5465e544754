"""TensorBoard's event files. Its own writers would import TensorFlow where that is installed."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbeast.runs.trackers import Histogram, Values

FOLDER = "tensorboard"


class TensorBoard:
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
