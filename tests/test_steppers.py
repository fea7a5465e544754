"""However an env gives its observation, the reply holds what NumPy would make of it."""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.group import Group
from torchbeast.envs.members import Members
from torchbeast.errors import EnvError


class Disguised(gymnasium.Env):
    def __init__(self, env_index, space, disguise):
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        self.values, self.disguise = values_of(space, env_index), disguise

    def reset(self, *, seed=None, options=None):
        return np.zeros_like(self.values), {}

    def step(self, action):
        return self.disguise(self.values), 0.0, False, False, {}


def values_of(space, env_index):
    values = np.arange(np.prod(space.shape)).reshape(space.shape) + env_index
    return np.asarray(values, space.dtype)


def observed(space, disguise):
    hello = wire.Hello(env_indices=range(3), seeds=range(3))
    factory = EnvFactory(Disguised, {"space": space, "disguise": disguise})
    members = Members(hello.env_indices, hello.seeds, threading.Event())
    group = Group(factory, hello, members, replaces_envs=False)
    group.first_reply(memoryview(bytearray(group.max_reply_size)))
    group.step(bytes(group.actions_size))
    return group.writer.leaves[0]


@pytest.mark.parametrize(
    "dtype",
    [np.float16, np.float32, np.float64, np.uint8, np.int64, np.dtype("f4").newbyteorder("<")],
)
@pytest.mark.parametrize("shape", [(), (4,), (2, 3)])
def test_an_observation_is_converted_and_not_reinterpreted(shape, dtype):
    space = spaces.Box(0, 99, shape, dtype)
    for disguise in (
        lambda values: values,
        lambda values: values.tolist(),
        lambda values: values.astype(np.int32),
        lambda values: values.astype(values.dtype.newbyteorder()),
        lambda values: np.stack([values, values + 1], -1)[..., 0],
    ):
        expected = [values_of(space, index) for index in range(3)]
        np.testing.assert_array_equal(observed(space, disguise), expected)


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
@pytest.mark.parametrize("disguise", [lambda x: x[:1], lambda x: x[None], lambda _: None])
def test_an_observation_of_another_shape_is_refused_in_our_words_alone(shape, disguise):
    with pytest.raises(EnvError, match="but its space says shape") as caught:
        observed(spaces.Box(0, 99, shape), disguise)
    assert "memoryview" not in str(caught.value)
