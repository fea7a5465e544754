"""Steps envs and vector envs into a block of arrays, whatever their autoreset mode."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
import optree
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from torchbeast import _env_loop
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.spaces import Array
from torchbeast.envs.values import (
    ActionFormat,
    Info,
    InfoFormat,
    ObservationFormat,
    as_scalar,
    info_of_one,
)
from torchbeast.errors import EnvError, UsageError

MAX_OPTIONS_BYTES = 2**18
_USE_FLAG = "To step it in the learner, on its device, give polybeast --vector_env tensor."


class Block(NamedTuple):
    """What N envs report at every step."""

    reward: Array  # [N]
    first: Array  # [N]
    terminated: Array  # [N]
    truncated: Array  # [N]
    observation: list[Array]  # [N, ...] for each leaf
    info: list[Array]  # The same.

    def envs(self, part: slice) -> "Block":
        nests = ([leaf[part] for leaf in leaves] for leaves in (self.observation, self.info))
        return Block._make([*(array[part] for array in self[:4]), *nests])


class Options:
    """Those of one group."""

    def __init__(self, data: bytes) -> None:
        self.set(data)

    def set(self, data: bytes) -> None:
        try:
            if len(data) > MAX_OPTIONS_BYTES or not isinstance(json.loads(data or b"{}"), dict):
                raise ValueError
        except (ValueError, RecursionError):
            raise UsageError("Options must be a JSON object of at most 256 KiB.") from None
        self._data = data

    def __bool__(self) -> bool:
        return bool(self._data)

    def arguments(self) -> dict[str, Any]:
        """For `reset`. Each call makes a new copy, which the env may change."""
        return {"options": json.loads(self._data)} if self._data else {}


class WithOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For the envs inside a SyncVectorEnv, which resets them by itself."""

    def __init__(self, env: gymnasium.Env[Any, Any], options: Options) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, **self._options.arguments())


class Final(NamedTuple):
    """The end of an episode whose env was reset in the same step."""

    observation: Any
    info: Info


# By position: the envs that ended and were reset, and those that failed.
Outcomes = tuple[dict[int, Final], dict[int, EnvError]]


class Stepper(Protocol):
    """Steps some of a group's envs."""

    def reset(
        self, seeds: Sequence[int], arrays: Sequence[Array], keys: Sequence[str]
    ) -> list[Info]:
        """Writes the first observations into `arrays`, and returns `keys` of each env's info."""

    def step(self, actions: Sequence[Array], block: Block, infos: InfoFormat) -> Outcomes:
        """Writes the block, which must be the one of the last step, but for envs that fail."""

    def adopt(self, env: Any, position: int) -> None:
        """Takes `env`, which has been reset, in place of the one at `position`."""

    def owe_reset(self, block: Block) -> None:
        """Has the next step reset every env instead."""

    def note_new_options(self) -> None: ...


