"""The stock optimisers: Adam, two kinds of RMSprop, and Muon.

They leave out torch's decorators for its compiler, whose import would double the time to a run's
first update.
"""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

# A number would be made a tensor again for each parameter.
_ONE = torch.ones((), device="cpu")

_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.999
# Five rounds of this polynomial take singular values from (0.003, 1] to between 0.68 and 1.2.
COEFFICIENTS, ROUNDS = (3.4445, -4.775, 2.0315), 5
# The root mean square of Adam's usual step, over its learning rate.
_ADAM_STEP_SIZE = 0.2
# A momentum with no gradient decays to subnormal numbers, whose products are slow on Intel's CPUs.
NEGLIGIBLE = 1e-9


class Undecorated(optim.Optimizer):
    """An optimiser that never imports torch's compiler."""

    add_param_group = inspect.unwrap(optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(optim.Optimizer.load_state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        # torch's own opens a profiler's span, which takes ten times as long.
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None


class Adam(Undecorated, optim.Adam):
    """On the CPU it calls the fused kernel itself, without torch's sorting by device and dtype."""

    _plain_step = inspect.unwrap(optim.Adam.step)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group, *others = self.param_groups
        weights = group["params"]
        is_ordinary = (
            not (closure or others or hasattr(self, "found_inf"))
            and group["fused"]
            and not (group["amsgrad"] or group["weight_decay"] or group["maximize"])
            and all(type(p) is nn.Parameter and p.is_cpu and p.grad is not None for p in weights)
            and all(states := [self.state.get(p, {}) for p in weights])
        )
        if not is_ordinary:
            return self._plain_step(closure)
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, _ONE, alpha=1.0)
        torch._fused_adam_(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=0.0,
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
        return None


class RMSprop(Undecorated, optim.RMSprop):
    """While `found_inf` is a tensor, a step changes nothing if that is 1, and never reads it."""

    _plain_step = inspect.unwrap(optim.RMSprop.step)
    _FIRST_SQUARE = 0.0

    @property
    def heeds_found_inf(self) -> bool:
        extras = "centered", "weight_decay", "maximize"
        return not any(group[name] for group in self.param_groups for name in extras)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if (found_inf := getattr(self, "found_inf", None)) is None:
            return self._plain_step(closure)
        for group in self.param_groups:
            if weights := [p for p in group["params"] if p.grad is not None]:
                self._step_by(1 - found_inf, weights, group)
        return None

    def _step_by(self, share: Tensor, weights: list[Any], group: dict[str, Any]) -> None:
        """`share` is 1, or 0 to skip."""
        is_skipped = share == 0
        gradients = [weight.grad.masked_fill_(is_skipped, 0) for weight in weights]
        states = [self._state_of(weight, group) for weight in weights]
        steps, averages = ([state[name] for state in states] for name in ("step", "square_avg"))
        torch._foreach_add_(steps, [share] * len(steps))

        changes = torch._foreach_mul(gradients, gradients)
        torch._foreach_sub_(changes, averages)
        torch._foreach_mul_(changes, share * (1 - group["alpha"]))
        torch._foreach_add_(averages, changes)
        moves = list(torch._foreach_div(gradients, self._roots(averages, group["eps"])))
        if group["momentum"]:
            buffers = [state["momentum_buffer"] for state in states]
            torch._foreach_mul_(buffers, 1 - share * (1 - group["momentum"]))
            torch._foreach_add_(buffers, moves)
            moves = buffers
        torch._foreach_sub_(weights, torch._foreach_mul(moves, share * group["lr"]))

    @staticmethod
    def _roots(averages: list[Tensor], eps: float) -> list[Tensor]:
        roots = list(torch._foreach_sqrt(averages))
        torch._foreach_add_(roots, eps)
        return roots

    def _state_of(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), device=weight.device)
            for name in ["square_avg"] + ["momentum_buffer"] * bool(group["momentum"]):
                state[name] = torch.zeros_like(weight)
            state["square_avg"] += self._FIRST_SQUARE
        state["step"] = state["step"].to(weight.device)  # A resume leaves it on the host.
        return state


class TfRMSprop(RMSprop):
    """TensorFlow's, as in IMPALA: epsilon is under the root, and the mean square starts at 1."""

    _FIRST_SQUARE = 1.0

    def _plain_step(self, closure: Any = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, gradient, alpha = self._state_of(weight, group), weight.grad, group["alpha"]
                state["step"] += 1
                state["square_avg"].mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)
                move = gradient / self._roots([state["square_avg"]], group["eps"])[0]
                if group["momentum"]:
                    move = state["momentum_buffer"].mul_(group["momentum"]).add_(move)
                weight.sub_(move, alpha=group["lr"])
        return loss

    @staticmethod
    def _roots(averages: list[Tensor], eps: float) -> list[Tensor]:
        roots = list(torch._foreach_add(averages, eps))
        torch._foreach_sqrt_(roots)
        return roots


class Muon(Undecorated):
    """Steps each of `matrices` along its orthogonalised momentum, and all else as Adam does.

    That is Muon (Jordan et al. 2024), with the step size of Liu et al. 2025 (arXiv:2502.16982).
    torch's own needs a second optimiser for the rest, and bfloat16, which most CPUs emulate.
    While `found_inf` is a tensor, a step changes nothing if that is 1, and never reads it.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], matrices: Iterable[Tensor], lr: float, eps: float
    ) -> None:
        # `fused` also has a resume put Adam's step counts on the weights' device.
        super().__init__(parameters, {"lr": lr, "eps": eps, "fused": True})
        self._matrices, self.orthogonalized = set(matrices), orthogonalized

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_matrices": self._matrices,
            "orthogonalized": orthogonalized,
        }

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
        direction = self._orthogonalized_whole(gradient.lerp(momentum, _MOMENTUM))
        matrix.sub_(direction * (rate * _ADAM_STEP_SIZE * math.sqrt(max(matrix.shape))))

    def _orthogonalized_whole(self, matrix: Any) -> Tensor:
        """Under --shard each learner holds some of its rows, and all of them work on the whole."""
        if not hasattr(matrix, "full_tensor"):
            return self.orthogonalized(matrix)
        from torch.distributed.tensor import distribute_tensor  # A second of imports.

        whole = self.orthogonalized(matrix.full_tensor()).contiguous()
        return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)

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
    first, third, fifth = COEFFICIENTS
    matrix = functional.hardshrink(matrix / matrix.norm().clamp(min=1e-12), NEGLIGIBLE)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=third, alpha=fifth)
        matrix = torch.addmm(matrix, factor, matrix, beta=first)
    return matrix
