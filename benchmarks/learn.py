"""Trains on each task with no flags. Stop it at any time: it goes on where it was."""

import argparse
import json
import math
import os
import platform
import queue
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning_report import SEEDS, TASKS, Task, result_path, write_report
from benchmarks.peers.catalog import STABLE_BASELINES3
from benchmarks.peers.install import PEERS_DIR, install
from benchmarks.processes import ROOT
from torchbeast.trained.comparison import first_reaching
from torchbeast.trained.logs import read_rows

_CURVE_POINTS = 40
_GREEDY_EPISODES, _EPISODES_BESIDE_A_PEER = 16, 100
_DEADLINE_SECONDS = 6 * 3600


def main() -> None:
    parser = argparse.ArgumentParser("scripts/learn", description=__doc__)
    names = [task.name for task in TASKS]
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(names)} [all]")
    parser.add_argument("--seeds", type=int, nargs="+", choices=SEEDS, default=SEEDS, help="[all]")
    parser.add_argument("--docs", type=Path, default=Path("docs"), help="where results go [docs]")
    savedir = Path(tempfile.gettempdir(), f"torchbeast-learn-{os.getuid()}")
    parser.add_argument("--savedir", type=Path, default=savedir, help=f"of the runs [{savedir}]")
    flags = parser.parse_args()
    if unknown := set(flags.tasks) - set(names):
        parser.error(f"there is no task {min(unknown)}; see --help")

    missing = [
        (task, seed, is_peer)
        for seed in flags.seeds
        for task in TASKS
        for is_peer in (False, True)[: 1 + task.has_peer]
        if task.name in (flags.tasks or names)
        and seed in task.seeds
        and not result_path(flags.docs, task, seed, is_peer).exists()
    ]
    if any(is_peer for *_, is_peer in missing):
        peer = install(STABLE_BASELINES3, PEERS_DIR)
    # One core a run, so that a result does not depend on the size of the machine.
    free_cores: queue.Queue[int] = queue.Queue(len(cores := os.sched_getaffinity(0)))
    for core in cores:
        free_cores.put(core)

    def run(task: Task, seed: int, is_peer: bool) -> dict[str, Any]:
        core = free_cores.get_nowait()
        try:
            if is_peer:
                return train_peer(task, seed, peer.python, core)
            return train(task, seed, flags.savedir, core)
        finally:
            free_cores.put(core)

    threads = ThreadPoolExecutor(len(cores))
    try:
        runs = {threads.submit(run, *job): job for job in missing}
        for done in as_completed(runs):
            path, result = result_path(flags.docs, *runs[done]), done.result()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result) + "\n")
            names = [
                it
                for it in ("score", "final_return", "greedy_return", "cpu_seconds")
                if it in result
            ]
            print(path.stem, *(f"{name} {result[name]}" for name in names), flush=True)
    finally:
        threads.shutdown(cancel_futures=True)
        write_report(flags.docs)


def train(task: Task, seed: int, savedir: Path, core: int) -> dict[str, Any]:
    run_dir = savedir.absolute() / result_path(savedir, task, seed).stem
    if not run_dir.exists():
        run_dir.with_suffix(".cpu").unlink(missing_ok=True)
    module = "game_envs" if task.has_players else "learning_envs"
    flags = ["--env", f"benchmarks.{module}:{task.factory or task.name}", *task.flags]
    flags += ["--total_steps", str(task.steps), "--seed", str(seed)]
    where = [
        "--savedir",
        str(run_dir.parent),
        "--xpid",
        run_dir.name,
        "--checkpoint_interval",
        "60",
    ]
    cpu_seconds = _timed_on(
        core, run_dir.with_suffix(".cpu"), "torchbeast.polybeast", *flags, *where
    )

    rows = read_rows(run_dir / "logs.csv", "mean_return_100")
    if rows.step[-1] < task.steps:
        raise SystemExit(f"{run_dir.name} was stopped before its end. Run this again to resume it.")
    marks = np.searchsorted(rows.step, np.linspace(0, rows.step[-1], _CURVE_POINTS))
    curve = [(int(rows.step[at]), float(f"{rows.value[at]:.5g}")) for at in marks]
    steps, _ = first_reaching(task.target, "mean_return_100", rows)
    result = {
        "command": " ".join(["polybeast", *flags]),
        "final_return": curve[-1][1],
        "steps_to_target": int(steps) if math.isfinite(steps) else None,
        "seconds": round(rows.seconds[-1], 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "processor": _processor(),
        "warnings": re.findall(r"\[WARNING.*?\] (.*)", (run_dir / "out.log").read_text()),
    }
    if task.has_greedy_score:
        episodes = _EPISODES_BESIDE_A_PEER if task.has_peer else _GREEDY_EPISODES
        exam = ["--greedy", "--json", "--episodes", str(episodes)]
        score = json.loads(_run_on(core, "torchbeast", "eval", str(run_dir), *exam))
        result["greedy_return"] = float(f"{score['mean_return']:.5g}")
    if task.has_players:
        verdict = _run_on(core, "benchmarks.game_judges", task.name, str(run_dir))
        result["score"], result["words"] = json.loads(verdict.splitlines()[-1])
    return result | {"curve": curve}


def train_peer(task: Task, seed: int, python: Path, core: int) -> dict[str, Any]:
    """It cannot resume."""
    arguments = map(str, (task.factory, task.steps, seed, _EPISODES_BESIDE_A_PEER))
    output = _run_on(core, "benchmarks.peers.off_policy", *arguments, python=str(python))
    return json.loads(output.splitlines()[-1]) | {"processor": _processor()}


def _processor() -> str:
    """Its family, such as EPYC or Xeon."""
    found = re.search(r"model name\s*: \S+ (\w+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def _run_on(core: int, *module_and_flags: str, python: str = sys.executable) -> bytes:
    command = ["taskset", "-c", str(core), python, "-m", *module_and_flags]
    return subprocess.check_output(command, cwd=ROOT, timeout=_DEADLINE_SECONDS)


def _timed_on(core: int, ledger: Path, *module_and_flags: str) -> float:
    """The CPU seconds of all its processes, with those of the earlier starts in `ledger`."""
    command = ["timeout", "--foreground", str(_DEADLINE_SECONDS), "taskset", "-c", str(core)]
    command += [sys.executable, "-m", *module_and_flags]
    with subprocess.Popen(command, cwd=ROOT) as process:
        _, status, usage = os.wait4(process.pid, 0)
    ledger.parent.mkdir(parents=True, exist_ok=True)
    with ledger.open("a") as file:
        print(usage.ru_utime + usage.ru_stime, file=file)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return sum(map(float, ledger.read_text().split()))


if __name__ == "__main__":
    main()
