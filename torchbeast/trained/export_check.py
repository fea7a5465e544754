"""Compares an exported program with the policy that it was made from."""

from collections.abc import Callable, Mapping

import optree
import torch
from torch import Tensor

from torchbeast.agents.data import Nest
from torchbeast.errors import UsageError

Inputs = dict[str, Nest]
Call = Callable[[Inputs], Nest]  # Returns (action, next state).

ROWS = 12
# Sampled actions can only be compared by their means, over this many draws for each row.
_DRAWS, _DEVIATIONS = 128, 7.0
_TOLERANCE = 1e-3


def by_name(nests: Mapping[str, Nest]) -> dict[str, Tensor]:
    """Their leaves, by names such as observation['goal']."""
    return {
        name + "".join(f"[{key!r}]" for key in keys): leaf
        for name, nest in nests.items()
        for keys, leaf in zip(*optree.tree_flatten_with_path(nest)[:2], strict=True)
    }


def check_agrees(
    policy: Callable[..., Nest], exported: Call, inputs: Inputs, is_greedy: bool
) -> None:
    """Raises UsageError unless both give the same actions and state for `inputs` [ROWS, ...]."""
    wrong = []
    draws = 1 if is_greedy else _DRAWS
    # One row at a time, and then all together, which is a batch of another size.
    for rows in [*(slice(at, at + 1) for at in range(0, ROWS, 4)), slice(None)]:
        given = optree.tree_map(lambda it, own=rows: it[own].repeat_interleave(draws, 0), inputs)
        theirs, ours = exported(given), policy(**optree.tree_map(torch.clone, given))
        expected, found = (by_name({"action": it[0], "state": it[1]}) for it in (ours, theirs))
        differing = {name: _differs(found[name], it, draws) for name, it in expected.items()}
        # Rounding may tip one choice between two that are all but equally likely.
        if torch.stack(list(differing.values())).any(0).sum() > (rows == slice(None)):
            wrong.append(next(name for name, flags in differing.items() if flags.any()))
            if len(wrong) > 1 or rows == slice(None):
                raise UsageError(
                    f"The exported program does not give the policy's {wrong[0]}, so nothing was "
                    "written. Keep counters, NumPy and Python's random out of the agent's act and "
                    "forward, or use torchbeast.load."
                )


def _differs(found: Tensor, expected: Tensor, draws: int) -> Tensor:
    """For [rows * draws, ...] each, whether a row's means differ by more than chance. [rows]."""
    if found.shape != expected.shape:
        return torch.ones(len(expected) // draws, dtype=torch.bool)
    both = torch.stack([found.double(), expected.double()])[..., None].flatten(2)
    variance, mean = torch.var_mean(both.unflatten(1, (-1, draws)), 2, correction=0)
    allowed = _DEVIATIONS * (variance.sum(0) / draws).sqrt() + _TOLERANCE * (1 + mean[1].abs())
    is_near = ((mean[0] - mean[1]).abs() <= allowed) | (mean[0] == mean[1])
    return ~is_near.all(1)
