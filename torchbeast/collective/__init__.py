"""Collectives over nests of tensors, and gradient sync, on torch.distributed. No RL lives here."""

from typing import TYPE_CHECKING

from torchbeast.importing import lazy_exports as _lazy_exports

_HOMES = {"Group": "group", "Handle": "channel", "join": "joining", "world": "joining"}
__all__ = list(_HOMES)
__getattr__ = _lazy_exports(__name__, _HOMES)

if TYPE_CHECKING:
    from torchbeast.collective.channel import Handle as Handle
    from torchbeast.collective.group import Group as Group
    from torchbeast.collective.joining import join as join
    from torchbeast.collective.joining import world as world
