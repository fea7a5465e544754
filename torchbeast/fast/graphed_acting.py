"""Acting on a GPU. A static agent is replayed as CUDA graphs, until a user changes it."""

import bisect
import contextlib
import warnings
from typing import Any

import optree
import torch
from torch import Tensor

from torchbeast.acting.acting_copy import ActingCopy
from torchbeast.acting.inference import Inference, TensorInference, as_acting
from torchbeast.acting.layout import made_up_step
from torchbeast.agents.data import Nest
from torchbeast.fast import cuda_graphs
from torchbeast.fast.changes import Watch, why_not_static
from torchbeast.fast.cuda_graphs import CannotCapture, Capturer, GraphedCall
from torchbeast.fleet.handshake import EnvSpaces

# A GPU takes no longer for this many than for one.
_SMALLEST_BATCH = 16


class GraphedInference(Inference):
    """Acts on a batch with one graph, which holds the copies to the GPU and back too.

    A batch is padded to the next size that has a graph, so every row must hold a valid step.
    """

    def __init__(self, *arguments: Any, env_spaces: EnvSpaces, is_forced: bool) -> None:
        """If it `is_forced`, the agent is taken for static, and failing to capture is an error."""
        super().__init__(*arguments)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        reason = None if is_forced else why_not_static(self._copy.agent)
        try:
            if not reason:
                self._capture(env_spaces)
        except CannotCapture as error:
            if is_forced:
                raise
            reason = error.reason
        self.path = cuda_graphs.describe_path(self.path, reason)
        self._captured, self._is_replaying = _Captured(self._copy, is_forced), not reason

    def follow(self, version: int) -> None:
        super().follow(version)
        # A new capture would write to the batch, which the pool may be reading.
        if self._is_replaying and self._captured.is_outdated():
            # The graphs stay: their end could free a workspace that another policy's read.
            self._is_replaying = False

    def answer(self, count: int) -> None:
        if self._is_replaying:
            self._graphs[self._sizes[bisect.bisect_left(self._sizes, count)]].replay()
        else:
            super().answer(count)

    def _capture(self, env_spaces: EnvSpaces) -> None:
        batch, stream = self._batch, self._devices.stream_of_acting
        assert stream is not None
        capacity = batch.steps.first.shape[1]
        # The pool never writes `env_id` outside training.
        valid = made_up_step(env_spaces, capacity)._replace(env_id=batch.steps.env_id)
        optree.tree_map_(Tensor.copy_, batch.steps, valid)
        with as_acting():
            optree.tree_map_(Tensor.copy_, batch.state, self._copy.agent.initial_state(capacity))
        # Not around the capture: the generator's tensors must not be inference tensors.
        act = as_acting()(super().answer)
        powers = (_SMALLEST_BATCH << shift for shift in range(capacity.bit_length()))
        self._sizes = [*(size for size in powers if size < capacity), capacity]
        # No result outlives its replay, so the smaller graphs reuse the memory of the largest.
        capturer, pool, graphs = Capturer("act", stream), torch.cuda.graph_pool_handle(), {}
        for size in reversed(self._sizes):
            for left in reversed(range(cuda_graphs.EAGER_CALLS)):
                with capturer.rehearsing(is_last=not left):
                    act(size)
            with capturer.capturing(pool) as graphs[size]:
                act(size)
        self._graphs = graphs


class GraphedTensorInference(TensorInference):
    """All of a step but the env's own part is one graph."""

    _call: GraphedCall | None
    _captured: "_Captured"

    def __init__(self, *arguments: Any, device: torch.device, is_forced: bool) -> None:
        """As `GraphedInference`."""
        super().__init__(*arguments)
        self._capturer, self._is_forced = Capturer("act", torch.cuda.Stream(device)), is_forced
        reason = self._start_again()
        self.path = cuda_graphs.describe_path(self.path, reason)

    def follow(self) -> None:
        if self._captured.is_outdated():
            # A loop that changes the agent at every update would spend its time on captures.
            self._call, self._is_unsettled = None, True
            self._captured = _Captured(self._copy, self._is_forced)
        elif self._is_unsettled:
            self._start_again()

    def answer(self, stepped: Nest) -> Nest:
        try:
            return (self._call or self._advance)(stepped)
        except CannotCapture as error:
            if self._is_forced:
                raise
            warnings.warn(f"Acting goes on without a graph. {error}", stacklevel=1)
            self._call = None
            return self._advance(stepped)

    def _start_again(self) -> str | None:
        """Returns why there will be no graph, if there will be none."""
        reason = None if self._is_forced else why_not_static(self._copy.agent)
        alone = contextlib.nullcontext()
        self._call = None if reason else GraphedCall(self._advance, self._capturer, alone)
        self._captured, self._is_unsettled = _Captured(self._copy, self._is_forced), False
        return reason


class _Captured:
    """The acting copy as a graph has it. That keeps alive the weights which the graph reads."""

    def __init__(self, copy: ActingCopy, is_forced: bool) -> None:
        self._copy, self._agent = copy, copy.agent
        self._watch = None if is_forced else Watch(copy.agent)

    def is_outdated(self) -> bool:
        # `Learner.set` takes only settings of learning.
        has_changed = self._watch is not None and self._watch.has_changed(heeds_settings=False)
        return has_changed or self._copy.agent is not self._agent
