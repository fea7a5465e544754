"""The arguments that users give envs and agents, as JSON that loses nothing but their secrets."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<not saved>"
_MAX_DEPTH = 64
# docs/training.md lists them.
_SECRET_ENDING = (
    r"(?:(?:api|access|secret|private)[-_]?key|passw(?:or)?d|credentials|authorization)"
)
_SECRET_KEY = re.compile(rf"(?i){_SECRET_ENDING}$")
# A number under such a name is more likely a part of a game.
_SECRET_TEXT_KEY = re.compile(r"(?i)(?:token|secret)$")
_IN_URL = re.compile(
    r"(?i)(://[^\s/:@]*:)[^\s/]+(?=@)"
    rf"|([?&][\w-]{{0,40}}(?:{_SECRET_ENDING}|token|secret)=)[^\s&#]+"
)
_TUPLE, _ITEMS, _FLOAT = _TAGS = "__tuple__", "__items__", "__float__"


def from_saved(value: Any, depth: int = 0) -> Any:
    """A copy of plain data, or what `to_saved` was given. Raises ValueError for anything else."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested over {_MAX_DEPTH} deep")

    def convert(part: Any) -> Any:
        return from_saved(part, depth + 1)

    if type(value) in (dict, collections.OrderedDict):
        if len(value) != 1 or (tag := next(iter(value))) not in _TAGS:
            return {convert(key): convert(part) for key, part in value.items()}
        try:
            return {_TUPLE: tuple, _ITEMS: dict, _FLOAT: float}[tag](convert(value[tag]))
        except TypeError as error:
            raise ValueError(f"{tag}: {error}") from None
    if type(value) in (list, tuple):
        return type(value)(map(convert, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    # A scalar of NumPy's, which --help should not wait for.
    if type(value).__module__ == "numpy" and type(value).__name__ != "ndarray":
        return convert(value.item())
    raise ValueError(
        f"a {type(value).__name__} cannot be saved with the run. Use numbers, text, lists, "
        "tuples and dicts, or build it in your own function"
    )


def to_saved(value: Any) -> Any:
    """JSON data, with HIDDEN in place of each secret."""
    if isinstance(value, dict):
        items = [(k, HIDDEN if _is_secret(k, it) else to_saved(it)) for k, it in value.items()]
        if all(isinstance(key, str) for key in value):
            return dict(items)
        return {_ITEMS: [[to_saved(key), part] for key, part in items]}
    if isinstance(value, list | tuple):
        parts = list(map(to_saved, value))
        return {_TUPLE: parts} if isinstance(value, tuple) else parts
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: str(value)}
    if isinstance(value, str):
        return _IN_URL.sub(lambda found: (found[1] or found[2]) + HIDDEN, value)
    return value


def comparable(value: Any) -> Any:
    """Equal for a value and for what this version, or 1.0 with its plain JSON, saved of it."""

    def as_json(part: Any) -> Any:
        if isinstance(part, dict):
            return {str(key): as_json(it) for key, it in part.items()}
        return list(map(as_json, part)) if isinstance(part, list | tuple) else part

    return to_saved(as_json(from_saved(value)))


def check_is_json(value: Any) -> None:
    """Raises ValueError unless JSON would carry `value` unchanged."""
    for key, part in _walk(from_saved(value)):
        if isinstance(part, tuple):
            raise ValueError(f"the tuple {part!r:.60} would arrive as a list, so give a list")
        if isinstance(part, dict) and not all(isinstance(each, str) for each in part):
            raise ValueError(f"the keys of {key or 'it'} would arrive as text, so give text")
        if isinstance(part, float) and not math.isfinite(part):
            raise ValueError(f"JSON has no {part}")


def secrets_in(value: Any) -> Iterator[str]:
    for key, part in _walk(value):
        if _is_secret(key, part):
            yield from (leaf for _, leaf in _walk(part) if isinstance(leaf, str))
        elif isinstance(part, str):
            yield from (it[0][len(it[1] or it[2]) :] for it in _IN_URL.finditer(part))


def hidden_keys(value: Any) -> list[str]:
    """Those whose values a saved run lacks."""
    return [str(key) for key, part in _walk(value) if isinstance(part, str) and HIDDEN in part]


def with_secrets(saved: Any, given: Any) -> Any:
    """`saved` with the values of `given`, if those are all secrets that it lacks. Else `given`."""

    def only_fills(saved: Any, given: Any) -> bool:
        if isinstance(saved, Mapping) and isinstance(given, Mapping):
            return bool(given) and all(k in saved and only_fills(saved[k], given[k]) for k in given)
        return bool(hidden_keys(saved))

    if not (isinstance(saved, Mapping) and isinstance(given, Mapping) and only_fills(saved, given)):
        return given
    return filled_from(saved, given)


def filled_from(saved: Any, source: Any) -> Any:
    """`saved`, with each secret that it lacks taken from the same place in `source`."""
    if isinstance(saved, Mapping) and isinstance(source, Mapping):
        return {k: filled_from(it, source[k]) if k in source else it for k, it in saved.items()}
    return source if hidden_keys(saved) else saved


def _is_secret(key: Any, value: Any) -> bool:
    if not isinstance(key, str) or isinstance(value, bool) or not value:
        return False
    return bool(
        _SECRET_KEY.search(key) or (isinstance(value, str) and _SECRET_TEXT_KEY.search(key))
    )


def _walk(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each part of `value`, with the nearest key above it."""
    yield key, value
    if isinstance(value, Mapping):
        for own_key, part in value.items():
            yield from _walk(part, own_key)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _walk(part, key)
