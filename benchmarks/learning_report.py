"""The tasks of scripts/learn, and the tables and the picture that the docs show of them."""

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

SEEDS = (1, 2, 3)


class Task(NamedTuple):
    name: str  # Of its result files.
    title: str
    steps: int
    target: float
    source: str = ""  # Of the target.
    flags: tuple[str, ...] = ()
    factory: str = ""  # In learning_envs.py. By default, `name`.
    has_players: bool = False  # Then game_envs.py has its factory, and game_judges.py its score.
    has_greedy_score: bool = False
    has_peer: bool = False  # Then Stable-Baselines3 runs it too, and sets the target.
    seeds: tuple[int, ...] = SEEDS


def _mujoco(name: str, title: str, target: float, published: int) -> Task:
    return Task(name, title, 1_000_000, target, f"Tianshou: {published:,}", has_greedy_score=True)


def _minatar(name: str, title: str, target: float, source: str = "MinAtar's authors") -> Task:
    return Task(name, f"MinAtar {title}", 5_000_000, target, source)


def _cartpole_with(name: str, title: str, steps: int, *flags: str) -> Task:
    return Task(name, title, steps, 475, flags=flags, factory="cartpole")


def _off_policy(agent: str, factory: str, title: str, steps: int) -> Task:
    flags = "--agent", agent
    return Task(f"{agent}_{factory}", title, steps, math.inf, "", flags, factory, False, True, True)


def _with_core(core: str) -> Task:
    title, flags = f"`--core {core}`", ("--core", core)
    return Task(f"{core}_core", title, 1_000_000, 0.99, "", flags, "repeat_previous", False, True)


def _game(name: str, title: str, steps: int, target: float, source: str, *flags: str) -> Task:
    return Task(name, title, steps, target, source, flags, has_players=True)


TABLES = {
    "tuned": [
        Task("cartpole", "CartPole", 300_000, 490, "475 counts as solved"),
        Task("taxi", "Taxi", 500_000, 7.5, "the best policy: about 8"),
        Task("lander", "LunarLander", 1_000_000, 245, "SB3 zoo: 242"),
        Task("door_key", "MiniGrid DoorKey-5x5", 200_000, 0.95, "SB3 zoo: 0.964 at 100k"),
        Task(
            *("repeat_previous", "POPGym RepeatPreviousEasy, `--use_lstm`", 1_000_000, 0.99),
            *("POPGym's GRU: 0.993", ("--use_lstm",)),
        ),
        Task("pendulum", "Pendulum", 500_000, -170, "preset `continuous`: -152 at 2M"),
        _mujoco("hopper", "Hopper", 2600, 2609),
        _mujoco("cheetah", "HalfCheetah", 5800, 5784),
        _mujoco("ant", "Ant", 3300, 3258),
        _minatar("breakout", "Breakout", 35, "twice MinAtar's authors'"),
        _minatar("space_invaders", "SpaceInvaders", 290, "preset `minatar`: 293"),
        _minatar("freeway", "Freeway", 50),
        _minatar("seaquest", "Seaquest", 20),
    ],
    "held out": [
        Task("acrobot", "Acrobot", 300_000, -85, "SB3 zoo: -73.5 at 1M"),
        _mujoco("walker", "Walker2d", 3600, 3589),
        _minatar("asterix", "Asterix", 20),
    ],
    "changed": [
        _cartpole_with("unchanged", "nothing", 300_000),
        Task("large_rewards", "rewards times 1,000", 300_000, 475_000),
        Task("small_rewards", "rewards times 0.001", 300_000, 0.475),
        Task("odd_observations", "observations in units from 1e-6 to 1e5", 300_000, 475),
        _cartpole_with(
            "tiny", "the README's network", 1_000_000, "--agent", "benchmarks.tiny_agent:Tiny"
        ),
        _cartpole_with("lstm", "`--use_lstm`", 300_000, "--use_lstm"),
        _cartpole_with("few_envs", "`--num_actors 6`", 300_000, "--num_actors", "6"),
        _cartpole_with("many_envs", "`--num_actors 640`", 1_000_000, "--num_actors", "640"),
        _cartpole_with("two_learners", "`--num_learners 2`", 300_000, "--num_learners", "2"),
        _cartpole_with("short", "a short run", 100_000),
    ],
    "cores": list(map(_with_core, ("gru", "transformer"))),
    "off-policy": [
        _off_policy("sac", "pendulum", "Pendulum", 20_000),
        _off_policy("sac", "cheetah", "HalfCheetah", 200_000),
        _off_policy("r2d2", "lander", "LunarLander", 100_000),
        _off_policy("r2d2", "breakout", "MinAtar Breakout", 200_000),
    ],
    "long": [
        Task(
            *("sac_cheetah_long", "HalfCheetah, `--agent sac`", 1_000_000, 12_100, "published SAC"),
            *(("--agent", "sac"), "cheetah", False, True),
            seeds=(1,),
        )
    ],
    "players": [
        _game("tictactoe", "Tic-tac-toe", 1_000_000, 1, "share of games not lost", "--self_play"),
        _game("connect_four", "Connect Four", 2_000_000, 0.98, "share of wins", "--self_play"),
        _game("spread", "`simple_spread`", 6_000_000, -17.7, "return", "--critic_keys", "state"),
        _game("speaker_listener", "`simple_speaker_listener`", 1_000_000, -20, "return"),
        _game("kuhn", "Kuhn poker", 500_000, -0.2, "minus the exploitability", "--self_play"),
    ],
}
TASKS = [task for tasks in TABLES.values() for task in tasks]

