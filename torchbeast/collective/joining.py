"""Makes this process one of the world's ranks: its device, its backend and one shared model."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from torchbeast.collective.channel import Channel
from torchbeast.collective.group import Group
from torchbeast.collective.meeting import Meeting, check_same, read_ranks
from torchbeast.collective.packing import describe
from torchbeast.collective.store_meeting import StoreMeeting
from torchbeast.errors import CollectiveError, UsageError, did_you_mean

# The last is the current one.
_worlds = [Group(Channel())]

# Neither needs a device for each rank, and nests reach both through host memory.
HOST_BACKENDS = ("gloo", "mpi")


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


def choose_device(named: str | None, backend: str, local_rank: int | None) -> torch.device:
    """The `named` device, or else the accelerator of `local_rank`; None takes the current one."""
    if named is None:
        kinds = {name: kind for kind, name in dist.Backend.default_device_backend_map.items()}
        is_vendors = backend in kinds and backend not in ("nccl", *HOST_BACKENDS)
        if is_vendors and dist.is_backend_available(backend):
            named = kinds[backend]
        else:
            named = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(named)
        module = torch.get_device_module(device)
    except RuntimeError:
        raise UsageError(f"This torch has no device {named}. Fix --rank_table.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    count, index = module.device_count(), device.index
    if index is None and count:
        index = module.current_device() if local_rank is None else local_rank
        index = index % count if backend in HOST_BACKENDS else index
    if index is None or index >= count:
        raise UsageError(
            f"A learner needs {device.type}:{index or 0}, but this host has {count} such devices. "
            "Start fewer, or share the devices with --backend gloo."
        )
    module.set_device(index)
    # With its index, because other threads do not inherit the current device.
    return torch.device(device.type, index)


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


def check_same_model(module: nn.Module, meeting: Meeting, more: Mapping[str, Any]) -> None:
    """Compares the ranks' parameters and buffers, but not their values, and the text of `more`."""
    if meeting.size == 1:
        return
    view = {name: str(value) for name, value in more.items()}
    for name, parameter in module.named_parameters():
        view[name] = describe(parameter) + " (frozen)" * (not parameter.requires_grad)
        if not parameter.is_contiguous():
            view[name] += f" with strides {parameter.stride()}"
    view |= {name: describe(buffer) for name, buffer in module.named_buffers()}
    order = hashlib.sha256(" ".join(view).encode(errors="replace")).hexdigest()[:8]
    fix = "Give them all the same code and envs."
    check_same(meeting.exchange(view), "the model", fix)
    check_same(meeting.exchange({"the order of its layers": order}), "the model", fix)


@torch.no_grad()
def copy_from_first(module: nn.Module, group: Group) -> None:
    if group.size > 1:
        tensors = [*module.parameters(), *module.buffers()]
        for ours, first in zip(tensors, group.broadcast(tensors), strict=True):
            ours.copy_(first)
