"""--vector_env tensor gives the rollouts, the log and the scores that the pool does."""

import functools
import json
import math
import os

import gymnasium
import pytest
import torch
from support import envs, tensor_envs
from support.agents import Uniform
from support.checks import assert_exact, take, take_until_each_env_has
from support.ranks import needs_gpus
from support.tensor_envs import CashOut, Counters

import torchbeast
from torchbeast.__main__ import main

KINDS = {
    "next step": {},
    "same step": {"mode": "SameStep"},
    "ManiSkill's": {"mode": "SameStep", "final_key": "final_observation"},
    "reset by us": {"mode": "Disabled"},
}


class Counting(Uniform):
    """Its state counts all of its env's rows, and its extras are what it was shown."""

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, device=self.logits.device)

    def forward(self, step, state):
        count = state + torch.ones_like(step.reward).cumsum(0)
        output = super().forward(step, ())[0]
        return output._replace(extras=(count, step.env_id, step.info["t"])), count[-1]


@pytest.fixture
def tensor(small):
    return {name: it for name, it in small.items() if name != "num_servers"} | {
        "vector_env": "tensor"
    }


def start(env, agent=None, **settings):
    return torchbeast.Learner(env, agent, torchbeast.Config(**settings))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpus(1))])
@pytest.mark.parametrize("batch_size", [3, 4, 9])
@pytest.mark.parametrize("kind", KINDS)
def test_every_transition_is_that_of_the_plain_env(tensor, kind, batch_size, device):
    settings = {
        "env_kwargs": KINDS[kind],
        "batch_size": batch_size,
        "disable_cuda": device == "cpu",
    }
    with start(Counters, Counting, **tensor | settings, info_keys="t") as learner:
        rollouts = take_until_each_env_has(learner, 12)
    found, rows = assert_exact(rollouts, length=0), dict.fromkeys(range(4), 0)
    for rollout in rollouts:
        count, env_id, t = rollout.extras
        assert torch.equal(t, rollout.steps.observation[..., 2])
        assert torch.equal(env_id, rollout.env_id.expand(6, batch_size))
        for column, env in enumerate(rollout.env_id.tolist()):
            assert rollout.state[column] == rows[env]
            assert count[:, column].tolist() == list(range(rows[env] + 1, rows[env] + 7))
            rows[env] += 5
    ends = [
        it.after[2]
        for env in found
        for it in found[env]
        if it.after[2] == envs.episode_length(0, *it.after[:2])
    ]
    log = torchbeast.read_logs(learner.run_dir)
    assert learner.step == sum(map(len, found.values()))
    assert learner.metrics["total_episodes"] == len(ends)
    for column in ("mean_episode_return", "mean_episode_length"):
        totals = (log[column] * log["episodes"])[log["episodes"] > 0]
        assert totals.sum() == pytest.approx(sum(ends))


def test_with_no_final_observation_the_one_before_stands_in(tensor):
    with start(Counters, **tensor, env_kwargs={"mode": "SameStep", "final_key": None}) as learner:
        rollout = torchbeast.Rollout.cat(take(learner, 12))
    before, after = (
        it[rollout.valid] for it in (rollout.steps.observation[:-1], rollout.steps.observation[1:])
    )
    is_end = before[:, 2] + 1 == 1 + (3 * before[:, 1] + before[:, 0]) % 7
    assert torch.equal(after[:, 2], before[:, 2] + ~is_end)
    assert torch.equal(rollout.terminated[rollout.valid], is_end & (before[:, 1] % 2 == 0))
    assert (rollout.steps.reward[1:][rollout.valid] == 1).all()


def test_such_an_env_does_not_learn_its_time_limit_as_the_end(tensor):
    sizes = {"num_actors": 32, "batch_size": 32, "unroll_length": 8, "total_steps": 25_000}
    rule = {"preset": "default", "learning_rate": 0.01, "discounting": 0.9, "reward_scale": 0.1}
    result = torchbeast.train(CashOut, info_keys="stayed", **tensor | sizes | rule)
    assert result.metrics["info/stayed"] > 0.95


@pytest.mark.parametrize("kind", ["next step", "reset by us"])
def test_options_reach_the_resets(tensor, kind):
    with start(Counters, **tensor, env_kwargs=KINDS[kind], env_options={"bonus": 1}) as learner:
        assert take(learner, 1)[0].steps.reward.max() == 2
        learner.env_options = {"bonus": 5}
        assert take(learner, 6)[-1].steps.reward.max() == 6


def test_stale_columns_are_dropped(tensor):
    with start(Counters, **tensor | {"num_actors": 12}, max_policy_lag=1) as learner:
        take(learner, 10)
    log = torchbeast.read_logs(learner.run_dir)
    assert (log["max_policy_lag"].max(), log["dropped_columns"][-1] > 0) == (1, True)


