"""PettingZoo's parallel and turn-based envs, as one stream of rows for their players."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchbeast.envs.spaces import AnySpace
from torchbeast.envs.values import Info, as_scalar
from torchbeast.errors import UsageError

MAX_PLAYERS = 1024


class Row(NamedTuple):
    """What one player is shown. Use its values before the game goes on: the env may reuse them."""

    player: int  # Its place among the env's `possible_agents`.
    observation: Any  # None if its episode has ended with no final observation.
    reward: float  # All that it has earned since its last row.
    first: bool
    terminated: bool
    truncated: bool
    info: Info
    episode: tuple[float, int] | None  # The return and the length, if this row ends one.


def as_game(env: Any) -> "Game | None":
    """None unless `env` is one of PettingZoo's."""
    # It is an extra, and whatever built such an env has imported it.
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.ParallelEnv):
        return _ParallelGame(env)
    return _TurnBasedGame(env) if pettingzoo and isinstance(env, pettingzoo.AECEnv) else None


class Game:
    """An env with players. Each gets at most one row from a `reset` or a `step`.

    A player's episode runs from its first turn until it dies or the game ends.
    """

    movers: list[int]  # The players whose actions the next step needs.
    returns: list[float]  # Of this game, as are the next two.
    length: int
    is_over: bool

    def __init__(self, env: Any) -> None:
        self.env = env
        self._agents = list(getattr(env, "possible_agents", ()))
        self.players = tuple(map(str, self._agents))
        if not 1 <= len(set(self.players)) == len(self.players) <= MAX_PLAYERS:
            raise UsageError(
                f"The env's constructor must set possible_agents to 1 to {MAX_PLAYERS} different "
                f"names, not {self._agents!r:.200}."
            )
        self._numbers = {agent: number for number, agent in enumerate(self._agents)}
        self._begin()

    def spaces(self) -> list[tuple[AnySpace, AnySpace]]:
        """Each player's observations and actions."""
        return [(self.env.observation_space(it), self.env.action_space(it)) for it in self._agents]

    def reset(self, **arguments: Any) -> Iterator[Row]:
        """Begins a game, and yields its first rows."""
        self._begin()
        yield from self._reset(arguments)

    def step(self, actions: Mapping[int, Any]) -> Iterator[Row]:
        """Takes an action for each of `movers`, and yields the rows that follow."""
        self.movers = []
        self.length += 1
        yield from self._step({self._agents[player]: it for player, it in actions.items()})

    def first_infos(self) -> list[Info]:
        """What the last reset said of each player, even of one whose turn has not come."""
        return [self._infos.get(agent) or {} for agent in self._agents]

    def returns_so_far(self) -> list[float]:
        """`returns`, with what the players have earned since their last rows."""
        return self.returns

    def close(self) -> None:
        self.env.close()

    def _begin(self) -> None:
        self.movers, self.returns = [], [0.0] * len(self.players)
        self.length, self.is_over = 0, False
        self._infos: Mapping[Any, Info] = {}
        self._episodes: dict[int, tuple[float, int]] = {}  # Of the players that are in one.

    def _reset(self, arguments: dict[str, Any]) -> Iterator[Row]:
        raise NotImplementedError

    def _step(self, actions: dict[Any, Any]) -> Iterator[Row]:
        raise NotImplementedError

    def _number_of(self, agent: Any) -> int:
        if agent not in self._numbers:
            raise UsageError(f"The env's player {agent!r} is not in its possible_agents. Add it.")
        return self._numbers[agent]

    def _pay(self, player: int, value: Any) -> float:
        if not math.isfinite(reward := float(as_scalar("reward", value))):
            raise ValueError(f"the reward of {self.players[player]} is NaN or infinite")
        self.returns[player] += reward
        return reward

    def _rows(
        self, player: int, observation: Any, reward: float, ends: tuple[Any, Any], info: Any
    ) -> Iterator[Row]:
        """Nothing for a player who is out before its first turn."""
        terminated, truncated = (bool(as_scalar("an end", flag)) for flag in ends)
        first, has_ended = player not in self._episodes, terminated or truncated
        if first and has_ended:
            return
        if observation is None and not has_ended:
            raise ValueError(f"{self.players[player]} must act, but its observation is None")
        total, length = self._episodes.pop(player, (0.0, -1))
        so_far = total + reward, length + 1
        if not has_ended:
            self._episodes[player] = so_far
            self.movers.append(player)
        episode = so_far if has_ended else None
        yield Row(player, observation, reward, first, terminated, truncated, info or {}, episode)


