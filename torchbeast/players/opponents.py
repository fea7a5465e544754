"""Frozen policies for an env's players, from a checkpoint or at random, and how a game went."""

import copy
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import optree
import torch
from gymnasium import spaces
from torch import Tensor

from torchbeast.acting.actor import first_lineup
from torchbeast.acting.policy import PolicySpec
from torchbeast.acting.probes import make_greedy
from torchbeast.agents.agent import Agent
from torchbeast.agents.critic_keys import CriticKeys
from torchbeast.agents.data import Nest, Step
from torchbeast.agents.policy_head import PolicyHead, action_mask_of
from torchbeast.envs.spaces import OWN_KEY, AnySpace, flatten_actions
from torchbeast.errors import UsageError
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.runs import trust
from torchbeast.runs.checkpoints import load_checkpoint
from torchbeast.runs.directory import find_checkpoint
from torchbeast.runs.saved_agents import env_spaces_of, restore_agent, settings_of_agent
from torchbeast.runs.saved_policies import saved_policies, teams_in
from torchbeast.settings.config import Config
from torchbeast.settings.policies import agents_by_policy, assign_players, listed

RANDOM = "random"

RATES = "win_rate", "draw_rate", "loss_rate"

_CPU = torch.device("cpu")


class Outcome(NamedTuple):
    """How one game went for one side."""

    rate: str  # The one of RATES that counts it. A win is ahead of every other side.
    score: float  # The share of other sides that it beat. Equal players average 0.5.


class Entrant(NamedTuple):
    """A saved run, or with no `path` the random player."""

    name: str
    path: Path | None = None
    saved: Mapping[str, Any] = {}
    given: Mapping[str, Any] = {}  # An `agent` and `agent_kwargs`, in place of the saved ones.
    is_greedy: bool = False

    @staticmethod
    def named(name: str, savedir: str, by: Path | None = None) -> "Entrant":
        """`by` is the checkpoint whose settings may have named it, in place of the user."""
        if name.lower() == RANDOM:
            return Entrant(RANDOM)
        path = find_checkpoint(name, savedir)
        if "policies" not in (saved := load_checkpoint(path)):
            raise UsageError(f"The env of {path} has no players, so it cannot be an opponent.")
        if by:
            trust.check_saved({"agent": saved["flags"].get("agent")}, (), by)
        return Entrant(name, path, saved)

    def specs(self, env: EnvSpaces) -> list[PolicySpec]:
        """Policies that play all of `env`'s players between them, and do not learn."""
        if self.path is None:
            teams = assign_players("auto", env.players, env.by_player).values()
            pairs = [(env.by_player[team[0]], team) for team in teams]
            return [PolicySpec(RandomAgent(own), own, team, learns=False) for own, team in pairs]
        specs = []
        for agent, theirs, team in self.agents(env.players):
            _check_fits(self.name, agent, theirs, [env.by_player[at] for at in team])
            ours = env.by_player[team[0]]
            specs.append(PolicySpec(_Guest(agent, theirs, ours), ours, team, learns=False))
        return specs

    def agents(self, players: Sequence[str]) -> list[tuple[Agent, EnvSpaces, list[int]]]:
        """Each saved agent, with the spaces that it was trained on and its players."""
        assert self.path
        teams, names = teams_in(self.saved)
        if names != list(players):
            raise UsageError(
                f"{self.name} has the players {listed(names)}, but the env has {listed(players)}."
            )
        agents, found = agents_by_policy(self.given.get("agent"), teams, names), []
        for name, own in saved_policies(self.saved).items():
            given = {k: it for k, it in {**self.given, "agent": agents[name]}.items() if it}
            config = settings_of_agent(self.path, own, given, "--agent module:name")
            agent = restore_agent(self.path, own, env_spaces := env_spaces_of(own), config)
            if self.is_greedy:
                make_greedy(agent, env_spaces, _CPU)
            found.append((agent, env_spaces, own["players"]))
        return found


def lineup_against(
    specs: Sequence[PolicySpec], side: Sequence[int], opponent: int, num_players: int
) -> list[int]:
    """The first policies play `side`, and those from `opponent` on play all other players."""
    ours, theirs = (first_lineup(specs, num_players, start) for start in (0, opponent))
    return [(ours if player in side else theirs)[player] for player in range(num_players)]


