"""The `nest` of the 2019 TorchBeast."""

from torchbeast.compat.nest import flatten, front, map, map_many, map_many2, pack_as

__all__ = ["flatten", "front", "map", "map_many", "map_many2", "pack_as"]
