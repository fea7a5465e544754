"""Waiting for a GPU, and capturing its work as a CUDA graph, which one call then launches."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchbeast.errors import UsageError
from torchbeast.importing import without_gc


def sleep_until_done(device: torch.device) -> None:
    """For the work of the current stream. A plain read would spin, on a core that envs need."""
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    event.synchronize()


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """In order with the work of the current stream, before and after."""
    outer = torch.cuda.current_stream(stream.device)
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


@contextlib.contextmanager
def captured(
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
