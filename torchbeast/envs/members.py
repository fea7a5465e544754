"""Builds, rebuilds and closes the env objects of a group."""

import bisect
import itertools
import logging
import math
import sys
from collections.abc import Callable, Sequence
from threading import current_thread, main_thread

from gymnasium.vector import VectorEnv

from torchbeast.envs import wrappers
from torchbeast.envs.actions import ActionFormat
from torchbeast.envs.factory import AnyEnv, EnvFactory
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.infos import InfoFormat
from torchbeast.envs.observations import ObservationFormat
from torchbeast.envs.options import Options
from torchbeast.envs.protocol import Block
from torchbeast.envs.seeds import replacement_seed, seed_torch
from torchbeast.envs.spaces import AnySpace, holdable_part
from torchbeast.envs.steppers import NativeVectorEnv, SingleEnvs, Stepper
from torchbeast.errors import EnvError, UsageError

logger = logging.getLogger(__name__)

_SPACES = "observation", "action"


class Members:
    """Envs and vector envs, each known by its first position in the group."""

    def __init__(
        self,
        env_indices: Sequence[int],
        seeds: Sequence[int],
        is_abandoned: Callable[[], bool] = lambda: False,
        note_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._is_abandoned, self._note_close = is_abandoned, note_close
        self.notes: dict[str, None] = {}  # For the user, in order.
        self.vector_size = 1  # Of vector envs that are not made to measure.
        self._claims: dict[int, list[int]] = {}
        self.env_indices, self.seeds = list(env_indices), list(seeds)
        self._envs: dict[int, AnyEnv] = {}
        self._factories: list[EnvFactory] = []  # By position.

    def build(self, factory: EnvFactory, tasks: Sequence[int]) -> tuple[AnySpace, AnySpace]:
        """Returns the observation space and the action space, which all must share."""
        factories, built = factory.split(), 0
        if max(tasks, default=0) >= len(factories):
            raise UsageError(f"It has fewer tasks than the run: {factory.name}. Fix its --env.")
        for task, neighbours in itertools.groupby(tasks or [0] * len(self.env_indices)):
            self._factories += [factories[task]] * len(list(neighbours))
            size = len(self._factories)
            while built < size:
                count = _count_of(self._make(built, size - built))
                if count != size - built or not factories[task].takes_num_envs:
                    self.vector_size = math.lcm(self.vector_size, count or 1)
                built += count
                if count < 1 or built > size:
                    raise UsageError(
                        f"--env {factory.name} makes vector envs of {count}, which cannot fill a "
                        f"group of {size}. Give it a num_envs argument, or set --num_actors to "
                        f"{count} times a multiple of the groups: --groups_per_server a server, "
                        "or 8 in deterministic training."
                    )
        self._firsts, self._spaces = list(self._envs), self._spaces_of(self._envs[0])
        for first in self._envs:
            self._check_spaces(first)
        return self._spaces

    def steppers(
        self, observations: ObservationFormat, actions: ActionFormat, options: Options
    ) -> list[tuple[Stepper, slice]]:
        self._formats = observations, actions, options
        singles = [env for env in self._envs.values() if not isinstance(env, VectorEnv)]
        if len(singles) == len(self.env_indices):
            all_of_them = SingleEnvs(singles, self.env_indices, *self._formats)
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
        self.seeds[part] = map(replacement_seed, self.seeds[part], self.env_indices[part])
        env = self._make(first, part.stop - first)
        self._check_spaces(first)
        if self._part_at(first) != part:
            raise UsageError(
                f"--env {self._factories[first].name} must make vector envs of one size."
            )

        own = block.envs(part)
        resets = self._own_stepper(first)[0].reset(self.seeds[part], own.observation, infos.keys)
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
        env_index, factory = self.env_indices[first], self._factories[first]
        if self._is_abandoned():
            raise EnvError("its learner has left")
        # A constructor may be the first to import it. A learner's own is not ours to seed.
        may_seed = "torch" not in sys.modules and current_thread() is main_thread()
        try:
            env = self._envs[first] = factory.make(env_index, self.seeds[first], num_envs)
            self._claims[first] = wrappers.claim(env, factory.name)
            self.notes |= dict.fromkeys(wrappers.check_statistics(env, factory.name))
        except UsageError:
            raise
        except ENV_EXCEPTIONS as error:
            raise env_raised(error, [env_index], "its constructor") from error
        if may_seed:
            seed_torch(self.seeds[0])
        return env

    def _close(self, first: int) -> None:
        env_indices = self.env_indices[self._part_at(first)] or self.env_indices[first:]
        try:
            self._envs.pop(first).close()
        except ENV_EXCEPTIONS as error:
            logger.warning("%s", env_raised(error, env_indices, "close"))
        wrappers.release(self._claims.pop(first, []))
        self._note_close()

    def _part_at(self, first: int) -> slice:
        return slice(first, first + _count_of(self._envs[first]))

    def _own_stepper(self, first: int) -> tuple[Stepper, slice]:
        env, part = self._envs[first], self._part_at(first)
        if isinstance(env, VectorEnv):
            return NativeVectorEnv(env, self.env_indices[part], *self._formats), part
        return SingleEnvs([env], self.env_indices[part], *self._formats), part

    def _check_spaces(self, first: int) -> None:
        if (other := self._spaces_of(self._envs[first])) != self._spaces:
            raise UsageError(
                f"All envs must have the same spaces, but {self._factories[0].name} has "
                f"{self._spaces} and {self._factories[first].name} has {other}."
            )

    def _spaces_of(self, env: AnyEnv) -> tuple[AnySpace, AnySpace]:
        prefix = "single_" * isinstance(env, VectorEnv)
        try:
            observations, actions = (getattr(env, f"{prefix}{x}_space") for x in _SPACES)
        except AttributeError as error:
            raise UsageError(f"{error}. An env's constructor must set its spaces.") from None
        observations, left_out = holdable_part(observations)
        for name in left_out:
            self.notes[f"The agent does not see {name}, because no tensor can hold it."] = None
        return observations, actions


def _count_of(env: AnyEnv) -> int:
    return env.num_envs if isinstance(env, VectorEnv) else 1
