"""A stock loss and its gradient in one C++ pass, for a categorical policy on the CPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbeast import _core
from torchbeast.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.data import Rollout

Floats = NDArray[np.float32]


def fused_loss(
    logits: Tensor, value: Tensor, rollout: "Rollout", config: Config, reward: Tensor
) -> tuple[Tensor, dict[str, float]]:
    """`logits` is [T + 1, B, A], `value` [T + 1, B] and `reward` [T, B]."""
    if config.shard:
        # Either may be a view of a parameter, whose storage could not be freed once NumPy saw it.
        logits, value = logits.clone(), value.clone()
    arrays = logits.numpy(force=True), value.numpy(force=True)
    terms, *gradients = loss_gradients(*arrays, rollout, config, reward)
    return with_known_gradients(sum(terms.values()), (logits, value), gradients), terms


def loss_gradients(
    logits: Floats, value: Floats, rollout: "Rollout", config: Config, reward: Tensor
) -> tuple[dict[str, float], Floats, Floats]:
    """The terms of the loss, and the gradient of their sum by `logits` and by `value`."""
    of_logits, of_value = np.empty(logits.shape, np.float32), np.empty(value.shape, np.float32)
    per_step = rollout.action, rollout.log_prob, reward, rollout.terminated, rollout.valid
    terms = _core.write_loss_gradients(
        logits,
        value,
        *(tensor.numpy(force=True) for tensor in per_step),
        config.discounting,
        config.trace_lambda,
        config.baseline_cost,
        config.entropy_cost,
        config.clip_ratio * (config.loss == "appo"),
        of_logits,
        of_value,
    )
    names = "pg_loss", "baseline_loss", "entropy_loss"
    return dict(zip(names, terms, strict=True)), of_logits, of_value


def with_known_gradients(
    loss: float, inputs: Sequence[Tensor], gradients: Sequence[Floats]
) -> Tensor:
    """A scalar whose first derivative by each of `inputs` is as given."""
    return _KnownGradients.apply(loss, gradients, *inputs)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: float, known: Sequence[Floats], *inputs: Tensor) -> Tensor:
        context.known = known
        return inputs[0].new_full((), loss)

    @staticmethod
    def backward(context: Any, scale: Tensor) -> Any:
        factor = scale.item()
        return None, None, *(torch.from_numpy(gradient * factor) for gradient in context.known)
