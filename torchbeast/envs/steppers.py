"""Steps some of a group's envs into their part of the reply, whatever their autoreset mode."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.observations import ObservationFormat
from torchbeast.envs.protocol import Array, Block


class Stepper(Protocol):
    def reset(self, seeds: Sequence[int]) -> None:
        """Writes the first observations."""

    def step(self, actions: Array) -> list[Any]:
        """Writes the whole block. Returns the final observations of envs that also reset."""


class SingleEnvs:
    """Plain envs, each reset on the step after its end."""

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        env_indices: Sequence[int],
        observations: ObservationFormat,
        block: Block,
    ) -> None:
        self._envs, limits = zip(*map(_unwrap_time_limit, envs), strict=True)
        self._limits, self._elapsed = np.array(limits), np.zeros(len(envs))
        self._env_indices = env_indices
        self._observations = observations
        self._block = block

    def reset(self, seeds: Sequence[int]) -> None:
        for position, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            try:
                observation, _ = env.reset(seed=seed)
                self._observations.write(observation, self._block.observation, position)
            except ENV_EXCEPTIONS as error:
                raise env_raised(error, [self._env_indices[position]], "reset") from error

    def step(self, actions: Array) -> list[Any]:
        reward, first, terminated, truncated, arrays = self._block
        np.logical_or(terminated, truncated, out=first)
        reward[:] = terminated[:] = truncated[:] = 0
        # This loop is the whole cost of a cheap env, so the usual case is written out in it.
        write, (shape, dtype), array = self._observations.write, self._observations.plain, arrays[0]
        work = zip(range(len(first)), self._envs, actions, first.tolist(), strict=True)
        try:
            for at, env, action, has_ended in work:
                if has_ended:
                    seen, _ = env.reset()
                else:
                    seen, reward[at], is_terminated, is_truncated, _ = env.step(action)
                    if is_terminated or is_truncated:
                        terminated[at], truncated[at] = is_terminated, is_truncated
                if type(seen) is np.ndarray and seen.dtype is dtype and seen.shape == shape:
                    array[at] = seen
                else:
                    write(seen, arrays, at)
        except ENV_EXCEPTIONS as error:
            method = "reset" if has_ended else "step"
            raise env_raised(error, [self._env_indices[at]], method) from error
        self._elapsed += 1
        self._elapsed[first] = 0
        truncated |= self._elapsed >= self._limits
        return []


def _unwrap_time_limit(env: gymnasium.Env[Any, Any]) -> tuple[gymnasium.Env[Any, Any], float]:
    """Takes off what `gymnasium.make` puts outermost, whose work a group does for all at once."""
    limit = math.inf
    if type(env) is TimeLimit:
        env, limit = env.env, env._max_episode_steps
    return (env.env if type(env) is OrderEnforcing else env), limit


class NativeVectorEnv:
    """A vector env, with no loop over envs except over those that just ended."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        env_indices: Sequence[int],
        observations: ObservationFormat,
        block: Block,
    ) -> None:
        self._env = env
        self._env_indices = env_indices
        self._observations = observations
        self._block = block
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))

    def reset(self, seeds: Sequence[int]) -> None:
        # One integer is the only seed that every vector env takes.
        takes_list = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._reset(seed=list(seeds) if takes_list else seeds[0])

    def step(self, actions: Array) -> list[Any]:
        reward, first, terminated, truncated, arrays = self._block
        np.logical_or(terminated, truncated, out=first)
        try:
            observations, *scalars, info = self._env.step(actions)
            for array, values in zip((reward, terminated, truncated), scalars, strict=True):
                array[:] = np.reshape(values, array.shape)
            self._observations.write_batch(observations, arrays)
            if self._mode is AutoresetMode.NEXT_STEP:
                if "final_obs" in info:
                    raise ValueError(
                        'the env resets on the same step, but metadata["autoreset_mode"] does '
                        "not say so. Set it to AutoresetMode.SAME_STEP."
                    )
                return []
            ended = np.flatnonzero(np.logical_or(terminated, truncated, out=first))
            if self._mode is AutoresetMode.SAME_STEP:
                return [info["final_obs"][position] for position in ended]
        except ENV_EXCEPTIONS as error:
            raise env_raised(error, self._env_indices, "step") from error

        finals = [self._observations.read(arrays, position) for position in ended.tolist()]
        if finals:
            self._reset(options={"reset_mask": first.copy()})
        return finals

    def _reset(self, **arguments: Any) -> None:
        try:
            observations, _ = self._env.reset(**arguments)
            self._observations.write_batch(observations, self._block.observation)
        except ENV_EXCEPTIONS as error:
            raise env_raised(error, self._env_indices, "reset") from error
