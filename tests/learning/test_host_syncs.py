"""What would make a GPU wait, or end a capture, found with none: meta tensors cannot be read."""

from unittest import mock

import optree
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.checks import take
from support.sampled import NEST, WITH_IMAGES, Echo
from torch.utils._python_dispatch import TorchDispatchMode

from torchbeast.learning import update

FRAMES = spaces.Box(0, 255, (4, 36, 36), "uint8")


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        leaves = optree.tree_leaves((arguments, options))
        assert not any(torch.is_tensor(x) and x.is_cpu for x in leaves), function
        return function(*arguments, **options or {})


RMSPROP = {"preset": "default", "optimizer": "rmsprop"}


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        (WITH_IMAGES, NEST, {"minibatches": 2}),
        (WITH_IMAGES, NEST, RMSPROP | {"preset": "continuous", "use_lstm": True, "minibatches": 2}),
        (FRAMES, spaces.Discrete(3), RMSPROP | {"network": "nature", "momentum": 0.9}),
        (FRAMES, spaces.Discrete(3), RMSPROP | {"network": "resnet", "use_lstm": True}),
        (FRAMES, spaces.Discrete(3), RMSPROP | {"network": "conv", "loss": "appo"}),
        (FRAMES, spaces.Discrete(3), {"preset": "atari", "epochs": 1, "minibatches": 1}),
    ],
    ids=["recipe", "nests", "nature", "resnet", "conv", "atari"],
)
def test_stock_acting_and_steps_stay_on_the_device(make_learner, observations, actions, settings):
    env = envs.in_mode("single", Echo, space=actions, observation_space=observations)
    with make_learner(env, **settings) as learner:
        rollout = take(learner, 1)[0].to("meta")
    agent = learner.agent.to("meta")
    alone, progress = mock.Mock(process_group=None, size=1), mock.Mock(share_done=lambda: 0.5)
    updater = update.Updater(agent, agent.config, alone, [], progress)
    # The one transfer, of all of an update's figures, comes after this.
    with NoHostTensors(), mock.patch.object(update, "read", side_effect=EOFError) as read:
        with torch.no_grad():
            agent.act(optree.tree_map(lambda leaf: leaf[:1], rollout.steps), rollout.state)
        with pytest.raises(EOFError):
            updater.update(rollout)
    readings = read.call_args.args[0][-1]
    assert len(readings.unread) == len(readings.values) >= 9
    assert len(updater.optimizers[""].optimizer.state) == len(list(agent.parameters()))
