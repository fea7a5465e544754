"""Distributions over actions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import optree
import torch
from torch import Tensor
from torch.distributions import kl_divergence, register_kl
from torch.nn import functional

from torchbeast.errors import UsageError
from torchbeast.learning.ppo import categorical_parts

# As good as minus infinity, but it gives no NaN, even in a row where every action is ruled out.
_IMPOSSIBLE = -1e30
_NEARLY_ONE = 1 - 1e-6
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Policy(Protocol):
    """What torchbeast asks of a distribution. Those of `torch.distributions` have it all."""

    def sample(self) -> Any: ...

    @property
    def mode(self) -> Any: ...

    def log_prob(self, value: Any, /) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class Categorical:
    """A distribution over indices, from `logits` [..., A]; minus infinity rules one out.

    A row that rules all out, as a final observation's mask may, is uniform. Otherwise it agrees
    with `torch.distributions.Categorical`, in far fewer operations, which is most of what acting
    costs with a small network.
    """

    def __init__(self, logits: Tensor) -> None:
        self._given = logits if logits.dtype in (torch.float32, torch.float64) else logits.float()

    @functools.cached_property
    def logits(self) -> Tensor:
        """The log-probabilities, [..., A]."""
        # The first use may be under no_grad, and a later one not.
        with torch.set_grad_enabled(self._given.requires_grad):
            return self._given.clamp(min=_IMPOSSIBLE).log_softmax(-1)

    @property
    def probs(self) -> Tensor:
        """The probabilities, [..., A]."""
        return self.logits.exp()

    def sample(self) -> Tensor:
        """Returns [...] int64."""
        # Inverts the cumulative distribution. Scaling by its end absorbs rounding, and a draw in
        # (0, 1] cannot land on an index of probability zero.
        cumulative = self.logits.detach().exp().cumsum(-1)
        total = cumulative[..., -1:]
        draw = torch.addcmul(total, total, torch.rand_like(total), value=-1)
        # NaN gives index 0, whose log-probability then reports it.
        return (cumulative < draw).sum(-1)

    @property
    def mode(self) -> Tensor:
        """The most likely index, [...] int64."""
        return self.logits.argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        """Takes and returns [...]."""
        return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        """Returns [...], in nats."""
        return -(self.logits.exp() * self.logits).sum(-1)

    def _categorical_parts(self) -> list[Tensor]:
        return [self.logits]


class Bernoulli(torch.distributions.Bernoulli):
    """torch's, with a `sample` that survives a NaN."""

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """For NaN, torch's would assert, which on a GPU leaves no way to save the run."""
        draws = torch.rand(self._extended_shape(sample_shape), device=self.probs.device)
        return (draws < self.probs).to(self.probs.dtype)


