"""Draws indices in proportion to their values, in logarithmic time."""

import numpy as np
from numpy.typing import NDArray

# Each level costs a few calls of NumPy, so a wide and shallow tree is the fastest.
_WIDTH = 32


class SumTree:
    """`size` values, at first zero. Sums are always made anew, so rounding never builds up."""

    def __init__(self, size: int) -> None:
        self._levels: list[NDArray[np.float64]] = []  # From the leaves up, each [nodes, _WIDTH].
        nodes = size
        while nodes > 1 or not self._levels:
            nodes = -(-nodes // _WIDTH)
            self._levels.append(np.zeros((nodes, _WIDTH)))
        self.values = self._levels[0].reshape(-1)[:size]

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, index: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        for level in self._levels:
            level.reshape(-1)[index] = values
            index = np.unique(index // _WIDTH)
            values = level[index].sum(1)

    def find(self, uniform: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """For numbers in [0, 1), the indices that they fall on, and their values. None is zero."""
        index, rows = np.zeros(len(uniform), np.int64), np.arange(len(uniform))
        for level in reversed(self._levels):
            ends = (children := level[index]).cumsum(1)
            # In (0, the node's sum], so that it stops at no child of zero, however it is rounded.
            point = ((1 - uniform) * ends[:, -1]).clip(np.finfo(float).tiny, ends[:, -1])
            child = (ends >= point[:, None]).argmax(1)
            value = children[rows, child]
            index, uniform = index * _WIDTH + child, (ends[rows, child] - point) / value
        return index, value
