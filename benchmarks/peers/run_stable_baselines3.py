"""Stable-Baselines3's PPO on a job."""

import os
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO  # type: ignore[import-not-found]
from stable_baselines3.common import torch_layers, vec_env  # type: ignore[import-not-found]
from torch import Tensor

from benchmarks.peers.envs import Array, make_batch
from benchmarks.peers.job import Job, count_updates
from benchmarks.plain import NormedRelu, PlainNetwork
from benchmarks.side import end_with_launcher


class BatchEnv(vec_env.VecEnv):  # type: ignore[misc]
    """Its own vector envs copy every info, or take a process for each env."""

    def __init__(self, job: Job) -> None:
        self._batch = make_batch(job, threads=len(os.sched_getaffinity(0)))
        self._seed = job.seed * job.choice.envs
        super().__init__(job.choice.envs, self._batch.observation_space, self._batch.action_space)

    def reset(self) -> Array:
        self._seen = self._batch.reset(self._seed)
        return self._seen

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Array, Array, Array, list[dict[str, Any]]]:
        seen, rewards, terminated, truncated = self._batch.step(self._actions)
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        for at in np.flatnonzero(truncated & ~terminated):
            # The final observation is gone, so it bootstraps from the one before.
            infos[at] = {"TimeLimit.truncated": True, "terminal_observation": self._seen[at]}
        self._seen = seen
        return seen, rewards, terminated | truncated, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list[None]:
        return [None] * self.num_envs

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    close = set_attr = env_method = env_is_wrapped = _do_nothing


class SharedTorso(torch_layers.BaseFeaturesExtractor):  # type: ignore[misc]
    def __init__(self, space: Any, name: str) -> None:
        network = PlainNetwork(name, space.shape, num_actions=1)
        super().__init__(space, network.value.in_features)
        self.torso, self._has_channels_last = network.torso, name == "conv"

    def forward(self, observation: Tensor) -> Tensor:
        """It has already made floats of the observation, and scaled a frame."""
        if self._has_channels_last:
            observation = observation.permute(0, 3, 1, 2)
        return self.torso(observation)


def _network_of(name: str) -> dict[str, Any]:
    if name == "normed":
        return {"net_arch": {"pi": [64, 64], "vf": [128, 128]}, "activation_fn": NormedRelu}
    return {
        "features_extractor_class": SharedTorso,
        "features_extractor_kwargs": {"name": name},
        "net_arch": [],
    }


def main() -> None:
    job = Job.from_command_line()
    workload, choice = job.workload, job.choice
    torch.set_num_threads(choice.threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    if job.seconds is not None:
        count_updates(job, job.seconds, choice.envs // workload.batch_size)
    options = {
        "seed": job.seed,
        "device": "cpu",
        "n_steps": workload.unroll_length,
        "batch_size": workload.samples_per_update // workload.minibatches,
        "n_epochs": workload.epochs,
        "policy_kwargs": _network_of(workload.network),
    } | choice.options
    PPO("MlpPolicy", BatchEnv(job), **options).learn(10**12, log_interval=None)


if __name__ == "__main__":
    end_with_launcher()
    main()
