"""Where acting runs, and how data gets to a GPU."""

import contextlib
from typing import Any

import optree
import torch

from torchbeast.acting.layout import to_device
from torchbeast.agents.data import Nest
from torchbeast.errors import UsageError


class Devices:
    """With `has_streams`, acting and the copies of rollouts do not queue behind an update."""

    def __init__(
        self, learning: torch.device, acting: str | None = None, has_streams: bool = False
    ) -> None:
        self.learning, self.acting = learning, _find(acting) if acting else learning
        self.needs_pinned_memory = "cuda" in (self.learning.type, self.acting.type)
        self._copy_stream, self._acting_stream = (
            torch.cuda.Stream(device) if has_streams and device.type == "cuda" else None
            for device in (self.learning, self.acting)
        )

    def acting_stream(self) -> contextlib.AbstractContextManager[Any]:
        stream = self._acting_stream
        return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)

    def note_new_weights(self) -> None:
        """Acting must not read them before this thread's copy has run."""
        if self._acting_stream is not None:
            self._acting_stream.wait_stream(torch.cuda.current_stream(self.acting))

    def for_acting(self, nest: Nest) -> Nest:
        return nest if self.acting.type == "cpu" else to_device(nest, self.acting)

    def for_learning(self, nest: Nest) -> Nest:
        if self._copy_stream is None:
            return nest if self.learning.type == "cpu" else to_device(nest, self.learning)
        with torch.cuda.stream(self._copy_stream):
            nest = to_device(nest, self.learning)
        (own := torch.cuda.current_stream(self.learning)).wait_stream(self._copy_stream)
        for leaf in optree.tree_leaves(nest):
            leaf.record_stream(own)
        return nest


def _find(name: str) -> torch.device:
    try:
        # A tensor's device has an index, which another thread needs.
        return torch.empty(0, device=name.lower()).device
    # A build without CUDA asserts.
    except (RuntimeError, AssertionError, ImportError):
        raise UsageError(
            f"--acting_device {name} is not on this host. Give one such as cpu or cuda:1."
        ) from None
