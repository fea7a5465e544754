"""Chooses a process's device, and the backend that goes with it."""

import torch
import torch.distributed as dist

from torchbeast.errors import UsageError, did_you_mean

# Neither needs a device for each rank, and nests reach both through host memory.
HOST_BACKENDS = ("gloo", "mpi")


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
