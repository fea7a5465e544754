"""All that rank 0 writes while a run lasts: its log, metadata, checkpoints and messages."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchbeast.config import Config
from torchbeast.runs.archive import Archive
from torchbeast.runs.checkpoints import save_checkpoint
from torchbeast.runs.directory import CHECKPOINT, MESSAGES, METADATA, RunDirectory
from torchbeast.runs.files import remove_partial_files
from torchbeast.runs.log_files import LogFiles
from torchbeast.runs.metadata import now, starting_metadata, write_metadata
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.progress import Progress
from torchbeast.runs.symptoms import Symptom
from torchbeast.runs.tensorboard_events import TensorBoard
from torchbeast.runs.trackers import Feed
from torchbeast.runs.wandb_run import WeightsAndBiases


class Record:
    def __init__(
        self, directory: RunDirectory, config: Config, step: int, earlier_metadata: dict[str, Any]
    ) -> None:
        self._path, self._lease = directory.path, directory.lease
        self._config = config
        self._metadata = starting_metadata(config, earlier_metadata)
        self._lease.check()
        self._archive = Archive(self._path, config.keep_checkpoints)
        remove_partial_files(self._path)
        write_metadata(self._path / METADATA, self._metadata)
        directory.mark_as_latest()
        self._log = LogFiles(self._path, step)
        self.progress = Progress(
            self._path / MESSAGES, step, config.total_steps, config.status_line
        )
        with self._warning_of_failure():
            if words := self._archive.set_aside_stale(self._metadata["args"]):
                self.progress.say(words)
        self._feeds = []
        if not config.disable_tensorboard:
            events = functools.partial(TensorBoard, self._path, self._metadata["args"], step)
            self._feeds.append(Feed("TensorBoard", events, self.progress.say))
        if config.wandb_project:
            run = functools.partial(WeightsAndBiases, self._path, self._metadata)
            self._feeds.append(Feed("Weights & Biases", run, self.progress.say))

    def write_row(self, values: Mapping[str, Any], symptoms: Sequence[Symptom]) -> dict[str, Any]:
        """Returns the row as it was written."""
        self._lease.check()
        was_behind = self._log.error is not None
        row = self._log.write(values)
        if (error := self._log.error) and not was_behind:
            words = f"Cannot write {error.filename}: {error.strerror}."
            self.progress.say(f"{words} Rows wait until there is room.", logging.WARNING)
        self.progress.show(row, symptoms)
        for feed in self._feeds:
            feed.add(row)
        return row

    def save(self, contents: Mapping[str, Any]) -> None:
        """Raises SaveError if model.tar cannot be written."""
        self._lease.check()
        save_checkpoint(self._path / CHECKPOINT, contents)
        with self._warning_of_failure():
            # A resume needs them for its first reset, before it can read the checkpoint.
            if contents["env_options"] != self._metadata.get("env_options"):
                self._metadata["env_options"] = contents["env_options"]
                write_metadata(self._path / METADATA, self._metadata)
            self._archive.keep_latest(contents["counters"]["steps"])

    def save_if_best(self, column: str, contents: Mapping[str, Any]) -> None:
        """The score is that column of the last row."""
        self._lease.check()
        if (score := contents["stats"].get(column)) is not None:
            with self._warning_of_failure():
                self._archive.keep_if_best(column, score, contents)

    def close(
        self,
        metrics: Metrics,
        last_row: Mapping[str, Any],
        is_saved: bool,
        is_successful: bool,
        owes_evaluation: bool,
    ) -> None:
        is_successful &= is_saved or self._config.disable_checkpoint or metrics.rollouts == 0
        with contextlib.ExitStack() as ends:
            ends.callback(self.progress.close)
            for feed in self._feeds:
                ends.callback(feed.close, is_successful)
            self.progress.end_bar()
            self._lease.check()
            ending = {"date_end": now(), "successful": is_successful}
            with self._warning_of_failure():
                write_metadata(self._path / METADATA, self._metadata | ending)
            if self._log.error:
                self.progress.say("The last rows of the log were never written.", logging.WARNING)
            self.progress.say(self._last_words(metrics, last_row, is_saved, owes_evaluation))

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.progress.say(str(error), logging.WARNING)

    def _last_words(
        self, metrics: Metrics, last_row: Mapping[str, Any], is_saved: bool, owes_evaluation: bool
    ) -> str:
        is_finished = metrics.steps >= self._config.total_steps
        words = f"Learning {'finished' if is_finished else 'stopped'} after {metrics.steps} steps."
        if metrics.episodes:
            count, score = min(metrics.episodes, 100), last_row["mean_return_100"]
            words += f" Mean return of the last {count} episodes: {score:.1f}."
        if is_saved:
            words += f" Saved {self._path / CHECKPOINT}."
        if owes_evaluation:
            words += " The final evaluation is still owed."
        if (owes_evaluation or not is_finished) and (self._path / CHECKPOINT).exists():
            words += f" Resume with --xpid {self._config.xpid}"
        return words
