"""Memories: each maps features over time to features that also depend on the episode so far."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbeast.agents.data import Nest
from torchbeast.agents.recurrence import unroll
from torchbeast.errors import UsageError
from torchbeast.importing import check_arguments

_HEAD_SIZE = 32


class LSTMCore(nn.LSTM):
    """An LSTM whose outputs have `size` features. Its state is (h, c), each [B, layers, size]."""

    def __init__(self, input_size: int, size: int, layers: int = 1) -> None:
        super().__init__(input_size, size, layers)
        self.size = size

    def initial_state(self, batch_size: int) -> Nest:
        """Zeros."""
        return _zeros(self, batch_size), _zeros(self, batch_size)

    def forward(  # type: ignore[override]
        self, inputs: Tensor, first: Tensor, state: Nest, initial_state: Nest = None
    ) -> tuple[Tensor, Nest]:
        """Maps `inputs` [T, B, F] and `state` to [T, B, size] and the state after them.

        Where `first` [T, B] is set, the state is reset before the row: to `initial_state`
        [1, ...], if you give one.
        """
        return unroll(self._row, inputs, first, state, initial_state or self.initial_state(1))

    def _row(self, row: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        h, c = (leaf.transpose(0, 1).contiguous() for leaf in state)
        output, (h, c) = super().forward(row.unsqueeze(0), (h, c))
        return output.squeeze(0), (h.transpose(0, 1), c.transpose(0, 1))


class GRUCore(nn.Module):
    """A GRU whose outputs have `size` features. Its state is (h,), of [B, layers, size]."""

    def __init__(self, input_size: int, size: int, layers: int = 1) -> None:
        super().__init__()
        self.size, self.num_layers = size, layers
        self.cells = nn.ModuleList(
            nn.GRUCell(size if at else input_size, size) for at in range(layers)
        )

    def initial_state(self, batch_size: int) -> Nest:
        """Zeros."""
        return (_zeros(self, batch_size),)

    def forward(
        self, inputs: Tensor, first: Tensor, state: Nest, initial_state: Nest = None
    ) -> tuple[Tensor, Nest]:
        """As `LSTMCore.forward`."""
        return unroll(self._row, inputs, first, state, initial_state or self.initial_state(1))

    def _row(self, row: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        layers = [
            row := cell(row, h) for cell, h in zip(self.cells, state[0].unbind(1), strict=True)
        ]
        return row, (torch.stack(layers, 1),)


class TransformerCore(nn.Module):
    """Each row attends to itself and to the `window` rows before it, within its own episode.

    Its state is a cache of those rows' keys and values, so acting computes only the new row.
    Positions are relative (Shaw et al. 2018), so the cache stays right as the window moves. Each
    further layer reaches another `window` rows back. Its outputs have `size` features.
    """

    def __init__(
        self, input_size: int, size: int, layers: int = 1, window: int = 32, heads: int = 2
    ) -> None:
        super().__init__()
        self.size, self.window, self.heads = size, window, heads
        self.input = nn.Identity() if input_size == size else nn.Linear(input_size, size)
        self.blocks = nn.ModuleList(_Block(size, window, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(size)

    def initial_state(self, batch_size: int) -> Nest:
        """The cache [B, layers, 2, heads, window, 32], and which rows it holds, [B, window]."""
        shape = batch_size, len(self.blocks), 2, self.heads, self.window, _HEAD_SIZE
        cache = self.norm.weight.new_zeros(shape)
        return cache, cache.new_zeros(batch_size, self.window, dtype=torch.bool)

    def forward(
        self, inputs: Tensor, first: Tensor, state: Nest, initial_state: Nest = None
    ) -> tuple[Tensor, Nest]:
        """As `LSTMCore.forward`. An episode always starts with an empty cache."""
        (cache, is_held), length = state, first.shape[0]
        # The cached rows are of episode 0, and the empty ones of none.
        episode = torch.cat([is_held.long() - 1, first.T.long().cumsum(1)], 1)
        position = torch.arange(self.window + length, device=first.device)
        distance = position[self.window :, None] - position
        is_near = (distance >= 0) & (distance <= self.window)
        is_visible = is_near & (episode[:, self.window :, None] == episode[:, None])
        hidden, distance = self.input(inputs).transpose(0, 1), distance.clamp(0, self.window)
        caches = []
        for block, cached in zip(self.blocks, cache.unbind(1), strict=True):
            hidden, joined = block(hidden, cached, distance, is_visible)
            caches.append(joined[..., length:, :])
        state = torch.stack(caches, 1), episode[:, length:] == episode[:, -1:]
        return self.norm(hidden).transpose(0, 1), state


class _Block(nn.Module):
    """Attention and then two dense layers, each after a layer norm and added to its input."""

    def __init__(self, size: int, window: int, heads: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * heads * _HEAD_SIZE))
        self.distances = nn.Parameter(torch.randn(heads, _HEAD_SIZE, window + 1))
        self.join = nn.Linear(heads * _HEAD_SIZE, size)
        self.dense = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size)
        )

    def forward(
        self, hidden: Tensor, cached: Tensor, distance: Tensor, is_visible: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Maps `hidden` [B, T, size] to the same, and the cache with its rows added."""
        parts = self.project(hidden).unflatten(-1, (3, -1, _HEAD_SIZE)).permute(0, 2, 3, 1, 4)
        query, joined = parts[:, 0], torch.cat([cached, parts[:, 1:].to(cached)], -2)
        by_content = query @ joined[:, 0].transpose(-1, -2)
        by_distance = (query @ self.distances).gather(-1, distance.expand(by_content.shape))
        scores = (by_content + by_distance) / math.sqrt(_HEAD_SIZE)
        weights = functional.softmax(scores.masked_fill(~is_visible[:, None], -math.inf), -1)
        hidden = hidden + self.join((weights @ joined[:, 1]).transpose(1, 2).flatten(2))
        return hidden + self.dense(hidden), joined


Core = LSTMCore | GRUCore | TransformerCore

_CORES: dict[str, Any] = {"lstm": LSTMCore, "gru": GRUCore, "transformer": TransformerCore}


def make_core(name: str, input_size: int, size: int, **options: int) -> Core | None:
    """The core that `config.core` names, or None for `none`. `options` are its other arguments."""
    if name == "none":
        return None
    check_arguments(_CORES[name], 2, options, "core_kwargs")
    for option, value in {"size": size, **options}.items():
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"A core's {option} must be a whole number above 0, not {value!r}.")
    return _CORES[name](input_size, size, **options)


def _zeros(core: LSTMCore | GRUCore, batch_size: int) -> Tensor:
    return next(core.parameters()).new_zeros(batch_size, core.num_layers, core.size)
