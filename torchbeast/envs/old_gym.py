"""Envs with the old Gym API, and spaces for those that have none."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from torchbeast.envs.spaces import AnySpace
from torchbeast.importing import signature_of

# For an env that does not say how many actions it has. The learner takes --num_actions of them.
ANY_ACTION = spaces.Discrete(2**31)


def has_old_api(env: Any) -> bool:
    if not all(callable(getattr(env, name, None)) for name in ("reset", "step")):
        return False
    if isinstance(env, gymnasium.vector.VectorEnv):
        return False
    return not isinstance(env, gymnasium.Env) or not takes_seed(env)


def takes_seed(env: Any) -> bool:
    return _takes(env.reset, "seed")


class FromOldApi(gymnasium.Env[Any, Any]):
    """`reset` may return the observation alone, and `step` three, four or five values."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env = env
        self._unused_reset: Any = None
        actions, observations = (
            getattr(env, f"{x}_space", None) for x in ("action", "observation")
        )
        self.action_space = ANY_ACTION if actions is None else convert_space(actions)
        self._is_pair = isinstance(getattr(observations, "spaces", None), tuple | list)
        if observations is None:
            self._unused_reset = self.reset(seed=seed)
            self.observation_space = space_like(self._unused_reset[0])
        else:
            self.observation_space = convert_space(observations)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if result := self._unused_reset:
            self._unused_reset = None
            return result
        offers = {"seed": seed, "options": options}
        arguments = {k: v for k, v in offers.items() if v is not None and _takes(self.env.reset, k)}
        if seed is not None and "seed" not in arguments and hasattr(self.env, "seed"):
            self.env.seed(seed)
        result = self.env.reset(**arguments)
        # Gym's last versions return the info too.
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict):
            has_space = getattr(self.env, "observation_space", None) is not None
            if not result[1] or (has_space and not self._is_pair):
                return _with_tuples(result[0]), result[1]
        return _with_tuples(result), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, done, *rest = self.env.step(action)
        info = rest[-1] if rest and isinstance(rest[-1], dict) else {}
        if len(rest) == 2:
            return _with_tuples(observation), reward, done, rest[0], info
        is_cut = bool(done and info.get("TimeLimit.truncated"))
        return _with_tuples(observation), reward, bool(done) and not is_cut, is_cut, info

    def render(self) -> Any:
        if not (render := getattr(self.env, "render", None)):
            return None
        # Before Gym 0.26, the mode was an argument here and not of the constructor.
        return render(mode="rgb_array") if "mode" in signature_of(render).parameters else render()

    def close(self) -> None:
        if close := getattr(self.env, "close", None):
            close()


class Mock:
    """The 2019 `--env Mock`: the same frames for ever, and no reward."""

    def reset(self) -> Any:
        return np.ones((4, 84, 84), np.uint8)

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        return np.zeros((4, 84, 84), np.uint8), 0.0, False, {}


def space_like(nest: Any) -> AnySpace:
    """The widest that holds `nest`. Raises ValueError for a dtype that no Box has."""
    if isinstance(nest, Mapping):
        return spaces.Dict({key: space_like(part) for key, part in nest.items()})
    if isinstance(nest, tuple | list):
        return spaces.Tuple(map(space_like, nest))
    shape, dtype = np.shape(nest), np.dtype(np.asarray(nest).dtype.name)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    if dtype.kind not in "bf":
        raise ValueError(f"an observation cannot be of {dtype}")
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, dtype.type)


def convert_space(space: Any) -> Any:
    """Those of Gym, and of mjlab, have the names and fields of Gymnasium's."""
    if isinstance(space, spaces.Space):
        return space
    match type(space).__name__:
        case "Box":
            shape = getattr(space, "shape", np.shape(space.low))  # mjlab's bounds are scalars.
            bounds = (np.full(shape, it, space.dtype) for it in (space.low, space.high))
            return spaces.Box(next(bounds), next(bounds), dtype=space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple(map(convert_space, space.spaces))
        case "Dict":
            return spaces.Dict([(key, convert_space(part)) for key, part in space.spaces.items()])
    return space


def _with_tuples(nest: Any) -> Any:
    """To the 2019 TorchBeast, a list of arrays was a nest."""
    if isinstance(nest, dict):
        return {key: _with_tuples(part) for key, part in nest.items()}
    is_nest = isinstance(nest, tuple | list) and not all(map(np.isscalar, nest))
    return tuple(map(_with_tuples, nest)) if is_nest else nest


def _takes(method: Any, name: str) -> bool:
    parameters = signature_of(method).parameters
    # An old wrapper passes any keyword on, to an env that may take none.
    is_open = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters.values())
    owner = getattr(method, "__self__", None)
    if is_open and not isinstance(owner, gymnasium.Env):
        return hasattr(owner, "env") and _takes(owner.env.reset, name)  # type: ignore[union-attr]
    return name in parameters or is_open
