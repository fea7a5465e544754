"""What differs between the backends of torch.distributed: how they start, fail and end."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from torchbeast.collective.meeting import Meeting
from torchbeast.errors import CollectiveError, UsageError, did_you_mean

# Their calls run on the host, and raise when they fail. Those of any other are kernels in a queue,
# which block until they are aborted, and then end as if they had succeeded.
HOST_BACKENDS = ("gloo", "mpi")

_MAX_CAUSE_CHARACTERS = 600
_UNUSED_TAG = 2**30
_NOTICE_SECONDS = 2.0


def choose_backend(name: str, device: torch.device) -> str:
    if name == "auto":
        name = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    known = set(dist.Backend.backend_list) - {"undefined", "fake"}
    available = sorted(filter(dist.is_backend_available, known))
    if name not in available:
        hint = did_you_mean(name, available) or " A vendor's backend comes with its torch plug-in."
        raise UsageError(
            f"--backend {name} is not in this build of torch, which has {', '.join(available)}."
            + hint
        )
    if device.type not in dist.Backend.backend_capability.get(name, [device.type]):
        raise UsageError(f"--backend {name} does not run on the {device.type}. Use --backend auto.")
    return name


def cause_of(error: Exception) -> str:
    """A backend's error on one line. NCCL gives the cause last, just before its C++ stack."""
    text = str(error).partition("Exception raised from")[0]
    return " ".join(text.split())[-_MAX_CAUSE_CHARACTERS:]


class DefaultGroup:
    """torch's default process group, from construction until `abort` or `close`."""

    def __init__(
        self, meeting: Meeting, backend: str, device: torch.device, timeout: float
    ) -> None:
        self._backend, self._device, self._timeout = backend, device, timeout
        self._lock = threading.Lock()  # Guards the next, and the ending itself.
        self._is_over = False
        # Any other value has torch's watchdog end the process, or a collective, behind our back.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        excepthook = sys.excepthook
        try:
            dist.init_process_group(
                backend,
                store=meeting.store,
                rank=meeting.rank,
                world_size=meeting.size,
                timeout=timedelta(seconds=timeout),
                # Without it, NCCL connects only at the first collective.
                device_id=device if backend == "nccl" else None,
            )
        except RuntimeError as error:
            advice = (
                "Give each learner a GPU of its own, or share them with --backend gloo."
                if "Duplicate GPU" in str(error)
                else "If this host's name resolves to a loopback address, set "
                f"{backend.upper()}_SOCKET_IFNAME to the interface that leads to them."
            )
            raise CollectiveError(
                f"Rank {meeting.rank} cannot reach the others over {backend} "
                f"({cause_of(error)}). {advice}"
            ) from None
        finally:
            sys.excepthook = excepthook  # torch replaces it, and never puts it back.

    def error(self, groups: Sequence[dist.ProcessGroup]) -> str | None:
        """What NCCL's watchdog has found, which it does not raise."""
        for group in groups:
            if self._backend not in HOST_BACKENDS and (found := _error_of(group, self._device)):
                late = f"one is more than --collective_timeout ({self._timeout:g} s) late"
                return late if found == "TIMEOUT" else f"{self._backend} reports {found}"
        return None

    def abort(self, groups: Sequence[dist.ProcessGroup]) -> None:
        """Ends all operations of `groups`, without waiting for any rank. Any thread may call it."""
        with self._lock:
            if not self._is_over:
                self._is_over = True
                # An aborted kernel may pass rubbish on, so the others must first hear of the cause.
                time.sleep(_NOTICE_SECONDS * (self._backend not in HOST_BACKENDS))
                for group in groups if self._backend == "gloo" else ():
                    # gloo has no abort, but it closes all its sockets when a receive times out.
                    with contextlib.suppress(RuntimeError):
                        work = group.recv_anysource([torch.zeros(1)], _UNUSED_TAG)
                        work.wait(timedelta(milliseconds=1))
                dist.distributed_c10d._abort_process_group()

    def close(self) -> None:
        """With NCCL it waits for the other ranks, so a rank that has failed must `abort`."""
        with self._lock:
            if not self._is_over:
                self._is_over = True
                dist.destroy_process_group()


def _error_of(group: dist.ProcessGroup, device: torch.device) -> str | None:
    # A group that is written in Python is its own backend.
    backend = group._get_backend(device) if group._device_types else group
    with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend can say.
        name = backend.get_error().name  # type: ignore[union-attr]
        return None if name == "SUCCESS" else name
    return None