class Normal:
    """Independent Gaussians, one for each element of `mean`. `log_std` broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mode, self._log_std = mean, log_std

    def sample(self) -> Tensor:
        return torch.addcmul(self.mode, torch.randn_like(self.mode), self._log_std.exp()).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        distance = (value - self.mode) * (-self._log_std).exp()
        return torch.addcmul(-_HALF_LOG_TWO_PI - self._log_std, distance, distance, value=-0.5)

    def entropy(self) -> Tensor:
        return (self._log_std + (0.5 + _HALF_LOG_TWO_PI)).expand_as(self.mode)


class SquashedNormal:
    """Gaussians through tanh, moved to `centre` and scaled by `radius` (Haarnoja et al. 2018)."""

    def __init__(self, mean: Tensor, log_std: Tensor, centre: Tensor, radius: Tensor) -> None:
        self._inner, self._centre, self._radius = Normal(mean, log_std), centre, radius

    @property
    def mode(self) -> Tensor:
        """The squashed mean."""
        return self._squash(self._inner.mode)

    def sample(self) -> Tensor:
        return self._squash(self._inner.sample())

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        mean, log_std = self._inner.mode, self._inner._log_std
        noise = torch.randn_like(mean)
        inner = torch.addcmul(mean, noise, log_std.exp())
        log_prob = torch.addcmul(-_HALF_LOG_TWO_PI - log_std, noise, noise, value=-0.5)
        return self._squash(inner), log_prob - self._log_slope(inner)

    def log_prob(self, value: Tensor) -> Tensor:
        # In float32, tanh reaches the bound itself.
        inner = ((value - self._centre) / self._radius).clamp(-_NEARLY_ONE, _NEARLY_ONE).atanh()
        return self._inner.log_prob(inner) - self._log_slope(inner)

    def entropy(self) -> Tensor:
        """An estimate from one draw. There is no formula."""
        return -self.rsample_with_log_prob()[1]

    def _squash(self, inner: Tensor) -> Tensor:
        return torch.addcmul(self._centre, self._radius, inner.tanh())

    def _log_slope(self, inner: Tensor) -> Tensor:
        """log(radius * (1 - tanh(inner) ** 2)), without its rounding to log 0."""
        return (4 * self._radius).log() - 2 * (inner + functional.softplus(-2 * inner))


def multi_categorical(logits: Tensor, counts: Sequence[int]) -> Categorical:
    """Of batch shape [..., len(counts)], from `logits` [..., sum(counts)]."""
    # Far below a ruled-out choice, so that a row with none allowed still avoids its padding.
    parts = logits.clamp(min=_IMPOSSIBLE / 1e10).split(list(counts), -1)
    padded = [functional.pad(p, (0, max(counts) - p.shape[-1]), value=-math.inf) for p in parts]
    return Categorical(torch.stack(padded, -2))


class Joint:
    """Independent parts, each of batch shape [..., N], as one distribution over a nest."""

    def __init__(
        self,
        parts: Sequence[Policy],
        shapes: Sequence[tuple[int, ...]],
        structure: optree.PyTreeSpec,
    ) -> None:
        """Part i gives leaf i of `structure`, of shape [..., *shapes[i]]."""
        self._parts, self._shapes, self._structure = parts, shapes, structure

    def sample(self) -> Any:
        return self._as_nest([part.sample() for part in self._parts])

    @property
    def mode(self) -> Any:
        return self._as_nest([part.mode for part in self._parts])

    def log_prob(self, value: Any) -> Tensor:
        leaves = zip(self._structure.flatten_up_to(value), self._shapes, strict=True)
        flat = [leaf.flatten(-len(shape)) if shape else leaf[..., None] for leaf, shape in leaves]
        return _total([part.log_prob(x) for part, x in zip(self._parts, flat, strict=True)])

    def rsample_with_log_prob(self) -> tuple[Any, Tensor]:
        """A sample that gradients flow through, and its log-probability. For squashed parts."""
        parts: Any = self._parts
        samples, log_probs = zip(*(part.rsample_with_log_prob() for part in parts), strict=True)
        return self._as_nest(samples), _total(log_probs)

    def entropy(self) -> Tensor:
        return _total([part.entropy() for part in self._parts])

    def _categorical_parts(self) -> list[Tensor]:
        return [log_probs for part in self._parts for log_probs in categorical_parts(part)]

    def _as_nest(self, flat: Sequence[Tensor]) -> Any:
        leaves = zip(flat, self._shapes, strict=True)
        return self._structure.unflatten(x.reshape((*x.shape[:-1], *shape)) for x, shape in leaves)


def _total(terms: Sequence[Tensor]) -> Tensor:
    return (terms[0] if len(terms) == 1 else torch.cat(list(terms), -1)).sum(-1)


def _kl_of_categoricals(p: Any, q: Any) -> Tensor:
    of_p, of_q = (policy.logits.clamp(min=_IMPOSSIBLE) for policy in (p, q))
    return (of_p.exp() * (of_p - of_q)).sum(-1)


def _kl_of_normals(p: Normal, q: Normal) -> Tensor:
    log_ratio, distance = p._log_std - q._log_std, (p.mode - q.mode) * (-q._log_std).exp()
    return 0.5 * ((2 * log_ratio).expm1() + distance.square()) - log_ratio


def _kl_of_joints(p: Any, q: Any) -> Tensor:
    return _total([kl_divergence(*parts) for parts in zip(p._parts, q._parts, strict=True)])


for _p, _q, _divergence in (
    (Categorical, Categorical, _kl_of_categoricals),
    (Categorical, torch.distributions.Categorical, _kl_of_categoricals),
    (torch.distributions.Categorical, Categorical, _kl_of_categoricals),
    (Normal, Normal, _kl_of_normals),
    # Both go through the same map, which leaves their divergence as it is.
    (SquashedNormal, SquashedNormal, lambda p, q: _kl_of_normals(p._inner, q._inner)),
    (Joint, Joint, _kl_of_joints),
):
    register_kl(_p, _q)(_divergence)


class Greedy:
    """`policy`, but its `sample` is its `mode`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def sample(self) -> Any:
        try:
            return self._policy.mode
        except (AttributeError, NotImplementedError) as error:
            raise UsageError(
                f"A greedy action is the policy's `mode`, which {type(self._policy).__name__} "
                f"lacks ({error!r}). Add one, or evaluate with sampled actions."
            ) from error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)


def greedily(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    output, state = forward(*arguments, **options)
    return output._replace(policy=Greedy(output.policy)), state