def return_of(side: Sequence[int], returns: Sequence[float]) -> float:
    return statistics.fmean(returns[player] for player in side)


def outcome_of(
    side: Sequence[int], sides: Sequence[Sequence[int]], returns: Sequence[float]
) -> Outcome:
    """Compares the mean return of `side` with that of each other of the `sides`."""
    leads = [return_of(side, returns) - return_of(it, returns) for it in sides if it != side]
    # Equal sums may differ in their last digits.
    margin = 1e-9 * max(map(abs, returns))
    scores = [0.5 if abs(lead) <= margin else float(lead > 0) for lead in leads]
    return Outcome(RATES[int(2 - 2 * min(scores))], statistics.fmean(scores))


class RandomAgent(Agent):
    """Takes each allowed action equally often. On an unbounded Box it draws from -1 to 1."""

    def __init__(self, own: EnvSpaces) -> None:
        super().__init__(copy.deepcopy(own.observation_space), own.action_space, Config())
        with torch.random.fork_rng(devices=[]):
            self.head = PolicyHead(1, own.action_space).requires_grad_(False)
        self.head.bias.zero_()
        self._leaves, self._structure = flatten_actions(own.action_space)

    def act(self, step: Step, state: Nest) -> tuple[tuple[Nest, Tensor, Nest], Nest]:
        zeros = torch.zeros_like(step.reward)
        actions = optree.tree_leaves(self.head(zeros[..., None], action_mask_of(step)).sample())
        start = 0
        for at, leaf in enumerate(self._leaves):
            if isinstance(leaf.space, spaces.Box):
                own = slice(start, start := start + actions[at][0, 0].numel())
                centre, radius = (
                    it[own].view(leaf.shape) for it in (self.head.centre, self.head.radius)
                )
                actions[at] = centre + radius * (2 * torch.rand_like(actions[at]) - 1)
        return (self._structure.unflatten(actions), zeros, ()), state


class _Guest(Agent):
    """Shows another run's agent our steps, whatever either run's --critic_keys and --info_keys."""

    def __init__(self, agent: Agent, theirs: EnvSpaces, ours: EnvSpaces) -> None:
        super().__init__(copy.deepcopy(ours.observation_space), ours.action_space, Config())
        self.agent, self._is_wrapped = agent, ours.is_wrapped
        self._keys = CriticKeys.of(agent, theirs.is_wrapped)
        self._info = [name for key, _ in theirs.info_shapes for name in (key, f"_{key}")]

    def initial_state(self, batch_size: int) -> Nest:
        return self.agent.initial_state(batch_size)

    def act(self, step: Step, state: Nest) -> tuple[tuple[Nest, Tensor, Nest], Nest]:
        own = step.observation[OWN_KEY] if self._is_wrapped else step.observation
        observation = self._keys.fill_in(own, step.first)
        info = {name: step.info[name] for name in self._info}
        return self.agent.act(step._replace(observation=observation, info=info), state)


def _check_fits(
    name: str, agent: Agent, theirs: EnvSpaces, of_players: Sequence[EnvSpaces]
) -> None:
    wanted = CriticKeys.of(agent, theirs.is_wrapped).visible
    for ours in of_players:
        offered: Any = ours.observation_space
        offered = offered[OWN_KEY] if ours.is_wrapped else offered
        if not _holds(offered, wanted) or ours.action_space != theirs.action_space:
            raise UsageError(
                f"{name} was trained on {(wanted, theirs.action_space)}, but the env has "
                f"{(offered, ours.action_space)}. Give it the env that it knows."
            )
        if missing := [
            key for key, shape in theirs.info_shapes if (key, shape) not in ours.info_shapes
        ]:
            raise UsageError(f"{name} reads info[{missing[0]!r}]. Add that to --info_keys.")


def _holds(offered: AnySpace, wanted: AnySpace) -> bool:
    if isinstance(offered, spaces.Dict) and isinstance(wanted, spaces.Dict):
        return all(offered.spaces.get(key) == part for key, part in wanted.items())
    return offered == wanted
