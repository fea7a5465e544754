"""Signs that a run is not learning, each with what to try. docs/learning.md has the thresholds."""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Rollout
from torchbeast.agents.normalization import RunningNorm, has_units
from torchbeast.envs.spaces import AnySpace, choices_of, flatten_actions, flatten_space
from torchbeast.learning.diagnostics import COLUMNS

# Figures are judged by their means over this many rollouts or more.
_WINDOW_ROLLOUTS = 10
# The value needs some time to explain anything, and the return to show a rise.
_FIRST_WINDOWS = 2
_STEPS_WITHOUT_REWARD = 20_000
_EPISODES_WITH_ONE_RETURN = 200
# Pixels that are stored as floats, and scaled by the network, stay below the first.
_LARGEST_UNIT, _SMALLEST_UNIT = 300.0, 1e-3
_MOST_LAG = 20
_MOST_KL = 0.2
_LEAST_EXPLAINED_VARIANCE = 0.05
# Of the most that choices can have, and of a Box's radius.
_LEAST_ENTROPY_SHARE, _LEAST_DEVIATION = 0.02, 0.01


class Symptom(NamedTuple):
    """One sign that a run is not learning."""

    name: str
    advice: str

    def __str__(self) -> str:
        return f"{self.name} ({self.advice})"


class Symptoms:
    """Watches rank 0's rollouts and the log's rows. `current` lists what is wrong now."""

    def __init__(self, agent: Agent, env_spaces: tuple[AnySpace, AnySpace], step: int) -> None:
        """`env_spaces` are of observations and actions. The run starts, or resumes, at `step`."""
        self._agent, self._observation_space, self._first_step = agent, env_spaces[0], step
        # A trained agent's first return may be the best, and then cannot rise. Nor can the mean
        # return of players who win only what others lose.
        self._is_trained = bool(step or agent.config.init_from or agent.config.players)
        self._least_entropy = _least_entropy(env_spaces[1])
        self._of_units: list[Symptom] | None = None
        self._of_window: list[Symptom] = []
        self._steps, self._has_reward = 0, False
        self._first_returns: list[float] = []
        self._has_one_return, self._has_risen = not self._is_trained, False
        self._rows: list[Mapping[str, Any]] = []
        self._rollouts = self._windows = 0

    @property
    def current(self) -> list[Symptom]:
        return [*self._of_rewards(), *(self._of_units or []), *self._of_window]

    def add_rollout(self, rollout: Rollout, is_of_agent: bool = True) -> None:
        """`is_of_agent` is false for that of another policy."""
        self._rollouts += 1
        self._has_reward = self._has_reward or bool(rollout.steps.reward.any())
        if self._of_units is None and is_of_agent:
            self._of_units = list(_extreme_units(self._agent, self._observation_space, rollout))[:1]

    def add_row(self, row: Mapping[str, Any]) -> None:
        returns, first = row["episode_returns"], self._first_returns
        self._steps = row["step"] - self._first_step
        # This is of all learners, and reaches back before a resume.
        self._has_reward |= abs(row["mean_return_100"]) > 0
        first += returns[: _EPISODES_WITH_ONE_RETURN - len(first)]
        self._has_one_return &= all(value == first[0] for value in returns)
        self._rows.append(row)
        if self._rollouts >= _WINDOW_ROLLOUTS:
            # Two of each env, as the first to end are the shortest. Few, as it learns meanwhile.
            if early := first[: min(max(20, 2 * self._agent.config.num_actors), 100)]:
                bar = statistics.fmean(early) + 4 * float(np.std(early)) / math.sqrt(len(early))
                self._has_risen = row["mean_return_100"] > bar
            self._of_window = list(self._judge_window())
            self._rows, self._rollouts, self._windows = [], 0, self._windows + 1

    def _of_rewards(self) -> Iterator[Symptom]:
        advice = "check the env's reward, or explore more with a higher --entropy_cost"
        config = self._agent.config
        # Many envs pay only as an episode ends.
        has_played = len(self._first_returns) >= 20 or self._steps >= 2000 * config.num_actors
        if not has_played or self._steps < min(_STEPS_WITHOUT_REWARD, config.total_steps / 2):
            return
        if not self._has_reward:
            yield Symptom("no reward seen yet", advice)
        elif self._has_one_return and len(self._first_returns) == _EPISODES_WITH_ONE_RETURN:
            yield Symptom(f"every return so far is {self._first_returns[0]:g}", advice)

    def _judge_window(self) -> Iterator[Symptom]:
        entropy, kl, _, explained, lag = map(self._mean, (*COLUMNS, "mean_policy_lag"))
        is_stale = lag > _MOST_LAG
        if is_stale:
            advice = "lower --num_actors or --max_learner_queue_size, or raise --batch_size"
            yield Symptom("stale data", advice)
        # The ratio of the other losses is to the policy that acted, so it grows with the lag too.
        if kl > _MOST_KL and (self._agent.config.loss == "ppo" or not is_stale):
            yield Symptom("steps too large", "lower --learning_rate or --epochs")
        # A solved task may have no entropy, and nothing left to explain.
        is_stuck = len(self._first_returns) >= 100 and not (self._has_risen or self._is_trained)
        if is_stuck and self._windows >= _FIRST_WINDOWS:
            if entropy < self._least_entropy:
                yield Symptom("entropy collapsed", "raise --entropy_cost, or lower --learning_rate")
            if self._has_reward and explained < _LEAST_EXPLAINED_VARIANCE:
                yield Symptom("the value explains nothing", self._advice_on_value())

    def _advice_on_value(self) -> str:
        config = self._agent.config
        is_on = {"normalize_returns": config.normalize_returns, "use_lstm": config.core != "none"}
        flags = [name for name in is_on if not is_on[name]]
        return ", or ".join([*(f"try --{name}" for name in flags), "check the observations"])

    def _mean(self, column: str) -> float:
        known = [value for row in self._rows if math.isfinite(value := row.get(column, math.nan))]
        return statistics.fmean(known) if known else math.nan


