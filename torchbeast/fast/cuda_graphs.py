"""Captures calls as CUDA graphs, which replay all their kernels with no Python."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchbeast.agents.data import Nest
from torchbeast.errors import UsageError
from torchbeast.fast.recorder import without_validation
from torchbeast.importing import without_gc

# They make the optimiser's state and the libraries' workspaces, and let torch.compile settle.
EAGER_CALLS = 3


class CannotCapture(UsageError):
    """A call waits for the GPU. It has run whole, and nothing is broken."""

    reason = "it reads from the GPU, or copies to it"


def describe_path(eager_path: str, no_graph: str | None) -> str:
    """For the run's first line. `no_graph` says why there is none, if there is none."""
    return f"{eager_path} (no CUDA graph: {no_graph})" if no_graph else "replayed as CUDA graphs"


class Capturer:
    """Rehearses and captures calls of the agent's `method`, which its errors name."""

    def __init__(self, method: str, stream: torch.cuda.Stream) -> None:
        self._method, self._stream = method, stream
        self._wait: str | None = None

    @contextlib.contextmanager
    def rehearsing(self, is_last: bool) -> Iterator[None]:
        """Runs the block on the stream of the capture, in order with the current stream's work.

        During the last rehearsal no other thread may wait for the GPU.
        """
        outer = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(outer)
        try:
            noting = self._noting_waits() if is_last else contextlib.nullcontext()
            with torch.cuda.stream(self._stream), noting, _without_checks():
                yield
        finally:
            outer.wait_stream(self._stream)

    @contextlib.contextmanager
    def capturing(self, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
        """Records the block without running it. Raises CannotCapture before it, if it would fail.

        No other thread may draw random numbers on the GPU meanwhile.
        """
        if self._wait:
            raise CannotCapture(self._explain(f"it waits for the GPU at {self._wait}") + ".")
        graph = torch.cuda.CUDAGraph()
        try:
            # Collecting an older graph would end the capture. The fleet's threads may use CUDA.
            with (
                without_gc(),
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
                _without_checks(),
            ):
                yield graph
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # Ending a broken capture raises too.
            cause = str(error.__context__ or error).partition("\n")[0]
            words = f"{self._explain(cause)}, and start again in a new process."
            raise UsageError(words) from error

    def _explain(self, cause: str) -> str:
        return (
            f"The agent's {self._method} cannot be captured as a CUDA graph ({cause}). It must not "
            "read from the GPU, as item() and indexing by a mask do, or copy to it. Change it, or "
            "give --cuda_graphs off"
        )

    @contextlib.contextmanager
    def _noting_waits(self) -> Iterator[None]:
        """A capture that fails leaves torch's generator unusable, so it is better not begun."""
        earlier, self._wait = torch.cuda.get_sync_debug_mode(), None

        def note(message: Warning | str, *_: Any, **__: Any) -> None:
            if "called a synchronizing" in str(message):
                self._wait = self._wait or _line_of_caller()

        with warnings.catch_warnings(action="always"):
            warnings.showwarning = note
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(earlier)


def _line_of_caller() -> str:
    """The innermost that is in neither torch nor the code that reports its warnings."""
    others = f"{Path(torch.__file__).parent}/", warnings.__file__, __file__
    *_, frame = (it for it in traceback.extract_stack() if not it.filename.startswith(others))
    return f"{frame.filename}:{frame.lineno}"


class GraphedCall:
    """Calls `function` on nests of one shape: eagerly at first, and then as a graph."""

    def __init__(
        self,
        function: Callable[[Nest], Any],
        capturer: Capturer,
        alone: contextlib.AbstractContextManager[Any],
    ) -> None:
        """Inside `alone`, no other thread uses the GPU."""
        self._function, self._capturer, self._alone = function, capturer, alone
        self._rehearsals = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    @property
    def is_next_a_capture(self) -> bool:
        return self._rehearsals == EAGER_CALLS and not self._graph

    def __call__(self, nest: Nest) -> Any:
        """A replay overwrites the result of the one before. After CannotCapture, nothing ran."""
        if self._rehearsals < EAGER_CALLS:
            self._rehearsals += 1
            with self._alone, self._capturer.rehearsing(self._rehearsals == EAGER_CALLS):
                return self._function(nest)
        if not self._graph:
            inputs = optree.tree_map(torch.empty_like, nest)
            with self._alone, self._capturer.capturing() as graph:
                self._result = self._function(inputs)
            self._graph, self._inputs = graph, optree.tree_leaves(inputs)
        torch._foreach_copy_(self._inputs, optree.tree_leaves(nest))
        self._graph.replay()
        return self._result


@contextlib.contextmanager
def _without_checks() -> Iterator[None]:
    with without_validation(), _UncheckedNormal():
        yield


class _UncheckedNormal(TorchFunctionMode):
    """`Normal.sample` would wait for the GPU, to see that no deviation is negative."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.normal and not kwargs and [*map(type, args)] == [Tensor, Tensor]:
            mean, deviation = torch.broadcast_tensors(*args)
            return torch.addcmul(mean, deviation, torch.randn_like(mean)).detach()
        return func(*args, **kwargs or {})
