"""Builds one env, in this process, that can give its frames."""

import copy
import dataclasses
import os
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.infos import info_of_one
from torchbeast.errors import UsageError
from torchbeast.importing import missing_package


def make_drawn_env(factory: EnvFactory, env_index: int, seed: int) -> gymnasium.Env[Any, Any]:
    # MuJoCo and pygame would first look for a display, and complain.
    if not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    drawn = dataclasses.replace(factory, kwargs={**factory.kwargs, "render_mode": "rgb_array"})
    try:
        env = drawn.make(env_index, seed, 1)
    except UsageError as error:
        if "'render_mode'" not in str(error):
            raise
        # It may draw without being asked.
        env = factory.make(env_index, seed, 1)
    return _FirstEnv(env) if isinstance(env, VectorEnv) else env


def frame_of(env: gymnasium.Env[Any, Any], name: str) -> Any:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    except ModuleNotFoundError as error:
        raise missing_package(error, f"Drawing {name}") from None
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"Cannot draw {name}: {' '.join(str(error).split())}") from None
    if frame is None:
        raise UsageError(
            f"{name} draws nothing. For --video it must be a Gymnasium env that takes "
            'render_mode="rgb_array", and whose render() returns an image.'
        )
    return frame


class _FirstEnv(gymnasium.Env[Any, Any]):
    """The first of a vector env. Any others get its actions, and are not looked at."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        self._envs, self.metadata = envs, envs.metadata
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._first_of(*self._envs.reset(seed=seed, **as_arguments(options)))

    def step(self, action: Any) -> Any:
        space, count = self.action_space, self._envs.num_envs
        empty: Any = create_empty_array(space, count)
        actions = concatenate(space, [action] * count, empty)
        observations, *scalars, infos = self._envs.step(actions)
        observation, info = self._first_of(observations, infos)
        return observation, *(values[0] for values in scalars), info

    def render(self) -> Any:
        frames = self._envs.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._envs.close()

    def _first_of(self, observations: Any, infos: Any) -> Any:
        keys = [key for key, values in infos.items() if not isinstance(values, dict)]
        first = next(iterate(self._envs.observation_space, observations))
        return first, info_of_one(infos, 0, keys)


def as_arguments(options: dict[str, Any] | None) -> dict[str, Any]:
    """For a `reset`, which may change its options, or take none."""
    return {"options": copy.deepcopy(options)} if options else {}
