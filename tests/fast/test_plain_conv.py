"""The stock `conv` network's acting in C++, against the same weights in float64."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.checks import take
from support.sampled import Echo
from torch.nn import functional

import torchbeast
from torchbeast.acting.native_actor import NativeActor
from torchbeast.agents.networks import SmallConv
from torchbeast.learning.compute import HAS_WIDE_VECTORS
from torchbeast.learning.sparse_conv import skipping_zeros
from torchbeast.learning.wide_layers import on_onednn

pytestmark = [
    pytest.mark.plain,
    pytest.mark.skipif(not HAS_WIDE_VECTORS, reason="the kernels need AVX2"),
]

PLANES, CHOICES = spaces.Box(0, 1, (10, 10, 4), bool), spaces.Discrete(5)


def env_of(space=PLANES, actions=CHOICES):
    return lambda env_index: Echo(env_index, actions, space)


def log_probs(agent, images, layer_norm):
    """For `images` [N, C, H, W]."""

    def activate(x):
        return (functional.layer_norm(x, x.shape[1:]) if layer_norm else x).relu()

    maps = functional.conv2d(images, agent.conv.weight, agent.conv.bias)
    hidden = activate(agent.fc(activate(maps.permute(0, 2, 3, 1).flatten(1))))
    return functional.linear(hidden, agent.policy.weight, agent.policy.bias).log_softmax(-1)


@pytest.mark.parametrize(
    ("space", "prepare", "layer_norm"),
    [
        (PLANES, lambda x: x.permute(0, 3, 1, 2), True),
        (PLANES, lambda x: x.permute(0, 3, 1, 2), False),
        (spaces.Box(0, 255, (3, 7, 9), np.uint8), lambda x: x / 255, True),
        (spaces.Box(-1, 1, (5, 5, 1)), lambda x: x.permute(0, 3, 1, 2), False),
    ],
)
def test_each_step_has_the_log_prob_of_the_weights_that_it_names(
    make_learner, space, prepare, layer_norm
):
    settings = {"agent_kwargs": {"layer_norm": layer_norm}, "learning_rate": 0.003}
    with make_learner(env_of(space), num_actors=70, batch_size=70, **settings) as learner:
        assert type(learner._actor) is NativeActor
        learner.agent.policy.weight.data.normal_(0, 0.1)
        versions, named = [], set()
        for _, rollout in zip(range(6), learner.rollouts(), strict=False):
            versions.append(copy.deepcopy(learner.agent).double())
            for version in rollout.policy_version.unique().tolist():
                own = rollout.policy_version == version
                images = prepare(rollout.steps.observation[:-1][own].double())
                expected = log_probs(versions[version], images, layer_norm)
                expected = expected.gather(1, rollout.action[own][:, None])[:, 0].float()
                torch.testing.assert_close(rollout.log_prob[own], expected, atol=2e-5, rtol=0)
                named.add(version)
            learner.update(rollout)
    assert len(named) > 2


@pytest.mark.parametrize("layer", ["conv", "fc"])
def test_a_policy_that_is_nan_is_refused(make_learner, layer):
    with make_learner(env_of(), agent_kwargs={"layer_norm": False}) as learner:
        getattr(learner.agent, layer).bias.data[0] = math.nan
        with pytest.raises(torchbeast.UsageError, match="policy is NaN"):
            take(learner, 1)


class Subclass(SmallConv):
    pass


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (env_of(), {"agent": Subclass}),
        (env_of(), {"use_lstm": True}),
        (env_of(), {"precision": "bfloat16"}),
        (env_of(spaces.Box(0, 1, (5, 5, 2))), {"normalize_observations": True}),
        (env_of(spaces.Box(0, 1, (5, 5, 2), np.int32)), {}),
        (env_of(spaces.Box(0, 1, (20, 20, 3))), {}),
        (env_of(actions=spaces.Box(0, 1, (2,))), {}),
    ],
)
def test_any_other_agent_acts_in_torch(make_learner, env, settings):
    with make_learner(env, **settings) as learner:
        assert type(learner._actor) is not NativeActor
        learner.update(take(learner, 1)[0])


@pytest.mark.parametrize("layer", ["conv", "fc", "policy"])
def test_tuning_leaves_a_network_plain_but_a_hook_does_not(layer):
    agent = SmallConv(PLANES, CHOICES, torchbeast.Config())
    with skipping_zeros(agent), on_onednn(agent):
        assert NativeActor.takes(agent)
    getattr(agent, layer).register_forward_hook(lambda *_: None)
    assert not NativeActor.takes(agent)
