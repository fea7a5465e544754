"""Plays the games of an env with players, from each seat equally often, and scores them."""

import collections
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchbeast.acting.policy import PolicySpec
from torchbeast.envs.factory import Tasks
from torchbeast.errors import EnvError, UsageError
from torchbeast.evaluation.episodes import Episode, Evaluation, Hear, acting_on, summarise
from torchbeast.fleet.events import last_line
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.players.opponents import RATES, Outcome, lineup_against, outcome_of, return_of
from torchbeast.settings.policies import sides_of

_Z = 1.959964

MakeSpecs = Callable[[EnvSpaces], Sequence[PolicySpec]]


class Played(NamedTuple):
    """A game of an evaluation."""

    env_id: int
    side: list[int]  # The players that the run had.
    returns: list[float]  # Of all players, or none if the game was lost to a fault.
    length: int
    is_cut: bool
    fault: str = ""


def sides_against_opponent(teams: Sequence[Sequence[int]]) -> list[list[int]]:
    """The players that a run with these policies has in turn."""
    sides = list(sides_of({str(at): list(team) for at, team in enumerate(teams)}).values())
    if len(sides) < 2:
        raise UsageError("This env has one player, so nothing can play against it.")
    return sides


def play_games(
    evaluation: Evaluation, ours: MakeSpecs, theirs: MakeSpecs | None, hear: Hear, num_envs: int
) -> list[Played] | None:
    """With no opponent, `ours` have every seat. The result is None if `hear` has stopped it.

    `num_envs` counts those of all learners.
    """
    if not evaluation.env_ids:
        return []
    own: list[PolicySpec] = []

    def make_specs(env: EnvSpaces) -> list[PolicySpec]:
        if not env.players:
            raise UsageError("This env has no players, and the run's env had.")
        own.extend(ours(env))
        return [*own, *(theirs(env) if theirs else ())]

    with acting_on(evaluation, 0, make_specs, hear) as started:
        if not started:
            return None
        actor, fleet = started
        specs, num_players = actor.specs, len(fleet.env_spaces().players)
        sides = [list(range(num_players))]
        if theirs:
            sides = sides_against_opponent([spec.players for spec in own])
            actor.set_lineups(
                [
                    (n, lineup_against(specs, it, len(own), num_players))
                    for n, it in enumerate(sides)
                ]
            )
        each = evaluation.episodes_each
        # Envs start from different sides, so whole rounds of envs are as good as rounds of games.
        if num_envs % len(sides) or len(evaluation.tasks.names) > 1:
            each += -each % len(sides)
        left, games = dict.fromkeys(evaluation.env_ids, each), []

        def should_stop() -> bool:
            for it in actor.take_results():
                if left[it.env_id]:
                    left[it.env_id] -= 1
                    fault = "" if it.returns else fleet.last_fault() or "its server left"
                    games.append(
                        Played(it.env_id, sides[it.lineup], it.returns, it.length, it.is_cut, fault)
                    )
            return hear(fleet.event_log.take()) or not any(left.values())

        actor.publish([])
        actor.wait([], should_stop)
    return None if any(left.values()) else games


def summarise_games(
    games: Sequence[Played], tasks: Tasks, players: Sequence[str]
) -> dict[str, Any]:
    """As `summarise`. A game's return is the mean over the players that the run had in it.

    Games that faults have ended have no result, and are only counted.
    """
    sides = [list(side) for side in {tuple(game.side) for game in games}]
    faults = [game.fault for game in games if game.fault]
    games = [game for game in games if not game.fault]
    if len(faults) > len(games) or len({tasks.of(it.env_id) for it in games}) < len(tasks.names):
        raise EnvError(
            f"{len(faults)} of {len(faults) + len(games)} games were lost to faults, so there is "
            f"no score. The last time, {faults[-1]}"
        )
    episodes = [
        Episode(it.env_id, return_of(it.side, it.returns), it.length, it.is_cut) for it in games
    ]
    score = summarise(episodes, tasks)
    score["cut_episodes"] += len(faults)
    score |= {"lost_episodes": len(faults), "last_fault": last_line(faults[-1]) if faults else None}
    score["players"] = {
        name: {"mean_return": statistics.fmean(returns)}
        for at, name in enumerate(players)
        if (returns := [game.returns[at] for game in games if at in game.side])
    }
    if len(games[0].side) == len(players):
        return score
    by_seat = collections.defaultdict(list)
    for game in sorted(games, key=lambda game: game.side):
        outcome = outcome_of(game.side, sides, game.returns)
        by_seat[", ".join(players[at] for at in game.side)].append(outcome)
    pooled = _rates([outcome for own in by_seat.values() for outcome in own])
    return score | pooled | {"seats": {name: _rates(own) for name, own in by_seat.items()}}


def _rates(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    games, counts = len(outcomes), collections.Counter(outcome.rate for outcome in outcomes)
    rates: dict[str, Any] = {"games": games, "score": statistics.fmean(it.score for it in outcomes)}
    for name in RATES:
        rates |= {name: counts[name] / games, f"{name}_ci95": wilson_interval(counts[name], games)}
    return rates


def wilson_interval(hits: int, trials: int) -> list[float]:
    """95% confidence for a share. Unlike the normal interval, it has a width at 0 and at 1."""
    centre = (hits + _Z**2 / 2) / (trials + _Z**2)
    radius = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return [centre - radius if hits else 0.0, centre + radius if hits < trials else 1.0]
