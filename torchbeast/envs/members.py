"""Builds and closes the env objects of a group."""

import logging
import threading
from collections.abc import Sequence

from gymnasium.vector import VectorEnv

from torchbeast.envs.actions import ActionFormat
from torchbeast.envs.factory import AnyEnv, EnvFactory
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.observations import ObservationFormat
from torchbeast.envs.spaces import AnySpace
from torchbeast.envs.steppers import NativeVectorEnv, SingleEnvs, Stepper
from torchbeast.errors import UsageError

logger = logging.getLogger(__name__)

# Many simulators' constructors are not thread-safe, and groups of one process start together.
_construction = threading.Lock()


class Members:
    """Envs and vector envs, each with its slice of the group."""

    def __init__(self, env_indices: Sequence[int]) -> None:
        self._env_indices = list(env_indices)
        self._envs: list[tuple[AnyEnv, slice]] = []

    def build(self, factory: EnvFactory, seeds: Sequence[int]) -> tuple[AnySpace, AnySpace]:
        """Returns the observation space and the action space, which all must share."""
        built, size = 0, len(self._env_indices)
        while built < size:
            env_index = self._env_indices[built]
            try:
                with _construction:
                    env = factory.make(env_index, seeds[built], size - built)
            except UsageError:
                raise
            except ENV_EXCEPTIONS as error:
                raise env_raised(error, [env_index], "its constructor") from error
            count = env.num_envs if isinstance(env, VectorEnv) else 1
            self._envs.append((env, slice(built, built + count)))
            built += count
            if count < 1 or built > size:
                raise UsageError(
                    f"--env {factory.name} makes vector envs of {count}, which cannot fill a "
                    f"group of {size}. Give it a num_envs argument, or set --num_actors to "
                    f"{count} times a multiple of the groups: two a server, or 8 if deterministic."
                )
        spaces, *others = (_spaces_of(env) for env, _ in self._envs)
        for other in others:
            if other != spaces:
                raise UsageError(
                    f"All envs must have the same spaces, but one has {spaces} and another {other}."
                )
        return spaces

    def steppers(
        self, observations: ObservationFormat, actions: ActionFormat
    ) -> list[tuple[Stepper, slice]]:
        singles = [env for env, _ in self._envs if not isinstance(env, VectorEnv)]
        if len(singles) == len(self._env_indices):
            return [(SingleEnvs(singles, self._env_indices, observations, actions), slice(None))]
        steppers: list[tuple[Stepper, slice]] = []
        for env, part in self._envs:
            shared = self._env_indices[part], observations, actions
            if isinstance(env, VectorEnv):
                steppers.append((NativeVectorEnv(env, *shared), part))
            else:
                steppers.append((SingleEnvs([env], *shared), part))
        return steppers

    def close(self) -> None:
        for env, part in self._envs:
            try:
                env.close()
            except ENV_EXCEPTIONS as error:
                logger.warning("%s", env_raised(error, self._env_indices[part], "close"))
        self._envs = []


def _spaces_of(env: AnyEnv) -> tuple[AnySpace, AnySpace]:
    try:
        if isinstance(env, VectorEnv):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space
    except AttributeError as error:
        raise UsageError(f"{error}. An env's constructor must set its spaces.") from None