class _ParallelGame(Game):
    """A player that is among the `agents` but has no observation waits."""

    def _reset(self, arguments: dict[str, Any]) -> Iterator[Row]:
        self._owed: dict[int, float] = {}  # To the players that wait.
        observations, self._infos = _as_dicts(self.env.reset(**arguments), 2, "reset")
        yield from self._read(observations, {}, {}, {}, self._infos)

    def _step(self, actions: dict[Any, Any]) -> Iterator[Row]:
        result = _as_dicts(self.env.step(actions), 5, "step")
        terminations, truncations = result[2:4]
        self.is_over = all(terminations.get(it) or truncations.get(it) for it in self.env.agents)
        yield from self._read(*result)

    def _read(self, *result: Mapping[Any, Any]) -> Iterator[Row]:
        observations, rewards, terminations, truncations, infos = result
        present = set(map(self._number_of, self.env.agents))
        for player, agent in enumerate(self._agents):
            reward = self._owed.pop(player, 0.0) + self._pay(player, rewards.get(agent, 0.0))
            truncated = truncations.get(agent, False)
            terminated = terminations.get(agent, False) or not (player in present or truncated)
            if terminated or truncated or agent in observations:
                ends = terminated, truncated
                yield from self._rows(
                    player, observations.get(agent), reward, ends, infos.get(agent)
                )
            elif player in self._episodes:
                self._owed[player] = reward


class _TurnBasedGame(Game):
    def returns_so_far(self) -> list[float]:
        if self.is_over:
            return self.returns
        returns = enumerate(self.returns)
        return [it + (at not in self.movers) * self._pending(at) for at, it in returns]

    def _pending(self, player: int) -> float:
        """What `last` would give it."""
        return float(as_scalar("reward", self.env._cumulative_rewards.get(self._agents[player], 0)))

    def _reset(self, arguments: dict[str, Any]) -> Iterator[Row]:
        self.env.reset(**arguments)
        self._infos = dict(self.env.infos)
        yield from self._until_next_turn()

    def _step(self, actions: dict[Any, Any]) -> Iterator[Row]:
        for action in actions.values():
            self.env.step(action)
        yield from self._until_next_turn()

    def _until_next_turn(self) -> Iterator[Row]:
        env, dead = self.env, set[int]()
        while agents := env.agents:
            if (player := self._number_of(env.agent_selection)) in dead:
                # It has a row already. If it lives again, the next step gives it its turn.
                if not all(env.terminations[it] or env.truncations[it] for it in agents):
                    return
                break
            observation, reward, terminated, truncated, info = env.last()
            ends = terminated, truncated
            yield from self._rows(player, observation, self._pay(player, reward), ends, info)
            if not (terminated or truncated):
                return
            dead.add(player)
            env.step(None)
        self.is_over = True
        for player in list(self._episodes):  # The env has dropped these without a last turn.
            truncated = env.truncations.get(self._agents[player], False)
            reward = self._pay(player, self._pending(player))
            yield from self._rows(player, None, reward, (not truncated, truncated), None)


def _as_dicts(result: Any, count: int, method: str) -> list[Mapping[Any, Any]]:
    if isinstance(result, tuple | list) and len(result) == count:
        parts: list[Any] = [{} if part is None else part for part in result]
        if all(isinstance(part, Mapping) for part in parts):
            return parts
    raise ValueError(f"{method} must return {count} dicts by player, not {result!r:.200}")
