"""Muon's Newton-Schulz iteration as one kernel, in place of fifteen of torch's small products."""

import numpy as np
import torch
from torch import Tensor

from torchbeast import _core
from torchbeast.fast import guards
from torchbeast.learning import optimizers


def speed_up(optimizer: torch.optim.Optimizer) -> None:
    """Does nothing to any but the stock Muon, or if the kernel does not agree with torch."""

    def trial(random: np.random.Generator) -> list[Tensor]:
        return [orthogonalized(guards.random_values(random, *it)) for it in ((9, 70), (70, 9))]

    if type(optimizer) is optimizers.Muon and guards.HAS_WIDE_VECTORS and guards.agrees(trial):
        optimizer.orthogonalized = orthogonalized


def orthogonalized(matrix: Tensor) -> Tensor:
    """As that of learning/optimizers.py, for `matrix` [M, N]."""
    products = 3 * optimizers.ROUNDS * matrix.numel() * min(matrix.shape)
    if not (guards.is_plain(matrix) and guards.suits_one_thread(products)):
        return optimizers.orthogonalized(matrix)
    settings = optimizers.COEFFICIENTS, optimizers.ROUNDS, optimizers.NEGLIGIBLE
    return torch.from_numpy(_core.orthogonalized(matrix.numpy(force=True), *settings))
