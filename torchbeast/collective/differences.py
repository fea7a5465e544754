"""Words what ranks disagree on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torchbeast.errors import UsageError

_MOST_NAMED = 4


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def who_has_what(values: Sequence[Any]) -> str:
    """For one value from each rank: "8 on ranks 0, 2 but 9 on rank 1"."""
    ranks_by_value = defaultdict(list)
    for rank, value in enumerate(values):
        ranks_by_value[str(value)].append(rank)
    return " but ".join(f"{text} on {name_ranks(ranks)}" for text, ranks in ranks_by_value.items())


def check_same(views: Sequence[Mapping[str, Any]], topic: str, fix: str) -> None:
    """Refuses `views`, one from each rank, unless they are all equal."""
    differences = []
    for name in dict.fromkeys(name for view in views for name in view):
        values = [view.get(name, "absent") for view in views]
        if any(value != values[0] for value in values):
            differences.append(f"{name} is {who_has_what(values)}")
    if len(differences) > _MOST_NAMED:
        differences[_MOST_NAMED:] = [f"and {len(differences) - _MOST_NAMED} more"]
    if differences:
        raise UsageError(f"The ranks disagree on {topic}: {'; '.join(differences)}. {fix}")
