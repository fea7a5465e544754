"""The `tensor` workload: 4,096 cart-poles as one torch env, against a bare loop in plain torch."""

import math
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from benchmarks import plain
from benchmarks.figures import describe, ratios, spread
from benchmarks.meter import Meter
from benchmarks.processes import in_fresh_process
from benchmarks.runs import measure_rate
from benchmarks.workloads import WORKLOADS
from torchbeast.settings.sizes import count_cores

_ENVS, _LIKE = 4096, WORKLOADS["vector"]
_COLUMNS_ON_A_GPU = _ENVS
_GRAVITY, _TOTAL_MASS, _POLE_MASS, _HALF_LENGTH, _FORCE, _SECONDS = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
_FURTHEST, _STEEPEST, _LONGEST = 2.4, math.radians(12), 500


class CartPoles(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """The physics and the ends of CartPole-v1 (Barto et al. 1983). No step reads from a GPU."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": "NextStep"}
        self.single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
        self.single_action_space = gymnasium.spaces.Discrete(2)
        self.state = torch.zeros(num_envs, 4, device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.state = torch.empty_like(self.state).uniform_(-0.05, 0.05)
        self._age = self.state.new_zeros(self.num_envs)
        self._has_ended = self._age > 0
        return self.state, {}

    def step(self, actions: Tensor) -> Any:
        _, speed, angle, spin = self.state.unbind(1)
        sin, cos, moment = angle.sin(), angle.cos(), _POLE_MASS * _HALF_LENGTH
        push = (_FORCE * (2 * actions - 1) + moment * spin.square() * sin) / _TOTAL_MASS
        inertia = _HALF_LENGTH * (4 / 3 - _POLE_MASS * cos.square() / _TOTAL_MASS)
        turning = (_GRAVITY * sin - cos * push) / inertia
        change = torch.stack([speed, push - moment * turning * cos / _TOTAL_MASS, spin, turning], 1)
        fresh, goes_on = torch.empty_like(self.state).uniform_(-0.05, 0.05), ~self._has_ended
        self.state = (self.state + _SECONDS * change).where(goes_on[:, None], fresh)
        self._age = (self._age + 1) * goes_on
        terminated = (self.state[:, 0].abs() > _FURTHEST) | (self.state[:, 2].abs() > _STEEPEST)
        truncated = self._age >= _LONGEST
        self._has_ended = terminated | truncated
        return self.state, goes_on.float(), terminated, truncated, {}


def report_tensor(seconds: float, repeats: int, device: str = "cpu") -> Iterator[str]:
    # A GPU would take as long for each of the workload's batches as for one of these.
    width = _LIKE.batch_size if device == "cpu" else _COLUMNS_ON_A_GPU
    settings = _LIKE.settings | {"env": f"{__name__}:CartPoles", "vector_env": "tensor"}
    settings |= {"num_actors": _ENVS, "batch_size": width, "disable_cuda": device == "cpu"}
    counts = sorted({1, max(1, count_cores() // 2), count_cores()}) if device == "cpu" else [1]
    rates, bare = [], []
    for _ in range(repeats):
        bare.append(max(in_fresh_process(_bare_rate, seconds, it, width, device) for it in counts))
        rates.append(measure_rate(settings, seconds))
    shares = ratios((rate.steps_per_second for rate in rates), bare)
    yield f"{spread(shares, '.0%', ' of a bare loop')}, {describe(rates)}"
    yield f"  bare loop, with its best number of threads: {spread(bare, ',.0f', ' steps/s')}"


def _bare_rate(seconds: float, threads: int, width: int, device: str) -> float:
    """Every step counts, also those that reset an env and that ours leaves out."""
    torch.set_num_threads(threads)
    env = CartPoles(_ENVS, torch.device(device))
    network = plain.PlainNetwork("mlp", (4,), 2).to(device)
    optimizer = torch.optim.Adam(network.parameters(), 0.003, fused=True)
    meter, seen = Meter(_ENVS, _ENVS, seconds), env.reset()[0]
    deadline = time.monotonic() + seconds + 600
    while time.monotonic() < deadline:
        observations, rows = [seen], []
        for _ in range(_LIKE.unroll_length):
            action, log_prob = (it[:, 0] for it in plain.infer(network, seen))
            seen, reward, terminated, _, _ = env.step(action)
            observations.append(seen)
            rows.append((action, log_prob, reward, 0.99 * ~terminated))
        leaves = [torch.stack(it) for it in (observations, *zip(*rows, strict=True))]
        for part in zip(*(leaf.split(width, 1) for leaf in leaves), strict=True):
            plain.update(network, optimizer, *part)
        if figures := meter.add_update(_ENVS * _LIKE.unroll_length):
            return figures["steps_per_second"]
    raise SystemExit("The bare loop gave no rate.")
