"""The recipe learns when one thing changes. The runs are deterministic, so they cannot flake."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from support import envs
from support.agents import OwnLoss, Tiny

import torchbeast

pytestmark = pytest.mark.slow

STEPS = 40_000


def cartpole():
    return gymnasium.make("CartPole-v1")


def paying(scale):
    return lambda: wrappers.TransformReward(cartpole(), lambda reward: reward * scale)


def in_odd_units():
    scale, offset = np.float32([1e5, 1e-6, 3e3, 1e-3]), np.float32([1e6, 0, -5e3, 1])
    space = spaces.Box(-np.inf, np.inf, (4,))
    return wrappers.TransformObservation(cartpole(), lambda seen: seen * scale + offset, space)


class Mixed(gymnasium.Env):
    """Pays 1 for naming the image's brighter half, less the squared distance to a target."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4, 1), np.uint8), target=spaces.Box(-1, 1, (1,))
    )
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-2, 2, (1,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, image = self.np_random.integers(2), np.zeros((4, 4, 1), np.uint8)
        image[2 * self.half : 2 * self.half + 2] = 2
        self.seen = {"image": image, "target": self.np_random.uniform(-1, 1, 1).astype(np.float32)}
        return self.seen, {}

    def step(self, action):
        reward = (action[0] == self.half) - np.square(action[1] - self.seen["target"]).sum()
        return self.seen, reward, True, False, {}


@pytest.fixture
def config(tmp_path, monkeypatch):
    # Symptoms are judged by rows, which would otherwise follow the clock.
    monkeypatch.setattr("torchbeast.runs.decision.ROW_SECONDS", 0)
    quick = {"num_servers": 0, "disable_cuda": True, "deterministic": True}
    return {"savedir": tmp_path, "seed": 1, "total_steps": STEPS, **quick}


def best_of_a_quiet_run(run_dir):
    assert "WARNING" not in (run_dir / "out.log").read_text()
    log = torchbeast.read_logs(run_dir)
    return np.nanmax(log["mean_return_100"][log["total_episodes"] >= 100])


@pytest.mark.parametrize(
    ("env", "unit"),
    [(cartpole, 1), (paying(1000), 1000), (paying(0.001), 0.001), (in_odd_units, 1)],
    ids=["plain", "large rewards", "small rewards", "odd observations"],
)
def test_units_do_not_matter(config, env, unit):
    # Random play gets 22, and the last 100 episodes are most of so short a run.
    assert best_of_a_quiet_run(torchbeast.train(env, **config).run_dir) > 200 * unit


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        (Tiny, {"total_steps": 100_000}),
        (None, {"num_actors": 6}),
        (None, {"num_learners": 2}),
    ],
    ids=["own network", "few envs", "two learners"],
)
def test_cartpole_is_learned_with_one_change(config, agent, settings):
    assert best_of_a_quiet_run(torchbeast.train(cartpole, agent, **config | settings).run_dir) > 120


def test_an_own_loss_learns_from_rewards_in_their_units(config):
    run_dir = torchbeast.train(cartpole, OwnLoss, **config | {"total_steps": 100_000}).run_dir
    assert np.nanmax(torchbeast.read_logs(run_dir)["mean_return_100"]) > 120


def test_a_loop_may_update_on_single_columns(config):
    config |= {"epochs": 1}
    with torchbeast.Learner(cartpole, config=torchbeast.Config(**config)) as learner:
        for rollout in learner.rollouts():
            for column in range(len(rollout.env_id)):
                learner.update(rollout.columns([column]))
    assert learner.metrics["mean_return_100"] > 120


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Mixed, {}),
        (Mixed, {"num_actors": 640, "total_steps": 100_000}),
        (envs.Cue, {"env_kwargs": {"wait": 2}, "use_lstm": True}),
    ],
    ids=["mixed spaces", "many envs", "memory"],
)
def test_a_task_whose_best_return_is_one(config, env, settings):
    result = torchbeast.train(env, **config | {"total_steps": 15_000} | settings)
    assert result.metrics["mean_return_100"] > 0.75  # Chance is 0.5 or less.
