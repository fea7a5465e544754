"""Runs a recurrent core over time, across episode boundaries."""

import functools
from collections.abc import Callable

import optree
import torch
from torch import Tensor

from torchbeast.agents.data import Nest


def unroll(
    core: Callable[[Nest, Nest], tuple[Nest, Nest]],
    inputs: Nest,
    first: Tensor,
    state: Nest,
    initial_state: Nest,
) -> tuple[Nest, Nest]:
    """Returns the core's outputs, [T, B, ...], and the state after the last row.

    Args:
        core: maps one row's input [B, ...] and the state to an output [B, ...] and a new state.
        inputs: [T, B, ...].
        first: [T, B] bool. Where it is set, the state becomes `initial_state` before the row.
        state: [B, ...], before row 0.
        initial_state: [B, ...] or [1, ...].
    """
    leaves, structure = optree.tree_flatten(inputs)
    outputs = []
    for opens, *row in zip(first, *leaves, strict=True):
        state = optree.tree_map(functools.partial(_reset, opens), state, initial_state)
        output, state = core(structure.unflatten(row), state)
        outputs.append(output)
    return optree.tree_map(lambda *rows: torch.stack(rows), *outputs), state


def _reset(opens: Tensor, leaf: Tensor, initial: Tensor) -> Tensor:
    return torch.where(opens.view(-1, *[1] * (leaf.dim() - 1)), initial, leaf)
