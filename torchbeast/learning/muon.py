"""Muon (Jordan et al. 2024), with the step size of Liu et al. 2025 (arXiv:2502.16982).

torch's own leaves the other parameters to a second optimiser, and works in bfloat16, which most
CPUs emulate.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbeast.learning.optimizers import Undecorated

_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.999
# Five rounds of this polynomial take singular values from (0.003, 1] to between 0.68 and 1.2.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.775, 2.0315), 5
# The root mean square of Adam's usual step, over its learning rate.
_ADAM_STEP_SIZE = 0.2
# A momentum with no gradient decays to subnormal numbers, whose products are slow on Intel's CPUs.
_NEGLIGIBLE = 1e-9


class Muon(Undecorated):
    """Steps each of `matrices` along its orthogonalised momentum, and all else as Adam does.

    While `found_inf` is a tensor, a step changes nothing if that is 1, and never reads it.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], matrices: Iterable[Tensor], lr: float, eps: float
    ) -> None:
        # `fused` also has a resume put Adam's step counts on the weights' device.
        super().__init__(parameters, {"lr": lr, "eps": eps, "fused": True})
        self._matrices = set(matrices)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_matrices": self._matrices}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        found_inf = getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for matrix in filter(self._matrices.__contains__, weights):
                self._step_matrix(matrix, group["lr"], found_inf)
            if others := [weight for weight in weights if weight not in self._matrices]:
                self._step_as_adam(others, group, found_inf)
        return loss

    def _step_matrix(self, matrix: Any, rate: Any, found_inf: Tensor | None) -> None:
        state, gradient = self.state[matrix], matrix.grad
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        momentum = state["momentum_buffer"]
        if found_inf is not None:
            # The momentum then moves towards itself.
            gradient, rate = gradient.where(found_inf == 0, momentum), rate * (1 - found_inf)
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        direction = _orthogonalized_whole(gradient.lerp(momentum, _MOMENTUM))
        matrix.sub_(direction * (rate * _ADAM_STEP_SIZE * math.sqrt(max(matrix.shape))))

    def _step_as_adam(self, weights: list[Any], group: Any, found_inf: Tensor | None) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=weight.device)
                state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        names = "step", "exp_avg", "exp_avg_sq"
        steps, means, squares = ([state[name] for state in states] for name in names)
        torch._foreach_add_(steps, 1 if found_inf is None else [1 - found_inf] * len(steps))
        torch._fused_adam_(
            *(weights, [weight.grad for weight in weights], means, squares, [], steps),
            lr=group["lr"],
            beta1=_MOMENTUM,
            beta2=_SQUARE_MOMENTUM,
            weight_decay=0.0,
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            found_inf=found_inf,
        )


def orthogonalized(matrix: Tensor) -> Tensor:
    """`matrix` [M, N] with its singular values near 1, by a Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    first, third, fifth = _COEFFICIENTS
    matrix = functional.hardshrink(matrix / matrix.norm().clamp(min=1e-12), _NEGLIGIBLE)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=third, alpha=fifth)
        matrix = torch.addmm(matrix, factor, matrix, beta=first)
    return matrix


def _orthogonalized_whole(matrix: Any) -> Tensor:
    """Under --shard each learner holds some of its rows, and all of them work on the whole."""
    if not hasattr(matrix, "full_tensor"):
        return orthogonalized(matrix)
    from torch.distributed.tensor import distribute_tensor  # A second of imports.

    whole = orthogonalized(matrix.full_tensor()).contiguous()
    return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)
