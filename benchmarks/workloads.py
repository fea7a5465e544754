"""What is measured. A workload fixes the env, the network and the learner's batch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    env: str
    is_vector_env: bool
    network: str
    unroll_length: int
    samples_per_update: int
    ceiling_inference_batch: int
    # Ours to choose.
    num_actors: int
    num_servers: int

    @property
    def batch_size(self) -> int:
        return self.samples_per_update // self.unroll_length

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "env": self.env,
            "vector_env": "auto" if self.is_vector_env else "off",
            "network": self.network,
            "unroll_length": self.unroll_length,
            "batch_size": self.batch_size,
            "num_actors": self.num_actors,
            "num_servers": self.num_servers,
            "disable_cuda": True,
            # The workload's network and loss, in place of the preset's.
            "agent_kwargs": {"layer_norm": False} if self.network == "conv" else {},
            "loss": "impala",
            "minibatches": 1,
        }


WORKLOADS = {
    "vector": Workload("CartPole-v1", True, "mlp", 32, 2048, 256, num_actors=1024, num_servers=1),
    "scalar": Workload("CartPole-v1", False, "mlp", 32, 2048, 256, num_actors=1024, num_servers=4),
    "minatar": Workload(
        "MinAtar/Breakout-v0", False, "conv", 32, 1024, 256, num_actors=512, num_servers=1
    ),
    "pong": Workload("ALE/Pong-v5", True, "nature", 20, 640, 32, num_actors=64, num_servers=1),
}
