"""`scripts/bench learn`: the seconds from launch until the last 100 episodes average a score."""

import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers.catalog import SAMPLE_FACTORY, STABLE_BASELINES3
from benchmarks.peers.install import PEER_ENVIRON, Installed
from benchmarks.processes import launch
from benchmarks.runs import time_of_score
from benchmarks.side import EPISODES_FILE
from benchmarks.workloads import SOLVED_EPISODES

SCORES = {"cartpole": 475, "lander": 200, "hopper": 2000}
# Each peer's sides, and what published.py calls them.
_SIDES = {
    STABLE_BASELINES3.name: {"defaults": "defaults", "published": "zoo"},
    SAMPLE_FACTORY.name: {"published": "sample_factory"},
}
# The times come from the files, so a rare look loses nothing and leaves the cores to the side.
_POLL_SECONDS = 2.0


def report_learn(
    tasks: Sequence[str], peers: Sequence[Installed], seeds: Sequence[int], limit: float
) -> Iterator[str]:
    yield f"seconds to a score; inf is never, or over {limit:.0f}"
    for task in tasks:
        ours, theirs = [], dict[str, list[float]]()
        for seed in seeds:
            ours.append(_time_ours(task, seed, limit))
            for each in peers:
                for title, side in _SIDES[each.peer.name].items():
                    seconds = _time_peer(each.python, side, task, seed, limit)
                    theirs.setdefault(f"{each.peer.name}, {title}", []).append(seconds)
        yield f"  {task}, to {SCORES[task]}"
        for name, times in {"torchbeast": ours, **theirs}.items():
            median, listed = statistics.median(times), ", ".join(f"{s:.1f}" for s in times)
            share = f"; ours is {statistics.median(ours) / median:.2f} of it"
            has_share = times is not ours and math.isfinite(median)
            yield f"    {name}: median {median:.1f} of {listed}{share * has_share}"


def _time_ours(task: str, seed: int, limit: float) -> float:
    flags = ["--env", f"benchmarks.learning_envs:{task}", "--seed", str(seed), "--savedir", "."]
    with launch([sys.executable, "-m", "torchbeast.polybeast", *flags]) as run:
        log = run.folder / "latest" / "logs.csv"
        found = run.wait_for(lambda: time_of_score(log, SCORES[task]), limit, _POLL_SECONDS)
        return (found or math.inf) - run.launched_at


def _time_peer(python: Path, side: str, task: str, seed: int, limit: float) -> float:
    command = [str(python), "-m", "benchmarks.peers.published", side, task, str(seed)]
    with launch(command, PEER_ENVIRON) as run:
        episodes = run.folder / EPISODES_FILE
        found = run.wait_for(lambda: time_of_mean(episodes, SCORES[task]), limit, _POLL_SECONDS)
        return (found or math.inf) - run.launched_at


def time_of_mean(episodes: Path, score: float) -> float | None:
    """When the episodes that a peer has listed first had that mean."""
    # What follows the last newline is a line that is still being written.
    lines = episodes.read_text().split("\n")[:-1] if episodes.exists() else []
    if len(lines) < SOLVED_EPISODES:
        return None
    times, returns = np.loadtxt(lines, unpack=True)
    sums = np.convolve(returns, np.ones(SOLVED_EPISODES), "valid")
    return next(iter(times[SOLVED_EPISODES - 1 :][sums >= score * SOLVED_EPISODES]), None)
