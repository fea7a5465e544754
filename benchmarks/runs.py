"""Our side of each measurement: real runs, through the public API or the command."""

import csv
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import torchbeast
from benchmarks.workloads import Workload

SOLVED_RETURN = 475
_SOLVE_DEADLINE_SECONDS = 600


class Rate(NamedTuple):
    steps_per_second: float
    policy_lag: float


def measure_rate(workload: Workload, seconds: float, deterministic: bool = False) -> Rate:
    """Valid steps that were trained on, from the end of a warm-up."""
    # Envs finish their columns in bursts, so the clock starts and stops on whole cycles of them.
    cycle = math.ceil(workload.num_actors / workload.batch_size)
    warm_up = 3 * cycle
    with tempfile.TemporaryDirectory() as savedir:
        config = torchbeast.Config(
            **workload.settings, savedir=savedir, total_steps=10**12, deterministic=deterministic
        )
        with torchbeast.Learner(config=config) as learner:
            steps, lags, start = 0, [], math.inf
            for index, rollout in enumerate(learner.rollouts(), 1):
                learner.update(rollout)
                if index == warm_up:
                    start = time.monotonic()
                elif index > warm_up:
                    steps += int(rollout.valid.numpy().sum())
                    lags.append(index - 1 - rollout.policy_version.numpy().mean())
                if index % cycle == 0 and (spent := time.monotonic() - start) >= seconds:
                    return Rate(steps / spent, statistics.fmean(lags))
    raise KeyboardInterrupt


class Solve(NamedTuple):
    seconds_to_solve: float  # Infinite if it never did.
    seconds_to_exit: float
    final_return: float


def measure_solve(seed: int) -> Solve:
    """Runs `polybeast --env CartPole-v1`, and times it from launch."""
    with tempfile.TemporaryDirectory() as savedir:
        command = [sys.executable, "-m", "torchbeast.polybeast", "--env", "CartPole-v1"]
        start = time.time()
        subprocess.run(
            [*command, "--seed", str(seed), "--savedir", savedir],
            check=True,
            timeout=_SOLVE_DEADLINE_SECONDS,
        )
        seconds = time.time() - start
        with Path(savedir, "latest", "logs.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
    solved = (
        float(row["_time"]) - start
        for row in rows
        if int(row["total_episodes"]) >= 100 and float(row["mean_return_100"]) >= SOLVED_RETURN
    )
    return Solve(next(solved, math.inf), seconds, float(rows[-1]["mean_return_100"]))


class Soak(NamedTuple):
    losses: list[float]
    megabytes: list[float]  # After each update: the PSS of the learner and its servers.


def measure_soak(env: str, steps: int) -> Soak:
    soak = Soak([], [])
    with tempfile.TemporaryDirectory() as savedir:
        config = torchbeast.Config(savedir=savedir, total_steps=steps)
        with torchbeast.Learner(env, config=config) as learner:
            processes = [psutil.Process(), *psutil.Process().children()]
            for rollout in learner.rollouts():
                soak.losses.append(learner.update(rollout)["total_loss"])
                soak.megabytes.append(sum(p.memory_full_info().pss for p in processes) / 1e6)
    return soak
