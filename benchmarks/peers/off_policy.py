"""Stable-Baselines3's SAC or DQN learns a task of scripts/learn, and prints its greedy score.

The settings are those of the RL Baselines3 Zoo. It has none for MinAtar, which gets the network and
the values of its authors' DQN (Young and Tian 2019).
"""

import json
import sys
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN, SAC  # type: ignore[import-not-found]
from stable_baselines3.common import evaluation, torch_layers  # type: ignore[import-not-found]

from benchmarks import learning_envs

_LONGEST_EPISODE = 30_000


class SmallConv(torch_layers.BaseFeaturesExtractor):  # type: ignore[misc]
    def __init__(self, space: Any) -> None:
        super().__init__(space, 16 * (space.shape[0] - 2) * (space.shape[1] - 2))
        self.conv = torch.nn.Conv2d(space.shape[2], 16, 3)

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        return self.conv(planes.permute(0, 3, 1, 2)).relu().flatten(1)


def settings_for(task: str, steps: int) -> tuple[Any, dict[str, Any]]:
    lander = {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000}
    lander |= {"learning_starts": 0, "target_update_interval": 250, "gradient_steps": -1}
    lander |= {"exploration_fraction": 0.12, "exploration_final_eps": 0.1}
    breakout = {"learning_rate": 2.5e-4, "buffer_size": 100_000, "learning_starts": 5000}
    breakout |= {"target_update_interval": 1000, "train_freq": 1, "exploration_final_eps": 0.1}
    breakout |= {"exploration_fraction": 100_000 / steps}
    convolved = {"features_extractor_class": SmallConv, "net_arch": [128]}
    choices: dict[str, tuple[Any, dict[str, Any]]] = {
        "pendulum": (SAC, {"learning_rate": 1e-3}),
        "cheetah": (SAC, {"learning_starts": 10_000}),
        "lander": (DQN, {**lander, "policy_kwargs": {"net_arch": [256, 256]}}),
        "breakout": (DQN, {**breakout, "policy_kwargs": convolved}),
    }
    return choices[task]


def main(task: str, steps: int, seed: int, episodes: int) -> None:
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    make_env, (method, options) = getattr(learning_envs, task), settings_for(task, steps)
    model = method("MlpPolicy", make_env(), seed=seed, device="cpu", **options)
    model.learn(steps, log_interval=None)
    cpu_seconds = time.process_time()
    exam = gymnasium.wrappers.TimeLimit(make_env(), _LONGEST_EPISODE)
    exam.reset(seed=10**6 + seed)
    returns, _ = evaluation.evaluate_policy(
        model, exam, episodes, return_episode_rewards=True, warn=False
    )
    score = round(float(np.mean(returns)), 1)
    print(json.dumps({"greedy_return": score, "cpu_seconds": round(cpu_seconds, 1)}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
