"""Replays acting, and whole optimiser steps, as CUDA graphs."""

import bisect
import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import Inference, as_acting
from torchbeast.acting.layout import made_up_step
from torchbeast.agents.data import Rollout
from torchbeast.collective.reducers import Reducer
from torchbeast.errors import UsageError
from torchbeast.fast.recording import without_validation
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.importing import without_gc
from torchbeast.learning.compute import weights_of
from torchbeast.learning.step import Readings, can_skip_on_device
from torchbeast.learning.update import Updater
from torchbeast.settings.config import Config

# A GPU takes no longer for this many than for one.
_SMALLEST_BATCH = 16
# torch.compile settles at the second call.
_EAGER_CALLS = 2

# They make the optimiser's state and the libraries' workspaces, and let torch.compile settle.
_EAGER_STEPS = 3
# Each graph keeps the memory of a step. Uneven minibatches have two shapes.
_MAX_SHAPES = 4


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """In order with the work of the current stream, before and after."""
    outer = torch.cuda.current_stream(stream.device)
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


@contextlib.contextmanager
def _captured(
    method: str, stream: torch.cuda.Stream, pool: Any = None
) -> Iterator[torch.cuda.CUDAGraph]:
    """Records the block, which must have run on `stream` before, without running it.

    No other thread may draw random numbers on the GPU meanwhile. Errors name the agent's `method`.
    """
    graph = torch.cuda.CUDAGraph()
    try:
        # Collecting an older graph would end the capture. The fleet's threads may use CUDA.
        with (
            without_gc(),
            without_validation(),
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            yield graph
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # Ending a broken capture raises too.
        cause = str(error.__context__ or error).partition("\n")[0]
        raise UsageError(
            f"The agent's {method} cannot be captured as a CUDA graph ({cause}). It must not read "
            "from the GPU, as item() and indexing by a mask do, or copy to it. Change it, or give "
            "--cuda_graphs off, and start again in a new process."
        ) from error


class GraphedInference(Inference):
    """Acts on a batch with one graph, which holds the copies to the GPU and back too.

    A batch is padded to the next size that has a graph, so every row must hold a valid step.
    """

    path = "replayed as CUDA graphs"
    follows_new_layers = False

    def __init__(self, *arguments: Any, env_spaces: EnvSpaces) -> None:
        super().__init__(*arguments)
        batch, stream = self._batch, self._devices.stream_of_acting
        assert stream is not None
        capacity = batch.steps.first.shape[1]
        optree.tree_map_(Tensor.copy_, batch.steps, made_up_step(env_spaces, capacity))
        with as_acting():
            optree.tree_map_(Tensor.copy_, batch.state, self._copy.agent.initial_state(capacity))
        # Not around the capture: the generator's tensors must not be inference tensors.
        act = as_acting()(super().answer)
        powers = (_SMALLEST_BATCH << shift for shift in range(capacity.bit_length()))
        self._sizes = [*(size for size in powers if size < capacity), capacity]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # No result outlives its replay, so the smaller graphs reuse the memory of the largest.
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            with _on_stream(stream):
                for _ in range(_EAGER_CALLS):
                    act(size)
            with _captured("act", stream, pool) as self._graphs[size]:
                act(size)

    def answer(self, count: int) -> None:
        self._graphs[self._sizes[bisect.bisect_left(self._sizes, count)]].replay()


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    readings: Readings
    addresses: list[int]  # Of the agent's parameters and buffers.


class GraphedUpdater(Updater):
    """Runs each optimiser step, from the loss to the new weights, as one graph."""

    def __init__(self, *arguments: Any, devices: Devices) -> None:
        super().__init__(*arguments)
        self.optimizer = self.optimizers[""].optimizer
        # No step may wait for the GPU, and one of several learners reads what they summed.
        is_alone = type(self.reducer) is Reducer
        self._has_graphs = is_alone and can_skip_on_device(self.optimizer)
        reason = "its optimiser is not fused" if is_alone else "it is one of several learners"
        self.path = (
            GraphedInference.path if self._has_graphs else f"{self.path} (no CUDA graph: {reason})"
        )
        self._acting_lock, device = devices.acting_lock, devices.learning
        self._modules = list(self.agent.modules())
        self._stream = torch.cuda.Stream(device)
        self._device_rates = [torch.zeros((), device=device) for _ in self.optimizer.param_groups]
        self._eager_steps = Counter[Hashable]()
        self._graphs: dict[Hashable, _Graph] = {}

    def configure(self, config: Config, has_new_rate: bool) -> None:
        super().configure(config, has_new_rate)
        self.forget_graphs()

    def step(self, rollout: Rollout) -> Readings:
        leaves, structure = optree.tree_flatten(rollout)
        is_data = all(isinstance(x, Tensor) and x.is_cuda and not x.requires_grad for x in leaves)
        if not (self._has_graphs and is_data):
            return super().step(rollout)
        shape = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if shape not in self._graphs:
            if shape not in self._eager_steps and len(self._eager_steps) == _MAX_SHAPES:
                return super().step(rollout)
            if self._eager_steps[shape] < _EAGER_STEPS:
                self._eager_steps[shape] += 1
                with _on_stream(self._stream):
                    return super().step(rollout)
            self._graphs[shape] = self._capture(rollout)
        graph, inputs, readings, addresses = self._graphs[shape]
        if addresses != self._addresses():
            raise UsageError(
                "A parameter or buffer of the agent was replaced, but a CUDA graph reads the old "
                "one. Change it in place, as with copy_ or +=, or give --cuda_graphs off."
            )
        torch._foreach_copy_(inputs, leaves)
        for rate, group in zip(self._device_rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        graph.replay()
        self.reducer.after_step()
        assert readings.unread is not None
        return readings._replace(unread=readings.unread.clone())

    def forget_graphs(self) -> None:
        """They hold the settings of their capture."""
        self._graphs.clear()
        self._eager_steps.clear()

    def _capture(self, rollout: Rollout) -> _Graph:
        inputs = optree.tree_map(torch.empty_like, rollout)
        with (
            self._acting_lock,
            self._with_rates_on_device(),
            _captured("loss", self._stream) as graph,
        ):
            readings = super().step(inputs)
        return _Graph(graph, optree.tree_leaves(inputs), readings, self._addresses())

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in weights_of(self._modules)]

    @contextlib.contextmanager
    def _with_rates_on_device(self) -> Iterator[None]:
        """A float would stay as it was at the capture. Checkpoints and the schedule keep floats."""
        groups = self.optimizer.param_groups
        earlier = [dict(group) for group in groups]
        for group, rate in zip(groups, self._device_rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(groups, earlier, strict=True):
                del group["capturable"]
                group.update(settings)
