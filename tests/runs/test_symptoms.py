"""Each symptom is provoked in a real run. test_recipe_learns.py has healthy ones stay quiet."""

import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support.agents import Tiny

import torchbeast
from torchbeast.runs import progress, run


class Noise(gymnasium.Env):
    """Episodes of four steps, in which nothing that the agent sees or does matters."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, unit=1.0, pay=1.0, wage=0.0, actions=3):
        self.unit, self.pay, self.wage = unit, pay, wage
        self.action_space = spaces.Discrete(actions) if actions else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return np.float32(self.unit * self.np_random.normal(size=2))

    def step(self, action):
        self.t += 1
        reward = self.wage + self.pay * self.np_random.normal()
        return self.observe(), reward, self.t == 4, False, {}


class Certain(Tiny):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.heads.bias.data[1] = 30


@pytest.fixture
def warnings_of(small, monkeypatch):
    # A row for every rollout and a line for every row, however fast the machine is.
    monkeypatch.setattr("torchbeast.runs.decision.ROW_SECONDS", 0)
    monkeypatch.setattr(run, "ROW_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)

    def train(agent=None, **settings):
        sizes = {"num_actors": 8, "batch_size": 8, "unroll_length": 16, "total_steps": 4000}
        settings = small | sizes | {"deterministic": True} | settings
        text = (torchbeast.train(Noise, agent, **settings).run_dir / "out.log").read_text()
        found = re.findall(r"WARNING.* Step \d+: (.*)", text)
        statuses = "".join(line for line in text.splitlines() if "Symptoms: " in line)
        assert all(words.removesuffix(".") in statuses for words in found)
        return "\n".join(found)

    return train


@pytest.mark.parametrize(
    ("agent", "settings", "symptom", "flag"),
    [
        (None, {"env_kwargs": {"pay": 0}}, "no reward seen yet", "--entropy_cost"),
        (
            None,
            {"env_kwargs": {"pay": 0, "wage": -1}},
            "every return so far is -4",
            "--entropy_cost",
        ),
        (Tiny, {"env_kwargs": {"unit": 1e4}}, "extreme units", "--normalize_observations"),
        (Tiny, {"env_kwargs": {"unit": 1e-5}}, "extreme units", "--normalize_observations"),
        (Certain, {"barrier_cost": 0}, "entropy collapsed", "--entropy_cost"),
        (None, {}, "the value explains nothing", "--use_lstm"),
        (
            None,
            {"env_kwargs": {"actions": 0}, "learning_rate": 0.1},
            "steps too large",
            "--learning_rate",
        ),
        (None, {"num_actors": 200, "batch_size": 2}, "stale data", "--num_actors"),
    ],
)
def test_a_symptom_is_named_once_with_a_flag(warnings_of, agent, settings, symptom, flag):
    (line,) = [line for line in warnings_of(agent, **settings).splitlines() if symptom in line]
    assert flag in line


def test_the_advice_on_units_works(warnings_of):
    settings = {"env_kwargs": {"unit": 1e4}, "total_steps": 300}
    assert not warnings_of(Tiny, normalize_observations=True, **settings)
    assert not warnings_of(**settings)


def test_an_env_that_has_yet_to_end_an_episode_is_not_blamed(warnings_of):
    assert not warnings_of(env_kwargs={"pay": 0}, unroll_length=1, total_steps=24)


def test_a_resumed_run_is_not_blamed_for_a_return_that_stays(warnings_of):
    assert not warnings_of(Certain, barrier_cost=0, xpid="run", total_steps=100)
    assert not warnings_of(Certain, xpid="run")
