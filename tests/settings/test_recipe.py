"""The settings that a run gets if it is given none, and what a user's code then reads."""

import functools
import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support import envs
from support.agents import OwnLoss, Tallying, Tiny, Uniform
from support.checks import take
from support.sampled import Echo

import torchbeast
from torchbeast.agents.actor_critic import name_for_log
from torchbeast.settings import presets, sizes
from torchbeast.settings.recipe import Situation


def settled(learners=1, **settings):
    settings = {"env": "my_envs:maze"} | settings
    settings |= sizes.fleet_size(settings, is_alone=learners == 1)
    return presets.complete(settings, Situation(learners))


def test_neither_the_envs_name_nor_the_cores_change_how_a_run_learns(monkeypatch):
    found = []
    for cores in (1, 2, 64):
        monkeypatch.setattr(sizes, "count_cores", lambda cores=cores: cores)
        for env in ("my_envs:maze", "CartPole-v1", "MinAtar/Breakout-v0", "Hopper-v5"):
            found.append(settled(env=env).model_dump(exclude={"env", "groups_per_server"}))
    assert all(settings == found[0] for settings in found)
    assert found[0]["preset"] == "recipe"


@pytest.mark.slow
def test_the_servers_of_64_cores_keep_the_lag(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "count_cores", lambda: 64)
    settings = {"savedir": tmp_path, "torch_threads": 1, "disable_cuda": True}
    with torchbeast.Learner("CartPole-v1", config=torchbeast.Config(**settings)) as learner:
        for _, rollout in zip(range(20), learner.rollouts(), strict=False):
            learner.update(rollout)
    assert "envs 64, groups 32, servers 16" in (learner.run_dir / "out.log").read_text()
    assert np.nanmean(torchbeast.read_logs(learner.run_dir)["mean_policy_lag"]) < 3


SOME = {
    "num_actors": st.integers(4, 5000),
    "total_steps": st.integers(1, 10**9),
    "unroll_length": st.integers(1, 500),
    "use_lstm": st.booleans(),
    "minibatches": st.integers(1, 40),
}


@given(st.fixed_dictionaries({}, optional=SOME), st.integers(1, 4))
def test_sizes_that_are_left_out_keep_the_lag_and_suit_every_learner(settings, learners):
    config = settled(learners, **settings)
    assert config.model_dump().items() >= settings.items()
    assert learners <= config.num_actors <= config.batch_size
    assert config.batch_size >= learners * config.minibatches


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, (64, 64, 32, 4)),
        ({"num_actors": 6}, (6, 64, 32, 4)),
        ({"num_actors": 640}, (640, 640, 8, 10)),
        ({"num_actors": 640, "use_lstm": True}, (640, 640, 32, 32)),
        ({"total_steps": 20_000}, (8, 8, 32, 2)),
        ({"batch_size": 16}, (16, 16, 32, 4)),
        ({"batch_size": 4, "env_servers": "localhost:4000-4009"}, (10, 4, 32, 1)),
        ({"total_steps": 20_000, "num_servers": 16}, (8, 8, 32, 2)),
        ({"total_steps": 20_000, "learners": 2, "env_servers": "localhost:1-40"}, (80, 80, 25, 4)),
        ({"max_learner_queue_size": 32}, (64, 32, 32, 4)),
    ],
)
def test_sizes_follow_the_one_that_is_given(settings, sizes):
    config = settled(**settings)
    assert (config.num_actors, config.batch_size, config.unroll_length, config.minibatches) == sizes


def test_many_envs_lengthen_a_run_or_get_a_warning(make_learner):
    assert settled(num_actors=2560).total_steps > 3_000_000
    with make_learner("CartPole-v1", num_actors=200, total_steps=20_000) as learner:
        assert "Each env gets only 100 steps" in (learner.run_dir / "out.log").read_text()


@pytest.mark.parametrize(
    ("space", "network"),
    [
        (spaces.Discrete(5), "NormedMlp"),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "NormedMlp"),
        (spaces.Box(0, 1, (10, 10, 4), bool), "SmallConv"),
        (spaces.Box(0, 255, (3, 40, 40), np.uint8), "NatureCnn"),
        (spaces.Box(0, 60_000, (40, 40, 1), np.uint16), "NormedMlp"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"network": "auto"}])
def test_the_network_follows_the_space(small, space, network, settings):
    env = functools.partial(Echo, space=spaces.Discrete(2), observation_space=space)
    result = torchbeast.train(env, total_steps=30, **small, **settings)
    assert name_for_log(result.agent) == network
    loaded = torchbeast.load(result.run_dir).agent
    torch.testing.assert_close(loaded.state_dict(), result.agent.state_dict())


