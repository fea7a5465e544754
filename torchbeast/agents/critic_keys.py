"""The keys of a Dict observation that only the value sees, and how a policy acts without them."""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor

from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest
from torchbeast.envs.spaces import (
    MASK_KEY,
    OWN_KEY,
    STATE_KEY,
    AnySpace,
    Leaf,
    choices_of,
    flatten_space,
)
from torchbeast.errors import UsageError, did_you_mean


def check_critic_keys(keys: Sequence[str], observation_spaces: Sequence[AnySpace]) -> None:
    """Each key must be in some policy's observations, and leave every policy something to see."""
    dicts = [space for space in observation_spaces if isinstance(space, spaces.Dict)]
    known = list(dict.fromkeys(key for space in dicts for key in space))
    for key in keys:
        if key == MASK_KEY:
            raise UsageError(f"The policy needs the {MASK_KEY}. Drop it from --critic_keys.")
        if key not in known:
            found = f"its keys are {', '.join(known)}" if known else "it is no Dict"
            no_state = " Nor is the env a PettingZoo one with a state()." * (key == STATE_KEY)
            raise UsageError(
                f"--critic_keys names {key}, which the observation lacks: {found}."
                f"{did_you_mean(key, known)}{no_state}"
            )
    if any(keys and set(keys).issuperset(space) for space in dicts):
        raise UsageError("--critic_keys names every key, so the policy would see nothing.")


class CriticKeys:
    """Divides an observation `space`. `visible` is the part that a trained policy asks for."""

    def __init__(self, space: AnySpace, keys: Sequence[str], is_wrapped: bool = False) -> None:
        """If `is_wrapped`, the env's own observation was put in a Dict to sit beside its state."""
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        self.keys = [key for key in parts if key in keys]
        self._others = [key for key in parts if key not in keys]
        self._is_wrapped = is_wrapped
        self._blanks = {key: flatten_space(spaces.Tuple([parts[key]]), key) for key in self.keys}
        self.visible = space
        if self.keys:
            kept = spaces.Dict([(key, parts[key]) for key in self._others])
            self.visible = parts[OWN_KEY] if is_wrapped else kept

    @staticmethod
    def of(agent: Agent, is_wrapped: bool) -> "CriticKeys":
        return CriticKeys(agent.observation_space, agent.config.critic_keys, is_wrapped)

    def hide(self, observation: Nest) -> Nest:
        """Its visible part. Keys that the space lacks are left out too."""
        if self._is_wrapped:
            return observation[OWN_KEY]
        return {key: observation[key] for key in self._others} if self._others else observation

    def fill_in(self, visible: Nest, like: Tensor) -> Nest:
        """An observation of the whole space, with blanks for the critic. `like` is [T, B]."""
        own = {OWN_KEY: visible} if self._is_wrapped else self.hide(visible)
        blanks = {
            key: structure.unflatten([blank(leaf, like) for leaf in leaves])[0]
            for key, (leaves, structure) in self._blanks.items()
        }
        return own | blanks if blanks else own


def blank(leaf: Leaf, like: Tensor) -> Tensor:
    """Zeros, or the first choice, [*like.shape, ...]."""
    zeros = like.new_zeros((*like.shape, *leaf.shape), dtype=getattr(torch, leaf.dtype.name))
    if leaf.is_choice:
        return zeros + torch.tensor(choices_of(leaf.space)[0], device=like.device)
    return zeros
