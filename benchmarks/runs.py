"""Launches one run of one side, and collects its figures."""

import csv
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.meter import WARM_UP_SECONDS
from benchmarks.processes import launch
from benchmarks.workloads import SOLVE_ENV, SOLVED_EPISODES, SOLVED_RETURN

START_DEADLINE_SECONDS = 180.0
SOLVE_DEADLINE_SECONDS = 90.0
_EXIT_DEADLINE_SECONDS = 600.0


class Rate(NamedTuple):
    steps_per_second: float
    policy_lag: float  # NaN for a peer.
    envs: int
    servers: int
    parameters: int
    seconds_to_first_update: float
    megabytes: float
    cpu_shares: Sequence[float] = ()  # Of ours, in the order of `CpuSeconds`.


def measure_rate(
    settings: Mapping[str, Any],
    seconds: float,
    *,
    learns: bool = True,
    over_tcp: bool = False,
    warm_up: float = WARM_UP_SECONDS,
    deadline: float | None = None,
    environ: Mapping[str, str] = {},
) -> Rate:
    """Ours, with these fields of `Config`."""
    job = {"settings": settings, "seconds": seconds, "warm_up": warm_up, "learns": learns}
    command = [sys.executable, "-m", "benchmarks.ours", json.dumps(job | {"over_tcp": over_tcp})]
    return rate_of(command, deadline or seconds + START_DEADLINE_SECONDS, environ)


def rate_of(command: Sequence[str], deadline: float, environ: Mapping[str, str]) -> Rate:
    """`command` tells of its "first_update" and its "rate"."""
    with launch(command, environ) as run:
        rate = run.wait_for(lambda: run.told("rate"), deadline)
        if not (rate and (first := run.told("first_update"))):
            raise run.error(f"gave no rate within {deadline:.0f} s")
        del rate["time"]
        return Rate(
            **rate,
            parameters=first["parameters"],
            seconds_to_first_update=first["time"] - run.launched_at,
            megabytes=run.megabytes(),
        )


class Solve(NamedTuple):
    seconds_to_solve: float  # Infinite if it never did.
    seconds_to_exit: float
    final_return: float


def measure_solve(seed: int, stops_when_solved: bool = False) -> Solve:
    """Runs `polybeast --env CartPole-v1 --preset classic`, and times it from launch."""
    flags = ["--env", SOLVE_ENV, "--preset", "classic", "--seed", str(seed), "--savedir", "."]
    with launch([sys.executable, "-m", "torchbeast.polybeast", *flags]) as run:
        log = run.folder / "latest" / "logs.csv"
        if stops_when_solved:
            run.wait_for(lambda: time_of_score(log, SOLVED_RETURN), SOLVE_DEADLINE_SECONDS)
        else:
            run.wait_for(lambda: None, _EXIT_DEADLINE_SECONDS)
        if not (rows := _read_rows(log)):
            raise run.error("logged nothing")
        return Solve(
            (time_of_score(log, SOLVED_RETURN) or math.inf) - run.launched_at,
            time.time() - run.launched_at,
            float(rows[-1]["mean_return_100"]),
        )


def time_of_score(log: Path, score: float) -> float | None:
    times = (
        float(row["_time"])
        for row in _read_rows(log)
        if int(row["total_episodes"]) >= SOLVED_EPISODES and float(row["mean_return_100"]) >= score
    )
    return next(times, None)


def _read_rows(log: Path) -> list[dict[str, str]]:
    # What follows the last newline is a row that is still being written.
    return list(csv.DictReader(log.read_text().split("\n")[:-1])) if log.exists() else []
