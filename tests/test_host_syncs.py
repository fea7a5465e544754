"""What would make a GPU wait, or end a capture, found with none: meta tensors cannot be read."""

from unittest import mock

import optree
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.checks import take
from support.sampled import Echo
from test_spaces import NEST, WITH_IMAGES
from torch.utils._python_dispatch import TorchDispatchMode

from torchbeast.collective.strategies.strategy import Strategy
from torchbeast.learning.minibatches import minibatches
from torchbeast.learning.readings import readings_of

FRAMES = spaces.Box(0, 255, (4, 36, 36), "uint8")


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        leaves = optree.tree_leaves((arguments, options))
        assert not any(torch.is_tensor(x) and x.is_cpu for x in leaves), function
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        (WITH_IMAGES, NEST, {"preset": "continuous", "use_lstm": True, "minibatches": 2}),
        (FRAMES, spaces.Discrete(3), {"network": "nature", "momentum": 0.9}),
        (FRAMES, spaces.Discrete(3), {"network": "resnet", "use_lstm": True}),
        (FRAMES, spaces.Discrete(3), {"network": "conv", "loss": "appo"}),
    ],
    ids=["nests", "nature", "resnet", "conv"],
)
def test_stock_acting_and_steps_stay_on_the_device(make_learner, observations, actions, settings):
    env = envs.in_mode("single", Echo, space=actions, observation_space=observations)
    with make_learner(env, optimizer="rmsprop", **settings) as learner:
        rollout = take(learner, 1)[0].to("meta")
    agent = learner.agent.to("meta")
    strategy = Strategy(agent.make_optimizer(), mock.Mock())
    with NoHostTensors():
        with torch.no_grad():
            agent.act(optree.tree_map(lambda leaf: leaf[:1], rollout.steps), rollout.state)
        for part in minibatches(rollout, 2, agent.config.minibatches):
            outcome = strategy.step_here(lambda part=part: agent._loss_to_minimise(part), 1.0)
            readings = readings_of(outcome)
    assert len(readings.unread) == len(readings.values) == 5
    assert len(strategy.optimizer.state) == len(list(agent.parameters()))
