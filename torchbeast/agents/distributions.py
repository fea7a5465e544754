"""Distributions over actions."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Policy(Protocol):
    """What torchbeast asks of a distribution. Those of `torch.distributions` have it all."""

    def sample(self) -> Any: ...

    @property
    def mode(self) -> Any: ...

    def log_prob(self, value: Any, /) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class Categorical:
    """A distribution over indices, from `logits` [..., A]; minus infinity rules one out.

    It agrees with `torch.distributions.Categorical` in far fewer operations, which is most of
    what acting costs with a small network.
    """

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.log_softmax(-1)

    def sample(self) -> Tensor:
        """Returns [...] int64."""
        # Inverts the cumulative distribution. Scaling by its end absorbs rounding, and a draw in
        # (0, 1] cannot land on an index of probability zero.
        cumulative = self.logits.detach().float().exp().cumsum(-1)
        total = cumulative[..., -1:]
        draw = torch.addcmul(total, total, torch.rand_like(total), value=-1)
        # Only NaN passes the end, and its log-probability then reports it.
        return torch.searchsorted(cumulative, draw).squeeze(-1).clamp_(max=cumulative.shape[-1] - 1)

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        """Takes and returns [...]."""
        return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        finite = self.logits.clamp(min=torch.finfo(self.logits.dtype).min)
        return -(finite.exp() * finite).sum(-1)
