"""Envs with players. Those that count show in each observation what its row must hold."""

import os
import signal
from pathlib import Path

import numpy as np
import pettingzoo
from gymnasium import spaces

PLAYERS = ["ant_0", "ant_1", "bee_0"]
FIELDS = ("env", "build", "game", "player", "turn", "earned", "action", "terminated", "truncated")
ARRIVAL, DEATH, LENGTH = 2, 4, 9
# An ant's, and the bee's.
OBSERVATIONS = [spaces.Box(0, 10**6, (len(FIELDS) + extra,), np.float32) for extra in range(2)]
ACTIONS = [spaces.Discrete(3), spaces.Discrete(4)]


class _Counting:
    """ant_1 dies in even games, and bee_0 arrives late. Every third game ends at a time limit.

    At each step every player who is there earns something, whoever has moved.
    """

    def __init__(self, env_index=0, seed=0, kill_once=None, fail_once=None):
        self.possible_agents, self.metadata = PLAYERS, {"name": "counting"}
        self._index, self._build, self._game = env_index, seed % 10_000, -1
        self._kill_once, self._fail_once = kill_once, fail_once

    def observation_space(self, agent):
        return OBSERVATIONS[agent == "bee_0"]

    def action_space(self, agent):
        return ACTIONS[agent == "bee_0"]

    def observe(self, agent):
        ends = self.terminations.get(agent, False), self.truncations.get(agent, False)
        own = PLAYERS.index(agent), self._turns[agent], self._earned[agent], self._actions[agent]
        extra = [0] * (agent == "bee_0")
        return np.float32([self._index, self._build, self._game, *own, *ends, *extra])

    def _begin(self):
        self._game, self._time, self.agents = self._game + 1, 0, PLAYERS[:2]
        self._turns, self._earned, self._actions = (dict.fromkeys(PLAYERS, 0) for _ in range(3))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))

    def _advance(self, actions):
        """Returns the rewards."""
        self._break_if_asked()
        self._time += 1
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action)
            self._turns[agent] += 1
            self._actions[agent] = action
        rewards = {agent: self._time + 10 * PLAYERS.index(agent) for agent in self.agents}
        for agent, reward in rewards.items():
            self._earned[agent] += reward
        if self._time == ARRIVAL:
            self.agents = [*self.agents, "bee_0"]
            self.terminations["bee_0"] = self.truncations["bee_0"] = False
        if self._time == DEATH and self._game % 2 == 0:
            self.terminations["ant_1"] = True
        if self._time == LENGTH:
            ends = self.truncations if self._game % 3 == 0 else self.terminations
            ends.update(dict.fromkeys(self.agents, True))
        return rewards

    def _has_ended(self, agent):
        return self.terminations[agent] or self.truncations[agent]

    def _break_if_asked(self):
        flag = self._kill_once or self._fail_once
        if flag and (self._index, self._game, self._time) == (0, 2, 5) and not Path(flag).exists():
            Path(flag).touch()
            if self._kill_once:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("it broke")


class Together(_Counting, pettingzoo.ParallelEnv):
    """bee_0 waits at odd times, and at time 7 so does everyone."""

    def reset(self, seed=None, options=None):
        self._begin()
        self._asked = set(self.agents)
        return {agent: self.observe(agent) for agent in self.agents}, {}

    def step(self, actions):
        assert set(actions) == self._asked
        rewards, before = self._advance(actions), self.agents
        self.agents = [agent for agent in before if not self._has_ended(agent)]
        waiting = {7: PLAYERS}.get(self._time, ["bee_0"] * (self._time % 2))
        self._asked = set(self.agents) - set(waiting)
        seen = {it: self.observe(it) for it in before if it in self._asked or self._has_ended(it)}
        ends = ({it: flags[it] for it in before} for flags in (self.terminations, self.truncations))
        return seen, rewards, *ends, {}


class InTurn(_Counting, pettingzoo.AECEnv):
    def reset(self, seed=None, options=None):
        self._begin()
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection, self._skip_agent_selection = "ant_0", None

    def step(self, action):
        if self._has_ended(mover := self.agent_selection):
            self._was_dead_step(action)
            return
        self._cumulative_rewards[mover] = 0
        rewards = self._advance({mover: action})
        for agent in self.agents:
            self.rewards[agent] = rewards.get(agent, 0)
            self._cumulative_rewards.setdefault(agent, 0)
            self.infos.setdefault(agent, {})
        self._accumulate_rewards()
        at = self.agents.index(mover)
        others = self.agents[at + 1 :] + self.agents[: at + 1]
        self.agent_selection = next((it for it in others if not self._has_ended(it)), mover)
        self._deads_step_first()


class OneStep(pettingzoo.ParallelEnv):
    """A game of one step, in which both players see the same sign."""

    def __init__(self, render_mode=None):
        self.possible_agents, self.metadata = ["left", "right"], {"name": "one_step"}

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents, self.sign = self.possible_agents[:], self._random.integers(2)
        self.secret = self._random.normal()
        return self._observations(), {agent: self.info(agent) for agent in self.agents}

    def step(self, actions):
        self.agents = []
        ends = dict.fromkeys(actions, True)
        return self._observations(), self.rewards(**actions), ends, dict.fromkeys(ends, False), {}

    def info(self, agent):
        return {}

    def render(self):
        return np.full((8, 8, 3), 255 * self.sign, np.uint8)

    def _observations(self):
        return dict.fromkeys(self.possible_agents, np.float32([self.sign, 1 - self.sign]))


class Roles(OneStep):
    """Each must answer the sign in a way of its own."""

    def rewards(self, left, right):
        return {"left": float(left == self.sign), "right": float(right == 2 - self.sign)}


class Luck(OneStep):
    """Most of the reward is a secret that only `state` shows."""

    def rewards(self, **actions):
        return {it: 5 * self.secret + (action == self.sign) for it, action in actions.items()}

    def state(self):
        return np.float32([self.secret])


class Higher(OneStep):
    """The higher action wins. The mask in `info` keeps `right` from the highest."""

    def info(self, agent):
        return {"action_mask": np.int8([1, 1, 0])} if agent == "right" else {}

    def rewards(self, left, right):
        assert right != 2
        return {"left": np.sign(left - right), "right": np.sign(right - left)}


class Endless(OneStep):
    def step(self, actions):
        never = dict.fromkeys(actions, False)
        return self._observations(), {"left": 1.0, "right": 0.0}, never, never, {}


class Lottery(OneStep):
    """One of four players wins, whatever they do."""

    def __init__(self):
        self.possible_agents, self.metadata = [f"p_{at}" for at in range(4)], {}

    def rewards(self, **actions):
        return {self.possible_agents[self._random.integers(4)]: 1.0}


class Abrupt(InTurn):
    """At its end it drops its players without their last turns."""

    def step(self, action):
        super().step(action)
        if self._time == LENGTH:
            self.agents = []


class Uneven(OneStep):
    """`right` plays only in the first two envs."""

    def __init__(self, env_index):
        super().__init__()
        self._count = 1 + (env_index < 2)

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed)
        self.agents = self.agents[: self._count]
        return observations, infos

    def rewards(self, **actions):
        return {}