def _least_entropy(action_space: AnySpace) -> float:
    total = 0.0
    for leaf in flatten_actions(action_space)[0]:
        if isinstance(box := leaf.space, spaces.Box):
            radius = box.high.astype(np.float64) / 2 - box.low / 2
            deviation = _LEAST_DEVIATION * np.where((radius > 0) & (radius < 1e9), radius, 1)
            total += np.log(deviation * math.sqrt(2 * math.pi * math.e)).sum()
        else:
            counts = choices_of(leaf.space)[1] if leaf.is_choice else np.full(leaf.shape, 2)
            total += _LEAST_ENTROPY_SHARE * np.log(counts).sum()
    return total


def _extreme_units(agent: Agent, space: AnySpace, rollout: Rollout) -> Iterator[Symptom]:
    """Of the floating-point leaves that reach the network as they are."""
    has_own_norm = any(
        isinstance(module, RunningNorm) and not name.startswith("normalizers.")
        for name, module in agent.named_modules()
    )
    if agent.config.normalize_observations or has_own_norm:
        return
    leaves, structure = flatten_space(space, "observation")
    for leaf, values in zip(
        leaves, structure.flatten_up_to(rollout.steps.observation), strict=True
    ):
        if has_units(leaf) and values.is_floating_point() and values.numel():
            norms = torch.linalg.vector_norm(values.flatten(0, 1).float(), dim=0)
            size = float(norms.max()) / math.sqrt(rollout.steps.first.numel())
            if size > _LARGEST_UNIT or 0 < size < _SMALLEST_UNIT:
                name = f"raw observations in extreme units, about {size:.0e} in {leaf.name}"
                yield Symptom(name, "start a new run with --normalize_observations")
