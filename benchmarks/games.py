"""The speed of envs with players: a team against its ceiling, and self-play against none."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.figures import describe, describe_cpu, ratios, spread
from benchmarks.processes import in_fresh_process
from benchmarks.runs import measure_rate

_TEAM = {"env": "benchmarks.game_envs:spread", "disable_cuda": True}
_ENVS, _SNAPSHOTS, _SNAPSHOT_INTERVAL = 64, 16, 4096
_INFERENCE_BATCH = 256


def report_team(seconds: float, repeats: int) -> Iterator[str]:
    ceilings, rates = [], []
    for _ in range(repeats):
        ceilings.append(in_fresh_process(_team_ceiling, seconds))
        rates.append(measure_rate(_TEAM, seconds))
    shares = ratios((rate.steps_per_second for rate in rates), (it[0] for it in ceilings))
    ceiling, *parts = np.median(ceilings, 0)
    yield f"{spread(shares, '.0%', ' of the ceiling')}, {describe(rates)}"
    yield (
        "  ceiling: {:,.0f} steps/s from env {:.2f} + inference {:.2f} + learning {:.2f} µs a step"
    ).format(ceiling, *(1e6 * part for part in parts))
    yield f"  ours, on all cores: {describe_cpu(rates)}"


def report_self_play(seconds: float, repeats: int) -> Iterator[str]:
    rounds = [
        [in_fresh_process(_moves_a_second, self_play, seconds) for self_play in (False, True)]
        for _ in range(repeats)
    ]
    without, with_snapshots = zip(*rounds, strict=True)
    yield f"{spread(ratios(with_snapshots, without), '.0%', ' of the env steps a second')}"
    yield f"  with {_SNAPSHOTS} snapshots: {spread(with_snapshots, ',.0f', ' moves/s')}"
    yield f"  with none: {spread(without, ',.0f', ' moves/s')}"


def _team_ceiling(seconds: float) -> tuple[float, ...]:
    """As ceiling.py, but inference and learning are the recipe's own, in eager torch."""
    import optree
    import torch

    import torchbeast
    from benchmarks import game_envs
    from benchmarks.ceiling import Ceiling, seconds_a_step

    env = game_envs.spread()
    env.reset(seed=0)
    actions = [{it: env.action_space(it).sample() for it in env.agents} for _ in range(25)]

    def play_one_game() -> int:
        env.reset()
        return sum(len(env.step(each)[1]) for each in actions)

    of_env = seconds_a_step(play_one_game, seconds / 3)
    alone: dict[str, Any] = _TEAM | {"fast": "off", "deterministic": True, "num_servers": 0}
    with (
        tempfile.TemporaryDirectory() as savedir,
        torchbeast.Learner(config=torchbeast.Config(**alone, savedir=savedir)) as learner,
    ):
        rollout = next(learner.rollouts())
        step = optree.tree_map(lambda it: it.flatten(0, 1)[None, :_INFERENCE_BATCH], rollout.steps)

        def infer() -> int:
            with torch.inference_mode():
                learner.agent.act(step, ())
            return _INFERENCE_BATCH

        def update() -> int:
            learner.update(rollout)
            return rollout.valid.numel()

        ceiling = Ceiling(of_env, *(seconds_a_step(part, seconds / 3) for part in (infer, update)))
    return ceiling.steps_per_second, *ceiling


def _moves_a_second(self_play: bool, seconds: float) -> float:
    """Of Connect Four. Both sides first train for as long as the snapshots take to gather."""
    import torchbeast

    with tempfile.TemporaryDirectory() as folder:
        counts = np.memmap(Path(folder, "counts"), np.int64, "w+", shape=_ENVS)
        config = torchbeast.Config(
            env="benchmarks.game_envs:counted_connect_four",
            env_kwargs={"counts": str(counts.filename)},
            savedir=folder,
            total_steps=10**12,
            disable_cuda=True,
            self_play=self_play,
        )
        if self_play:
            config = config.model_copy(update={"snapshot_interval": _SNAPSHOT_INTERVAL})
        with torchbeast.Learner(config=config) as learner:
            start = None
            for rollout in learner.rollouts():
                learner.update(rollout)
                now = time.monotonic(), int(counts.sum())
                if learner.step >= _SNAPSHOTS * _SNAPSHOT_INTERVAL:
                    start = start or now
                    if now[0] - start[0] >= seconds:
                        return (now[1] - start[1]) / (now[0] - start[0])
    raise SystemExit("The run was stopped.")
