"""A static agent as layers that the kernels know. The recorder makes it, and replays read it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbeast.agents.encoder import FlatInput
from torchbeast.agents.normalization import RunningNorm
from torchbeast.agents.policy_head import PolicyHead
from torchbeast.fast.cores import GRUCore, LSTMCore
from torchbeast.fast.kernels import ConvShape, Dense


class NotRecordable(Exception):
    """Its text says why, for the run's first line."""


class Weight(NamedTuple):
    """A parameter or a buffer, or some of its elements in another order."""

    whole: Tensor
    positions: NDArray[np.int64] | None = None

    def numpy(self, force: bool) -> NDArray[np.float32]:
        """The present values, as `Tensor.numpy` gives them."""
        array = self.whole.numpy(force=force)
        return array if self.positions is None else array.take(self.positions)

    def part(self, index: Any) -> "Weight":
        """As if it were indexed."""
        every = np.arange(self.whole.numel()).reshape(self.whole.shape)
        positions = (every if self.positions is None else self.positions)[index]
        # In any other memory order, NumPy would copy them at each use.
        return Weight(self.whole, np.ascontiguousarray(positions))


class Input(NamedTuple):
    """The observation as floats: divided by a number, standardised, or one-hot."""

    width: int
    divisor: float = 1.0
    reader: RunningNorm | FlatInput | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A dense layer, a core, or a convolution whose outputs have their channels last."""

    source: "Layer | Input"
    width: int
    dense: Dense  # Its parameters are `Weight`s.
    conv: ConvShape | None = None
    core: GRUCore | LSTMCore | None = None

    def lineage(self) -> list["Layer"]:
        """From the first layer to this one."""
        return [*(self.source.lineage() if isinstance(self.source, Layer) else ()), self]

    def changed(self, **fields: Any) -> "Layer":
        """A new layer, since others may still take this one's result as it is."""
        return dataclasses.replace(self, dense=self.dense._replace(**fields))


class Recording(NamedTuple):
    """The last layers of an agent. No other layer takes their results."""

    shape: tuple[int, ...]  # Of one observation.
    input: Input
    policy: Layer
    value: Layer
    gaussians: PolicyHead | None  # With none, the policy's layer gives logits.
    kind: type  # Of the policy.

    def make_policy(self, results: Tensor) -> Any:
        """From those of the policy's layer, [T, B, width]."""
        if self.gaussians is not None:
            return self.gaussians._policy_of(results)
        if self.kind is torch.distributions.Categorical:
            return self.kind(logits=results, validate_args=False)
        return self.kind(results)
