"""Greedy actions: the policy's mode in place of a sample."""

from collections.abc import Callable
from typing import Any

from torchbeast.agents.distributions import Policy
from torchbeast.errors import UsageError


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
