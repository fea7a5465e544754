"""Builds, seeds, checks, rebuilds and closes the env objects of a group."""

import bisect
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from torchbeast.envs.factory import AnyEnv, EnvFactory
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.games import Game
from torchbeast.envs.seeds import replacement_seed
from torchbeast.envs.spaces import AnySpace, holdable_part
from torchbeast.envs.steppers import Block, NativeVectorEnv, Options, SingleEnvs, Stepper
from torchbeast.envs.values import ActionFormat, InfoFormat, ObservationFormat
from torchbeast.errors import EnvError, UsageError

logger = logging.getLogger(__name__)

_SPACES = "observation", "action"
_SCALED_RETURNS = (
    "The env's NormalizeReward wrapper scales its rewards, so the log and evaluation show the "
    "wrapper's returns and not the env's own. For those, drop it and use --normalize_returns."
)
# By id. Training and evaluation may have envs in one process.
_layers_in_use: dict[int, Any] = {}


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

    def build(self, factory: EnvFactory, tasks: Sequence[int]) -> None:
        """Sets `spaces`, which all must share: those of observations and actions, by player."""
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
        self._firsts, self.spaces = list(self._envs), self._spaces_of(self._envs[0])
        self.players = _players_of(self._envs[0])
        for first in self._envs:
            self._check_spaces(first)

    def game_at(self, position: int) -> Game:
        game = self._envs[position]
        assert isinstance(game, Game)
        return game

    def steppers(
        self, observations: ObservationFormat, actions: ActionFormat, options: Options
    ) -> list[tuple[Stepper, slice]]:
        self._formats = observations, actions, options
        # EnvPool's are both an Env and a VectorEnv.
        envs = self._envs.values()
        singles = [it for it in envs if isinstance(it, Env) and not isinstance(it, VectorEnv)]
        if len(singles) == len(self.env_indices):
            all_of_them = SingleEnvs(singles, self.env_indices, *self._formats)
            self._steppers: list[tuple[Stepper, slice]] = [(all_of_them, slice(0, len(singles)))]
        else:
            self._steppers = [self._own_stepper(first) for first in self._envs]
        return self._steppers

    def first_of(self, position: int) -> int:
        return self._firsts[bisect.bisect(self._firsts, position) - 1]

    def remake(self, first: int) -> AnyEnv:
        """Replaces a member, with new `seeds`. A vector env goes whole: ale-py can hang."""
        part = self._part_at(first)
        self._close(first)
        self.seeds[part] = map(replacement_seed, self.seeds[part], self.env_indices[part])
        env = self._make(first, part.stop - first)
        self._check_spaces(first)
        if self._part_at(first) != part:
            raise UsageError(
                f"--env {self._factories[first].name} must make vector envs of one size."
            )
        return env

    def rebuild(self, first: int, block: Block, infos: InfoFormat) -> None:
        """Replaces a single-agent member, and writes its reset."""
        env, part = self.remake(first), self._part_at(first)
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
        try:
            env = self._envs[first] = factory.make(env_index, self.seeds[first], num_envs)
            self._claims[first] = claim(env, factory.name)
            self.notes |= dict.fromkeys(check_statistics(env, factory.name))
        except UsageError:
            raise
        except ENV_EXCEPTIONS as error:
            raise env_raised(error, [env_index], "its constructor") from error
        return env

    def _close(self, first: int) -> None:
        env_indices = self.env_indices[self._part_at(first)] or self.env_indices[first:]
        try:
            self._envs.pop(first).close()
        except ENV_EXCEPTIONS as error:
            logger.warning("%s", env_raised(error, env_indices, "close"))
        release(self._claims.pop(first, []))
        self._note_close()

    def _part_at(self, first: int) -> slice:
        return slice(first, first + _count_of(self._envs[first]))

    def _own_stepper(self, first: int) -> tuple[Stepper, slice]:
        env, part = self._envs[first], self._part_at(first)
        if isinstance(env, VectorEnv):
            return NativeVectorEnv(env, self.env_indices[part], *self._formats, self.notes), part
        assert isinstance(env, Env)
        return SingleEnvs([env], self.env_indices[part], *self._formats), part

    def _check_spaces(self, first: int) -> None:
        env, names = self._envs[first], (self._factories[0].name, self._factories[first].name)
        if (players := _players_of(env)) != self.players:
            raise UsageError(
                f"All envs must have the same players, but {names[0]} has "
                f"{list(self.players)} and {names[1]} has {list(players)}."
            )
        for ours, other in zip(self.spaces, self._spaces_of(env), strict=True):
            if other != ours:
                raise UsageError(
                    f"All envs must have the same spaces, but {names[0]} has {ours} and "
                    f"{names[1]} has {other}."
                )

    def _spaces_of(self, env: AnyEnv) -> list[tuple[AnySpace, AnySpace]]:
        prefix = "single_" * isinstance(env, VectorEnv)
        try:
            declared: Any = (
                env.spaces()
                if isinstance(env, Game)
                else [[getattr(env, f"{prefix}{x}_space") for x in _SPACES]]
            )
        except (AttributeError, KeyError) as error:
            raise UsageError(f"{error}. An env's constructor must set its spaces.") from None
        return [(self._holdable(observations), actions) for observations, actions in declared]

    def _holdable(self, space: AnySpace) -> AnySpace:
        kept, left_out = holdable_part(space)
        for name in left_out:
            self.notes[f"The agent does not see {name}, because no tensor can hold it."] = None
        return kept


