"""Builds, rebuilds and closes the env objects of a group."""

import bisect
import itertools
import logging
import threading
from collections.abc import Sequence

from gymnasium.vector import VectorEnv

from torchbeast.envs.actions import ActionFormat
from torchbeast.envs.closing import CloseDeadline
from torchbeast.envs.construction import turn_to_build
from torchbeast.envs.factory import AnyEnv, EnvFactory
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.infos import InfoFormat
from torchbeast.envs.observations import ObservationFormat
from torchbeast.envs.options import Options
from torchbeast.envs.protocol import Block
from torchbeast.envs.seeds import replacement_seed
from torchbeast.envs.spaces import AnySpace
from torchbeast.envs.steppers import NativeVectorEnv, SingleEnvs, Stepper
from torchbeast.errors import UsageError

logger = logging.getLogger(__name__)


class Members:
    """Envs and vector envs, each known by its first position in the group."""

    def __init__(
        self, env_indices: Sequence[int], seeds: Sequence[int], is_abandoned: threading.Event
    ) -> None:
        self._is_abandoned = is_abandoned
        self._env_indices, self._seeds = list(env_indices), list(seeds)
        self._envs: dict[int, AnyEnv] = {}
        self._factories: list[EnvFactory] = []  # By position.

    def build(self, factory: EnvFactory, tasks: Sequence[int]) -> tuple[AnySpace, AnySpace]:
        """Returns the observation space and the action space, which all must share."""
        factories, built = factory.split(), 0
        if max(tasks, default=0) >= len(factories):
            raise UsageError(f"It has fewer tasks than the run: {factory.name}. Fix its --env.")
        for task, neighbours in itertools.groupby(tasks or [0] * len(self._env_indices)):
            self._factories += [factories[task]] * len(list(neighbours))
            size = len(self._factories)
            while built < size:
                count = _count_of(self._make(built, size - built))
                built += count
                if count < 1 or built > size:
                    raise UsageError(
                        f"--env {factory.name} makes vector envs of {count}, which cannot fill a "
                        f"group of {size}. Give it a num_envs argument, or set --num_actors (for "
                        f"--eval_interval, --eval_num_actors) to {count} times a multiple of the "
                        "groups: --groups_per_server a server, or 8 in deterministic training."
                    )
        self._firsts, self._spaces = list(self._envs), _spaces_of(self._envs[0])
        for first in self._envs:
            self._check_spaces(first)
        return self._spaces

    def steppers(
        self, observations: ObservationFormat, actions: ActionFormat, options: Options
    ) -> list[tuple[Stepper, slice]]:
        self._formats = observations, actions, options
        singles = [env for env in self._envs.values() if not isinstance(env, VectorEnv)]
        if len(singles) == len(self._env_indices):
            all_of_them = SingleEnvs(singles, self._env_indices, *self._formats)
            self._steppers: list[tuple[Stepper, slice]] = [(all_of_them, slice(0, len(singles)))]
        else:
            self._steppers = [self._own_stepper(first) for first in self._envs]
        return self._steppers

    def first_of(self, position: int) -> int:
        return self._firsts[bisect.bisect(self._firsts, position) - 1]

    def rebuild(self, first: int, block: Block, infos: InfoFormat) -> None:
        """Replaces a member, and writes its reset. A vector env goes whole: ale-py can hang."""
        part = self._part_at(first)
        self._close(first)
        self._seeds[part] = map(replacement_seed, self._seeds[part], self._env_indices[part])
        env = self._make(first, part.stop - first)
        self._check_spaces(first)
        if self._part_at(first) != part:
            raise UsageError(
                f"--env {self._factories[first].name} must make vector envs of one size."
            )

        own = block.envs(part)
        resets = self._own_stepper(first)[0].reset(self._seeds[part], own.observation, infos.keys)
        for position, info in enumerate(resets):
            infos.write(info, own.info, position)
        own.reward[:] = own.terminated[:] = own.truncated[:] = 0
        own.first[:] = True
        stepper, whole = next(pair for pair in self._steppers if first < pair[1].stop)
        stepper.adopt(env, first - whole.start)

    def close(self) -> None:
        for first in list(self._envs):
            self._close(first)

    def _make(self, first: int, num_envs: int) -> AnyEnv:
        env_index = self._env_indices[first]
        with turn_to_build(self._is_abandoned):
            try:
                env = self._factories[first].make(env_index, self._seeds[first], num_envs)
            except UsageError:
                raise
            except ENV_EXCEPTIONS as error:
                raise env_raised(error, [env_index], "its constructor") from error
        self._envs[first] = env
        return env

    def _close(self, first: int) -> None:
        env_indices = self._env_indices[self._part_at(first)] or self._env_indices[first:]
        try:
            self._envs.pop(first).close()
        except ENV_EXCEPTIONS as error:
            logger.warning("%s", env_raised(error, env_indices, "close"))
        CloseDeadline.note_close()

    def _part_at(self, first: int) -> slice:
        return slice(first, first + _count_of(self._envs[first]))

    def _own_stepper(self, first: int) -> tuple[Stepper, slice]:
        env, part = self._envs[first], self._part_at(first)
        if isinstance(env, VectorEnv):
            return NativeVectorEnv(env, self._env_indices[part], *self._formats), part
        return SingleEnvs([env], self._env_indices[part], *self._formats), part

    def _check_spaces(self, first: int) -> None:
        if (other := _spaces_of(self._envs[first])) != self._spaces:
            raise UsageError(
                f"All envs must have the same spaces, but {self._factories[0].name} has "
                f"{self._spaces} and {self._factories[first].name} has {other}."
            )


def _count_of(env: AnyEnv) -> int:
    return env.num_envs if isinstance(env, VectorEnv) else 1


def _spaces_of(env: AnyEnv) -> tuple[AnySpace, AnySpace]:
    try:
        if isinstance(env, VectorEnv):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space
    except AttributeError as error:
        raise UsageError(f"{error}. An env's constructor must set its spaces.") from None
