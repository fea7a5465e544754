"""`torchbeast eval RUN RUN...`: each plays every other, and all get ratings."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbeast.errors import UsageError
from torchbeast.evaluation.saved_run import score_run
from torchbeast.players.opponents import RANDOM, RATES, Entrant
from torchbeast.settings.commands import EvalCommand

MAX_ENTRANTS = 64
_KEPT = *RATES, "score", "games", "lost_episodes"
_ELO = 400 / math.log(10)
_NEWTON_STEPS = 100


def play_tournament(runs: Sequence[str], command: EvalCommand) -> dict[str, Any]:
    """As JSON data: `ratings` with the best first, and the figures of each of the `matches`."""
    names = [*runs, *filter(None, [command.against])]
    # Each is looked up now, so that a mistyped name does not come to light after an hour.
    names = list(dict.fromkeys(Entrant.named(name, command.savedir).name for name in names))
    if not 2 <= len(names) <= MAX_ENTRANTS:
        raise UsageError(f"Give 2 to {MAX_ENTRANTS} different runs, or one with --against.")
    names.sort(key=lambda name: name == RANDOM)  # It has no env of its own to play on.
    points, matches = np.zeros((len(names), len(names))), []
    for pair in itertools.combinations(range(len(names)), 2):
        for i, j in pair, pair[::-1]:
            score = score_run(names[i], command.model_copy(update={"against": names[j]}))
            kept = {key: it for key, it in score.items() if key.startswith(_KEPT)}
            matches.append(
                {"run": names[i], "against": names[j], "sides": len(score["seats"])} | kept
            )
            points[i, j] += score["games"] * score["score"]
            points[j, i] += score["games"] * (1 - score["score"])
            # With more sides, one against several is not the same match as several against one.
            if len(score["seats"]) == 2 or names[j] == RANDOM:
                break
    ratings = sorted(zip(names, fit_ratings(points).tolist(), strict=True), key=lambda it: -it[1])
    return {"ratings": dict(ratings), "matches": matches}


def fit_ratings(points: NDArray[Any]) -> NDArray[Any]:
    """The most likely Elo ratings [N] (Bradley and Terry 1952), with a mean of 0.

    `points` [N, N] has those of each row against each column. Every pair gets one more draw, so
    that a clean sweep has a finite rating.
    """
    points = points + 0.5 * (1 - np.eye(len(points)))
    games, strength = points + points.T, np.zeros(len(points))
    for _ in range(_NEWTON_STEPS):
        chance = 1 / (1 + np.exp(strength[None] - strength[:, None]))
        spread = games * chance * (1 - chance)
        curvature = np.diag(spread.sum(1)) - spread
        step = np.linalg.lstsq(curvature, (points - games * chance).sum(1))[0]
        strength += step / max(1.0, np.abs(step).max())
    return _ELO * (strength - strength.mean())


def as_table(tournament: dict[str, Any]) -> str:
    """Each cell has the shares of its row's wins, draws and losses against its column."""
    ratings, cells = tournament["ratings"], {}
    for match in tournament["matches"]:
        shares = [f"{100 * match[name]:.0f}" for name in RATES]
        cells[match["run"], match["against"]] = "/".join(shares)
        if match["sides"] == 2:
            cells[match["against"], match["run"]] = "/".join(reversed(shares))
    rows = [["", "Run", "Rating", *(f"vs {place}" for place in range(1, len(ratings) + 1))]]
    for place, (name, rating) in enumerate(ratings.items(), 1):
        rows.append(
            [f"{place}", name, f"{round(rating)}", *(cells.get((name, it), "") for it in ratings)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    games = min(match["games"] for match in tournament["matches"])
    return "\n".join([*lines, f"Percent won/drawn/lost, in {games} games for each pair."])
