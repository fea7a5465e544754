"""`torchbeast compare`: a table over seeds, as in Agarwal et al. 2021 (arXiv:2108.13264)."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbeast.settings.commands import CompareCommand
from torchbeast.trained.curves import group_runs
from torchbeast.trained.logs import Rows, read_each, read_rows
from torchbeast.trained.outputs import require

_RESAMPLES = 10_000


def compare_runs(runs: Sequence[str], command: CompareCommand) -> list[dict[str, Any]]:
    """One dict of JSON data for each group of runs that differ only in seed."""
    require("scipy", "A comparison")
    rows = read_each(
        runs,
        command.savedir,
        functools.partial(read_rows, column=command.column, needs_time=command.score is not None),
    )
    return [
        {"label": label, "runs": [str(log.parent) for log in logs], "column": command.column}
        | _final_scores([rows[log] for log in logs])
        | _time_to(command.score, command.column, [rows[log] for log in logs])
        for label, logs in group_runs(list(rows))
    ]


def as_table(groups: Sequence[dict[str, Any]], command: CompareCommand) -> str:
    """Aligned text. The label comes last, because it may be long."""
    titles = ["runs", "step", f"IQM of {command.column}", "95% interval"]
    if command.score is not None:
        titles += [f"reached {command.score:g}", "median steps", "median seconds"]
    lines = [titles, *(_cells(group)[: len(titles)] for group in groups)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    labels = ["settings", *(group["label"] for group in groups)]
    return "\n".join(
        "  ".join([*map(str.rjust, cells, widths), label])
        for cells, label in zip(lines, labels, strict=True)
    )


def _cells(group: dict[str, Any]) -> list[str]:
    steps, seconds = group.get("steps_to_score"), group.get("seconds_to_score")
    return [
        str(len(group["runs"])),
        f"{group['step']:,}",
        f"{group['iqm']:.5g}",
        "{:.5g} to {:.5g}".format(*group["ci95"]) if group["ci95"] else "-",
        f"{group.get('reached')} of {len(group['runs'])}",
        "-" if steps is None else f"{steps:,.0f}",
        "-" if seconds is None else f"{seconds:,.1f}",
    ]


def _final_scores(runs: Sequence[Rows]) -> dict[str, Any]:
    """At the last step that all have reached, so that none has had longer to learn."""
    from scipy import stats  # An extra.

    step = min(run.step[-1] for run in runs)
    # Seeds end a few steps apart, and the row that ends a run must count for it.
    scores = np.array([run.value[np.searchsorted(run.step, step)] for run in runs])
    iqm = functools.partial(stats.trim_mean, proportiontocut=0.25)
    interval = None
    if len(scores) > 1:
        # BCa has no answer when all scores are equal, as they are on a solved task.
        options = {"method": "percentile", "vectorized": True, "n_resamples": _RESAMPLES}
        found = stats.bootstrap([np.sort(scores)], iqm, rng=0, **options)
        interval = list(map(float, found.confidence_interval))
    return {
        "step": int(step),
        "scores": scores.tolist(),
        "iqm": float(iqm(scores)),
        "ci95": interval,
    }


def _time_to(score: float | None, column: str, runs: Sequence[Rows]) -> dict[str, Any]:
    """Medians, in which a run that never got there counts as the slowest."""
    if score is None:
        return {}
    steps, seconds = zip(*(first_reaching(score, column, run) for run in runs), strict=True)
    return {
        "score": score,
        "reached": sum(map(math.isfinite, steps)),
        "steps_to_score": _finite_median(steps),
        "seconds_to_score": _finite_median(seconds),
    }


def first_reaching(score: float, column: str, run: Rows) -> tuple[float, float]:
    """The step and the seconds of training, or infinity."""
    counts: Any = run.value >= score
    # Before then it is a mean of fewer, and one lucky episode would do.
    if column == "mean_return_100":
        counts &= ~(run.total_episodes < min(100, run.total_episodes[-1]))
    at = counts.argmax()
    return (run.step[at], run.seconds[at]) if counts.any() else (math.inf, math.inf)


def _finite_median(values: Sequence[float]) -> float | None:
    return median if math.isfinite(median := float(np.median(values))) else None
