"""All that rank 0 writes while a run lasts: its log, metadata, checkpoint and messages."""

import logging
from collections.abc import Mapping
from typing import Any

from torchbeast.config import Config
from torchbeast.runs.checkpoints import save_checkpoint
from torchbeast.runs.directory import CHECKPOINT, MESSAGES, METADATA, RunDirectory
from torchbeast.runs.files import remove_partial_files
from torchbeast.runs.log_files import LogFiles
from torchbeast.runs.metadata import now, starting_metadata, write_metadata
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.progress import Progress


class Record:
    def __init__(
        self, directory: RunDirectory, config: Config, step: int, earlier_metadata: dict[str, Any]
    ) -> None:
        self._path = directory.path
        self._config = config
        self._metadata = starting_metadata(config, earlier_metadata)
        remove_partial_files(self._path)
        write_metadata(self._path / METADATA, self._metadata)
        directory.mark_as_latest()
        self._log = LogFiles(self._path, step)
        self.progress = Progress(self._path / MESSAGES, step, config.total_steps)

    def write_row(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row as it was written."""
        was_behind = self._log.error is not None
        row = self._log.write(values)
        if (error := self._log.error) and not was_behind:
            words = (
                f"Cannot write {error.filename}: {error.strerror}. Rows wait until there is room."
            )
            self.progress.say(words, logging.WARNING)
        self.progress.show(row)
        return row

    def save(
        self, learned: Mapping[str, Any], last_row: Mapping[str, Any], counters: Mapping[str, Any]
    ) -> None:
        flags = self._config.model_dump(mode="json")
        contents = {**learned, "flags": flags, "stats": last_row, "counters": counters}
        save_checkpoint(self._path / CHECKPOINT, contents)

    def close(
        self, metrics: Metrics, last_row: Mapping[str, Any], is_saved: bool, is_successful: bool
    ) -> None:
        try:
            self.progress.end_bar()
            is_successful &= is_saved or self._config.disable_checkpoint or metrics.rollouts == 0
            ending = {"date_end": now(), "successful": is_successful}
            write_metadata(self._path / METADATA, self._metadata | ending)
            self.progress.say(self._last_words(metrics, last_row, is_saved))
        finally:
            self.progress.close()

    def _last_words(self, metrics: Metrics, last_row: Mapping[str, Any], is_saved: bool) -> str:
        is_finished = metrics.steps >= self._config.total_steps
        words = f"Learning {'finished' if is_finished else 'stopped'} after {metrics.steps} steps."
        if metrics.episodes:
            count, score = min(metrics.episodes, 100), last_row["mean_return_100"]
            words += f" Mean return of the last {count} episodes: {score:.1f}."
        if is_saved:
            words += f" Saved {self._path / CHECKPOINT}."
        if not is_finished and (self._path / CHECKPOINT).exists():
            words += f" Resume with --xpid {self._config.xpid}"
        return words
