"""The stock off-policy agents, as a user runs them."""

import json

import gymnasium
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.checks import take_until_each_env_has

import torchbeast
from torchbeast.__main__ import main

SMALL = {"hidden_sizes": [32], "sample_size": 32, "min_steps": 100, "samples_per_insert": 8}


class Detour(gymnasium.Env):
    """The first action must match a cue, but is paid only after the second, in large units."""

    observation_space = spaces.Dict(cue=spaces.Box(90, 110, (1,)), phase=spaces.Discrete(2))
    action_space = spaces.Dict(push=spaces.Box(10, 30, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.error = self.np_random.uniform(95, 105, 1).astype(np.float32), None
        return {"cue": self.cue, "phase": 0}, {}

    def step(self, action):
        if self.error is None:
            self.error = abs(action["push"] - (self.cue - 80)).item()
            return {"cue": 100 + np.float32([self.error / 2]), "phase": 1}, 0, False, False, {}
        return {"cue": self.cue, "phase": 1}, -100 * self.error, True, False, {}


class Choosy(gymnasium.Env):
    """Pays its action, but the best one is ruled out in half of the episodes."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.int8([1, 1, self.np_random.integers(2)])
        return {"action_mask": self.mask}, {}

    def step(self, action):
        assert self.mask[action]
        return {"action_mask": 0 * self.mask}, action, True, False, {}


@pytest.fixture
def settings(tmp_path):
    quick = {"num_servers": 0, "disable_cuda": True, "deterministic": True}
    return {"savedir": tmp_path, "xpid": "run", "seed": 0, **quick}


def greedy_score(run_dir, capsys):
    capsys.readouterr()
    main(["eval", str(run_dir), "--greedy", "--json", "--episodes", "64", "--num_servers", "0"])
    return json.loads(capsys.readouterr().out)["mean_return"]


@pytest.mark.slow
def test_sac_learns_in_any_units(settings, capsys):
    sizes = SMALL | {"samples_per_insert": 16}
    result = torchbeast.train(
        Detour, torchbeast.SAC, agent_kwargs=sizes, total_steps=2500, **settings
    )
    assert greedy_score(result.run_dir, capsys) > -100  # A constant action gets -250.
    assert result.metrics["updates/actor"] == result.metrics["updates/critic"] // 2 > 500


@pytest.mark.slow
def test_r2d2_with_a_core_remembers_a_cue(settings, capsys):
    sizes = {
        "agent_kwargs": SMALL | {"sample_size": 8},
        "env_kwargs": {"wait": 2},
        "unroll_length": 8,
    }
    result = torchbeast.train(envs.Cue, "r2d2", core="gru", total_steps=2500, **sizes, **settings)
    assert greedy_score(result.run_dir, capsys) == 1  # Chance is 0.5.


def test_r2d2_heeds_a_mask(settings):
    result = torchbeast.train(Choosy, "r2d2", agent_kwargs=SMALL, total_steps=600, **settings)
    policy = torchbeast.load(result.run_dir, greedy=True)
    assert [policy({"action_mask": [1, 1, last]}) for last in (0, 1)] == [1, 2]
    assert result.metrics["skipped_updates"] == 0


def test_r2d2_explores_at_a_rate_for_each_env(make_learner):
    with make_learner(envs.Counter, "r2d2", unroll_length=100, num_servers=1) as learner:
        rollout = torchbeast.Rollout.cat(take_until_each_env_has(learner, 2))
    assert torch.equal(rollout.steps.env_id, rollout.env_id.expand(101, -1))
    for env in range(4):
        epsilon, acted = 0.4 ** (1 + 7 * env / 3), rollout.log_prob[:, rollout.env_id == env].exp()
        assert acted.max().item() == pytest.approx(1 - epsilon * 2 / 3)
    assert (rollout.log_prob[:, rollout.env_id == 0].exp() < 0.5).float().mean() > 0.15


def saved_state(learner):
    """The checkpoint's optimisers, and the replay."""
    learner.save()
    checkpoint, replay = (torch.load(learner.run_dir / it) for it in ("model.tar", "replay-0.tar"))
    optimizers = {
        name: it["optimizer_state_dict"]["state"] for name, it in checkpoint["optimizers"].items()
    }
    return optimizers, replay["replays"]


@pytest.fixture
def sac(settings):
    sizes = SMALL | {"samples_per_insert": 2, "replay_steps": 200}
    return settings | {"env": "Pendulum-v1", "agent": "sac", "agent_kwargs": sizes}


def test_a_resume_has_every_optimizer_and_the_replay(sac):
    def draw(replay):
        torch.manual_seed(0)
        return replay.sample(64)[:2]

    with torchbeast.Learner(config=torchbeast.Config(**sac, total_steps=300)) as learner:
        for rollout in learner.rollouts():
            learner.update(rollout)
        before, sample = saved_state(learner), draw(learner.agent.replay)
    assert all(map(len, before[0].values()))
    with torchbeast.Learner(config=torchbeast.Config(**sac, total_steps=600)) as resumed:
        torch.testing.assert_close(saved_state(resumed), before, rtol=0, atol=0)
        assert optree.tree_all(optree.tree_map(torch.equal, draw(resumed.agent.replay), sample))
        resumed.update(next(resumed.rollouts()))
    assert resumed.metrics["updates/critic"] == learner.metrics["updates/critic"] + 4
    assert "WARNING" not in (resumed.run_dir / "out.log").read_text()


@pytest.mark.parametrize(
    ("harm", "changes", "words"),
    [
        (lambda path: path.unlink(), {}, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), {}, "cannot be read"),
        (lambda _: None, {"unroll_length": 4}, "does not fit"),
        (lambda _: None, {"env_kwargs": {"g": 5}}, "another env"),
    ],
)
def test_without_its_replay_a_run_says_so_and_refills(sac, harm, changes, words):
    first = torchbeast.train(**sac, total_steps=150)
    harm(first.run_dir / "replay-0.tar")
    config = torchbeast.Config(**sac | changes, total_steps=400)
    with torchbeast.Learner(config=config) as learner:
        assert learner.agent.replay.num_steps == 0
        results = [learner.update(rollout) for rollout in learner.rollouts()]
    assert (bool(results[0]), bool(results[-1])) == (False, True)
    [warning] = [it for it in (first.run_dir / "out.log").read_text().splitlines() if "WARN" in it]
    assert words in warning
    assert "refills" in warning


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"agent_kwargs": {"replay_steps": 10**12}}, r"replay would take [\d,]{6}\.\d GB of the"),
        ({"agent_kwargs": {"steps": 5}}, "it takes hidden_sizes"),
        ({"agent_kwargs": {"actor_every": 0}}, "actor_every start at 1"),
        ({"env": "CartPole-v1"}, "SAC takes Box actions"),
        ({"agent": "r2d2"}, "R2D2 takes one Discrete action"),
        ({"agent": "ppo"}, "give sac, r2d2, or your module:Name"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(sac, changes, words):
    with pytest.raises(torchbeast.UsageError, match=words):
        torchbeast.Learner(config=torchbeast.Config(**sac | changes))
    assert not list(sac["savedir"].glob("run/*.json"))
