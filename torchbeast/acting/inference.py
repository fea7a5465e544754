"""Answers one batch of the pool with the acting copy of the agent."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from torchbeast import _core
from torchbeast.acting.acting_copy import ActingCopy
from torchbeast.acting.devices import Devices
from torchbeast.acting.layout import Layout, Spec
from torchbeast.agents.data import Nest, Step
from torchbeast.errors import Diverged, UsageError


class Batch(NamedTuple):
    """The buffers that the pool fills and reads. A batch takes their first envs."""

    steps: Step  # [1, N, ...]
    state: Nest  # [N, ...]
    answers: tuple[Nest, Tensor, Nest]  # The action, its log-probability and extras, [1, N, ...].
    next_state: Nest  # [N, ...]


class Inference:
    """Calls the agent's `act`. The actor holds the copy's lock for `follow` and `answer`."""

    path = "eager torch"  # How it computes, for the run's first line.

    def __init__(self, copy: ActingCopy, batch: Batch, devices: Devices) -> None:
        self._copy, self._batch, self._devices = copy, batch, devices
        # Slicing the buffers would cost as much as a small network does.
        self._views = functools.lru_cache(maxsize=256)(functools.partial(_views_of, batch))

    def follow(self, version: int) -> None:
        """Hears that the copy has new weights, and maybe new layers."""
        self._devices.note_new_weights()

    def serve(self, pool: _core.ActorPool) -> bool:
        """Answers batches for as long as it needs no Python. Returns False once the pool closes."""
        return True

    def detach(self, pool: _core.ActorPool, num_batches: int) -> Callable[[], object] | None:
        """Returns a call that answers so many whole batches, and may run beside any other code.

        Their random numbers are drawn here. Returns None if acting needs the agent's Python.
        """
        return None

    def answer(self, count: int) -> None:
        """Writes the answers to the first `count` envs of the batch."""
        inputs, structure, outputs = self._views(count)
        _copy_result(self.act(*self._devices.for_acting(inputs)), structure, outputs)

    def act(self, step: Step, state: Nest) -> Nest:
        """As `Agent.act`."""
        return self._copy.agent.act(step, state)


class TensorInference:
    """Calls `advance`, which answers a step of all tensor envs with the acting copy.

    That takes and returns nests of one shape. Whatever else it changes, it changes in place.
    """

    path = "torch, in turn with learning"

    def __init__(self, copy: ActingCopy, advance: Callable[[Nest], Nest]) -> None:
        self._copy, self._advance = copy, advance

    def follow(self) -> None:
        """Hears that the copy has new weights, and maybe new layers."""

    def answer(self, stepped: Nest) -> Nest:
        """The result may be overwritten by the next call."""
        return self._advance(stepped)


def non_finite_policy() -> Diverged:
    return Diverged(
        "The agent's policy is NaN or infinite. Look for the cause in its forward, "
        "or lower --learning_rate."
    )


@contextlib.contextmanager
def as_acting(mode: Callable[[], Any] = torch.inference_mode) -> Iterator[None]:
    """Turns gradients off, and says of an error that it came from acting."""
    try:
        with mode():
            yield
    except Exception as error:
        error.add_note("This was raised while acting, by the agent's act or forward.")
        raise


def _copy_result(result: Nest, structure: optree.PyTreeSpec, outputs: list[Tensor]) -> None:
    leaves = structure.flatten_up_to(result)
    for index, (leaf, output) in enumerate(zip(leaves, outputs, strict=True)):
        # copy_ would broadcast some wrong shapes in silence.
        if leaf.shape != output.shape:
            raise _wrong_shape(structure.paths()[index], leaf, output.shape)
        output.copy_(leaf, non_blocking=leaf.is_cuda)


def check_result(result: Nest, layout: Layout, count: int) -> Nest:
    """That of `act` for `count` envs, in the layout's dtypes."""

    def fitted(path: Any, spec: Spec, leaf: Tensor) -> Tensor:
        if leaf.shape != (shape := (*((count,) if path[0] else (1, count)), *spec.shape)):
            raise _wrong_shape(path, leaf, shape)
        return leaf.to(spec.dtype)

    return optree.tree_map_with_path(fitted, (layout.answer, layout.state), result)


def _wrong_shape(path: Any, leaf: Tensor, shape: Sequence[int]) -> UsageError:
    return UsageError(
        f"The agent's act must return ((action, log_prob, extras), state), but its leaf "
        f"{path} is {list(leaf.shape)}, not {list(shape)}."
    )


def _views_of(batch: Batch, count: int) -> tuple[Nest, optree.PyTreeSpec, list[Tensor]]:
    """For the first `count` envs: `act`'s arguments, and the structure and leaves of its result."""
    steps, answers = optree.tree_map(lambda x: x[:, :count], (batch.steps, batch.answers))
    state, next_state = optree.tree_map(lambda x: x[:count], (batch.state, batch.next_state))
    outputs, structure = optree.tree_flatten((answers, next_state))
    return (steps, state), structure, outputs