def _players_of(env: AnyEnv) -> tuple[str, ...]:
    return env.players if isinstance(env, Game) else ()


def _count_of(env: AnyEnv) -> int:
    return env.num_envs if isinstance(env, VectorEnv) else 1


def claim(env: Any, name: str) -> list[int]:
    """Refuses an env that is, or wraps, one in use. Returns what `release` takes."""
    layers = _layers_of(env)
    own = {id(layer): layer for layer in layers}
    if len(own) < len(layers) or not own.keys().isdisjoint(_layers_in_use):
        raise UsageError(
            f"--env {name} gave the same {type(layers[-1]).__name__} object twice, so those envs "
            "would step each other's episodes. Make it build a new env at each call."
        )
    _layers_in_use.update(own)
    return list(own)


def release(claimed: list[int]) -> None:
    for key in claimed:
        del _layers_in_use[key]


def check_statistics(env: Any, name: str) -> list[str]:
    """Refuses statistics that the policy depends on. Returns notes on any others."""
    layers = _layers_of(env)
    for layer in layers:
        if _values_of(layer, "obs_rms") and any(_values_of(layer, "_update_running_mean") or [1]):
            raise UsageError(
                f"--env {name} has a NormalizeObservation wrapper, whose statistics no checkpoint "
                "could hold. Drop it and use --normalize_observations, or give it fixed "
                "statistics and set its update_running_mean to False."
            )
    return [_SCALED_RETURNS] * any(_values_of(layer, "return_rms") for layer in layers)


def _layers_of(env: Any) -> list[Any]:
    """It and the envs that it holds. One is listed twice only if two of a vector env hold it."""
    layers, seen = [env], {id(env)}
    members = []
    for layer in layers:
        if isinstance(layer, SyncVectorEnv):
            members += [each for member in layer.envs for each in _layers_of(member)]
        for name, part in getattr(layer, "__dict__", {}).items():
            is_env = isinstance(part, Env | VectorEnv) or (name == "env" and hasattr(part, "step"))
            if is_env and id(part) not in seen:
                seen.add(id(part))
                layers.append(part)
    return layers + members


def _values_of(layer: Any, name: str) -> list[Any]:
    """Of its own attribute, or of that of each env in its subprocesses."""
    if isinstance(layer, AsyncVectorEnv):
        return list(layer.get_attr(name)) if all(layer.call("has_wrapper_attr", name)) else []
    attributes = getattr(layer, "__dict__", {})
    return [attributes[name]] if name in attributes else []
