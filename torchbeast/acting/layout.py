"""The shapes of everything that passes through the pool, and tensors of those shapes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbeast.agents.agent import Agent
from torchbeast.agents.critic_keys import blank
from torchbeast.agents.data import Nest, Rollout, Step
from torchbeast.envs.spaces import Leaf, flatten_actions, flatten_space
from torchbeast.envs.values import info_leaves
from torchbeast.errors import UsageError
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.settings.sizes import memory_bytes

# Neither 1 nor a likely layer size, so that a leaf whose dimensions are out of order shows.
_PROBE_SIZE = 7
# A column has one and an env four more, and there are about two columns for each env.
_STATES_PER_COLUMN = 3
_NUMPY_DTYPES = {
    torch.from_numpy(np.empty(0, name)).dtype: np.dtype(name)
    for name in ("bool", "uint8", "int64", "float32")
}


@dataclass(frozen=True)
class Spec:
    """One leaf, for one env at one step."""

    shape: tuple[int, ...]
    dtype: torch.dtype


_FLOAT, _BOOL, _INT = (Spec((), dtype) for dtype in (torch.float32, torch.bool, torch.int64))


class Layout:
    """Nests of `Spec`. Those of the agent's extras and state come from one call of `act`."""

    def __init__(
        self,
        agent: Agent,
        env_spaces: EnvSpaces,
        device: torch.device,
        pin_memory: bool,
        storage: tuple[int, int],
    ) -> None:
        """Refuses a `storage`, of so many rows and columns, that would not fit in memory."""
        self._pin_memory, self._observation_space = pin_memory, env_spaces.observation_space
        self.step = _specs_of_step(env_spaces)
        self.action = self.step.last_action
        # Once before the probe, which may itself be too large, and once with its extras.
        _check_fits_in_memory(agent, self.step, *storage)
        step = to_device(made_up_step(env_spaces, _PROBE_SIZE), device)
        state = to_device(agent.initial_state(_PROBE_SIZE), device)
        self.state = _specs_after(state, (_PROBE_SIZE,), "initial_state")
        (_, _, extras), _ = agent.act(step, state)
        self.extras = _specs_after(extras, (1, _PROBE_SIZE), "extras")
        self.answer = (self.action, _FLOAT, self.extras)
        _check_fits_in_memory(agent, (self.step, self.answer), *storage)
        # With T + 1 rows, with T, and with none. Flattened once, as a small update would feel it.
        parts: Nest = (
            (self.step, self.extras),
            (self.action, _FLOAT, _BOOL, _BOOL, _INT),
            (self.state, _INT),
        )
        self._rollout_structure = optree.tree_structure(Rollout(*parts[0], *parts[1], *parts[2]))
        self._rollout_leaves = [
            (at, it) for at, part in enumerate(parts) for it in optree.tree_leaves(part)
        ]

    def allocate(self, specs: Nest, *leading: int) -> Nest:
        """Unwritten host tensors, [*leading, ...]."""
        return optree.tree_map(lambda spec: self._empty((*leading, *spec.shape), spec.dtype), specs)

    def allocate_rollout(self, length: int, batch_size: int) -> Rollout:
        leading = (length + 1, batch_size), (length, batch_size), (batch_size,)
        leaves = [self._empty(leading[at] + it.shape, it.dtype) for at, it in self._rollout_leaves]
        return self._rollout_structure.unflatten(leaves)

    def blank_rollout(self, length: int, player: int) -> Rollout:
        """One column of no env, with no valid step."""
        rollout = optree.tree_map(torch.zeros_like, self.allocate_rollout(length, 1))
        steps, (leaves, structure) = rollout.steps, flatten_space(self._observation_space, "")
        steps.first.fill_(True)
        if steps.player is not None:
            steps.player.fill_(player)
        rollout.env_id.fill_(-1)
        observation = structure.unflatten([blank(leaf, steps.first) for leaf in leaves])
        return rollout._replace(steps=steps._replace(observation=observation))

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._pin_memory or dtype not in _NUMPY_DTYPES:
            return torch.empty(shape, dtype=dtype, pin_memory=self._pin_memory)
        # Each call of torch would hand the GIL to the acting thread.
        return torch.from_numpy(np.empty(shape, _NUMPY_DTYPES[dtype]))


