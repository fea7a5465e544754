"""Self-play: the snapshots of a run, its other opponents, whom it plays next, and its rating."""

import contextlib
import copy
import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import optree
import torch

from torchbeast.acting.actor import Actor, first_lineup
from torchbeast.acting.policy import PolicySpec
from torchbeast.collective.group import Group
from torchbeast.errors import UsageError
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.players.opponents import RANDOM, RATES, Entrant, lineup_against, outcome_of
from torchbeast.runs.checkpoints import save_checkpoint, share_checkpoint
from torchbeast.runs.directory import CHECKPOINT, SNAPSHOTS, expand
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.policies import Policy
from torchbeast.settings.config import Config
from torchbeast.settings.policies import Teams, sides_of

# Snapshots take turns in this many sets of agents: one for new games, and the others for games
# that are still under way. So a batch is cut into few parts, however many snapshots there are.
_SLOTS = 3
_SNAPSHOTS_IN_A_RUN = 50
# What one game moves: Elo's K, and the running score against that opponent.
_RATING_STEP, _SCORE_STEP = 4.0, 0.02
# So that an opponent that was always beaten is still tried.
_LEAST_PRIORITY = 0.02


@dataclasses.dataclass(eq=False)
class _Opponent:
    name: str
    rating: float = 0.0
    score: float = 0.5  # The run's against it: 1 for a win, and 0.5 for a draw.
    step: int | None = None  # Of a snapshot, as are the next two.
    weights: Sequence[Mapping[str, Any]] = ()  # By policy.
    is_written: bool = False
    start: int | None = None  # The first of the actor's policies that play it, if any do.


