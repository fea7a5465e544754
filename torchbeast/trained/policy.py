"""`torchbeast.load`: a run's agent, to call on single observations."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree
import torch

from torchbeast.acting.offers import Offer
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Step
from torchbeast.config import Config
from torchbeast.envs.actions import ActionFormat
from torchbeast.envs.infos import InfoFormat
from torchbeast.envs.observations import ObservationFormat
from torchbeast.envs.protocol import Array
from torchbeast.envs.spaces import Leaf, flatten_actions, flatten_space
from torchbeast.errors import UsageError
from torchbeast.importing import name_of
from torchbeast.runs.checkpoints import load_checkpoint
from torchbeast.runs.directory import find_checkpoint
from torchbeast.trained.env_actions import EnvActions
from torchbeast.trained.restoring import offer_of, restore_agent, settings_of_agent


def load(
    run: str | os.PathLike[str],
    *,
    greedy: bool = False,
    agent: str | Callable[..., Agent] | None = None,
    agent_kwargs: dict[str, Any] | None = None,
) -> "TrainedPolicy":
    """Returns the policy of a run directory, an xpid or a checkpoint, on the CPU.

    Args:
        greedy: take the most likely action in place of a sampled one.
        agent: the run's custom agent, as a class or `module:Class`, if not where the run had it.
        agent_kwargs: its arguments, or only the secret ones, which the run did not save.
    """
    path = find_checkpoint(os.fspath(run), Config().savedir)
    saved = load_checkpoint(path)
    given: dict[str, Any] = {"agent": None if callable(agent) else agent} if agent else {}
    given |= (
        Config(agent_kwargs=agent_kwargs).model_dump(exclude_unset=True) if agent_kwargs else {}
    )
    config = settings_of_agent(path, saved, given, "load(run, agent=Class)")
    offer, make = offer_of(saved), agent if callable(agent) else None
    config = config.model_copy(update={"agent": name_of(make)}) if make else config
    return TrainedPolicy(restore_agent(path, saved, offer, config, greedy, make), offer)


class TrainedPolicy:
    """Plays one env. It remembers the agent's state and its last action until `reset`."""

    def __init__(self, agent: Agent, offer: Offer) -> None:
        self.agent = agent
        self._observations = ObservationFormat(offer.observation_space)
        self._observation_structure = flatten_space(offer.observation_space, "observation")[1]
        shapes = dict(offer.info_shapes)
        self._infos = InfoFormat(list(shapes), [{key: np.zeros(shapes[key]) for key in shapes}])
        self._action_leaves, self._action_structure = flatten_actions(offer.action_space)
        self._env_actions = EnvActions(offer.action_space)
        self._action_format = ActionFormat(offer.action_space, 1)
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """The next observation opens an episode."""
        self._is_first = True
        self._state = self.agent.initial_state(1)
        zeros = _as_row(_allocate(self._action_leaves))
        self._last_action = self._action_structure.unflatten(zeros)

    @torch.no_grad()
    def __call__(
        self, observation: Any, reward: float = 0.0, info: Mapping[str, Any] | None = None
    ) -> Any:
        """Takes what the env's `reset` or `step` returned, and gives an action for its `step`."""
        step = Step(
            self._read_observation(observation),
            self._last_action,
            torch.tensor([[0.0 if self._is_first else float(reward)]], dtype=torch.float32),
            torch.tensor([[self._is_first]]),
            self._read_info(info),
        )
        (action, log_prob, _), state = self.agent.act(step, self._state)
        if not log_prob.isfinite().all():
            raise UsageError("The agent's policy is NaN or infinite. Try an earlier checkpoint.")
        # As in the pool's buffers, whatever dtype the agent gave.
        action = optree.tree_map(lambda old, new: new.to(old), self._last_action, action)
        self._is_first, self._last_action, self._state = False, action, state
        arrays = [leaf[0].numpy() for leaf in optree.tree_leaves(self._env_actions(action))]
        return next(iter(self._action_format.for_each_env(arrays)))

    def _read_observation(self, observation: Any) -> Any:
        arrays = _allocate(self._observations.leaves)
        try:
            self._observations.write(observation, arrays, 0)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"Give one observation of {self.agent.observation_space}: {error}"
            ) from None
        if complaints := self._observations.find_bad(arrays):
            raise UsageError(f"The policy got a value for {complaints[0][1]}. Fix the env.")
        return self._observation_structure.unflatten(_as_row(arrays))

    def _read_info(self, info: Mapping[str, Any] | None) -> dict[str, torch.Tensor]:
        # An action mask that is left out would allow everything, in silence.
        if info is None and self._infos.keys:
            raise UsageError(
                f"This run has --info_keys {','.join(self._infos.keys)}. "
                "Call policy(observation, reward, info)."
            )
        arrays = _allocate(self._infos.leaves)
        self._infos.write(info or {}, arrays, 0)
        self._infos.drop_non_finite(arrays)
        return dict(zip((leaf.name for leaf in self._infos.leaves), _as_row(arrays), strict=True))


def _allocate(leaves: list[Leaf]) -> list[Array]:
    """[1, ...] for each leaf."""
    return [np.zeros((1, *leaf.shape), leaf.dtype) for leaf in leaves]


def _as_row(arrays: list[Array]) -> list[torch.Tensor]:
    """Maps [B, ...] to [1, B, ...]."""
    return [torch.from_numpy(array)[None] for array in arrays]