class SingleEnvs:
    """Plain envs, each reset on the step after its end."""

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        env_indices: Sequence[int],
        observations: ObservationFormat,
        actions: ActionFormat,
        options: Options,
    ) -> None:
        self._envs = list(envs)
        self._limits, self._elapsed = np.zeros((2, len(envs)))
        for position, env in enumerate(envs):
            self.adopt(env, position)
        self._env_indices = env_indices
        self._observations = observations
        self._actions = actions
        self._options = options

    def reset(
        self, seeds: Sequence[int], arrays: Sequence[Array], keys: Sequence[str]
    ) -> list[Info]:
        infos: list[Info] = []
        for position, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            try:
                result = env.reset(seed=seed, **self._options.arguments())
                observation, info = _as_result(result, 2, "reset")
                self._observations.write(observation, arrays, position)
                infos.append({key: copy.copy(info[key]) for key in keys if key in info})
            except ENV_EXCEPTIONS as error:
                raise env_raised(error, [self._env_indices[position]], "reset") from error
        return infos

    def step(self, actions: Sequence[Array], block: Block, infos: InfoFormat) -> Outcomes:
        reward, first, terminated, truncated, arrays, info_arrays = block
        np.logical_or(terminated, truncated, out=first)
        failures = {}

        def write_seen(at: int, observation: Any, info: Info) -> None:
            self._observations.write(observation, arrays, at)
            if info_arrays:
                infos.write(info, info_arrays, at)

        def reset(at: int) -> None:
            result = self._envs[at].reset(**self._options.arguments())
            write_seen(at, *_as_result(result, 2, "reset"))

        def write(at: int, result: Any) -> None:
            observation, paid, is_terminated, is_truncated, info = _as_result(result, 5, "step")
            reward[at] = as_scalar("reward", paid)
            terminated[at] = bool(as_scalar("terminated", is_terminated))
            truncated[at] = bool(as_scalar("truncated", is_truncated))
            write_seen(at, observation, info)

        def fail(at: int, error: BaseException) -> None:
            try:
                raise error  # Its traceback is cut below our last frame, so it needs one.
            except UsageError:
                raise
            except ENV_EXCEPTIONS:
                method = "reset" if first[at] else "step"
                failures[at] = env_raised(error, [self._env_indices[at]], method)
            finally:
                del error  # Or the cycle through its traceback keeps the failed env alive.

        for array in (reward, terminated, truncated):
            array.fill(0)
        # In Python, this loop would be the whole cost of a cheap env.
        _env_loop.step_each(
            tuple(self._envs),
            tuple(self._actions.for_each_env(actions)),
            first,
            reward,
            terminated,
            truncated,
            arrays[0],
            self._observations.is_one_array and not info_arrays,
            reset,
            write,
            fail,
        )
        self._elapsed += 1
        self._elapsed[first] = 0
        truncated |= self._elapsed >= self._limits
        return {}, failures

    def adopt(self, env: Any, position: int) -> None:
        self._envs[position], self._limits[position] = _unwrap_time_limit(env)
        self._elapsed[position] = 0

    def owe_reset(self, block: Block) -> None:
        block.truncated[:] = True

    def note_new_options(self) -> None:
        pass


def _as_result(result: Any, count: int, method: str) -> Sequence[Any]:
    """It ends with the `info`, for which None will do."""
    if isinstance(result, tuple | list) and len(result) == count:
        if isinstance(result[-1], Mapping):
            return result
        if result[-1] is None:
            return *result[:-1], {}
    parts = (
        "observation, info" if count == 2 else "observation, reward, terminated, truncated, info"
    )
    raise ValueError(
        f"{method} must return ({parts}), with a dict as the info, not {result!r:.200}"
    )


def _unwrap_time_limit(env: Any) -> tuple[gymnasium.Env[Any, Any], float]:
    """Takes off what `gymnasium.make` puts outermost, whose work a group does for all at once."""
    limit = math.inf
    if type(env) is TimeLimit:
        limit, env = env._max_episode_steps, env.env
    return (env.env if type(env) is OrderEnforcing else env), limit


