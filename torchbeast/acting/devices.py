"""Where acting runs, and how data gets to a GPU."""

import contextlib
import threading
from typing import Any

import optree
import torch

from torchbeast.acting.layout import to_device
from torchbeast.agents.data import Nest
from torchbeast.errors import UsageError
from torchbeast.learning.compute import sleep_until_done

# Envs wait for acting, so its kernels go before an update's.
_URGENT = -1


class Devices:
    """With `has_streams`, acting and the copies of rollouts do not queue behind an update."""

    def __init__(
        self,
        learning: torch.device,
        acting: str | None = None,
        has_streams: bool = False,
    ) -> None:
        self.learning, self.acting = learning, _find(acting) if acting else learning
        self.needs_pinned_memory = "cuda" in (self.learning.type, self.acting.type)
        self._copy_stream, self.stream_of_acting = (
            torch.cuda.Stream(device, priority) if has_streams and device.type == "cuda" else None
            for device, priority in ((self.learning, 0), (self.acting, _URGENT))
        )
        # While another thread holds it, acting has no work on a device and draws no random number.
        self.acting_lock = threading.Lock()

    def acting_stream(self) -> contextlib.AbstractContextManager[Any]:
        stream = self.stream_of_acting
        return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)

    def note_new_weights(self) -> None:
        """Acting must not read them before this thread's copy has run."""
        if self.stream_of_acting is not None:
            self.stream_of_acting.wait_stream(torch.cuda.current_stream(self.acting))

    def for_acting(self, nest: Nest) -> Nest:
        return nest if self.acting.type == "cpu" else to_device(nest, self.acting)

    def finish_acting(self) -> None:
        if self.acting.type == "cuda":
            sleep_until_done(self.acting)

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
