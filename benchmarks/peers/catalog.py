"""Each peer: how it is installed, and the settings at which it was fastest.

They come from single runs on 2 cores: 2 to 4 settings for most workloads, raising the number of
envs and trying 1 and 2 threads, and 4 or 5 for `solve`, on seeds 11 to 13. Policy lag and learning
played no part in choosing those of a workload.
"""

from typing import NamedTuple

from benchmarks.peers.job import Choice

_TORCH = ["torch==2.13.0"]
# Their own requirements would replace a peer's Gymnasium.
_GAMES = ["--no-deps", "ale-py==0.12.1", "minatar==1.0.15", "popgym==1.0.7"]
_PHYSICS = ["box2d==2.3.10", "imageio==2.39.0", "mujoco==4.2.0", "pygame-ce==2.5.9"]


class Peer(NamedTuple):
    name: str
    module: str
    installs: list[list[str]]  # The arguments of each `pip install`.
    choices: dict[str, Choice]  # For each workload that it can train.
    solve: Choice  # On the envs of the vector workload.


_SERIAL = {"serial_mode": True, "async_rl": False}

SAMPLE_FACTORY = Peer(
    "Sample Factory",
    "run_sample_factory",
    [_TORCH, ["sample-factory==2.1.1"], _GAMES, _PHYSICS],
    {
        "vector": Choice(envs=2048, threads=1, options={"num_batches_per_epoch": 32}),
        "scalar": Choice(envs=1024, threads=1, workers=2, options={"num_batches_per_epoch": 16}),
        "minatar": Choice(envs=256, threads=1, workers=2, options={"num_batches_per_epoch": 8}),
        "pong": Choice(envs=32, threads=2, options=_SERIAL),
        "recurrent": Choice(envs=256, threads=1, workers=2, options={"num_batches_per_epoch": 8}),
        "mujoco": Choice(envs=256, threads=1, workers=2, options={"num_batches_per_epoch": 32}),
    },
    solve=Choice(
        envs=128,
        threads=1,
        options={
            **_SERIAL,
            "actor_critic_share_weights": False,
            "batch_size": 512,
            "num_batches_per_epoch": 8,
            "num_epochs": 2,
            "shuffle_minibatches": True,
            "learning_rate": 0.005,
            "gamma": 0.98,
            "gae_lambda": 0.9,
            "ppo_clip_ratio": 0.2,
            "exploration_loss_coeff": 0,
            "value_bootstrap": True,
        },
    ),
)

STABLE_BASELINES3 = Peer(
    "Stable-Baselines3",
    "run_stable_baselines3",
    [_TORCH, ["stable-baselines3==2.9.2", "gymnasium==1.4.0"], _GAMES, _PHYSICS],
    {
        "vector": Choice(envs=4096, threads=2),
        "scalar": Choice(envs=2048, threads=2),
        "minatar": Choice(envs=512, threads=2),
        "pong": Choice(envs=32, threads=2),
        "mujoco": Choice(envs=256, threads=2),
    },
    solve=Choice(
        envs=128,
        threads=1,
        options={
            "policy_kwargs": {},  # Its default network: the policy and the value share no layer.
            "batch_size": 512,
            "n_epochs": 2,
            "learning_rate": 0.005,
            "gamma": 0.98,
            "gae_lambda": 0.9,
        },
    ),
)

PEERS = SAMPLE_FACTORY, STABLE_BASELINES3
