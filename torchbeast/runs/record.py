"""All that is written while a run lasts: its log, metadata, checkpoints and messages."""

import contextlib
import functools
import logging
import shlex
import traceback
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from numpy.typing import NDArray

from torchbeast.errors import CollectiveError, EnvError, SaveError, UsageError
from torchbeast.files import remove_partial_files
from torchbeast.fleet.events import last_line
from torchbeast.runs.checkpoints import Archive, save_checkpoint
from torchbeast.runs.directory import CHECKPOINT, DIVERGED, MESSAGES, METADATA, RunDirectory, expand
from torchbeast.runs.log_files import LogFiles
from torchbeast.runs.metadata import now, starting_metadata, write_metadata
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.progress import Progress
from torchbeast.runs.symptoms import Symptom
from torchbeast.runs.trackers import Feed, TensorBoard, WeightsAndBiases
from torchbeast.settings.changes import Changes
from torchbeast.settings.config import Config
from torchbeast.settings.presets import MAY_HAVE_SECRETS
from torchbeast.settings.saved_values import secrets_in


class Ending(NamedTuple):
    """How a run ended, for its metadata and its last message."""

    is_saved: bool
    is_successful: bool
    owes_evaluation: bool
    has_diverged: bool


class Record:
    """Writes a run directory."""

    def __init__(
        self,
        directory: RunDirectory,
        config: Config,
        step: int,
        earlier_metadata: dict[str, Any],
        changes: Changes,
        date: str,
        is_copy: bool,
    ) -> None:
        """`date` is that of this start. One that `is_copy` says nothing outside its directory."""
        self._path, self._lease = directory.path, directory.lease
        self._config = config
        self._metadata = starting_metadata(config, earlier_metadata, step, changes, date)
        # What stays true if this start never saves.
        self._of_checkpoint = earlier_metadata if step else None
        self._lease.check()
        self._archive = Archive(self._path, config.keep_checkpoints)
        remove_partial_files(self._path)
        self._log = LogFiles(self._path, step)
        write_metadata(self._path / METADATA, self._metadata)
        directory.mark_as_latest()
        secrets = [text for name in MAY_HAVE_SECRETS for text in secrets_in(getattr(config, name))]
        self.progress = Progress(
            self._path / MESSAGES, step, config.total_steps, config.status_line, secrets, is_copy
        )
        with self._warning_of_failure():
            if words := self._archive.set_aside_stale(self._metadata["args"]):
                self.progress.say(words)
        self._feeds = []
        if not config.disable_tensorboard:
            events = functools.partial(TensorBoard, self._path, self._metadata["args"], step)
            self._feeds.append(Feed("TensorBoard", events, self.progress.say))
        if config.wandb_project and not is_copy:
            run = functools.partial(WeightsAndBiases, self._path, self._metadata)
            self._feeds.append(Feed("Weights & Biases", run, self.progress.say))

    def write_row(self, values: Mapping[str, Any], symptoms: Sequence[Symptom]) -> dict[str, Any]:
        """Returns the row as it was written."""
        self._lease.check()
        was_behind = self._log.error is not None
        row = self._log.write(values)
        if (error := self._log.error) and not was_behind:
            self.progress.say(f"{error} Rows wait until then.", logging.WARNING)
        self.progress.show(row, symptoms)
        for feed in self._feeds:
            feed.add(row)
        return row

    def save(self, contents: Mapping[str, Any]) -> None:
        """Raises SaveError if model.tar cannot be written."""
        self._lease.check()
        save_checkpoint(self._path / CHECKPOINT, contents)
        self._of_checkpoint = None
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

    def save_diverged(self, contents: Mapping[str, Any]) -> None:
        """For a look at what went wrong. No resume reads it."""
        self._lease.check()
        with self._warning_of_failure():
            save_checkpoint(self._path / DIVERGED, contents)

    def note_error(self, error: Exception) -> None:
        """In out.log alone, since whoever catches the error shows it."""
        is_ours = isinstance(error, UsageError | EnvError | CollectiveError | SaveError)
        lines = (traceback.format_exception_only if is_ours else traceback.format_exception)(error)
        self.progress.note(f"The run ends with an error.\n{''.join(lines).rstrip()}")

    def add_histogram(self, name: str, step: int, values: NDArray[Any]) -> None:
        for feed in self._feeds:
            feed.add_histogram(name, step, values)

    def close(self, metrics: Metrics, ending: Ending) -> None:
        is_kept = ending.is_saved or self._config.disable_checkpoint
        is_successful = ending.is_successful and is_kept and not self._log.error
        with contextlib.ExitStack() as ends:
            ends.callback(self.progress.close)
            for feed in self._feeds:
                ends.callback(feed.close, is_successful)
            self.progress.end_bar()
            self._lease.check()
            self._metadata |= {"date_end": now(), "successful": is_successful}
            # Or a resume would inherit the settings that broke it.
            if ending.has_diverged and (earlier := self._of_checkpoint):
                self._metadata |= {"args": earlier["args"], "changes": earlier.get("changes", [])}
            with self._warning_of_failure():
                write_metadata(self._path / METADATA, self._metadata)
            if self._log.error:
                self.progress.say("The last rows of the log were never written.", logging.WARNING)
            self.progress.say(self._last_words(metrics, ending))

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.progress.say(str(error), logging.WARNING)

    def _last_words(self, metrics: Metrics, ending: Ending) -> str:
        is_finished = metrics.steps >= self._config.total_steps and not ending.has_diverged
        words = f"Learning {'finished' if is_finished else 'stopped'} after {metrics.steps} steps."
        if returns := metrics.recent_returns:
            words += f" Mean return of the last {len(returns)} episodes: {fmean(returns):.1f}."
        if metrics.lost_episodes:
            words += f" It leaves out {metrics.lost_episodes} episodes that were lost"
            words += (
                f", the last to {last_line(metrics.last_fault)}." if metrics.last_fault else "."
            )
        if ending.is_saved:
            words += f" Saved {self._path / CHECKPOINT}."
        if ending.has_diverged:
            words += f" The agent diverged, so its weights did not replace {CHECKPOINT}."
        if ending.owes_evaluation:
            words += " The final evaluation is still owed."
        if (ending.owes_evaluation or not is_finished) and (self._path / CHECKPOINT).exists():
            flags = ["--xpid", str(self._config.xpid)]
            if expand(self._config.savedir) != expand(Config().savedir):
                flags += ["--savedir", str(expand(self._config.savedir))]
            words += f" Resume with {shlex.join(flags)}"
        return words