def made_up_step(env_spaces: EnvSpaces, batch_size: int) -> Step:
    """Rows that could open an episode, [1, B, ...]."""
    step = optree.tree_map(
        lambda spec: torch.zeros((1, batch_size, *spec.shape), dtype=spec.dtype, device="cpu"),
        _specs_of_step(env_spaces),
    )
    step.first.fill_(True)
    # Zeros may lie outside the space.
    (space := copy.deepcopy(env_spaces.observation_space)).seed(0)
    sample = optree.tree_structure(step.observation).flatten_up_to(space.sample())
    for leaf, value in zip(optree.tree_leaves(step.observation), sample, strict=True):
        leaf.numpy()[:] = value
    return step


def _check_fits_in_memory(agent: Agent, row: Nest, rows: int, columns: int) -> None:
    state = optree.tree_leaves(agent.initial_state(1))
    of_state = _STATES_PER_COLUMN * sum(leaf.nbytes for leaf in state if isinstance(leaf, Tensor))
    of_steps = rows * sum(sizes_in_bytes(row))
    if (needed := columns * (of_steps + of_state)) > (memory := memory_bytes()):
        what = "the agent's state" if of_state > of_steps else "--unroll_length"
        raise UsageError(
            f"Rollouts would take {needed / 1e9:,.1f} GB of the {memory / 1e9:.1f} there are. "
            f"Lower {what}, --num_actors or --max_learner_queue_size."
        )


def to_device(nest: Nest, device: torch.device) -> Nest:
    return optree.tree_map(lambda leaf: leaf.to(device, non_blocking=True), nest)


def sizes_in_bytes(specs: Nest) -> list[int]:
    return [math.prod(spec.shape) * spec.dtype.itemsize for spec in optree.tree_leaves(specs)]


def as_buffers(nest: Nest) -> list[NDArray[Any]]:
    """The memory of each leaf, for the pool. NumPy has no bfloat16."""
    leaves = optree.tree_leaves(nest)
    return [(x if x.dtype in _NUMPY_DTYPES else x.view(torch.uint8)).numpy() for x in leaves]


def pack_by_env(state: Nest) -> bytes:
    """For `state` [B, ...], the first env's leaves, then the second's, and so on."""
    rows = optree.tree_map(lambda leaf: leaf.cpu().reshape(len(leaf), -1).contiguous(), state)
    buffers = [buffer.view(np.uint8) for buffer in as_buffers(rows)]
    return np.concatenate(buffers, axis=1).tobytes() if buffers else b""


def in_pool_order(step: Step) -> Nest:
    """To the pool, `info` and the player are more leaves of the observation."""
    # optree sorts a dict to flatten it, but rebuilds it in the order that it had: the wire's.
    seen = step.observation, list(step.info.values()), step.player
    return seen, step.last_action, step.reward, step.first


def _specs_of_step(env_spaces: EnvSpaces) -> Step:
    action = _specs_of(*flatten_actions(env_spaces.action_space))
    observation = _specs_of(*flatten_space(env_spaces.observation_space, "observation"))
    info = {leaf.name: _spec_of(leaf) for leaf in info_leaves(env_spaces.info_shapes)}
    player = _INT if env_spaces.players else None
    return Step(observation, action, _FLOAT, _BOOL, info, player, _INT)  # type: ignore[arg-type]


def _spec_of(leaf: Leaf) -> Spec:
    return Spec(leaf.shape, torch.from_numpy(np.empty(0, leaf.dtype)).dtype)


def _specs_of(leaves: list[Leaf], structure: optree.PyTreeSpec) -> Nest:
    return structure.unflatten(map(_spec_of, leaves))


def _specs_after(nest: Nest, leading: Sequence[int], name: str) -> Nest:
    def spec_of(leaf: Any) -> Spec:
        if not isinstance(leaf, Tensor) or leaf.shape[: len(leading)] != leading:
            found = list(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
            raise UsageError(
                f"For {_PROBE_SIZE} envs, each leaf of the agent's {name} must be a tensor "
                f"[{', '.join(map(str, leading))}, ...], but one is {found}."
            )
        return Spec(tuple(leaf.shape[len(leading) :]), leaf.dtype)

    return optree.tree_map(spec_of, nest)
