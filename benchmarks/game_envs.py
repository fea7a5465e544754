"""The envs with players that scripts/learn and scripts/bench train on."""

from pathlib import Path
from typing import Any

import numpy as np
import pettingzoo
from gymnasium import spaces
from numpy.typing import NDArray


def tictactoe() -> Any:
    from pettingzoo.classic.tictactoe.tictactoe import env

    return env()


def connect_four() -> Any:
    from pettingzoo.classic.connect_four.connect_four import env

    return env()


def spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(continuous_actions=True)


def speaker_listener() -> Any:
    from mpe2 import simple_speaker_listener_v4

    return simple_speaker_listener_v4.parallel_env()


def counted_connect_four(env_index: int, counts: str) -> Any:
    """Counts its moves, whoever makes them, at `env_index` of a file of int64."""
    env = connect_four()
    own, step = np.memmap(Path(counts), np.int64)[env_index:].view(np.ndarray), env.step

    def counting_step(action: Any) -> None:
        own[0] += action is not None
        step(action)

    env.step = counting_step
    return env


# The moves so far, for each turn that Kuhn poker can have. p is a check or a fold.
KUHN_TURNS = ("", "p", "b", "pb")


def kuhn_observation(card: int, moves: str) -> NDArray[np.float32]:
    seen = np.zeros(3 + len(KUHN_TURNS), np.float32)
    seen[card] = 1
    seen[3:] = [moves == turn for turn in KUHN_TURNS]
    return seen


def kuhn_payoff(cards: Any, moves: str) -> int:
    """The first player's, once the game is over."""
    if folded := {"bp": 1, "pbp": -1}.get(moves):
        return folded
    return (1 if moves == "pp" else 2) * (1 if cards[0] > cards[1] else -1)


class kuhn(pettingzoo.AECEnv):  # type: ignore[misc]
    """Kuhn poker: three cards, an ante of 1, and one bet of 1."""

    def __init__(self) -> None:
        self.possible_agents, self.metadata = ["player_0", "player_1"], {"name": "kuhn"}
        self._random = np.random.default_rng()
        self._spaces = spaces.Box(0, 1, (3 + len(KUHN_TURNS),)), spaces.Discrete(2)

    def observation_space(self, agent: str) -> spaces.Box:
        return self._spaces[0]

    def action_space(self, agent: str) -> Any:
        return self._spaces[1]

    def observe(self, agent: str) -> NDArray[np.float32]:
        return kuhn_observation(self._cards[self.possible_agents.index(agent)], self._moves)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents = agents = self.possible_agents[:]
        self._cards, self._moves, self.agent_selection = self._random.permutation(3), "", agents[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(agents, 0), dict.fromkeys(agents, 0)
        self.terminations, self.truncations = (dict.fromkeys(agents, False) for _ in range(2))
        self.infos: dict[str, Any] = {agent: {} for agent in agents}

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._moves += "pb"[action]
        self.agent_selection = self.agents[len(self._moves) % 2]
        if self._moves not in KUHN_TURNS:
            payoff = kuhn_payoff(self._cards, self._moves)
            self.rewards = dict(zip(self.agents, (payoff, -payoff), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
