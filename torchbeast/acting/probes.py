"""Questions about an agent that a trial step can answer."""

import copy
import functools
import re
import time
from collections.abc import Iterator
from typing import Any

import optree
import torch
from torch import Tensor, nn

from torchbeast.acting.layout import made_up_step, to_device
from torchbeast.agents.agent import Agent, overrides
from torchbeast.agents.critic_keys import CriticKeys
from torchbeast.agents.data import Nest, Rollout, Step
from torchbeast.agents.distributions import greedily
from torchbeast.errors import UsageError
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.learning.compute import forked_rng

_ROWS = 8
# Enough to catch an `act` that explores once in a hundred calls, or in a thousand rows.
_MOST_CALLS, _MOST_SECONDS = 1000, 2.0


def set_greedy(agent: Agent) -> None:
    # An agent may have a method of that name.
    if not callable(agent.greedy):
        agent.greedy = True
    if overrides(agent, "act") or agent.greedy is not True:
        # On the instance, since a hook would miss an `act` that calls `self.forward`.
        agent.forward = functools.partial(greedily, agent.forward)  # type: ignore[method-assign]


def make_greedy(agent: Agent, env_spaces: EnvSpaces, device: torch.device) -> None:
    """`set_greedy`, but it refuses an agent whose actions would still differ for equal inputs."""
    set_greedy(agent)
    first, deadline = None, time.monotonic() + _MOST_SECONDS
    with forked_rng(device), torch.inference_mode():
        probe = copy.deepcopy(agent).eval()
        inputs = _inputs(probe, env_spaces, device)
        for call in range(_MOST_CALLS if overrides(agent, "act") else 2):
            (action, *_), _ = probe.act(*optree.tree_map(torch.clone, inputs))
            first = first or optree.tree_leaves(action)
            if not all(map(_are_equal, first, optree.tree_leaves(action))):
                raise UsageError(
                    f"{type(agent).__name__} gives different actions for equal inputs, so they "
                    "are not greedy. Have it draw nothing where agent.greedy is true, as in "
                    "`if not self.greedy:`, or use sampled actions."
                )
            if call and time.monotonic() > deadline:
                break


def check_ignores_critic_keys(agent: Agent, env_spaces: EnvSpaces, device: torch.device) -> None:
    """A trained policy gets blanks for those keys, so it must not read them."""
    keys = CriticKeys.of(agent, env_spaces.is_wrapped)
    if not keys.keys:
        return
    probe = copy.deepcopy(agent).eval()
    step, state = _inputs(probe, env_spaces, device)
    blanked = step._replace(observation=keys.fill_in(keys.hide(step.observation), step.first))

    def answer(step: Step) -> list[Tensor]:
        with forked_rng(device), torch.inference_mode():
            (action, log_prob, _), _ = probe.act(*optree.tree_map(torch.clone, (step, state)))
        return optree.tree_leaves((action, log_prob))

    first, again, without = map(answer, (step, step, blanked))
    if all(map(_are_equal, first, again)) and not all(map(_are_equal, first, without)):
        raise UsageError(
            f"The policy of {type(agent).__name__} reads {', '.join(keys.keys)}, which only its "
            "value may see. Keep config.critic_keys out of the policy's input, or drop the flag."
        )


def has_diverged(agent: Agent, rollout: Rollout | None, device: torch.device) -> bool:
    """Whether a parameter is NaN, or the policy is not finite on a row that it once answered.

    `agent` must be a copy for this.
    """
    # Minus infinity may be there to rule an action out.
    if any(parameter.isnan().any() for parameter in agent.parameters()):
        return True
    if rollout is None:
        return False
    few = rollout.columns(slice(_ROWS))
    inputs = to_device((optree.tree_map(lambda leaf: leaf[:1], few.steps), few.state), device)
    try:
        with torch.inference_mode():
            (_, log_prob, _), _ = agent.act(*optree.tree_map(torch.clone, inputs))
        return not log_prob.isfinite().all()
    except Exception as error:
        # torch's distributions refuse such numbers. Any other error is not of the weights.
        return bool(re.search(r"\b(nan|inf)\b", str(error)))


def find_heads(agent: Agent, env_spaces: EnvSpaces, device: torch.device) -> list[nn.Module]:
    """The layers with parameters that come last on some path to the policy or the value."""
    probe = copy.deepcopy(agent).eval().requires_grad_(True)
    makers: dict[Any, str] = {}  # The layer that each node of the graph is the result of.

    def note(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        for tensor in _tensors_in(output):
            makers.setdefault(tensor.grad_fn, name)

    for name, module in probe.named_modules():
        if name and next(module.parameters(recurse=False), None) is not None:
            module.register_forward_hook(functools.partial(note, name))
    with forked_rng(device), torch.enable_grad():
        output, _ = probe(*_inputs(probe, env_spaces, device))
        log_prob = output.policy.log_prob(output.policy.sample())
    names, seen, nodes = set(), {None}, [log_prob.grad_fn, output.value.grad_fn]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if node in makers:
                names.add(makers[node])
            else:
                nodes += (earlier for earlier, _ in node.next_functions)
    return list(map(agent.get_submodule, sorted(names)))


def _inputs(agent: Agent, env_spaces: EnvSpaces, device: torch.device) -> tuple[Step, Nest]:
    return to_device((made_up_step(env_spaces, _ROWS), agent.initial_state(_ROWS)), device)


def _tensors_in(nest: Nest) -> Iterator[Tensor]:
    return (leaf for leaf in optree.tree_leaves(nest) if isinstance(leaf, Tensor))


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.nan_to_num(), other.nan_to_num())


def warn_of_modes(agent: Agent) -> list[str]:
    """Names the layers that act in one way, in eval mode, and learn in another."""
    kinds = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm, nn.RReLU)

    def differs(module: nn.Module) -> bool:
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            return module.dropout > 0
        return isinstance(module, kinds) and getattr(module, "p", 1) > 0

    layers = [
        f"{name} ({type(module).__name__})"
        for name, module in agent.named_modules()
        if module.training and differs(module)
    ]
    return [
        f"Acting runs in eval mode, so these layers give the learner other log-probabilities "
        f"than the actor's: {', '.join(layers)}. Use LayerNorm, or call eval() on them."
    ] * bool(layers)
