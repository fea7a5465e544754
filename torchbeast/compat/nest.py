"""The 2019 `nest`. Unlike optree, it makes every sequence a plain tuple, and None a leaf."""

import builtins
from collections.abc import Callable, Iterator, Sequence
from typing import Any


def map(function: Callable[[Any], Any], nest: Any, /) -> Any:
    if isinstance(nest, tuple | list):
        return tuple([map(function, part) for part in nest])
    if isinstance(nest, dict):
        return {key: map(function, part) for key, part in _sorted(nest).items()}
    return function(nest)


def map_many(function: Callable[[list[Any]], Any], /, *nests: Any) -> Any:
    """`function` gets one list of the leaves that correspond."""
    if not nests:
        raise ValueError("Expected at least one nest.")
    first, *others = nests
    for other in others:
        if _kind(other) is not _kind(first):
            raise ValueError("nests don't match")
        if _kind(first) and len(other) != len(first):
            raise ValueError(f"Expected the same length but got {len(first)} vs {len(other)}")
    if _kind(first) is tuple:
        return tuple([map_many(function, *parts) for parts in zip(*nests, strict=True)])
    if _kind(first) is dict:
        dicts = [_sorted(nest) for nest in nests]
        if any(other.keys() != dicts[0].keys() for other in dicts):
            raise ValueError("Expected maps to have the same keys")
        return {key: map_many(function, *(each[key] for each in dicts)) for key in dicts[0]}
    return function(list(nests))


def map_many2(function: Callable[[Any, Any], Any], first: Any, second: Any, /) -> Any:
    return map_many(lambda pair: function(*pair), first, second)


def flatten(nest: Any, /) -> list[Any]:
    return list(_leaves(nest))


def pack_as(nest: Any, sequence: Sequence[Any], /) -> Any:
    if isinstance(sequence, dict) or not hasattr(sequence, "__getitem__"):
        raise TypeError(f"pack_as takes a sequence, not a {type(sequence).__name__}")
    if (count := len(flatten(nest))) > len(sequence):
        raise ValueError("Too few elements in sequence")
    if count < len(sequence):
        raise ValueError("Nest didn't exhaust sequence")
    items = iter(sequence)
    return map(lambda _: next(items), nest)


def front(nest: Any, /) -> Any:
    for leaf in _leaves(nest):
        return leaf
    raise ValueError("The nest has no leaves.")


def _leaves(nest: Any) -> Iterator[Any]:
    if not _kind(nest):
        yield nest
        return
    for part in _sorted(nest).values() if isinstance(nest, dict) else nest:
        yield from _leaves(part)


def _kind(nest: Any) -> type | None:
    return tuple if isinstance(nest, tuple | list) else dict if isinstance(nest, dict) else None


def _sorted(nest: dict[Any, Any]) -> dict[str, Any]:
    # The order of code points is that of their bytes in UTF-8.
    return dict(
        sorted(
            zip(builtins.map(_as_key, nest), nest.values(), strict=True), key=lambda pair: pair[0]
        )
    )


def _as_key(key: Any) -> str:
    if not isinstance(key, str | bytes):
        raise RuntimeError(f"The keys of a nest must be strings, not {type(key).__name__}.")
    return key.decode() if isinstance(key, bytes) else key