Results = Mapping[Task, Sequence[Any]]


def result_path(docs: Path, task: Task, seed: int, is_peer: bool = False) -> Path:
    return docs / "learning" / f"{task.name}{'-sb3' * is_peer}-seed{seed}.json"


def write_report(docs: Path) -> None:
    def results_of(task: Task, is_peer: bool = False) -> list[Any]:
        paths = (result_path(docs, task, seed, is_peer) for seed in task.seeds)
        return [json.loads(path.read_text()) for path in paths if path.exists()]

    results = {task: results_of(task) for task in TASKS}
    if scored := {
        task: runs
        for task, runs in results.items()
        if runs and task.source and not task.has_players
    }:
        _draw(scored).savefig(docs / "learning" / "curves.png", dpi=70)
    text = (page := docs / "learning.md").read_text()
    for name, tasks in TABLES.items():
        table = _as_markdown(
            [
                _row_beside(task, results[task], results_of(task, True))
                if task.has_peer
                else _row(task, results[task])
                for task in tasks
            ]
        )
        text = re.sub(
            rf"(?<=<!-- scripts/learn writes the table {name} -->\n)(\|.*\n)*", table, text
        )
    page.write_text(text)


def _row(task: Task, runs: Sequence[Any]) -> dict[str, str]:
    cells = {"Task" if task.source else "Change": task.title, "Steps": _count(task.steps)}
    if task.has_players:
        flags = f"`{' '.join(task.flags)}`" * bool(task.flags)
        cells |= {"Flags": flags, "Score": task.source, "Target": _score(task.target)}
    elif task.source:
        cells |= {"Target": _score(task.target), "Its source": task.source}
    if not runs:
        return cells | {"Result" if task.has_players else "Return": "not run"}
    returns = [run["score" if task.has_players else "final_return"] for run in runs]
    cells["Result" if task.has_players else "Return"] = _score(mean := statistics.fmean(returns))
    if task.has_greedy_score:
        cells["Return"] += f" (greedy {_score(statistics.fmean(r['greedy_return'] for r in runs))})"
    cells["By seed"] = "; ".join(map(_score, returns))
    verdict = "yes" if mean >= task.target else "**no**"
    cells["Met"] = verdict if len(runs) == len(task.seeds) else "?"
    if task.has_players:
        cells["Also, by seed"] = "; ".join(filter(None, (run["words"] for run in runs)))
    if not task.source:
        steps = statistics.median(run["steps_to_target"] or math.inf for run in runs)
        cells["Solved after"] = _count(steps) if math.isfinite(steps) else "never"
    # Other work on a core can only add time.
    least = {run["processor"]: run["seconds"] for run in sorted(runs, key=lambda r: -r["seconds"])}
    return cells | {"Seconds": "; ".join(f"{least[name]:,.0f} {name}" for name in sorted(least))}


def _row_beside(task: Task, ours: Sequence[Any], theirs: Sequence[Any]) -> dict[str, str]:
    def mean(runs: Sequence[Any], name: str) -> float:
        return statistics.fmean(run[name] for run in runs)

    cells = {"Task": task.title, "Agent": f"`{task.flags[1]}`", "Steps": _count(task.steps)}
    for side, runs in (("Ours", ours), ("SB3", theirs)):
        each = "; ".join(_score(run["greedy_return"]) for run in runs)
        cells[side] = f"{_score(mean(runs, 'greedy_return'))} ({each})" if runs else "not run"
    if not (ours and theirs):
        return cells
    seconds = [mean(runs, "cpu_seconds") for runs in (ours, theirs)]
    cells["CPU seconds"] = f"{seconds[0]:,.0f} of {seconds[1]:,.0f}: {seconds[0] / seconds[1]:.2f}"
    is_met = (
        mean(ours, "greedy_return") >= mean(theirs, "greedy_return")
        and 2 * seconds[0] <= seconds[1]
    )
    return cells | {
        "Met": ("yes" if is_met else "**no**") if len(ours) == len(theirs) == len(SEEDS) else "?"
    }


def _as_markdown(rows: Sequence[dict[str, str]]) -> str:
    titles = max(map(list, rows), key=len)
    lines = [titles, ["---"] * len(titles), *([row.get(t, "") for t in titles] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _score(value: float) -> str:
    # Just short of 1 must not read as 1.
    digits = 4 if 0.999 < value < 1 else 3
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{digits}g}"


def _count(steps: float) -> str:
    return f"{steps / 1e6:.3g}M" if steps >= 1e6 else f"{steps / 1e3:.0f}k"


def _draw(results: Results) -> Figure:
    down = math.ceil(len(results) / 4)
    figure = Figure((13, 2.6 * down), layout="constrained")
    for place, (task, runs) in enumerate(results.items(), 1):
        axes = figure.add_subplot(down, 4, place)
        for run in runs:
            steps, returns = zip(*run["curve"], strict=True)
            axes.plot([step / 1e6 for step in steps], returns, linewidth=1)
        axes.axhline(task.target, color="grey", linestyle="--", linewidth=1)
        axes.set_title(task.title.partition(",")[0], fontsize=10)
    figure.supxlabel("million steps")
    figure.supylabel("mean of the last 100 returns")
    return figure
