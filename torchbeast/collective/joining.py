"""Makes this process one of the world's ranks, for the length of a `with` block."""

import contextlib
import sys
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from torchbeast.collective.backends import HOST_BACKENDS, choose_backend, choose_device
from torchbeast.collective.channel import Channel
from torchbeast.collective.differences import check_same
from torchbeast.collective.group import Group
from torchbeast.collective.meeting import Meeting, read_ranks
from torchbeast.collective.store_meeting import StoreMeeting
from torchbeast.errors import CollectiveError, UsageError

# The last is the current one.
_worlds = [Group(Channel())]


def world() -> Group:
    """All the ranks of the enclosing `Learner` or `join`. Outside both, a group of one."""
    return _worlds[-1]


@contextlib.contextmanager
def join(
    backend: str = "auto",
    rendezvous: str | None = None,
    *,
    timeout: float = 900.0,
    check: bool = False,
) -> Iterator[Group]:
    """Joins the processes that RANK and WORLD_SIZE describe, as a `Learner` does by itself.

    The arguments are --backend, --rendezvous, --collective_timeout and --check_collectives.
    """
    ranks, local = read_ranks("RANK", "WORLD_SIZE"), read_ranks("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    backend = backend.lower()
    device = choose_device(None, backend, local and local[0])
    meeting = StoreMeeting(rendezvous, *ranks, timeout) if ranks else Meeting()
    with open_channel(meeting, backend, device, timeout, check):
        yield world()


@contextlib.contextmanager
def open_channel(
    meeting: Meeting, backend: str, device: torch.device, timeout: float, checks: bool
) -> Iterator[Channel]:
    """Forms the process group of `meeting`, unless the script has one, and makes it `world()`."""
    with contextlib.ExitStack() as cleanup:
        if meeting.store is None:
            if backend != "auto":
                choose_backend(backend, device)
            channel = Channel(device=device)
        else:
            if dist.is_initialized():
                backend = _existing_backend(meeting, device)
            else:
                backend = choose_backend(backend, device)
                _form_process_group(meeting, backend, timeout, checks, cleanup)
            device = torch.device("cpu") if backend in HOST_BACKENDS else device
            channel = Channel(
                dist.group.WORLD, meeting.rank, meeting.size, device, timeout, checks, meeting
            )
        cleanup.callback(channel.close)
        _worlds.append(Group(channel))
        cleanup.callback(_worlds.remove, world())
        # The cause must be there by the time that the others notice the hang-up.
        with meeting:
            yield channel


def _existing_backend(meeting: Meeting, device: torch.device) -> str:
    if (dist.get_rank(), dist.get_world_size()) != (meeting.rank, meeting.size):
        raise UsageError(
            f"This process is rank {dist.get_rank()} of the script's process group, not rank "
            f"{meeting.rank} of {meeting.size}. Leave init_process_group to torchbeast."
        )
    by_device = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    return by_device.get(device.type, "gloo")


def _form_process_group(
    meeting: Meeting, backend: str, timeout: float, checks: bool, cleanup: contextlib.ExitStack
) -> None:
    views = meeting.exchange({"the backend": backend, "--check_collectives": checks})
    check_same(views, "how to talk", "Give all the same flags and kind of device.")
    # init_process_group replaces the hook, and nothing puts it back.
    cleanup.callback(setattr, sys, "excepthook", sys.excepthook)
    try:
        dist.init_process_group(
            backend,
            store=meeting.store,
            rank=meeting.rank,
            world_size=meeting.size,
            timeout=timedelta(seconds=timeout),
        )
    except RuntimeError as error:
        raise CollectiveError(
            f"Rank {meeting.rank} cannot reach the others over {backend} "
            f"({str(error).splitlines()[0]}). If this host's name resolves to a loopback address, "
            f"set {backend.upper()}_SOCKET_IFNAME to the interface that leads to them."
        ) from None
    cleanup.callback(dist.destroy_process_group)
