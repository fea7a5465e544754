"""The checkpoints beside model.tar: the last few, and the best."""

import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbeast.runs.checkpoints import load_checkpoint, save_checkpoint
from torchbeast.runs.directory import BEST, CHECKPOINT, RECENT
from torchbeast.runs.files import remove_partial_files, replace_atomically
from torchbeast.saved_values import comparable

EARLIER = "earlier"


class Archive:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        remove_partial_files(folder / RECENT)
        # Read from the file itself: after a kill, it may be newer than model.tar.
        best = load_checkpoint(folder / BEST) if (folder / BEST).exists() else {}
        self._best: dict[str, float] = best.get("score", {})
        self._best_flags: dict[str, Any] = best.get("flags", {})

    def set_aside_stale(self, flags: Mapping[str, Any]) -> str | None:
        """Moves what a run with these settings must not take for its own. Returns words for it."""
        if not (self._folder / CHECKPOINT).exists():
            names, why = [BEST, RECENT], "this run starts anew"
        elif _scoring(self._best_flags) != _scoring(flags):
            names, why = [BEST], "this run is now scored in another way"
        else:
            return None
        self._best = {}
        if not (names := [name for name in names if (self._folder / name).exists()]):
            return None
        (aside := self._folder / EARLIER / f"{time.time():.3f}").mkdir(parents=True)
        for name in names:
            (self._folder / name).rename(aside / name)
        return f"Moved {' and '.join(names)} to {aside}, as {why}."

    def keep_latest(self, step: int) -> None:
        """A copy, so that writing over model.tar by hand cannot change it."""
        if not self._keep:
            return
        (recent := self._folder / RECENT).mkdir(exist_ok=True)
        path = recent / f"step-{step}.tar"
        with (self._folder / CHECKPOINT).open("rb") as latest, replace_atomically(path) as copy:
            shutil.copyfileobj(latest, copy)
        steps = (found.stem.removeprefix("step-") for found in recent.glob("step-*.tar"))
        # Later ones are of a history that a restored model.tar has left, and stay.
        earlier = sorted(int(text) for text in steps if text.isdecimal() and int(text) <= step)
        for old in earlier[: -self._keep]:
            (recent / f"step-{old}.tar").unlink(missing_ok=True)

    def keep_if_best(self, column: str, score: float, contents: Mapping[str, Any]) -> None:
        if score > self._best.get(column, -math.inf):
            save_checkpoint(self._folder / BEST, {**contents, "score": {column: score}})
            self._best = {column: score}


def _scoring(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that two scores must share to be compared."""
    evaluation = ["eval_env_options", "eval_greedy", "eval_max_episode_steps"]
    own = evaluation if flags.get("eval_interval") else ["env_options"]
    return {name: comparable(flags.get(name) or None) for name in ("env", "env_kwargs", *own)}
