"""Running statistics, which are saved with the agent and equal on all learners."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from torchbeast.agents.data import Nest, Rollout
from torchbeast.collective.joining import world
from torchbeast.envs.images import (
    SMALLEST_NATURE_SIDE,
    SMALLEST_SIDE,
    image_side,
    layout_of,
)
from torchbeast.envs.spaces import MASK_KEY, Leaf, flatten_space

LIMIT = 10.0
_EPSILON = 1e-8
# It only keeps zero from being a divisor, so it is far below the square of any unit.
_TINY = 1e-60
# The last ones stand for all, because they must be summed as doubles.
_FRAMES_OF_A_ROLLOUT = 256


class RunningNorm(nn.Module):
    """The `mean` and `var`, each of `shape`, of all the values that all learners have shown it."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(tuple(shape), dtype=torch.float64))
        self._unshared: list[Tensor] = []

    def update(self, values: Tensor) -> None:
        """Takes in `values` [..., *shape]. It is a collective: call it from `observe`."""
        self._add(values)
        _share([self])

    def forward(self, values: Tensor) -> Tensor:
        """Standardises `values` [..., *shape], and clamps them to [-10, 10], as float32."""
        scaled = (values - self.mean) * self._safe_var().rsqrt()
        return scaled.float().clamp(-LIMIT, LIMIT)

    @torch.no_grad()
    def _add(self, values: Tensor) -> None:
        sums = self._sums_of(values)
        self._unshared[:] = list(map(torch.add, self._unshared, sums)) or sums

    def _sums_of(self, values: Tensor) -> list[Tensor]:
        # About the old mean, which all learners share, so that large values lose no precision.
        offsets = self._as_rows(values).to(self.mean) - self.mean
        return [self.count.new_tensor(len(offsets)), offsets.sum(0), offsets.square().sum(0)]

    def _safe_var(self) -> Tensor:
        return self.var + _EPSILON

    def _as_rows(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *self.mean.shape)


class _AnyUnitNorm(RunningNorm):
    """For a Box in units of any size. The pixels of an image's channel share their statistics."""

    def __init__(self, leaf: Leaf) -> None:
        layout = layout_of(leaf.space) if image_side(leaf.space) >= SMALLEST_SIDE else None
        shape = layout.channel_shape if layout else leaf.shape
        # The height and the width, counted from the end.
        height = layout.height_axis - len(shape) if layout else 0
        self._sides = (height, height + 1) if layout else ()
        super().__init__(shape[2:] if layout and layout.height_axis == 0 else shape)

    def _safe_var(self) -> Tensor:
        # A constant's mean is rounded, and that error must not pass for a signal.
        return torch.addcmul(self.var + _TINY, self.mean, self.mean, value=1e-18)

    def _as_rows(self, values: Tensor) -> Tensor:
        has_pixels = self._sides and values.numel()
        return super()._as_rows(values.movedim(self._sides, (0, 1)) if has_pixels else values)


class _PixelNorm(RunningNorm):
    """For a large image's bytes. Each pixel has its own statistics, so what moves stands out."""

    def forward(self, values: Tensor) -> Tensor:
        offsets = values - self.mean.float()
        return offsets.mul_(self._safe_var().rsqrt().float()).clamp_(-LIMIT, LIMIT)

    def _safe_var(self) -> Tensor:
        # A pixel that has never changed must not make much of one grey level.
        return self.var + 1

    def _as_rows(self, values: Tensor) -> Tensor:
        return super()._as_rows(values)[-_FRAMES_OF_A_ROLLOUT:]


@torch.no_grad()
def _share(norms: Sequence[RunningNorm]) -> None:
    """Takes in what all learners have added to `norms`, in one collective."""
    sums = [norm._unshared or norm._sums_of(norm.mean.new_zeros(0)) for norm in norms]
    learners = world()
    totals = learners.all_reduce(sums) if learners.size > 1 else sums
    for norm, (count, total, squares) in zip(norms, totals, strict=True):
        new_count = norm.count + count
        shift = total / new_count.clamp(min=1)
        var = (norm.var * norm.count + squares) / new_count - shift.square()
        norm.var.copy_(torch.where(count > 0, var.clamp(min=0), norm.var))
        norm.mean.add_(shift)
        norm.count.copy_(new_count)
        norm._unshared.clear()


def has_units(leaf: Leaf) -> bool:
    """A mask and booleans have none. Nor do a large image's bytes, which are divided by 255."""
    is_mask = leaf.name.startswith(f"observation[{MASK_KEY!r}]")
    is_box = isinstance(leaf.space, spaces.Box)
    return is_box and not (is_mask or _is_pixels(leaf) or leaf.dtype == bool)


