"""Named presets and speed workloads must not move when the defaults do."""

import pytest

from benchmarks.workloads import WORKLOADS
from torchbeast.settings import presets, sizes

COMMON = {
    "num_actors": 64,
    "num_servers": None,
    "groups_per_server": 1,
    "episodic_life": False,
    "max_learner_queue_size": None,
    "max_policy_lag": None,
    "network": "auto",
    "agent_kwargs": {},
    "core": "none",
    "use_lstm": False,
    "total_steps": 1_000_000,
    "batch_size": 32,
    "unroll_length": 32,
    "loss": "impala",
    "epochs": 1,
    "minibatches": 1,
    "clip_ratio": 0.2,
    "trace_lambda": 1.0,
    "discounting": 0.99,
    "entropy_cost": 0.01,
    "baseline_cost": 0.5,
    "reward_clipping": "none",
    "reward_scale": 1.0,
    "normalize_returns": False,
    "normalize_observations": False,
    "optimizer": "adam",
    "learning_rate": 0.001,
    "alpha": 0.99,
    "momentum": 0.0,
    "epsilon": 1e-5,
    "grad_norm_clipping": 40.0,
}
ATARI = {
    "optimizer": "rmsprop",
    "epsilon": 0.01,
    "reward_clipping": "abs_one",
    "episodic_life": True,
}
PRESETS = {
    "default": {},
    "classic": {
        **{"loss": "appo", "num_actors": 256, "num_servers": 1, "total_steps": 1_500_000},
        **{"trace_lambda": 0.9, "reward_scale": 0.05},
        **{"entropy_cost": 0.0005, "learning_rate": 0.003},
    },
    "continuous": {
        **{"loss": "appo", "total_steps": 3_000_000, "batch_size": 64},
        **{"epochs": 3, "minibatches": 4, "discounting": 0.98, "trace_lambda": 0.9},
        **{"entropy_cost": 0.0, "learning_rate": 0.002},
        **{"normalize_observations": True, "normalize_returns": True},
    },
    "minatar": {
        **{"loss": "appo", "num_actors": 128, "total_steps": 5_000_000, "batch_size": 64},
        **{"unroll_length": 16, "minibatches": 4, "trace_lambda": 0.8},
        **{"reward_scale": 0.3, "learning_rate": 0.003},
    },
    "impala": {
        **ATARI,
        **{"optimizer": "tf_rmsprop", "total_steps": 50_000_000},
        **{"unroll_length": 20, "learning_rate": 0.0006},
    },
    "torchbeast": {
        **ATARI,
        **{"network": "resnet", "num_actors": 4, "num_servers": 4, "groups_per_server": 2},
        **{"total_steps": 100_000, "batch_size": 8, "unroll_length": 80},
        **{"entropy_cost": 0.0006, "learning_rate": 0.00048},
    },
}
CARTPOLE = PRESETS["classic"] | {"network": "mlp", "batch_size": 64, "num_actors": 512}
SPEED = {
    "vector": CARTPOLE,
    "scalar": CARTPOLE | {"num_servers": None},
    "minatar": PRESETS["minatar"]
    | {"network": "conv", "agent_kwargs": {"layer_norm": False}}
    | {"batch_size": 32, "unroll_length": 32, "minibatches": 1},
    "pong": PRESETS["impala"] | {"network": "nature"},
    "recurrent": CARTPOLE | {"network": "normed", "num_servers": None, "core": "gru"},
    "mujoco": {
        **{"network": "normed", "batch_size": 64, "loss": "ppo", "epochs": 3, "minibatches": 4},
        **{"trace_lambda": 0.85, "discounting": 0.995, "entropy_cost": 0.0},
        **{"optimizer": "muon", "learning_rate": 0.003},
        **{"normalize_observations": True, "normalize_returns": True},
    },
}


@pytest.fixture
def resolved(monkeypatch):
    monkeypatch.setattr(sizes, "count_cores", lambda: 2)

    def resolve(settings):
        config = presets.complete(settings | sizes.fleet_size(settings, is_alone=True))
        return {name: getattr(config, name) for name in COMMON}

    return resolve


@pytest.mark.parametrize("name", PRESETS)
def test_a_named_preset_keeps_its_settings(name, resolved):
    assert resolved({"env": "CartPole-v1", "preset": name}) == COMMON | PRESETS[name]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_speed_workload_keeps_its_settings(name, resolved):
    assert resolved(WORKLOADS[name].settings) == COMMON | SPEED[name]
