"""A stock loss and its gradient in one C++ pass, for a categorical policy on the CPU."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchbeast import _core
from torchbeast.learning import diagnostics
from torchbeast.settings.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.data import Rollout

Floats = NDArray[np.float32]

FUSED_LOSSES = ("impala", "appo")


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
    terms, figures = _core.write_loss_gradients(
        logits,
        value,
        *(tensor.numpy(force=True) for tensor in per_step),
        config.discounting,
        config.trace_lambda,
        config.baseline_cost,
        config.entropy_cost,
        config.clip_ratio,
        config.loss == "appo",
        of_logits,
        of_value,
    )
    diagnostics.report(*figures)
    names = "pg_loss", "baseline_loss", "entropy_loss"
    return dict(zip(names, terms, strict=True)), of_logits, of_value


def with_known_gradients(
    loss: float, inputs: Sequence[Tensor], gradients: Sequence[Floats]
) -> Tensor:
    """A scalar whose first derivative by each of `inputs` is as given."""
    scalar = _KnownGradients.apply(loss, gradients, *inputs)
    if all(type(x) is nn.Parameter for x in inputs):
        scalar.set_gradients = functools.partial(_set_gradients, inputs, gradients)
    return scalar


def _set_gradients(weights: Sequence[Tensor], gradients: Sequence[Floats]) -> bool:
    """Does `backward`'s work without autograd. Returns False if that would do any more."""
    is_tied = len(set(weights)) < len(weights)
    if is_tied or any(
        not w.requires_grad
        or w.grad is not None
        or w._backward_hooks
        or w._post_accumulate_grad_hooks
        or not w.is_contiguous()
        for w in weights
    ):
        return False
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = torch.from_numpy(gradient)
    return True


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: float, known: Sequence[Floats], *inputs: Tensor) -> Tensor:
        context.known = known
        return inputs[0].new_full((), loss)

    @staticmethod
    def backward(context: Any, scale: Tensor) -> Any:
        factor = scale.item()
        return None, None, *(torch.from_numpy(gradient * factor) for gradient in context.known)
