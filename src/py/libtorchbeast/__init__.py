"""The `libtorchbeast` of the 2019 TorchBeast."""

from torchbeast.importing import lazy_exports as _lazy_exports

# Names load on first use, so that a server does not import torch.
_HOMES = {
    "ActorPool": "compat.actor_pool",
    "AsyncError": "compat.queues",
    "BatchingQueue": "compat.queues",
    "ClosedBatchingQueue": "compat.queues",
    "DynamicBatcher": "compat.queues",
    "Server": "compat.server",
}
__all__ = list(_HOMES)
__getattr__ = _lazy_exports("torchbeast", _HOMES)