class League:
    """Chooses an opponent for the games that begin during each rollout.

    All learners take the same snapshots. Each keeps its own scores and ratings.
    """

    def __init__(
        self, config: Config, teams: Teams, specs: Sequence[PolicySpec], env: EnvSpaces
    ) -> None:
        """`specs` are the policies that learn. `self.specs` adds those of the opponents."""
        self._config, self._num_players = config, len(env.players)
        self._sides = list(sides_of(teams).values())
        if len(self._sides) < 2:
            raise UsageError("--self_play and --opponents need an env with two players or more.")
        self.specs, self._num_policies = list(specs), len(specs)
        self.rating = 0.0
        self._others: list[_Opponent] = []
        resumed = expand(config.savedir) / config.xpid / CHECKPOINT if config.xpid else None
        # An evaluation plays this one. Against itself, the run would always score the same.
        self.yardstick = Entrant(RANDOM)
        for name in dict.fromkeys(config.opponents):
            entrant = Entrant.named(name, config.savedir, resumed)
            self.yardstick = self.yardstick if self._others else entrant
            self._others.append(_Opponent(name, start=len(self.specs)))
            self.specs += entrant.specs(env)
        self._unused: list[list[Any]] = []  # The saved snapshots, while self-play is off.
        self._snapshots: list[_Opponent] = []
        self._slots: dict[int, _Opponent | None] = {}  # By their first policy.
        for _ in range(_SLOTS * config.self_play):
            self._slots[len(self.specs)] = None
            self.specs += (
                PolicySpec(copy.deepcopy(it.agent), it.spaces, it.players, learns=False)
                for it in specs
            )
        self._current: _Opponent | None = None
        self._numbers = itertools.count(1)
        self._matches: dict[int, tuple[_Opponent, list[int]]] = {}  # By their lineups' numbers.

    def attach(self, actor: Actor, policies: Sequence[Policy], path: Path, learners: Group) -> None:
        """`actor` has `self.specs`, and `path` is the run directory."""
        self._actor, self._policies = actor, policies
        self._folder, self._learners = path / SNAPSHOTS, learners
        self._random = random.Random(f"{self._config.seed} {learners.rank}")

    def keep_up(self, metrics: Metrics) -> None:
        """Counts the games that have ended, takes a snapshot if one is due, and chooses anew."""
        self._count_games(metrics)
        config, step = self._config, metrics.steps
        interval = config.snapshot_interval or max(1, config.total_steps // _SNAPSHOTS_IN_A_RUN)
        last = self._snapshots[-1].step if self._snapshots else None
        if config.self_play and (last is None or step // interval > last // interval):
            self._take_snapshot(step)
        opponents = self._snapshots + self._others
        # Prioritised fictitious self-play, with the weights of Vinyals et al. 2019.
        priorities = [(1 - it.score) ** 2 + _LEAST_PRIORITY for it in opponents]
        [chosen] = self._random.choices(opponents, priorities)
        if chosen is not self._current and (chosen.start is not None or self._load(chosen)):
            self._play_against(chosen)

    def state_dict(self) -> dict[str, Any]:
        """For model.tar. The snapshots' weights have files of their own."""
        return {
            "rating": self.rating,
            "snapshots": [[it.step, it.rating, it.score] for it in self._snapshots] + self._unused,
            "others": {it.name: [it.rating, it.score] for it in self._others},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> list[str]:
        """All learners call it. Returns warnings."""
        self.rating = saved["rating"]
        for other in self._others:
            other.rating, other.score = saved["others"].get(other.name, (self.rating, 0.5))
        if not self._config.self_play:
            self._unused = saved["snapshots"]
            return []
        warnings = []
        for step, rating, score in saved["snapshots"]:
            if contents := share_checkpoint(self._path_of(step), self._learners):
                weights = [
                    contents["policies"][it.name]["model_state_dict"] for it in self._policies
                ]
                self._snapshots.append(_Opponent(f"{step}", rating, score, step, weights, True))
            else:
                warnings.append(
                    f"{self._path_of(step)} is missing, so self-play goes on without it."
                )
        self._thin_out()
        return warnings

    def save(self, flags: Mapping[str, Any], save_index: Callable[[], None], step: int) -> None:
        """Writes the new snapshots, then the checkpoint that lists them, and deletes the others."""
        for snapshot in (it for it in self._snapshots if not it.is_written):
            pairs = zip(self._policies, snapshot.weights, strict=True)
            policies = {it.name: it.identity() | {"model_state_dict": own} for it, own in pairs}
            about = {"flags": flags, "counters": {"steps": snapshot.step}, "env_options": {}}
            # If this fails, so does the next line, which says why.
            with contextlib.suppress(OSError):
                self._folder.mkdir(exist_ok=True)
            save_checkpoint(self._path_of(snapshot.step), about | {"policies": policies})
            snapshot.is_written = True
        save_index()
        kept = {self._path_of(snapshot.step) for snapshot in self._snapshots}
        for path in set(self._folder.glob("step-*.tar") if kept else ()) - kept:
            # Later ones are of a history that a restored model.tar has left, and stay.
            if (text := path.stem.removeprefix("step-")).isdecimal() and int(text) <= step:
                path.unlink(missing_ok=True)

    def _path_of(self, step: int | None) -> Path:
        return self._folder / f"step-{step}.tar"

    def _count_games(self, metrics: Metrics) -> None:
        rates = []
        for result in self._actor.take_results():
            if result.returns and result.lineup in self._matches:
                opponent, side = self._matches[result.lineup]
                outcome = outcome_of(side, self._sides, result.returns)
                rates.append(outcome.rate)
                self._rate(opponent, outcome.score)
        for name in RATES if rates else ():
            metrics.add_sum(name, rates.count(name), len(rates))

    def _rate(self, opponent: _Opponent, score: float) -> None:
        """A snapshot keeps the rating that the run had. Without any, the first opponent has 0."""
        opponent.score += _SCORE_STEP * (score - opponent.score)
        expected = 0.5 + 0.5 * math.tanh((self.rating - opponent.rating) * math.log(10) / 800)
        change = _RATING_STEP * (score - expected)
        if opponent.step is not None or (not self._snapshots and opponent is self._others[0]):
            self.rating += change
        else:
            opponent.rating -= change

    def _take_snapshot(self, step: int) -> None:
        states = (self._actor.copy_agent(at).state_dict() for at in range(self._num_policies))
        weights = [optree.tree_map(_on_cpu, state) for state in states]
        self._snapshots.append(_Opponent(f"{step}", self.rating, 0.5, step, weights))
        self._thin_out()

    def _thin_out(self) -> None:
        """Drops the snapshots with the closest neighbours, so that the rest span the whole run."""
        while len(self._snapshots) > self._config.max_snapshots:
            steps = [snapshot.step or 0 for snapshot in self._snapshots]
            inner = range(1, len(steps) - 1)
            del self._snapshots[min(inner, key=lambda at: steps[at + 1] - steps[at - 1], default=0)]

    def _load(self, snapshot: _Opponent) -> bool:
        """Returns False if every slot is in play. A game keeps one opponent to its end."""
        for start, holder in self._slots.items():
            own = range(start, start + self._num_policies)
            if (holder and holder is self._current) or any(map(self._actor.is_playing, own)):
                continue
            for at, weights in zip(own, snapshot.weights, strict=True):
                self.specs[at].agent.load_state_dict(weights)
                self._actor.publish_one(at)
            if holder:
                holder.start = None
            self._slots[start], snapshot.start = snapshot, start
            return True
        return False

    def _play_against(self, opponent: _Opponent) -> None:
        """From each side equally often. In self-play, every other game is against itself."""
        assert opponent.start is not None
        known = {id(side): n for n, (it, side) in self._matches.items() if it is opponent}
        in_use = {*self._snapshots, *self._others, *self._slots.values()}
        self._matches = {n: match for n, match in self._matches.items() if match[0] in in_use}
        lineups = []
        for side in self._sides:
            number = known.get(id(side)) or next(self._numbers)
            self._matches[number] = opponent, side
            lineups.append(
                (number, lineup_against(self.specs, side, opponent.start, self._num_players))
            )
            lineups += [(0, first_lineup(self.specs, self._num_players))] * self._config.self_play
        self._actor.set_lineups(lineups)
        self._current = opponent


def _on_cpu(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf
