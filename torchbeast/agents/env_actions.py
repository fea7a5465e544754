"""Turns sampled actions into an env's, in torch. A server does the same in NumPy."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchbeast.agents.data import Nest
from torchbeast.envs.spaces import AnySpace, Leaf, choices_of, flatten_actions


class EnvActions(nn.Module):
    """Maps sampled actions [..., *shape] to new tensors that lie in the env's space."""

    def __init__(self, space: AnySpace) -> None:
        super().__init__()
        leaves, self._structure = flatten_actions(space)
        self.parts = nn.ModuleList(_Offset(x) if x.is_choice else _Clip(x) for x in leaves)

    def forward(self, action: Nest) -> Nest:
        leaves = zip(self.parts, self._structure.flatten_up_to(action), strict=True)
        return self._structure.unflatten([convert(leaf) for convert, leaf in leaves])


def torch_dtype(dtype: np.typing.DTypeLike) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class _Offset(nn.Module):
    start: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._dtype = torch_dtype(np.dtype(leaf.space.dtype))
        self.register_buffer("start", torch.tensor(choices_of(leaf.space)[0]))

    def forward(self, indices: Tensor) -> Tensor:
        return (indices + self.start).to(self._dtype)


class _Clip(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        space, dtype = leaf.space, np.dtype(leaf.space.dtype)
        self._dtype = torch_dtype(dtype)
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
        low, high = np.array(bounds, np.result_type(dtype, np.float32))
        if dtype.kind != "f":
            # As a float, the largest int64 rounds up to a value that would wrap round.
            low, high = np.maximum(low, -(2.0**62)), np.minimum(high, 2.0**62)
        self.register_buffer("low", torch.tensor(low))
        self.register_buffer("high", torch.tensor(high))

    def forward(self, values: Tensor) -> Tensor:
        values = values if self._dtype.is_floating_point else values.round()
        return values.to(self.low.dtype).clamp(self.low, self.high).to(self._dtype)
