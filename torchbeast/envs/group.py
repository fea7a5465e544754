"""A group: the envs that step together behind one link."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from torchbeast.envs import protocol
from torchbeast.envs.factory import AnyEnv, EnvFactory
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.observations import ObservationFormat, check_finite
from torchbeast.envs.spaces import AnySpace
from torchbeast.envs.steppers import NativeVectorEnv, SingleEnvs, Stepper
from torchbeast.errors import EnvError, UsageError

logger = logging.getLogger(__name__)

# Many simulators' constructors are not thread-safe, and groups of one process start together.
_construction = threading.Lock()


class Group:
    """Build, reset, step and close a group on one thread, as OpenGL needs.

    Replies are views of the buffer given to `reset`, and valid until the next step.
    """

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], seeds: Sequence[int]
    ) -> None:
        self._env_indices = np.array(env_indices)
        self._seeds = list(seeds)
        self._size = len(env_indices)
        self._envs: list[tuple[AnyEnv, slice]] = []
        try:
            self._build(factory)
            self.observation_space, self.action_space = self._common_spaces()
            self._observations = ObservationFormat(self.observation_space)
        except BaseException:
            self.close()
            raise
        self.actions_size = self._size * np.dtype(np.int64).itemsize
        self.max_reply_size = protocol.max_reply_size(self._observations.leaves, self._size)
        self._returns = np.zeros(self._size)
        self._lengths = np.zeros(self._size, np.int64)

    def reset(self, buffer: memoryview) -> memoryview:
        """Starts every env. `buffer` holds `max_reply_size` zero bytes."""
        self._writer = protocol.ReplyWriter(buffer, self._observations.leaves, self._size)
        # The episode totals keep the precision that the wire's float32 rewards lose.
        self._block = self._writer.block._replace(reward=np.zeros(self._size))
        self._steppers = self._make_steppers()
        for stepper, part in self._steppers:
            stepper.reset(self._seeds[part])
        self._block.first[:] = True
        self._observations.check_values(self._block.observation, self._env_indices)
        return self._writer.reply

    def step(self, action_bytes: bytes | memoryview) -> memoryview:
        actions = self._read_actions(action_bytes)
        finals = [
            final for stepper, part in self._steppers for final in stepper.step(actions[part])
        ]
        self._writer.block.reward[:] = self._block.reward
        check_finite("reward", self._writer.block.reward, self._env_indices)
        self._observations.check_values(self._block.observation, self._env_indices)

        self._writer.clear_events()
        ended = (self._block.terminated | self._block.truncated).nonzero()[0]
        self._count_episodes(ended)
        if finals:
            self._write_final_observations(finals, ended[self._block.first[ended]])
        return self._writer.reply

    def close(self) -> None:
        for env, part in self._envs:
            try:
                env.close()
            except ENV_EXCEPTIONS as error:
                logger.warning("%s", env_raised(error, self._env_indices[part].tolist(), "close"))
        self._envs = []

    def _build(self, factory: EnvFactory) -> None:
        built = 0
        while built < self._size:
            env_index = int(self._env_indices[built])
            try:
                with _construction:
                    env = factory.make(env_index, self._seeds[built], self._size - built)
            except UsageError:
                raise
            except ENV_EXCEPTIONS as error:
                raise env_raised(error, [env_index], "its constructor") from error
            count = env.num_envs if isinstance(env, VectorEnv) else 1
            self._envs.append((env, slice(built, built + count)))
            built += count
            if count < 1 or built > self._size:
                raise UsageError(
                    f"--env {factory.name} makes vector envs of {count}, which cannot fill a "
                    f"group of {self._size}. Give it a num_envs argument, or set --num_actors "
                    f"to a multiple of {2 * count} times --num_servers."
                )

    def _common_spaces(self) -> tuple[AnySpace, spaces.Discrete]:
        (observation_space, action_space), *others = (_spaces_of(env) for env, _ in self._envs)
        for other in others:
            if other != (observation_space, action_space):
                raise UsageError(
                    f"All envs must have the same spaces, but one has "
                    f"{(observation_space, action_space)} and another {other}."
                )
        if not isinstance(action_space, spaces.Discrete):
            raise UsageError(
                f"The env's action space is {action_space}, but only Discrete is supported. "
                "Wrap the env, for example in gymnasium.wrappers.DiscretizeAction."
            )
        return observation_space, action_space

    def _make_steppers(self) -> list[tuple[Stepper, slice]]:
        indices, observations = self._env_indices.tolist(), self._observations
        singles = [env for env, _ in self._envs if not isinstance(env, VectorEnv)]
        if len(singles) == self._size:
            return [(SingleEnvs(singles, indices, observations, self._block), slice(None))]
        steppers: list[tuple[Stepper, slice]] = []
        for env, part in self._envs:
            shared = indices[part], observations, self._block.envs(part)
            if isinstance(env, VectorEnv):
                steppers.append((NativeVectorEnv(env, *shared), part))
            else:
                steppers.append((SingleEnvs([env], *shared), part))
        return steppers

    def _read_actions(self, action_bytes: bytes | memoryview) -> protocol.Array:
        if len(action_bytes) != self.actions_size:
            raise EnvError(f"got {len(action_bytes)} bytes of actions, not {self.actions_size}")
        # Read as unsigned, a negative index is too large as well.
        indices = np.frombuffer(action_bytes, np.uint64)
        if indices.max() >= self.action_space.n:
            raise EnvError(
                f"the agent chose action {indices.view(np.int64)[indices.argmax()]}, but "
                f"{self.action_space} takes 0 to {self.action_space.n - 1}, counted from its start"
            )
        return indices.astype(self.action_space.dtype) + self.action_space.start

    def _count_episodes(self, ended: protocol.Array) -> None:
        self._returns += self._block.reward
        self._lengths += 1
        if ended.size:
            self._writer.add_episodes(ended, self._returns[ended], self._lengths[ended])
        self._returns[self._block.first] = 0
        self._lengths[self._block.first] = 0

    def _write_final_observations(self, finals: Sequence[Any], envs: protocol.Array) -> None:
        arrays = self._writer.add_final_observations(envs)
        for position, final in enumerate(finals):
            try:
                self._observations.write(final, arrays, position)
            except (ValueError, TypeError) as error:
                raise env_raised(error, [self._env_indices[envs[position]]], "step") from error
        self._observations.check_values(arrays, self._env_indices[envs])


def _spaces_of(env: AnyEnv) -> tuple[AnySpace, AnySpace]:
    try:
        if isinstance(env, VectorEnv):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space
    except AttributeError as error:
        raise UsageError(f"{error}. An env's constructor must set its spaces.") from None
