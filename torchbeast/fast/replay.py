"""Keeps the recording of a static agent true, and lays it out for the kernels."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import optree
import torch

from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Step
from torchbeast.agents.encoder import FlatInput
from torchbeast.fast.changes import Watch
from torchbeast.fast.guards import random_values
from torchbeast.fast.kernels import sparse_conv
from torchbeast.fast.recorder import record
from torchbeast.fast.recording import Input, Layer, NotRecordable, Recording

# Up to here a layer's weights stay in a core's second cache.
MOST_WEIGHTS = 2**18
# Odd, so that no size of a layer is taken for it.
_RECORDED_COLUMNS = 7


class Checked(Protocol):
    """Something made from a recording, which can be compared with the agent."""

    def passes_check(self, agent: Agent, step: Step) -> bool:
        """Whether it agrees with eager torch, on other rows than those that were recorded."""


T = TypeVar("T", bound=Checked)


class Replay(Generic[T]):
    """What `build` makes of an agent's recording. A user's change to the agent records it again."""

    def __init__(
        self, agent: Agent, step: Step, num_rows: int, build: Callable[[Recording], T]
    ) -> None:
        """`step` [1, 1, ...] is like those to come, and `num_rows` is their T."""
        self.agent, self._step, self._num_rows, self._build = agent, step, num_rows, build
        self.refusal = f"{type(agent).__name__} is not static"
        self._built: T | None = None
        self._watch: Watch | None = None
        self._checked_layers: list[Any] = []

    def current(self) -> T | None:
        """None if there can be no replay. `refusal` then says why."""
        if self.agent.static is not True:
            return None
        if not self._watch or self._watch.has_changed():
            try:
                self._built = self._record()
            except NotRecordable as error:
                self._built, self.refusal = None, str(error)
            # If the fault is the agent's own, eager torch will raise it again.
            except Exception as error:
                self._built, self.refusal = None, f"recording it raised {type(error).__name__}"
            self._watch = Watch(self.agent)
        return self._built

    def _record(self) -> T:
        step = repeated(self._step, self._num_rows, _RECORDED_COLUMNS)
        recording = record(self.agent, step)
        built = self._build(recording)
        # A loop may change some attribute at every update, and a check takes milliseconds.
        layers = [*recording.policy.lineage(), *recording.value.lineage()]
        outline = [
            (it.width, it.conv, it.core, it.dense.epsilon, it.dense.activation) for it in layers
        ]
        if outline != self._checked_layers:
            if not built.passes_check(self.agent, self._step):
                raise NotRecordable("its replay does not agree with torch")
            self._checked_layers = outline
        return built


def repeated(step: Step, num_rows: int, num_columns: int) -> Step:
    """Maps `step` [1, 1, ...] to [num_rows, num_columns, ...]."""
    return optree.tree_map(lambda x: x.expand(num_rows, num_columns, *x.shape[2:]).clone(), step)


def random_step(
    random: np.random.Generator, step: Step, num_rows: int, input: Input, is_sparse: bool
) -> Step:
    """Like `step` [1, 1, ...], with random observations and starts of episodes, for a check."""
    step = repeated(step, num_rows, _RECORDED_COLUMNS + 4)
    like = step.observation
    if isinstance(input.reader, FlatInput):
        places = random.integers(input.width, size=(*step.first.shape, like[0, 0].numel()))
        values = torch.from_numpy(places - np.asarray(input.reader.offsets)).view(like.shape)
    else:
        values = random_values(random, *like.shape, density=0.02 if is_sparse else 0.7)
        values = values if like.is_floating_point() else 9 * values.abs()
    first = torch.from_numpy(random.random(step.first.shape) < 0.3)
    return step._replace(observation=values.to(like), first=first)


def split_off_conv(layers: Sequence[Layer]) -> tuple[Layer | None, list[Layer]]:
    """The convolution that `layers` begin with, if any, and the others, each once and in order."""
    first, *others = dict.fromkeys(layers)
    dense = others if first.conv else [first, *others]
    if any(it.conv or (first.conv and isinstance(it.source, Input)) for it in dense):
        raise NotRecordable("its policy and value do not share their convolution")
    if any(it.width * it.source.width > MOST_WEIGHTS for it in dense):
        raise NotRecordable("a layer of it is too large to gain")
    return first if first.conv else None, dense


def for_kernel(
    layers: Sequence[Layer], without_first_product: bool = False
) -> Callable[[], list[tuple[Any, ...]]]:
    """Returns a function that gives a `DenseNetwork` these layers, with their present values."""
    numbers: dict[Any, int] = {layer: number for number, layer in enumerate(layers, 1)}
    pairs = [(layer.dense, numbers.get(layer.source, 0)) for layer in layers]
    if without_first_product:
        pairs[0] = pairs[0][0]._replace(weight=None, bias=None), 0
    return lambda: [dense.for_kernel(source) for dense, source in pairs]


def conv_kernel(layer: Layer) -> _core.SparseConv:
    """With the present weights of the convolution `layer`."""
    assert layer.conv
    assert isinstance(layer.source, Input)
    weight, bias, _, _, epsilon, activation = layer.dense
    activation = activation if epsilon is None else Activation.NORMALIZED_RELU
    return sparse_conv(weight, bias, layer.conv, layer.source.divisor, activation)


def describe(kernels: Sequence[str], no_replay: str) -> str:
    """A path with no replay, for the run's first line."""
    *others, last = kernels or [""]
    named = f"{', '.join(others)} and {last}" if others else last
    return (
        f"{f'torch with kernels for {named}' if named else 'eager torch'} (no replay: {no_replay})"
    )
