"""torch's Adam and RMSprop with shortcuts, and less the decorators for its compiler.

Those import the compiler, which would double the time to a run's first update.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn, optim

# A number would be made a tensor again for each parameter.
_ONE = torch.ones((), device="cpu")


class Undecorated(optim.Optimizer):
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