@pytest.mark.parametrize("kind", ["next step", "same step"])
def test_it_resumes_and_is_evaluated(tensor, kind, capsys):
    run = tensor | {
        "xpid": "run",
        "env_kwargs": KINDS[kind],
        "eval_interval": 100,
        "eval_episodes": 8,
    }
    torchbeast.train(Counters, total_steps=50, **run)
    result = torchbeast.train(total_steps=120, savedir=run["savedir"], xpid="run")
    lengths = [envs.episode_length(0, env, episode) for env in range(4, 8) for episode in (0, 1)]
    assert result.metrics["eval/mean_return"] == sum(lengths) / 8
    main(["eval", str(result.run_dir), "--json", "--episodes", "8"])
    score = json.loads(capsys.readouterr().out)
    assert score["returns"] == [
        envs.episode_length(0, env, it) for env in range(4) for it in (0, 1)
    ]


@pytest.mark.slow
def test_two_learners_each_step_their_share(tensor):
    run = tensor | {"num_learners": 2, "eval_interval": 100, "eval_episodes": 8}
    result = torchbeast.train(Counters, total_steps=120, **run)
    assert result.metrics["step"] >= 120
    lengths = [envs.episode_length(0, env, episode) for env in range(4, 8) for episode in (0, 1)]
    assert result.metrics["eval/mean_return"] == sum(lengths) / 8


@pytest.mark.slow
def test_vmas_trains(tensor):
    with start(tensor_envs.Vmas, **tensor, total_steps=150) as learner:
        norms = [learner.update(rollout)["grad_norm"] for rollout in learner.rollouts()]
    assert all(0 < norm < math.inf for norm in norms)
    assert learner.metrics["total_episodes"] >= 12
    assert torchbeast.read_logs(learner.run_dir)["mean_episode_step"].max() <= 10


def changed(**attributes):
    def make(num_envs, device):
        env = Counters(num_envs, device)
        for name, value in attributes.items():
            setattr(env, name, functools.partial(value, env) if callable(value) else value)
        return env

    return make


def poisoned(env, action):
    env.seen[2, 0] = math.nan
    return Counters.step(env, action)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (envs.Counter, {}, "needs Gymnasium's vector API, but the Counter from .* has no num_envs"),
        ("CartPole-v1", {}, "is a ndarray, not a tensor. Drop --vector_env tensor"),
        (lambda: CashOut(), {}, "makes 32 envs, but this learner needs 4"),
        (changed(auto_reset=False), {}, "Give it auto_reset=True"),
        (
            changed(reset=lambda env, seed: (env.seen, {"log": {}})),
            {"info_keys": "log"},
            "must be a",
        ),
        (changed(metadata={}), {}, "does not say when its envs reset"),
        (changed(mode=gymnasium.vector.AutoresetMode.SAME_STEP), {}, "resets on the same step"),
        (changed(single_observation_space=tensor_envs.Box((5,))), {}, r"is \[4, 4\], but its"),
        (changed(step=poisoned), {}, "Env 2 gave an observation that is NaN"),
        (changed(step=lambda *_: 1 / 0), {}, "envs 0-3 failed in step:(?s:.*)ZeroDivisionError"),
        (Counters, {"env_servers": "unix:$HOME/s"}, "in the learner. Drop --env_servers"),
        (CashOut, {"vector_env": "auto", "num_servers": 0}, "give polybeast --vector_env tensor"),
    ],
)
def test_a_fault_is_named(tensor, env, settings, words):
    settings = {
        k: os.path.expandvars(it) if k == "env_servers" else it for k, it in settings.items()
    }
    with pytest.raises((torchbeast.UsageError, torchbeast.EnvError), match=words):
        torchbeast.train(env, total_steps=50, **tensor | settings)


def test_a_vector_env_of_tensors_is_told_of_the_flag(small):
    class Tensors(Counters):
        def __init__(self, num_envs):
            super().__init__(num_envs, "cpu")

        def step(self, action):
            return super().step(torch.as_tensor(action))

    run_dir = torchbeast.train(Tensors, total_steps=20, **small).run_dir
    assert "give polybeast --vector_env tensor" in (run_dir / "out.log").read_text()


def test_an_ids_time_limit_reaches_its_batch(tensor, monkeypatch):
    limits = []

    def make(num_envs, device, max_episode_steps=None):
        limits.append(max_episode_steps)
        return Counters(num_envs, device)

    spec = gymnasium.envs.registration.EnvSpec(
        "Batch-v0", vector_entry_point=make, max_episode_steps=7
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    torchbeast.train(spec.id, total_steps=10, **tensor)
    assert limits == [7]
