"""The last layer of a policy, for any action space."""

import math
from typing import Any

import numpy as np
import optree
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from torchbeast.agents.data import Nest, Step
from torchbeast.agents.distributions import (
    Bernoulli,
    Categorical,
    Joint,
    Normal,
    Policy,
    SquashedNormal,
    multi_categorical,
)
from torchbeast.envs.spaces import MASK_KEY, Leaf, choices_of, flatten_actions
from torchbeast.errors import UsageError

# From 1, a third of all actions are clipped, and HalfCheetah settles on a far slower gait.
_FIRST_DEVIATION = 0.3
_LOG_STD_RANGE = -10.0, 2.0


def action_mask_of(step: Step) -> Nest:
    """The `action_mask` of a Dict observation, or else of the chosen `info` keys, or None."""
    if isinstance(step.observation, dict) and MASK_KEY in step.observation:
        return step.observation[MASK_KEY]
    return step.info.get(MASK_KEY)


class PolicyHead(nn.Linear):
    """Categoricals for choices, Bernoullis for a MultiBinary, and Gaussians for a Box.

    A Gaussian's deviation is a parameter. It starts at 0.3 of a bounded Box's radius, or at 0.3.

    If `squashed`, as SAC needs, a Gaussian goes through tanh onto its Box, and its deviation comes
    from the features. If all actions are Boxes, the policy then has `rsample_with_log_prob()`.
    `centre` and `radius`, both [N], are those of all the Boxes' values, flattened in a row.
    """

    centre: Tensor
    radius: Tensor

    def __init__(self, num_features: int, action_space: Space[Any], squashed: bool = False) -> None:
        leaves, structure = flatten_actions(action_space)
        counts = [_counts_of(leaf) for leaf in leaves]
        widths = [sum(n) or math.prod(leaf.shape) for leaf, n in zip(leaves, counts, strict=True)]
        for at, leaf in enumerate(leaves):
            if squashed and isinstance(leaf.space, spaces.Box):
                _check_bounded(leaf)
                widths[at] *= 2
        super().__init__(num_features, sum(widths))
        self._leaves, self._structure, self._counts, self._widths = (
            leaves,
            structure,
            counts,
            widths,
        )
        self._is_discrete = isinstance(action_space, spaces.Discrete)
        self._mask_widths = [sum(n) for n in counts]
        self._declared_order = _as_declared(structure.unflatten(range(len(leaves))))
        boxes = [leaf.space for leaf in leaves if isinstance(leaf.space, spaces.Box)]
        self.log_std = None
        if boxes:
            centre, radius = torch.from_numpy(np.concatenate(list(map(_extent_of, boxes)), 1))
            self.register_buffer("centre", centre, persistent=False)
            self.register_buffer("radius", radius, persistent=False)
            if not squashed:
                self.log_std = nn.Parameter(torch.full_like(centre, math.log(_FIRST_DEVIATION)))
            start_even(self)

    def forward(self, features: Tensor, mask: Nest = None) -> Policy:  # type: ignore[override]
        """Maps `features` [T, B, F] to a policy of batch shape [T, B].

        `mask` is zero for the choices that are ruled out. It is [T, B, C], for the choices of every
        Discrete and MultiDiscrete in their declared order, or a nest that mirrors the space.
        """
        return self._policy_of(functional.linear(features, self.weight, self.bias), mask)

    def _policy_of(self, output: Tensor, mask: Nest = None) -> Policy:
        masks = (
            [None] * len(self._leaves) if mask is None else self._by_leaf(mask, output.dim() - 1)
        )
        if self._is_discrete:
            return Categorical(_masked(output, masks[0]))
        pieces = zip(self._leaves, self._counts, output.split(self._widths, -1), masks, strict=True)
        parts: list[Any] = []
        start = 0
        for leaf, counts, values, own_mask in pieces:
            if counts:
                parts.append(multi_categorical(_masked(values, own_mask), counts))
            elif isinstance(leaf.space, spaces.MultiBinary):
                parts.append(Bernoulli(logits=values, validate_args=False))
            else:
                parts.append(self._normal(values, slice(start, start + math.prod(leaf.shape))))
                start += math.prod(leaf.shape)
        return Joint(parts, [leaf.shape for leaf in self._leaves], self._structure)

    def _normal(self, values: Tensor, own: slice) -> Normal | SquashedNormal:
        radius = self.radius[own]
        if self.log_std is None:
            mean, log_std = values.chunk(2, -1)
            return SquashedNormal(mean, log_std.clamp(*_LOG_STD_RANGE), self.centre[own], radius)
        mean = torch.addcmul(self.centre[own], radius, values)
        return Normal(mean, self.log_std[own] + radius.log())

    def _by_leaf(self, mask: Nest, batch_dims: int) -> list[Tensor]:
        leaves = [leaf[..., None].flatten(batch_dims) for leaf in optree.tree_leaves(mask)]
        joined = leaves[0] if len(leaves) == 1 else torch.cat(leaves, -1)
        if joined.shape[-1] != sum(self._mask_widths):
            raise UsageError(
                f"The {MASK_KEY} has {joined.shape[-1]} values, but the action space has "
                f"{sum(self._mask_widths)} choices. Give one value for each, also at reset."
            )
        order = self._declared_order if len(leaves) == 1 else range(len(self._leaves))
        parts = dict(
            zip(order, joined.split([self._mask_widths[at] for at in order], -1), strict=True)
        )
        return [parts[at] for at in range(len(self._leaves))]


@torch.no_grad()
def start_even(head: nn.Linear) -> None:
    """Makes a head's first outputs all but independent of its features."""
    head.weight.mul_(0.01)
    head.bias.zero_()


def _as_declared(nest: Nest) -> list[int]:
    """Its leaves, without sorting the keys of a dict as flattening does."""
    if not isinstance(nest, dict | tuple):
        return [nest]
    parts = nest.values() if isinstance(nest, dict) else nest
    return [leaf for part in parts for leaf in _as_declared(part)]


def _masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits if mask is None else logits.masked_fill(mask == 0, -math.inf)


def _counts_of(leaf: Leaf) -> list[int]:
    return choices_of(leaf.space)[1].ravel().tolist() if leaf.is_choice else []


def _check_bounded(leaf: Leaf) -> None:
    assert isinstance(leaf.space, spaces.Box)
    if not _has_bounds(leaf.space).all():
        raise UsageError(
            f"A squashed policy needs bounds, but the env's {leaf.name} is {leaf.space}. Give that "
            "Box a finite low and high."
        )


def _has_bounds(box: spaces.Box) -> Any:
    # "Unbounded" may be written as the largest float32 or int32.
    limit = 1e30 if np.dtype(box.dtype).kind == "f" else 2**31 - 1
    return ((box.low.astype(np.float64) > -limit) & (box.high.astype(np.float64) < limit)).ravel()


def _extent_of(box: spaces.Box) -> Any:
    """[2, N]: the centre and half the range, or, where there is no real bound, about 0 and 1."""
    low, high = (bound.ravel().astype(np.float64) for bound in (box.low, box.high))
    is_bounded = _has_bounds(box) & (low < high)
    centre = np.clip(0, low, high)
    low, high = np.where(is_bounded, low, centre - 1), np.where(is_bounded, high, centre + 1)
    return np.stack([(low + high) / 2, (high - low) / 2]).astype(np.float32)
