"""Small tasks with a known best return. The runs are deterministic, so they cannot flake."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import envs

import torchbeast

QUICK = {"num_actors": 32, "batch_size": 32, "unroll_length": 8, "learning_rate": 0.01}
LOSSES = {"impala": {}, "appo": {"loss": "appo", "epochs": 2, "minibatches": 2}}


class CashOut(gymnasium.Env):
    """Staying pays 1 for ever, which is worth 10. Leaving pays 4 and ends.

    A time limit cuts each episode after two steps. To take that for an end makes leaving better.
    """

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 4.0 if action else 1.0, bool(action), False, {"stayed": action == 0}


class Aim(gymnasium.Env):
    """Pays minus the squared distance to a target, which lies away from zero."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(1, 5, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.offset, {}

    def step(self, action):
        return self.offset, -np.square(action - 3 - self.offset).sum(), True, False, {}


@pytest.fixture(params=LOSSES)
def train(request, small):
    def train(env, **settings):
        settings = small | QUICK | LOSSES[request.param] | settings
        return torchbeast.train(env, preset="default", deterministic=True, **settings).metrics

    return train


@pytest.mark.slow
def test_a_task_that_needs_memory(train):
    metrics = train(envs.Cue, env_kwargs={"wait": 2}, use_lstm=True, total_steps=25_000)
    assert metrics["mean_return_100"] > 0.95  # Chance is 0.5, and the best is 1.


def test_a_task_that_needs_bootstrapping_through_a_time_limit(train):
    def env():
        return gymnasium.wrappers.TimeLimit(CashOut(), 2)

    metrics = train(env, discounting=0.9, reward_scale=0.1, info_keys="stayed", total_steps=25_000)
    assert metrics["info/stayed"] > 0.95


@pytest.mark.slow
def test_a_task_with_continuous_actions(train):
    metrics = train(Aim, entropy_cost=0, learning_rate=0.004, total_steps=50_000)
    assert metrics["mean_return_100"] > -0.3  # A constant action gets -0.67, and the best is 0.
