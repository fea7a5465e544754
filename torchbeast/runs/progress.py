"""What a run says while it trains: a bar on a terminal, plain lines elsewhere, and out.log."""

import contextlib
import logging
import math
import sys
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text

from torchbeast.fleet.events import LOG_FORMAT
from torchbeast.runs.metrics import ADVICE, Bottleneck
from torchbeast.runs.symptoms import Symptom
from torchbeast.settings.saved_values import HIDDEN

_LINE_SECONDS = 5.0
_BAR_SECONDS = 0.5
# A shorter one would turn up by chance.
_SHORTEST_SECRET = 4
_FORMAT = logging.Formatter(LOG_FORMAT)


class Progress:
    """Shows a run's messages and status, and copies them to out.log."""

    def __init__(
        self,
        messages: Path,
        step: int,
        total_steps: int,
        status_line: str,
        secrets: Sequence[str],
        is_silent: bool = False,
    ) -> None:
        """`secrets` are kept out of the messages, where an env's error may have put them."""
        self._secrets = [text for text in secrets if len(text) >= _SHORTEST_SECRET]
        # A logger of its own, so that two runs in one process keep their messages apart.
        self._logger = logging.Logger("torchbeast")
        self._total_steps, self._status_line = total_steps, status_line
        self._bar = _make_bar() if sys.stderr.isatty() and not is_silent else None
        handlers: list[logging.Handler] = [_MessageFile(messages, encoding="utf-8")]
        if self._bar:
            self._task = self._bar.add_task("", total=total_steps, completed=step)
            self._bar.start()
        elif not is_silent:
            handlers.append(logging.StreamHandler())
        for handler in handlers:
            handler.setFormatter(_FORMAT)
            self._logger.addHandler(handler)
        self._last_line = (time.monotonic(), step)
        self._bottleneck = Bottleneck(time.time())
        self._named: set[str] = set()

    def say(self, message: str, level: int = logging.INFO) -> None:
        self._logger.log(level, "%s", message := self._without_secrets(message), stacklevel=3)
        if self._bar:
            console = self._bar.console
            console.out(_wrap(message, console.width), highlight=False)

    def note(self, error: str) -> None:
        """Writes it to out.log alone."""
        logger = logging.Logger("torchbeast")
        logger.addHandler(self._logger.handlers[0])
        logger.error("%s", self._without_secrets(error))

    def _without_secrets(self, message: str) -> str:
        for secret in self._secrets:
            message = message.replace(secret, HIDDEN)
        return message

    def show(self, row: Mapping[str, Any], symptoms: Sequence[Symptom]) -> None:
        """A symptom gets one warning, and stays in the status for as long as it lasts."""
        step = row["step"]
        self._bottleneck.add(row)
        for symptom in symptoms:
            if symptom.name not in self._named:
                self._named.add(symptom.name)
                self.say(f"Step {step}: {symptom}.", logging.WARNING)
        trouble = f"Symptoms: {'; '.join(map(str, symptoms))}." * bool(symptoms)
        if self._bar:
            advice = ADVICE[self._bottleneck.stage]
            status = f"{self._status(row)}.\nFor speed, {advice}.\n{trouble}".strip()
            self._bar.update(self._task, completed=step, description=status)
        then, step_then = self._last_line
        if (seconds := time.monotonic() - then) >= _LINE_SECONDS:
            self._logger.info("%s", self._line(row, (step - step_then) / seconds, trouble))
            self._last_line = (time.monotonic(), step)

    def _line(self, row: Mapping[str, Any], rate: float, trouble: str) -> str:
        start = f"{row['step']} @ {rate:.1f} SPS."
        if self._status_line == "short":
            done = min(1, row["step"] / self._total_steps)
            advice = ADVICE[self._bottleneck.stage]
            return (
                f"Step {start} {done:.0%} done. {self._status(row)} ({advice}). {trouble}".strip()
            )
        numbers = {name: value for name, value in row.items() if isinstance(value, float)}
        stats = ", ".join(f"{k} = {v:.5g}" for k, v in numbers.items() if not k.startswith("_"))
        if self._status_line == "monobeast":
            return f"Steps {start} Loss {numbers.get('total_loss', math.nan):f}. Stats: ({stats})"
        # Nothing queues for inference: each batch takes every group that is ready.
        queues = f"Inference batcher size: 0. Learner queue size: {row['learner_queue_size']}."
        return f"Step {start} {queues} Other stats: ({stats})"

    def _status(self, row: Mapping[str, Any]) -> str:
        score = row["mean_return_100"]
        return (
            ("No episode has ended." if math.isnan(score) else f"Return {score:.1f}.")
            + f" Episodes lost: {row['lost_episodes']}." * bool(row["lost_episodes"])
            + f" Policy lag {row['mean_policy_lag']:.1f}. Servers up: {row['servers_up']}."
            + f" Bottleneck: {self._bottleneck.stage}"
        )

    def end_bar(self) -> None:
        if self._bar:
            self._bar.stop()

    def close(self) -> None:
        self.end_bar()
        for handler in self._logger.handlers:
            handler.close()


def _wrap(message: str, width: int) -> str:
    """Between words only, so that a path or a flag can still be copied."""
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, message.splitlines()))


class _MessageFile(logging.FileHandler):
    """On a full disk it says nothing: the terminal has the same messages."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class _RateColumn(progress.ProgressColumn):
    def render(self, task: progress.Task) -> str:
        return f"{task.finished_speed or task.speed or 0:,.0f} steps/s"


class _BarWithStatus(progress.Progress):
    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(task.description) for task in self.tasks if task.description)


def _make_bar() -> progress.Progress:
    return _BarWithStatus(
        progress.BarColumn(bar_width=None),
        progress.TaskProgressColumn(),
        "{task.completed:,.0f} steps",
        _RateColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=1 / _BAR_SECONDS,
        # What the user prints to a redirected stdout must still go there.
        redirect_stdout=sys.stdout.isatty(),
    )
