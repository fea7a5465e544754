"""What is measured. A workload fixes the env, the network and the learner's batch."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    env: str
    preset: str
    is_vector_env: bool
    network: str
    unroll_length: int
    samples_per_update: int
    ceiling_inference_batch: int = 0  # With none, it has no ceiling.
    ceiling_group_size: int = 1  # Of a vector env.
    core: str = "none"
    epochs: int = 1
    minibatches: int = 1

    @property
    def batch_size(self) -> int:
        return self.samples_per_update // self.unroll_length

    @property
    def settings(self) -> dict[str, Any]:
        """Only the workload: the numbers of envs, servers and threads are left to the defaults."""
        return {
            "env": self.env,
            "preset": self.preset,
            "vector_env": "auto" if self.is_vector_env else "off",
            "network": self.network,
            "unroll_length": self.unroll_length,
            "batch_size": self.batch_size,
            "disable_cuda": True,
            # The workload's network and batch, in place of the preset's.
            "agent_kwargs": {"layer_norm": False} if self.network == "conv" else {},
            "core": self.core,
            "epochs": self.epochs,
            "minibatches": self.minibatches,
        }


_ENVS = "benchmarks.learning_envs:"
WORKLOADS = {
    "vector": Workload(
        "CartPole-v1", "classic", True, "mlp", 32, 2048, 256, ceiling_group_size=512
    ),
    "scalar": Workload("CartPole-v1", "classic", False, "mlp", 32, 2048, 256),
    "minatar": Workload("MinAtar/Breakout-v0", "minatar", False, "conv", 32, 1024, 256),
    "pong": Workload("ALE/Pong-v5", "impala", True, "nature", 20, 640, 32, ceiling_group_size=32),
    "recurrent": Workload(
        _ENVS + "repeat_previous", "classic", False, "normed", 32, 2048, core="gru"
    ),
    "mujoco": Workload(
        "HalfCheetah-v5", "recipe", False, "normed", 32, 2048, epochs=3, minibatches=4
    ),
}


@dataclass(frozen=True)
class OwnWorkload:
    """A workload above, with the class of own_networks.py that has the same layers."""

    workload: str
    kind: str
    # With any, both sides have other layers than the workload's, which no peer is set up for.
    options: dict[str, Any] = field(default_factory=dict)


OWN_WORKLOADS = {
    "own-vector": OwnWorkload("vector", "Vector"),
    "own-minatar": OwnWorkload("minatar", "Minatar"),
    "own-relu": OwnWorkload("vector", "Relu", {"hidden_sizes": [100, 100], "layer_norm": False}),
    "own-normed": OwnWorkload("vector", "Relu", {"hidden_sizes": [256, 256], "layer_norm": True}),
}

# `solve` ends when the last so many episodes average this.
SOLVE_ENV, SOLVED_EPISODES, SOLVED_RETURN = "CartPole-v1", 100, 475
