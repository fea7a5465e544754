"""Keeps a run's directory up to date: its log, its metadata and its checkpoint."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.learning.update import Updater
from torchbeast.runs.checkpoints import load_checkpoint, save_checkpoint
from torchbeast.runs.directory import CHECKPOINT, MESSAGES, METADATA, RunDirectory
from torchbeast.runs.log_files import LogFiles
from torchbeast.runs.metadata import now, starting_metadata, write_metadata
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.progress import Progress

ROW_SECONDS = 0.1
CHECKPOINT_SECONDS = 600.0


class Run:
    """Restores `updater` and `metrics` from the directory's checkpoint, if it has one."""

    def __init__(
        self,
        directory: RunDirectory,
        config: Config,
        updater: Updater,
        metrics: Metrics,
        earlier_metadata: dict[str, Any],
    ) -> None:
        self._path = directory.path
        self._config = config
        self._updater = updater
        self._metrics = metrics
        self.last_row: dict[str, Any] = {}
        # Before anything is written, so that a refused resume changes nothing.
        if (self._path / CHECKPOINT).exists():
            self._restore()
        self._saved_at = time.monotonic()
        self._metadata = starting_metadata(config, earlier_metadata)
        write_metadata(self._path / METADATA, self._metadata)
        directory.mark_as_latest()
        self._log = LogFiles(self._path, metrics.steps)
        self.progress = Progress(self._path / MESSAGES, metrics.steps, config.total_steps)

    def count_update(self, values: Mapping[str, float]) -> None:
        self._metrics.add_values(values)
        if math.isfinite(values["grad_norm"]):
            self._metrics.updates += 1
            return
        if self._metrics.skipped_updates == 0:
            self.progress.say(
                "A gradient was NaN or infinite, so its update was skipped. "
                "The log's skipped_updates counts them.",
                logging.WARNING,
            )
        self._metrics.skipped_updates += 1

    def keep_up(self) -> None:
        """Writes the row and the checkpoint that are due."""
        if self._metrics.seconds_since_row >= ROW_SECONDS:
            self._write_row()
            if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
                self._save()

    def close(self, failed: bool) -> None:
        try:
            time.sleep(max(0.0, ROW_SECONDS - self._metrics.seconds_since_row))
            self._write_row()
            self.progress.end_bar()
            is_saved = self._save()
            ending = {"date_end": now(), "successful": not failed}
            write_metadata(self._path / METADATA, self._metadata | ending)
            self.progress.say(self._last_words(is_saved))
        finally:
            self.progress.close()

    def _write_row(self) -> None:
        if self._metrics.has_news:
            self.last_row = self._log.write(self._metrics.take_row())
            self.progress.show(self.last_row)

    def _save(self) -> bool:
        # A run that failed before its first rollout must not bind its name to its settings.
        if self._config.disable_checkpoint or self._metrics.rollouts == 0:
            return False
        contents = {
            **self._updater.state_dict(),
            "flags": self._config.model_dump(mode="json"),
            "stats": self.last_row,
            "counters": self._metrics.state_dict(),
        }
        save_checkpoint(self._path / CHECKPOINT, contents)
        self._saved_at = time.monotonic()
        return True

    def _restore(self) -> None:
        saved = load_checkpoint(self._path / CHECKPOINT)
        self._metrics.load_state_dict(saved["counters"])
        self.last_row = saved["stats"]
        try:
            self._updater.load_state_dict(saved)
        except RuntimeError as error:
            raise UsageError(
                f"{self._path / CHECKPOINT} does not fit this agent. Use the run's own --env, "
                f"--agent and --agent_kwargs, or another --xpid. {' '.join(str(error).split())}"
            ) from None

    def _last_words(self, is_saved: bool) -> str:
        metrics = self._metrics
        is_finished = metrics.steps >= self._config.total_steps
        words = f"Learning {'finished' if is_finished else 'stopped'} after {metrics.steps} steps."
        if metrics.episodes:
            count, score = min(metrics.episodes, 100), self.last_row["mean_return_100"]
            words += f" Mean return of the last {count} episodes: {score:.1f}."
        if is_saved:
            words += f" Saved {self._path / CHECKPOINT}."
        if is_saved and not is_finished:
            words += f" Resume with --xpid {self._config.xpid}"
        return words
