"""Running statistics, against NumPy on all the data."""

import numpy as np
import pytest
import torch
from support import envs
from support.agents import Uniform
from support.checks import take, transitions_by_env

import torchbeast


def test_a_running_norm_has_the_moments_of_all_its_batches():
    random, norm = np.random.default_rng(0), torchbeast.RunningNorm([2])
    batches = [random.normal([1e4, -3], [0.1, 5], (count, 3, 2)) for count in (0, 1, 7, 0, 40)]
    for batch in batches:
        norm.update(torch.from_numpy(batch))
    data = np.concatenate(batches).reshape(-1, 2)
    np.testing.assert_allclose(norm.mean, data.mean(0))
    np.testing.assert_allclose(norm.var, data.var(0), rtol=1e-5)
    expected = (data - data.mean(0)) / data.std(0)
    np.testing.assert_allclose(norm(torch.from_numpy(data)), expected, atol=1e-4)


def test_normed_cnn_standardises_each_pixel(make_learner):
    shape = 2, 36, 40
    with make_learner(envs.Frames, network="normed_cnn", env_kwargs={"shape": shape}) as learner:
        rollouts = take(learner, 4)
    frames = np.concatenate([it.steps.observation[1:].flatten(0, 1) for it in rollouts])
    agent, steps, seen = learner.agent, rollouts[0].steps, []
    agent.convs.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    agent(steps, ())
    expected = (steps.observation.flatten(0, 1).numpy() - frames.mean(0)) / np.sqrt(
        frames.var(0) + 1
    )
    np.testing.assert_allclose(torch.cat(seen), expected, atol=1e-4)


@pytest.mark.plain
def test_rewards_are_divided_by_the_size_of_the_discounted_return(make_learner):
    settings = {"normalize_returns": True, "discounting": 0.9, "reward_scale": 3, "batch_size": 9}
    with make_learner(lambda env_index: envs.Counter(env_index, 12), **settings) as learner:
        rollouts = take(learner, 6)
    returns = [
        sum(3 * 0.9**age for age in range(int(transition.after[2])))
        for transitions in transitions_by_env(rollouts).values()
        for transition in transitions
    ]
    expected = 3 * rollouts[0].steps.reward[1:] / np.sqrt(np.mean(np.square(returns)))
    torch.testing.assert_close(learner.agent.reward(rollouts[0]), expected)
    assert learner.metrics["mean_return_100"] == 12
    output, _ = learner.agent(rollouts[0].steps, ())
    with pytest.raises(torchbeast.UsageError, match=r"reward=self.reward\(rollout\)"):
        torchbeast.impala_loss(output, rollouts[0], learner.config)


@pytest.mark.plain
def test_any_agent_sees_standardised_floats_also_after_a_resume(make_learner):
    class Watching(Uniform):
        def forward(self, step, state):
            output, state = super().forward(step, state)
            return output._replace(extras=step.observation), state

        def observe(self, rollout):
            pass  # Without super().

    with make_learner(envs.Nested, Watching, normalize_observations=True, xpid="run") as learner:
        raw = torchbeast.Rollout.cat(take(learner, 10)).steps.observation["z"][1:].flatten(0, 1)
    with make_learner(envs.Nested, Watching, xpid="run") as learner:
        (rollout,) = take(learner, 1)
    expected = (rollout.steps.observation["z"] - raw.mean(0)) / raw.std(0, correction=0)
    torch.testing.assert_close(rollout.extras["z"], expected.clamp(-10, 10), atol=1e-4, rtol=0)
    torch.testing.assert_close(rollout.extras["a"], rollout.steps.observation["a"])
    assert learner.agent.forward(step=rollout.steps, state=())[0].extras["z"].abs().mean() < 2
    direct = learner.agent.forward(rollout.steps, ())[0].extras["z"]
    assert direct.equal(learner.agent(rollout.steps, ())[0].extras["z"])
