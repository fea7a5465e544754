"""Makes this process one of the world's ranks: its device, its backend and one shared model."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from torchbeast.collective.backends import HOST_BACKENDS, DefaultGroup, choose_backend
from torchbeast.collective.channel import Channel
from torchbeast.collective.group import Group
from torchbeast.collective.meeting import Meeting, check_same, read_local_ranks, read_ranks
from torchbeast.collective.packing import describe
from torchbeast.collective.store_meeting import StoreMeeting
from torchbeast.collective.watch import Watch
from torchbeast.errors import UsageError

# The last is the current one.
_worlds = [Group(Channel())]


class Terms(NamedTuple):
    """How patient and how careful the ranks are with each other."""

    timeout: float  # --collective_timeout
    peer_timeout: float = 20.0
    checks: bool = False


def world() -> Group:
    """All the ranks of the enclosing `Learner` or `join`. Outside both, a group of one."""
    return _worlds[-1]


@contextlib.contextmanager
def join(
    backend: str = "auto",
    rendezvous: str | None = None,
    *,
    timeout: float = 900.0,
    peer_timeout: float = 20.0,
    check: bool = False,
) -> Iterator[Group]:
    """Joins the processes that RANK and WORLD_SIZE describe, as a `Learner` does by itself.

    The arguments are --backend, --rendezvous, --collective_timeout, --peer_timeout and
    --check_collectives.
    """
    ranks, backend = read_ranks("RANK", "WORLD_SIZE"), backend.lower()
    device = choose_device(None, backend, read_local_ranks()[0])
    meeting = StoreMeeting(rendezvous, *ranks, timeout) if ranks else Meeting()
    with open_channel(meeting, backend, device, Terms(timeout, peer_timeout, check)):
        yield world()


@contextlib.contextmanager
def open_channel(
    meeting: Meeting, backend: str, device: torch.device, terms: Terms
) -> Iterator[Channel]:
    """Forms the process group of `meeting`, unless the script has one, and makes it `world()`."""
    with contextlib.ExitStack() as cleanup:
        if not isinstance(meeting, StoreMeeting):
            if backend != "auto":
                choose_backend(backend, device)
            channel = Channel(device=device)
        elif dist.is_initialized():
            channel = _channel_on_world(meeting, _existing_backend(meeting, device), device, terms)
            cleanup.callback(channel.close)
        else:
            channel = _own_channel(meeting, choose_backend(backend, device), device, terms, cleanup)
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


def _own_channel(
    meeting: StoreMeeting,
    backend: str,
    device: torch.device,
    terms: Terms,
    parts: contextlib.ExitStack,
) -> Channel:
    """On a process group that ends with `parts`, or as soon as any rank fails."""
    views = meeting.exchange({"the backend": backend, "--check_collectives": terms.checks})
    check_same(views, "how to talk", "Give all the same flags and kind of device.")
    group = DefaultGroup(meeting, backend, device, terms.timeout)
    channel = _channel_on_world(meeting, backend, device, terms)

    def end(_kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if channel.watch:
            channel.watch.stop()
        if error or (channel.watch and channel.watch.cause):
            group.abort(channel.process_groups)
        group.close()
        channel.close()
        if channel.watch:
            channel.watch.wait_for_others()

    parts.push(end)
    if meeting.size > 1:
        channel.watch = Watch(
            meeting,
            terms.peer_timeout,
            lambda: group.error(channel.process_groups),
            lambda: group.abort(channel.process_groups),
        )
    return channel


def _channel_on_world(
    meeting: Meeting, backend: str, device: torch.device, terms: Terms
) -> Channel:
    is_queued = backend not in HOST_BACKENDS
    device = device if is_queued else torch.device("cpu")
    place = meeting.rank, meeting.size
    return Channel(
        dist.group.WORLD, *place, device, terms.timeout, terms.checks, meeting, is_queued
    )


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
