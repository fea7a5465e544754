"""`torchbeast.load`: builds a checkpoint's agent with no env, to call on single observations."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import torch

from torchbeast.acting.probes import make_greedy
from torchbeast.agents.agent import Agent, last_env_id
from torchbeast.agents.critic_keys import CriticKeys
from torchbeast.agents.data import Nest, Step
from torchbeast.agents.env_actions import EnvActions
from torchbeast.envs.spaces import (
    MASK_KEY,
    Array,
    Leaf,
    flatten_actions,
    flatten_space,
)
from torchbeast.envs.values import ActionFormat, InfoFormat, ObservationFormat
from torchbeast.errors import UsageError
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.importing import name_of
from torchbeast.runs.checkpoints import load_checkpoint
from torchbeast.runs.directory import find_checkpoint
from torchbeast.runs.saved_agents import (
    choose_policy,
    env_spaces_of,
    restore_agent,
    settings_of_agent,
)
from torchbeast.settings.config import Config
from torchbeast.settings.policies import listed


def load(
    run: str | os.PathLike[str],
    *,
    policy: str | None = None,
    greedy: bool = False,
    agent: str | Callable[..., Agent] | None = None,
    agent_kwargs: dict[str, Any] | None = None,
) -> "TrainedPolicy":
    """Returns the policy of a run directory, an xpid or a checkpoint, on the CPU.

    Args:
        policy: for an env with players, the name of a policy, or of the one player to play.
        greedy: take the most likely action in place of a sampled one.
        agent: the run's custom agent, as a class or `module:Class`, if not where the run had it.
        agent_kwargs: its arguments, or only the secret ones, which the run did not save.
    """
    path = find_checkpoint(os.fspath(run), Config().savedir)
    saved = choose_policy(load_checkpoint(path), policy)
    given: dict[str, Any] = {"agent": None if callable(agent) else agent} if agent else {}
    given |= (
        Config(agent_kwargs=agent_kwargs).model_dump(exclude_unset=True) if agent_kwargs else {}
    )
    config = settings_of_agent(path, saved, given, "load(run, agent=Class)")
    env_spaces, make = env_spaces_of(saved), agent if callable(agent) else None
    config = config.model_copy(update={"agent": name_of(make)}) if make else config
    restored = restore_agent(path, saved, env_spaces, config, make)
    if greedy:
        make_greedy(restored, env_spaces, torch.device("cpu"))
    return TrainedPolicy(restored, env_spaces, saved["players"])


class TrainedPolicy:
    """Plays one env. It remembers the agent's state and its last action until `reset`.

    With players, it remembers those of each. `players` has the names of those that it can play.
    """

    def __init__(self, agent: Agent, env_spaces: EnvSpaces, players: Sequence[int] = ()) -> None:
        self.agent = agent
        self._numbers = {env_spaces.players[number]: number for number in players}
        self.players = list(self._numbers)
        self._keys = CriticKeys.of(agent, env_spaces.is_wrapped)
        self._observations = ObservationFormat(self._keys.visible)
        self._observation_structure = flatten_space(self._keys.visible, "observation")[1]
        shapes = dict(env_spaces.info_shapes)
        self._infos = InfoFormat(list(shapes), [{key: np.zeros(shapes[key]) for key in shapes}])
        has_mask = bool(players) and MASK_KEY in shapes
        self._usual_info = {MASK_KEY: np.ones(shapes[MASK_KEY])} if has_mask else {}
        self._action_leaves, self._action_structure = flatten_actions(env_spaces.action_space)
        self._env_actions = EnvActions(env_spaces.action_space)
        self._action_format = ActionFormat(env_spaces.action_space, 1)
        self.reset()

    def reset(self, player: Any = None) -> None:
        """The next observation opens an episode: of every player, or only of `player`."""
        if player is None:
            self._memories: dict[int | None, tuple[Nest, Nest]] = {}  # A last action and a state.
        else:
            self._memories.pop(self._number_of(player), None)

    @torch.no_grad()
    def __call__(
        self,
        observation: Any,
        reward: float = 0.0,
        info: Mapping[str, Any] | None = None,
        player: Any = None,
    ) -> Any:
        """Takes what the env's `reset` or `step` returned, and gives an action for its `step`.

        `player` names whose turn it is, if the policy has several.
        """
        number = self._number_of(player)
        is_first = number not in self._memories
        first = torch.tensor([[is_first]])
        last_action, state = self._first_memory() if is_first else self._memories[number]
        step = Step(
            self._keys.fill_in(self._read_observation(observation), first),
            last_action,
            torch.tensor([[0.0 if is_first else float(reward)]], dtype=torch.float32),
            first,
            self._read_info(info),
            None if number is None else torch.tensor([[number]]),
            torch.tensor([[last_env_id(self.agent)]]),
        )
        (action, log_prob, _), state = self.agent.act(step, state)
        if not log_prob.isfinite().all():
            raise UsageError("The agent's policy is NaN or infinite. Try an earlier checkpoint.")
        # As in the pool's buffers, whatever dtype the agent gave.
        action = optree.tree_map(lambda old, new: new.to(old), last_action, action)
        self._memories[number] = action, state
        arrays = [leaf[0].numpy() for leaf in optree.tree_leaves(self._env_actions(action))]
        return next(iter(self._action_format.for_each_env(arrays)))

    def _first_memory(self) -> tuple[Nest, Nest]:
        zeros = _as_row(_allocate(self._action_leaves))
        return self._action_structure.unflatten(zeros), self.agent.initial_state(1)

    def _number_of(self, player: Any) -> int | None:
        if player is None and len(self._numbers) <= 1:
            return next(iter(self._numbers.values()), None)
        if str(player) not in self._numbers:
            raise UsageError(
                f"This policy plays {listed(self.players)}. Call it with player= one of those."
                if self.players
                else "This run's env has no players. Drop player=."
            )
        return self._numbers[str(player)]

    def _read_observation(self, observation: Any) -> Any:
        arrays = _allocate(self._observations.leaves)
        try:
            self._observations.write(observation, arrays, 0)
        except (ValueError, TypeError) as error:
            raise UsageError(f"Give one observation of {self._keys.visible}: {error}") from None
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
        self._infos.write({**self._usual_info, **(info or {})}, arrays, 0)
        self._infos.drop_non_finite(arrays)
        return dict(zip((leaf.name for leaf in self._infos.leaves), _as_row(arrays), strict=True))


def _allocate(leaves: list[Leaf]) -> list[Array]:
    """[1, ...] for each leaf."""
    return [np.zeros((1, *leaf.shape), leaf.dtype) for leaf in leaves]


def _as_row(arrays: list[Array]) -> list[torch.Tensor]:
    """Maps [B, ...] to [1, B, ...]."""
    return [torch.from_numpy(array)[None] for array in arrays]