@pytest.mark.parametrize(
    ("space", "dims"),
    [
        (spaces.Box(1e-7, 2e-7, (3,)), (0, 1)),
        (spaces.Box(-(10**6), 10**9, (3,), np.int64), (0, 1)),
        (spaces.Box(0, np.broadcast_to([2, 10, 255], (5, 5, 3)), dtype=np.uint8), (0, 1, 2, 3)),
        (spaces.Box(0, np.broadcast_to([[[1e-5]], [[1e5]]], (2, 5, 6))), (0, 1, 3, 4)),
    ],
)
def test_the_stock_network_standardises_a_box_in_any_units(make_learner, space, dims):
    env = functools.partial(Echo, space=spaces.Discrete(2), observation_space=space)
    with make_learner(env) as learner:
        raw = torchbeast.Rollout.cat(take(learner, 5)).steps.observation[1:]
    assert space.contains(raw[0, 0].numpy())
    std, mean = torch.std_mean(raw.double(), dims, correction=0, keepdim=True)
    expected = ((raw - mean) / std).float()
    torch.testing.assert_close(
        learner.agent.normalizers.observation(raw), expected, atol=1e-4, rtol=0
    )


def test_a_setting_that_a_saved_run_lacks_has_its_old_meaning(small):
    settings = small | {"xpid": "run", "total_steps": 30}
    first = torchbeast.train(envs.Counter, preset="default", **settings)
    metadata = json.loads((path := first.run_dir / "meta.json").read_text())
    del metadata["args"]["barrier_cost"]
    path.write_text(json.dumps(metadata))
    again = torchbeast.train(envs.Counter, **settings | {"total_steps": 60})
    assert again.agent.config == first.agent.config.model_copy(update={"total_steps": 60})
    tuned = torchbeast.train(envs.Counter, init_from=first.run_dir, total_steps=30, **small)
    assert (type(tuned.agent), tuned.agent.config.preset) == (type(first.agent), "recipe")


class OwnReward(Tiny):
    def reward(self, rollout):
        return super().reward(rollout) + 0


@pytest.mark.parametrize(
    ("agent", "settings", "scale"),
    [
        (OwnLoss, {}, 1),
        (OwnReward, {}, 1),
        (lambda *arguments: OwnLoss(*arguments), {}, 1),
        ("support.agents:OwnLoss", {}, 1),
        (None, {"reward_scale": 3}, 3),
    ],
)
def test_rewards_keep_their_units_for_a_users_code(make_learner, agent, settings, scale):
    with make_learner(envs.Counter, agent, **settings) as learner:
        (rollout,) = take(learner, 1)
        learner.update(rollout)
    assert learner.agent.reward(rollout).equal(scale * rollout.steps.reward[1:])


def test_a_custom_agent_with_a_state_keeps_long_columns(tmp_path):
    config = torchbeast.Config(savedir=tmp_path, num_servers=0, num_actors=256, disable_cuda=True)
    for agent, length in ((Uniform, 8), (Tallying, 32)):
        with torchbeast.Learner("CartPole-v1", agent, config) as learner:
            assert take(learner, 1)[0].valid.shape == (length, 256)


def test_an_own_loss_that_would_ignore_the_flag_is_refused(make_learner):
    with make_learner(envs.Counter, OwnLoss, normalize_returns=True) as learner:
        (rollout,) = take(learner, 1)
        with pytest.raises(torchbeast.UsageError, match=r"reward=self.reward\(rollout\)"):
            learner.update(rollout)


@pytest.mark.parametrize("settings", [{}, {"loss": "impala"}])
def test_a_loop_may_call_a_stock_loss_with_no_reward(make_learner, settings):
    with make_learner(envs.Counter, **settings) as learner:
        (rollout,) = take(learner, 1)
    output, _ = learner.agent(rollout.steps, ())
    arguments = output, rollout, learner.config
    raw = torchbeast.impala_loss(*arguments, rollout.steps.reward[1:])
    assert torchbeast.impala_loss(*arguments)[0] == raw[0]


def test_a_custom_agent_reads_a_float_mask_as_it_is(make_learner):
    class Watching(Uniform):
        def forward(self, step, state):
            return super().forward(step, state)[0]._replace(extras=step.observation), state

    space = spaces.Dict(legal=spaces.Box(0, 1, (2,)))
    env = functools.partial(Echo, space=spaces.Discrete(2), observation_space=space)
    with make_learner(env, Watching) as learner:
        rollout = take(learner, 5)[-1]
    assert rollout.extras["legal"].equal(rollout.steps.observation["legal"])


class OwnAct(torchbeast.Agent):
    """Its `act` runs the layers itself, and its extras are what `act` and `forward` were given."""

    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.policy = torchbeast.PolicyHead(3, action_space)

    def forward(self, step, state):
        policy, seen = self.policy(step.observation), step.observation
        return torchbeast.Output(policy, policy.mode[..., 0], seen), state

    def act(self, step, state):
        action = (policy := self.policy(step.observation)).sample()
        through_forward = self(torchbeast.Step(*step), state)[0].extras
        return (action, policy.log_prob(action), (step.observation, through_forward)), state


def test_a_users_act_gets_what_forward_gets_and_only_once(make_learner):
    with make_learner(lambda: gymnasium.make("Pendulum-v1"), OwnAct, xpid="run") as learner:
        take(learner, 5)
    with make_learner(lambda: gymnasium.make("Pendulum-v1"), OwnAct, xpid="run") as learner:
        norm = learner.agent.normalizers.observations["0"]
        mean, std = norm.mean.float(), norm.var.sqrt().float()
        (rollout,) = take(learner, 1)
    expected = ((rollout.steps.observation - mean) / std).clamp(-10, 10)
    torch.testing.assert_close(rollout.extras, (expected, expected), atol=1e-4, rtol=0)
