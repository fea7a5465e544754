"""torch's Adam and RMSprop, less the decorators that hide their methods from its compiler.

Those import the compiler, which would double the time to a run's first update.
"""

import inspect

import torch
from torch import optim


class _Undecorated(optim.Optimizer):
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


class Adam(_Undecorated, optim.Adam):
    step = torch.no_grad()(inspect.unwrap(optim.Adam.step))


class RMSprop(_Undecorated, optim.RMSprop):
    step = torch.no_grad()(inspect.unwrap(optim.RMSprop.step))
