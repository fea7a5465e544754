"""The GRU and LSTM cores on a kernel, which takes a whole layer over all of time at once."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbeast import _core
from torchbeast.agents import cores
from torchbeast.agents.data import Nest
from torchbeast.agents.recurrence import unroll
from torchbeast.fast import guards
from torchbeast.fast.guards import Trial, is_on_cpu, is_plain, random_values, with_gradients
from torchbeast.fast.kernels import Floats, run_kernel

# Past this many in a layer, they leave a core's own cache, and torch's products are as fast.
_MOST_WEIGHTS = 2**19
# The kernel first lays the weights out, which fewer rows do not repay.
_FEWEST_ROWS = 32
# A row of torch's loop is too small to gain much from threads.
_MOST_THREADS = 4


def _forward(
    self: Any, inputs: Tensor, first: Tensor, state: Nest, initial_state: Nest = None
) -> tuple[Tensor, Nest]:
    layers, initial = layers_of(self), initial_state or self.initial_state(1)
    if not _takes(self._cell, layers, inputs, first, state, initial):
        return self._plain.forward(self, inputs, first, state, initial)
    before, initial = torch.stack(state), torch.stack(initial)
    after, length = [], len(inputs)
    for at, parameters in enumerate(layers):
        kernel = _Layer(self._cell, first, initial[:, :, at])
        result = run_kernel(kernel, inputs, before[:, :, at], *parameters)
        inputs = result[:length] if len(result) > length else result
        after.append(result[length - 1 :])
    return inputs, tuple(part.clone() for part in torch.stack(after, 2))


def _suits(self: Any) -> bool:
    layers = layers_of(self)
    return bool(layers) and all(it[0].numel() + it[1].numel() <= _MOST_WEIGHTS for it in layers)


def _trials(self: Any) -> list[Trial]:
    def trial(random: np.random.Generator) -> list[Tensor]:
        shape = 3, _FEWEST_ROWS
        inputs = random_values(random, *shape, layers_of(self)[0][0].shape[1]).requires_grad_()
        state = tuple(random_values(random, *it.shape) for it in self.initial_state(shape[1]))
        first = torch.from_numpy(random.random(shape) < 0.3)
        outputs, state = type(self).forward(self, inputs, first, state)
        return [*state, *with_gradients(outputs, [inputs, *self.parameters()])]

    return [trial]


class GRUCore(cores.GRUCore):
    _kind, _cell, _plain = "recurrent layers", _core.Cell.GRU, cores.GRUCore
    forward, _suits, _trials = _forward, _suits, _trials


class LSTMCore(cores.LSTMCore):
    _kind, _cell, _plain = GRUCore._kind, _core.Cell.LSTM, cores.LSTMCore
    forward, _suits, _trials = _forward, _suits, _trials


def layers_of(core: Any) -> list[list[Any]]:
    """The four parameters of each, or nothing if a user has changed one."""
    if isinstance(core, nn.LSTM):
        return [] if core.dropout else list(core.all_weights)
    if any(type(it) is not nn.GRUCell or guards.must_be_called(it) for it in core.cells):
        return []
    return [[it.weight_ih, it.weight_hh, it.bias_ih, it.bias_hh] for it in core.cells]


def _takes(
    cell: _core.Cell, layers: list[list[Any]], inputs: Any, first: Any, state: Any, initial: Any
) -> bool:
    """Torch's loop is also the one that explains a wrong shape."""
    count = 2 if cell is _core.Cell.LSTM else 1
    if not (layers and all(type(it) is tuple and len(it) == count for it in (state, initial))):
        return False
    parameters = (parameter for layer in layers for parameter in layer)
    if not (is_plain(inputs, *state, *initial, *parameters) and is_on_cpu(first, torch.bool)):
        return False
    of_env = len(layers), layers[0][1].shape[1]
    return (
        first.dim() == 2
        and first.numel() >= _FEWEST_ROWS
        and torch.get_num_threads() <= _MOST_THREADS
        and inputs.shape == (*first.shape, layers[0][0].shape[1])
        and all(it.shape == (first.shape[1], *of_env) for it in state)
        and all(it.shape == (1, *of_env) and not it.requires_grad for it in initial)
    )


class _Layer:
    """A `Kernel` from inputs [T, B, F], a state [S, B, size] and torch's four parameters.

    Its result is [T + S - 1, B, size]: h after each row, and then an LSTM's last c.
    """

    def __init__(self, cell: _core.Cell, first: Tensor, initial: Tensor) -> None:
        """`first` is [T, B], and `initial` is [S, 1, size]."""
        self._cell, self._first, self._initial = cell, first.numpy().copy(), initial

    def forward(self, keeps: bool, *tensors: Tensor) -> Floats:
        inputs, state, *parameters = (it.numpy(force=True) for it in tensors)
        self._layer = _core.Recurrence(self._cell, parameters)
        initial = self._initial.numpy()
        result, self._kept = self._layer.apply(inputs, self._first, state, initial, keeps)
        return result

    def gradients(self, gradient: Floats, *tensors: Tensor) -> Sequence[Floats | None]:
        inputs = tensors[0].numpy(force=True)
        return self._layer.gradients(inputs, self._first, self._kept, gradient)

    def in_torch(self, *tensors: Tensor) -> Tensor:
        inputs, state, *parameters = tensors
        row = functools.partial(self._row, parameters)
        first = torch.from_numpy(self._first)
        outputs, after = unroll(row, inputs, first, tuple(state), tuple(self._initial))
        return torch.cat([outputs, *(part[None] for part in after[1:])])

    def _row(self, parameters: list[Tensor], row: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        if self._cell is _core.Cell.GRU:
            state = (torch.gru_cell(row, *state, *parameters),)
        else:
            state = tuple(torch.lstm_cell(row, state, *parameters))
        return state[0], state
