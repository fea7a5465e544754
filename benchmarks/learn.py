"""Trains each env from its preset. Stop it at any time: it goes on where it was."""

import argparse
import csv
import json
import math
import os
import queue
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from benchmarks.learning_report import TASKS, Task, result_path, write_report

_CURVE_POINTS = 50
_DEADLINE_SECONDS = 6 * 3600


def main() -> None:
    parser = argparse.ArgumentParser("scripts/learn", description=__doc__)
    parser.add_argument("envs", nargs="*", help=f"of {', '.join(task.env for task in TASKS)} [all]")
    parser.add_argument("--docs", type=Path, default=Path("docs"), help="where results go [docs]")
    savedir = Path(tempfile.gettempdir(), f"torchbeast-learn-{os.getuid()}")
    parser.add_argument("--savedir", type=Path, default=savedir, help=f"of the runs [{savedir}]")
    flags = parser.parse_args()
    if unknown := set(flags.envs) - {task.env for task in TASKS}:
        parser.error(f"there is no task {min(unknown)}; see --help")

    missing = [
        (task, seed)
        for task in TASKS
        for seed in task.seeds
        if task.env in (flags.envs or [task.env])
        and not result_path(flags.docs, task, seed).exists()
    ]
    # One core a run, so that a result does not depend on the size of the machine.
    free_cores: queue.Queue[int] = queue.Queue(len(cores := os.sched_getaffinity(0)))
    for core in cores:
        free_cores.put(core)

    def run(task: Task, seed: int) -> dict[str, Any]:
        core = free_cores.get_nowait()
        try:
            return train(task, seed, flags.savedir, core)
        finally:
            free_cores.put(core)

    threads = ThreadPoolExecutor(len(cores))
    try:
        runs = {threads.submit(run, *job): job for job in missing}
        for done in as_completed(runs):
            (task, seed), result = runs[done], done.result()
            path = result_path(flags.docs, task, seed)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result) + "\n")
            print(f"{task.env}, seed {seed}: {result['final_return']}", flush=True)
    finally:
        threads.shutdown(cancel_futures=True)
        write_report(flags.docs)


def train(task: Task, seed: int, savedir: Path, core: int) -> dict[str, Any]:
    xpid = result_path(savedir, task, seed).stem
    flags = ["--env", task.env, "--total_steps", str(task.steps), "--seed", str(seed)]
    where = ["--savedir", str(savedir), "--xpid", xpid, "--checkpoint_interval", "60"]
    command = ["taskset", "-c", str(core), sys.executable, "-m", "torchbeast.polybeast"]
    subprocess.run([*command, *flags, *where], check=True, timeout=_DEADLINE_SECONDS)

    with (savedir / xpid / "logs.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["total_episodes"] != "0"]
    if not rows or int(rows[-1]["step"]) < task.steps:
        raise SystemExit(f"{xpid} was stopped before its end. Run this again to resume it.")
    marks = (
        math.ceil(len(rows) * point / _CURVE_POINTS) - 1 for point in range(1, _CURVE_POINTS + 1)
    )
    curve = [(int(rows[at]["step"]), round(float(rows[at]["mean_return_100"]), 1)) for at in marks]
    settings = json.loads((savedir / xpid / "meta.json").read_text())["args"]
    return {
        "command": " ".join(["polybeast", *flags]),
        "preset": settings["preset"],
        "final_return": curve[-1][1],
        "curve": curve,
    }


if __name__ == "__main__":
    main()