class NativeVectorEnv:
    """A vector env, with no loop over envs except over those that just ended."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        env_indices: Sequence[int],
        observations: ObservationFormat,
        actions: ActionFormat,
        options: Options,
        notes: dict[str, None],
    ) -> None:
        """It adds to `notes` what the user should hear."""
        self._env, self._notes = env, notes
        self._env_indices = env_indices
        self._observations = observations
        self._actions = actions
        self._options = options
        self._own_mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._owes_reset = False
        is_async = isinstance(env.unwrapped, AsyncVectorEnv)
        self._hides_resets = is_async and self._own_mode is AutoresetMode.NEXT_STEP
        if isinstance(inner := env.unwrapped, SyncVectorEnv):
            inner.envs = [WithOptions(each, options) for each in inner.envs]

    @property
    def _is_reset_by_us(self) -> bool:
        """An AsyncVectorEnv's own resets would have no options."""
        is_deaf = isinstance(self._env, AsyncVectorEnv) and bool(self._options)
        return is_deaf or self._own_mode is AutoresetMode.DISABLED

    def reset(
        self, seeds: Sequence[int], arrays: Sequence[Array], keys: Sequence[str]
    ) -> list[Info]:
        # One integer is the only seed that every vector env takes.
        takes_list = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seed: Any = list(seeds) if takes_list else seeds[0]
        try:
            observations, info = self._env.reset(seed=seed, **self._options.arguments())
            self._note_tensors(observations)
            self._observations.write_batch(observations, arrays)
            return [info_of_one(info, position, keys) for position in range(len(seeds))]
        except UsageError:
            raise
        except ENV_EXCEPTIONS as error:
            raise env_raised(error, self._env_indices, "reset") from error

    def step(self, actions: Sequence[Array], block: Block, infos: InfoFormat) -> Outcomes:
        method = "reset" if self._owes_reset else "step"
        try:
            if self._owes_reset:
                self._reset_all(block, infos)
                return {}, {}
            finals = self._step(actions, block, infos)
            if finals and self._is_reset_by_us:
                method = "reset"
                self._reset_some(list(finals), block, infos)
            return finals, {}
        except UsageError:
            raise
        except ENV_EXCEPTIONS as error:
            return {}, {0: env_raised(error, self._env_indices, method)}

    def adopt(self, env: Any, position: int) -> None:
        self._env = env

    def owe_reset(self, block: Block) -> None:
        self._owes_reset = True

    def note_new_options(self) -> None:
        # Any other resets its envs out of our reach, so this is its one chance to hear.
        self._owes_reset = self._own_mode is not AutoresetMode.DISABLED and not isinstance(
            self._env.unwrapped, SyncVectorEnv
        )

    def _note_tensors(self, observations: Any) -> None:
        leaves = optree.tree_leaves(observations)
        if tensors := [it for it in leaves if type(it).__module__.partition(".")[0] == "torch"]:
            if not all(tensor.is_cpu for tensor in tensors):
                raise UsageError(f"The env returns torch tensors that are on a device. {_USE_FLAG}")
            words = "The env returns torch tensors, which go through NumPy and a server."
            self._notes[f"{words} {_USE_FLAG}"] = None

    def _reset_all(self, block: Block, infos: InfoFormat) -> None:
        self._owes_reset = False
        observations, info = self._env.reset(**self._options.arguments())
        self._observations.write_batch(observations, block.observation)
        infos.write_batch(info, block.info)
        block.reward[:] = block.terminated[:] = block.truncated[:] = 0
        block.first[:] = True

    def _step(self, actions: Sequence[Array], block: Block, infos: InfoFormat) -> dict[int, Final]:
        reward, first, terminated, truncated, arrays, info_arrays = block
        np.logical_or(terminated, truncated, out=first)
        step = self._step_with_resets if self._hides_resets and first.any() else self._env.step
        observations, *scalars, info = step(self._actions.for_vector_env(actions))
        for array, values in zip((reward, terminated, truncated), scalars, strict=True):
            array[:] = np.asarray(values).reshape(array.shape)
        self._observations.write_batch(observations, arrays)
        infos.write_batch(info, info_arrays)
        if self._own_mode is AutoresetMode.NEXT_STEP and not self._is_reset_by_us:
            if "final_obs" in info:
                raise UsageError(
                    'The env resets on the same step, but metadata["autoreset_mode"] does '
                    "not say so. Set it to AutoresetMode.SAME_STEP."
                )
            return {}
        ended = np.flatnonzero(np.logical_or(terminated, truncated, out=first)).tolist()
        if self._own_mode is AutoresetMode.SAME_STEP:
            # ale-py has no final_info: its `info` is that of the end.
            last = info.get("final_info", info)
            return {
                at: Final(info["final_obs"][at], info_of_one(last, at, infos.keys)) for at in ended
            }
        read = self._observations.read
        return {
            at: Final(read(arrays, at), copy.deepcopy(info_of_one(info, at, infos.keys)))
            for at in ended
        }

    def _step_with_resets(self, actions: Any) -> Any:
        """Its name on the stack gives the step a reset's deadline: see server/worker.py."""
        return self._env.step(actions)

    def _reset_some(self, ended: list[int], block: Block, infos: InfoFormat) -> None:
        options = self._options.arguments().get("options", {}) | {"reset_mask": block.first.copy()}
        observations, info = self._env.reset(options=options)
        self._observations.write_batch(observations, block.observation)
        for position in ended:
            infos.write(info_of_one(info, position, infos.keys), block.info, position)
