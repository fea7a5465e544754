"""A stock loss and its gradient in one C++ pass, for a categorical policy on the CPU."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchbeast import _core
from torchbeast.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.data import Rollout


def fused_loss(
    logits: Tensor, value: Tensor, rollout: "Rollout", config: Config, reward: Tensor
) -> tuple[Tensor, dict[str, float]]:
    """`logits` is [T + 1, B, A], `value` [T + 1, B] and `reward` [T, B]."""
    if config.shard:
        # Either may be a view of a parameter, whose storage could not be freed once NumPy saw it.
        logits, value = logits.clone(), value.clone()
    gradients = logits.new_empty(logits.shape), value.new_empty(value.shape)
    per_step = rollout.action, rollout.log_prob, reward, rollout.terminated, rollout.valid
    terms = _core.write_loss_gradients(
        *(tensor.numpy(force=True) for tensor in (logits, value, *per_step)),
        config.discounting,
        config.trace_lambda,
        config.baseline_cost,
        config.entropy_cost,
        config.clip_ratio * (config.loss == "appo"),
        *(gradient.numpy() for gradient in gradients),
    )
    loss = _KnownGradients.apply(logits, value, sum(terms), gradients)
    return loss, dict(zip(("pg_loss", "baseline_loss", "entropy_loss"), terms, strict=True))


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, _value: Tensor, loss: float, known: Any) -> Tensor:
        context.known = known
        return logits.new_full((), loss)

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> Any:
        return *(gradient * scale for gradient in context.known), None, None
