"""The envs of the learning suite, behind factories so that no default can know their names.

The peers import this file too, so it needs only Gymnasium, and each env's own package.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

Env = gymnasium.Env[Any, Any]


def cartpole() -> Env:
    return gymnasium.make("CartPole-v1")


def large_rewards() -> Env:
    return wrappers.TransformReward(cartpole(), lambda reward: float(reward) * 1000)


def small_rewards() -> Env:
    return wrappers.TransformReward(cartpole(), lambda reward: float(reward) / 1000)


def odd_observations() -> Env:
    scale, offset = np.array([[1e5, 1e-6, 3e3, 1e-3], [1e6, 0, -5e3, 1]], np.float32)
    space = spaces.Box(-np.inf, np.inf, (4,))
    return wrappers.TransformObservation(cartpole(), lambda seen: seen * scale + offset, space)


def acrobot() -> Env:
    return gymnasium.make("Acrobot-v1")


def taxi() -> Env:
    return gymnasium.make("Taxi-v4")


def lander() -> Env:
    return gymnasium.make("LunarLander-v3")


def door_key() -> Env:
    """Its observations also have a sentence, which no space of a fixed size can hold."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-5x5-v0"))


def repeat_previous() -> Env:
    from popgym.envs.repeat_previous import RepeatPreviousEasy

    return RepeatPreviousEasy()


def pendulum() -> Env:
    return gymnasium.make("Pendulum-v1")


def hopper() -> Env:
    return gymnasium.make("Hopper-v5")


def walker() -> Env:
    return gymnasium.make("Walker2d-v5")


def cheetah() -> Env:
    return gymnasium.make("HalfCheetah-v5")


def ant() -> Env:
    return gymnasium.make("Ant-v5")


def breakout() -> Env:
    return _minatar("breakout")


def space_invaders() -> Env:
    return _minatar("space_invaders")


def asterix() -> Env:
    return _minatar("asterix")


def freeway() -> Env:
    return _minatar("freeway")


def seaquest() -> Env:
    return _minatar("seaquest")


def _minatar(game: str) -> Env:
    """As its -v0 id: all six actions, which are sticky."""
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=False)
