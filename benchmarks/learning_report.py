"""The tasks of scripts/learn, and the table and the picture that the docs show of them."""

import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure


class Task(NamedTuple):
    env: str
    steps: int
    seeds: tuple[int, ...]
    target: float


TASKS = [
    Task("MinAtar/SpaceInvaders-v0", 5_000_000, (1, 2, 3), 185),
    Task("MinAtar/Breakout-v0", 5_000_000, (1, 2, 3), 17.5),
    Task("HalfCheetah-v5", 3_000_000, (1,), 2000),
    Task("Pendulum-v1", 2_000_000, (1, 2, 3), -250),
    Task("Acrobot-v1", 1_000_000, (1, 2, 3), -100),
]

_TABLE = re.compile(r"(?<=<!-- scripts/learn writes this table -->\n)(\|.*\n)*")


def result_path(docs: Path, task: Task, seed: int) -> Path:
    return docs / "learning" / f"{task.env.replace('/', '-')}-seed{seed}.json"


def write_report(docs: Path) -> None:
    results = {
        task: {
            seed: json.loads(path.read_text())
            for seed in task.seeds
            if (path := result_path(docs, task, seed)).exists()
        }
        for task in TASKS
    }
    if results := {task: by_seed for task, by_seed in results.items() if by_seed}:
        _draw(results).savefig(docs / "learning" / "curves.png", dpi=80)
        page = docs / "learning.md"
        page.write_text(_TABLE.sub(_table(results), page.read_text()))


def _table(results: dict[Task, dict[int, Any]]) -> str:
    lines = [
        "Env | Preset | Steps | Return, by seed | Mean | Target | Met",
        " | ".join(["---"] * 7),
    ]
    for task, by_seed in results.items():
        mean = statistics.fmean(result["final_return"] for result in by_seed.values())
        each = "; ".join(f"{seed}: {result['final_return']:,}" for seed, result in by_seed.items())
        preset, is_met = next(iter(by_seed.values()))["preset"], mean >= task.target
        lines.append(
            f"`{task.env}` | `{preset}` | {task.steps / 1e6:g}M | {each} | {mean:,.1f} | "
            f"{task.target:,} | {'yes' if is_met else 'no'}"
        )
    return "".join(f"| {line} |\n" for line in lines)


def _draw(results: dict[Task, dict[int, Any]]) -> Figure:
    figure = Figure((2.6 * len(results), 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (task, by_seed) in zip(panels, results.items(), strict=True):
        for result in by_seed.values():
            steps, returns = zip(*result["curve"], strict=True)
            axes.plot([step / 1e6 for step in steps], returns, linewidth=1)
        axes.axhline(task.target, color="grey", linestyle="--", linewidth=1)
        axes.set_title(task.env, fontsize=10)
        axes.set_xlabel("million steps")
    panels[0].set_ylabel("mean of the last 100 returns")
    return figure
