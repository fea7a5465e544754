"""Records what a static agent's `forward` computes, as layers that the kernels know.

Each tensor that comes from the observation is followed by a tensor of positions: which row and
which output of which layer each element is. An operation that only moves elements is done to those
positions too, so no particular way of writing a reshape or a slice has to be recognised.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest, Output, Step
from torchbeast.agents.encoder import FlatInput
from torchbeast.agents.normalization import RunningNorm
from torchbeast.agents.policy_head import PolicyHead
from torchbeast.fast import guards
from torchbeast.fast.changes import change_to
from torchbeast.fast.cores import GRUCore, LSTMCore, layers_of
from torchbeast.fast.kernels import ConvShape, Dense
from torchbeast.fast.losses import given_logits
from torchbeast.fast.recording import Input, Layer, NotRecordable, Recording, Weight

_DTYPES = torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool
_ABOUT_SHAPE = {"get", "dim", "ndimension", "size", "numel", "len", "is_contiguous"}
_KEEP_ORDER = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
_MOVE = {"permute", "movedim", "transpose", "getitem", "narrow", "select", "split", "chunk"}
_ACTIVATIONS = {"tanh": Activation.TANH, "relu": Activation.RELU}
_ZEROS = {"zeros", "new_zeros"}
_CONV_EPSILON = 1e-5  # The only one of the convolution's kernel.


def record(agent: Agent, step: Step) -> Recording:
    """Runs `forward` on `step` [T, B, ...] once. Raises NotRecordable."""
    if not guards.HAS_WIDE_VECTORS:
        raise NotRecordable("this processor has no AVX2")
    if not (isinstance(step.observation, Tensor) and step.observation.dtype in _DTYPES):
        raise NotRecordable("its observation is not one array of a dtype that kernels read")
    state = agent.initial_state(step.first.shape[1])
    recorder = _Recorder(agent, step, state)
    with recorder.watching_modules(), without_validation(), torch.enable_grad(), recorder:
        output, state = agent(step, state)
    return recorder.finish(output, state)


class _Traced(NamedTuple):
    tensor: Tensor  # Kept, so that no other takes its id.
    source: Layer | Input
    positions: Tensor  # Of each element: its row times the source's width, plus its output.
    # After a softmax's first steps, which only a categorical policy may take further.
    is_total: bool = False
    is_shifted: bool = False


class _Recorder(TorchFunctionMode):
    def __init__(self, agent: Agent, step: Step, state: Nest) -> None:
        super().__init__()
        self._agent, self._observation, self._shape = agent, step.observation, step.first.shape
        self._first, self._rows = step.first, step.first.numel()
        self._state = state  # The core's result takes its place.
        self._zeros: list[Tensor] = []
        self._weights = {id(it) for it in (*agent.parameters(), *agent.buffers())}
        self._traced: dict[int, _Traced] = {}
        self._has_met_core = False
        self._gaussians: list[tuple[Any, PolicyHead, Layer]] = []
        self._is_paused = False
        self._note(step.observation, Input(step.observation.numel() // self._rows))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(func, *args, **(kwargs := kwargs or {}))
        name = func.__name__.strip("_")
        if self._is_paused or name in _ABOUT_SHAPE:
            return run()
        if name in _ZEROS:  # As for a core's initial state.
            self._zeros.append(run())
            return self._zeros[-1]
        unknown = NotRecordable(f"no kernel does its {name}")
        follow = getattr(self, f"_follow_{name}", None)
        if not (follow or name in _KEEP_ORDER or name in _MOVE or name in _ACTIVATIONS) or not args:
            raise unknown
        if not torch.is_grad_enabled():  # As inside an autograd.Function, with its own backward.
            raise NotRecordable(f"autograd does not see its {name}")
        x = self._traced_of(args[0])
        is_in_place = func.__name__ == f"{name}_" or kwargs.get("inplace")
        if "out" in kwargs or (is_in_place and name not in _ACTIVATIONS):
            raise unknown
        result = run()
        try:
            if follow:
                follow(result, x, *args[1:], **kwargs)
            elif name in _ACTIVATIONS:
                self._activate(result, x, _ACTIVATIONS[name])
            elif name in _KEEP_ORDER and result.dtype is x.tensor.dtype:
                self._note(result, x.source, x.positions.reshape(result.shape))
            else:
                _require(not any(map(torch.is_tensor, optree.tree_leaves((args[1:], kwargs)))))
                moved = optree.tree_leaves(func(x.positions, *args[1:], **kwargs))
                for part, positions in zip(optree.tree_leaves(result), moved, strict=True):
                    _require(name in _MOVE)
                    self._note(part, x.source, positions)
        except (TypeError, _Unknown):
            raise NotRecordable(f"no kernel does its {name} in that form") from None
        return result

    @contextlib.contextmanager
    def watching_modules(self) -> Iterator[None]:
        """Refuses a call that a user has changed, and takes some kinds of module as a whole."""
        with contextlib.ExitStack() as hooks:
            for name, module in self._agent.named_modules():
                refusal = change_to(module, name or "the agent", self._agent)
                enter = functools.partial(self._enter, refusal)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                if _is_taken_whole(module):
                    leave = module.register_forward_hook(self._leave, with_kwargs=True)
                    hooks.enter_context(leave)
            if nn.modules.module._has_any_global_hook():
                raise NotRecordable("every module has a hook")
            yield

    def finish(self, output: Output, state: Nest) -> Recording:
        if optree.tree_leaves(output.extras):
            raise NotRecordable("it has extras")
        head, policy = next(
            ((head, layer) for made, head, layer in self._gaussians if made is output.policy),
            (None, None),
        )
        try:
            if policy is None:
                if (logits := given_logits(output.policy)) is None:
                    raise NotRecordable("no kernel samples its policy")
                _require(logits.shape[:-1] == self._shape)
                policy = self._as_result(self._traced_of(logits, may_be_shifted=True))
            _require(output.value.shape == self._shape)
            value = self._as_result(self._traced_of(output.value))
            source = policy.lineage()[0].source
            _require(isinstance(source, Input) and source == value.lineage()[0].source)
        except _Unknown:
            raise NotRecordable("its policy and value are not dense layers on one input") from None
        self._check_state(state, next((it.core for it in policy.lineage() if it.core), None))
        assert isinstance(source, Input)
        shape = self._observation.shape[2:]
        return Recording(shape, source, policy, value, head, type(output.policy))

    def _check_state(self, state: Nest, core: GRUCore | LSTMCore | None) -> None:
        if core is None and not optree.tree_leaves((self._state, state)):
            return
        if core is None or not _are_same(state, self._state):
            raise NotRecordable("its state is not just that of a GRUCore or an LSTMCore")
        if not [self._weight_of(it) for parameters in layers_of(core) for it in parameters]:
            raise NotRecordable(f"its {type(core).__name__} was changed")

    def _enter(self, refusal: str | None, module: nn.Module, inputs: Any) -> None:
        if refusal:
            raise NotRecordable(refusal)
        self._is_paused |= _is_taken_whole(module)

    def _leave(self, module: Any, inputs: Any, options: Any, result: Any) -> None:
        take: Any = self._take_head if type(module) is PolicyHead else self._take_reader
        take = self._take_core if type(module) in (GRUCore, LSTMCore) else take
        try:
            take(module, result, *inputs, **options)
        except _Unknown:
            raise NotRecordable(f"no kernel does its {type(module).__name__}") from None
        self._is_paused = False

    def _take_head(self, head: Any, result: Any, features: Tensor, mask: Nest = None) -> None:
        _require(mask is None and head._structure.is_leaf() and head.log_std is not None)
        _require(features.shape[:-1] == self._shape)
        layer = self._dense(self._traced_of(features), head.weight, head.bias)
        self._gaussians.append((result, head, layer))

    def _take_reader(self, reader: Any, result: Tensor, values: Tensor) -> None:
        _require(values is self._observation)
        if isinstance(reader, RunningNorm):
            _require(result.shape == values.shape and reader.mean.dim() <= values.dim() - 2)
        self._note(result, Input(result.numel() // self._rows, reader=reader))

    def _take_core(
        self,
        core: Any,
        result: Any,
        inputs: Tensor,
        first: Tensor,
        state: Nest,
        initial_state: Nest = None,
    ) -> None:
        x = self._traced_of(inputs)
        _require(first is self._first and _are_same(state, self._state) and not self._has_met_core)
        _require(all(any(it is zeros for zeros in self._zeros) for it in initial_state or ()))
        _require(all(map(guards.is_on_cpu, state)))
        _require(inputs.shape[:-1] == self._shape and self._is_in_order(x))
        _require(isinstance(x.source, Input) or not x.source.conv)
        (outputs, self._state), self._has_met_core = result, True
        self._note(outputs, Layer(x.source, core.size, Dense(), core=core))

    def _follow_float(self, result: Tensor, x: _Traced, *_: Any, **__: Any) -> None:
        _require(guards.is_on_cpu(result))
        self._note(result, x.source, x.positions)

    _follow_to = _follow_float

    def _follow_div(self, result: Tensor, x: _Traced, divisor: Any) -> None:
        source = x.source
        _require(isinstance(divisor, int | float) and divisor > 0 and result.is_floating_point())
        if not isinstance(source, Input) or source.reader is not None:
            raise _Unknown
        self._note(result, source._replace(divisor=source.divisor * divisor), x.positions)

    _follow_truediv = _follow_div

    def _follow_mul(self, result: Tensor, x: _Traced, factor: Any) -> None:
        _require(isinstance(factor, int | float) and factor > 0)
        self._follow_div(result, x, 1 / factor)

    def _follow_linear(self, result: Tensor, x: _Traced, weight: Tensor, bias: Any = None) -> None:
        self._note(result, self._dense(x, weight, bias))

    def _follow_conv2d(
        self,
        result: Tensor,
        x: _Traced,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        filters, _, side, other_side = weight.shape
        pads = set(np.ravel(padding).tolist())
        _require(isinstance(x.source, Input) and x.source.reader is None and bias is not None)
        _require({*np.ravel(stride), *np.ravel(dilation), groups} == {1} and side == other_side)
        _require(len(pads) == 1 and pads <= set(range(side)) and filters % _core.LANES == 0)
        _require(x.tensor.dim() == 4 and len(x.tensor) == self._rows)
        _require(self._observation.dtype.itemsize <= torch.float32.itemsize)
        is_last = not self._is_in_order(x)
        _require(not is_last or self._is_in_order(x._replace(positions=x.positions.movedim(1, -1))))
        height, width = x.tensor.shape[2:]
        shape = ConvShape(pads.pop(), height, width, is_last)
        dense = Dense(self._weight_of(weight), self._weight_of(bias))
        positions = _positions_like(result.movedim(1, -1)).movedim(-1, 1)
        self._note(result, Layer(x.source, result[0].numel(), dense, shape), positions)

    def _follow_layer_norm(
        self,
        result: Tensor,
        x: _Traced,
        normalized_shape: Sequence[int],
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> None:
        layer = self._open_layer(x)
        order = self._order_of(x, math.prod(normalized_shape))
        gain, shift = (self._weight_of(it) for it in (weight, bias))
        _require(layer.dense.epsilon is None)
        _require(not (gain or shift) or (order is None and not layer.conv))
        self._note(result, layer.changed(gain=gain, shift=shift, epsilon=eps), x.positions)

    def _follow_logsumexp(self, result: Tensor, x: _Traced, dim: Any, keepdim: bool) -> None:
        _require(dim == -1 and keepdim)
        self._traced[id(result)] = x._replace(tensor=result, is_total=True)

    def _follow_sub(self, result: Tensor, x: _Traced, other: Any) -> None:
        total = self._traced.get(id(other))
        _require(total and total.is_total and total.positions is x.positions)
        _require(total and total.source is x.source)
        self._traced[id(result)] = x._replace(tensor=result, is_shifted=True)

    def _activate(self, result: Tensor, x: _Traced, activation: Activation) -> None:
        layer = self._open_layer(x)
        if result is x.tensor:  # In place, so its views are no longer what they were.
            self._traced = {
                key: it._replace(is_total=True) if it.source is layer else it
                for key, it in self._traced.items()
            }
        self._note(result, layer.changed(activation=activation), x.positions)

    def _dense(self, x: _Traced, weight: Tensor, bias: Tensor | None) -> Layer:
        if isinstance(source := x.source, Layer) and source.conv:
            _, _, _, _, epsilon, activation = source.dense
            is_relu = activation is Activation.RELU and epsilon in (None, _CONV_EPSILON)
            _require(is_relu or (activation is Activation.NONE and epsilon is None))
        _require(weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]))
        matrix, order = self._weight_of(weight), self._order_of(x, x.tensor.shape[-1])
        assert matrix
        if order is not None:
            matrix = matrix.part((slice(None), order.argsort()))
        return Layer(source, len(weight), Dense(matrix, self._weight_of(bias)))

    def _as_result(self, x: _Traced) -> Layer:
        """A layer of its own, with just the outputs that `x` has."""
        layer, outputs = x.source, self._outputs_of(x)
        if not isinstance(layer, Layer) or layer.conv or layer.core:
            raise _Unknown
        if outputs.tolist() == list(range(layer.width)):
            return layer.changed()
        weight, bias, _, _, epsilon, _ = layer.dense
        _require(epsilon is None and len(set(outputs)) == len(outputs))
        layer = layer.changed(weight=weight.part(outputs), bias=bias and bias.part(outputs))
        return dataclasses.replace(layer, width=len(outputs))

    def _outputs_of(self, x: _Traced) -> NDArray[np.int64]:
        """Those of its source that `x` has in each row. The rows must be in their first order."""
        _require(x.positions.numel() and x.positions.numel() % self._rows == 0)
        positions = x.positions.numpy().reshape(self._rows, -1)
        outputs = positions - x.source.width * np.arange(self._rows)[:, None]
        _require(
            (outputs == outputs[0]).all() and 0 <= outputs.min() <= outputs.max() < x.source.width
        )
        return outputs[0]

    def _order_of(self, x: _Traced, width: int) -> NDArray[np.int64] | None:
        """For rows of `width` that have each output once. None is the source's own order."""
        outputs, every = self._outputs_of(x), np.arange(width)
        _require(width == x.source.width and np.array_equal(np.sort(outputs), every))
        return None if (outputs == every).all() else outputs

    def _is_in_order(self, x: _Traced) -> bool:
        return self._order_of(x, x.source.width) is None

    def _open_layer(self, x: _Traced) -> Layer:
        if not isinstance(layer := x.source, Layer):
            raise _Unknown
        _require(layer.dense.activation is Activation.NONE and not layer.core)
        return layer

    def _weight_of(self, tensor: Tensor | None) -> Weight | None:
        if tensor is None:
            return None
        if id(tensor) not in self._weights or not guards.is_on_cpu(tensor):
            raise NotRecordable("a weight of it is no float32 parameter")
        return Weight(tensor)

    def _traced_of(self, tensor: Any, may_be_shifted: bool = False) -> _Traced:
        x = self._traced.get(id(tensor))
        if x is None or x.is_total or (x.is_shifted and not may_be_shifted):
            raise NotRecordable("it computes with more than its layers and the observation")
        return x

    def _note(self, tensor: Tensor, source: Layer | Input, positions: Tensor | None = None) -> None:
        positions = _positions_like(tensor) if positions is None else positions
        self._traced[id(tensor)] = _Traced(tensor, source, positions)


class _Unknown(Exception):
    """An operation has arguments that no kernel takes."""


def _require(holds: Any) -> None:
    if not holds:
        raise _Unknown


def _positions_like(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device="cpu").view(tensor.shape)


def _is_taken_whole(module: nn.Module) -> bool:
    is_head = type(module) is PolicyHead and not module._is_discrete
    is_one_hot = type(module) is FlatInput and module.offsets is not None
    is_norm = isinstance(module, RunningNorm) and guards.is_from_library(type(module))
    return is_head or is_one_hot or is_norm or type(module) in (GRUCore, LSTMCore)


def _are_same(state: Nest, other: Nest) -> bool:
    is_alike = type(state) is type(other) is tuple and len(state) == len(other)
    return is_alike and all(map(operator.is_, state, other))


@contextlib.contextmanager
def without_validation() -> Iterator[None]:
    """torch's distributions look for NaN among their arguments, which a replay finds by itself."""
    earlier = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(earlier)