def _is_pixels(leaf: Leaf) -> bool:
    return leaf.dtype == np.uint8 and image_side(leaf.space) >= SMALLEST_NATURE_SIDE


def make_norm(leaf: Leaf, network: str | None) -> RunningNorm | None:
    """What standardises `leaf` for that stock network, or for an agent's own layers."""
    if network == "normed_cnn" and _is_pixels(leaf):
        return _PixelNorm(leaf.shape)
    if not is_standardized(leaf, any_box := network in ("normed", "normed_cnn")):
        return None
    return _AnyUnitNorm(leaf) if any_box else RunningNorm(leaf.shape)


def is_standardized(leaf: Leaf, any_box: bool) -> bool:
    """Whether the `Normalizers` change it."""
    return has_units(leaf) and (any_box or leaf.dtype.kind == "f")


def standardized_leaves(leaves: Sequence[Leaf], any_box: bool = True) -> list[Leaf]:
    """`leaves` as they come out of the `Normalizers`."""

    def as_floats(leaf: Leaf) -> Leaf:
        space = spaces.Box(-LIMIT, LIMIT, leaf.shape)
        return leaf._replace(space=space, dtype=np.dtype(np.float32))

    return [as_floats(leaf) if is_standardized(leaf, any_box) else leaf for leaf in leaves]


class Normalizers(nn.Module):
    """Those of --normalize_observations and --normalize_returns."""

    def __init__(
        self, observation_space: Space[Any] | None, has_returns: bool, network: str | None
    ) -> None:
        """With no space, observations stay as they are. `network` is a stock one, or None."""
        super().__init__()
        self.observations = nn.ModuleDict()
        if observation_space is not None:
            leaves, self._structure = flatten_space(observation_space, "observation")
            for position, leaf in enumerate(leaves):
                if (norm := make_norm(leaf, network)) is not None:
                    self.observations[str(position)] = norm
        self.returns = RunningNorm() if has_returns else None
        # By env and player, so far in its episode. Not saved: a resume starts new episodes.
        self._running_returns: dict[tuple[int, int], float] = {}

    def observation(self, observation: Nest) -> Nest:
        leaves = self._structure.flatten_up_to(observation)
        for position, norm in self.observations.items():
            leaves[int(position)] = norm(leaves[int(position)])
        return self._structure.unflatten(leaves)

    def forget(self, keys: Sequence[str]) -> None:
        """From now on these keys of a Dict observation stay as they are."""
        for position in list(self.observations if keys else ()):
            if self._structure.paths()[int(position)][0] in keys:
                del self.observations[position]

    def reward(self, reward: Tensor) -> Tensor:
        """Divides by the root mean square of the discounted return, so that values are near 1."""
        if self.returns is None:
            return reward
        mean_square = self.returns.var + self.returns.mean.square()
        return (reward * (mean_square + _TINY).rsqrt().to(reward)).clamp(-LIMIT, LIMIT)

    def add(self, rollout: Rollout, reward: Tensor, discount: float) -> None:
        """Keeps a fresh rollout's sums for the next `share`. `reward` is [T, B]."""
        if self.observations:
            leaves = self._structure.flatten_up_to(rollout.steps.observation)
            for position, norm in self.observations.items():
                # Row 0 was the last row of an earlier rollout.
                cast(RunningNorm, norm)._add(leaves[int(position)][1:])
        if self.returns is not None:
            returns = self._discounted_returns(rollout, reward, discount)
            self.returns._add(returns[rollout.valid.cpu()])

    def share(self) -> None:
        """Takes in what all learners have added. It is a collective."""
        _share([module for module in self.modules() if isinstance(module, RunningNorm)])

    def _discounted_returns(self, rollout: Rollout, reward: Tensor, discount: float) -> Tensor:
        """[T, B]: the discounted sum of each episode's rewards so far."""
        returns = reward.cpu().numpy().astype(np.float64)
        decay = np.where(rollout.steps.first[:-1].cpu().numpy(), 0.0, discount)
        for t in range(1, len(returns)):
            returns[t] += decay[t] * returns[t - 1]
        weights = decay.cumprod(0)
        # One env may have several columns here, and they are in order.
        envs, players = rollout.env_id.tolist(), rollout.steps.player
        seats = zip(envs, [0] * len(envs) if players is None else players[0].tolist(), strict=True)
        carried = []
        for seat, own, weight in zip(
            seats, returns[-1].tolist(), weights[-1].tolist(), strict=True
        ):
            carried.append(self._running_returns.get(seat, 0.0))
            self._running_returns[seat] = own + weight * carried[-1]
        return torch.from_numpy(returns + weights * carried)
