"""Scores a run on an env with players. Each judge returns a score, and words for what else it saw.

Run it as `python -m benchmarks.game_judges TASK RUN`.
"""

import functools
import itertools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchbeast
from benchmarks import game_envs
from benchmarks.game_envs import KUHN_TURNS, kuhn_observation, kuhn_payoff

Verdict = tuple[float, str]
Board = tuple[int, ...]  # For each square: 0, or the number of the player who has it, from 1.

_RANDOM_GAMES = 1000
_LINES = ("012", "345", "678", "036", "147", "258", "048", "246")


def evaluate(run: Path, *flags: Any) -> Any:
    command = [
        sys.executable,
        "-m",
        "torchbeast",
        "eval",
        run,
        "--json",
        "--episodes",
        1000,
        *flags,
    ]
    return json.loads(subprocess.check_output(list(map(str, command)), timeout=3600))


def tictactoe(run: Path) -> Verdict:
    """The share of games that it does not lose to random play; none may be lost to minimax."""
    result = evaluate(run, "--against", "random", "--greedy")
    policy = torchbeast.load(run, greedy=True)

    def move(board: Board) -> int:
        own, squares = _mover(board), np.reshape(board, (3, 3))
        planes = np.stack([squares == own, squares == 3 - own], -1)
        policy.reset()
        seen = {"observation": planes, "action_mask": squares.ravel() == 0}
        return int(policy(seen, player=f"player_{own}"))

    ends = [end for seat in (1, 2) for end in ends_against_minimax(move, seat)]
    lost = sum(end < 0 for end in ends)
    words = f"won {result['win_rate']:.1%}, lost {lost} of {len(ends)} to minimax"
    return (1 - result["loss_rate"]) * (not lost), words


def ends_against_minimax(
    move: Callable[[Board], int], seat: int, board: Board = (0,) * 9
) -> list[int]:
    """The result for `seat` of every game in which the other player makes only best moves."""
    if not (following := _following(board)):
        return [_value(board) * (1 if seat == _mover(board) else -1)]
    if _mover(board) == seat:
        return ends_against_minimax(move, seat, following[move(board)])
    best = (after for after in following.values() if -_value(after) == _value(board))
    return [end for after in best for end in ends_against_minimax(move, seat, after)]


def _mover(board: Board) -> int:
    return 1 + (9 - board.count(0)) % 2


def _is_won(board: Board) -> bool:
    return any({board[int(at)] for at in line} in ({1}, {2}) for line in _LINES)


def _following(board: Board) -> dict[int, Board]:
    free = [at for at in range(9) if not board[at] and not _is_won(board)]
    return {at: (*board[:at], _mover(board), *board[at + 1 :]) for at in free}


@functools.cache
def _value(board: Board) -> int:
    """For the player to move."""
    return max((-_value(it) for it in _following(board).values()), default=-_is_won(board))


def connect_four(run: Path) -> Verdict:
    """The share of wins against random play, with greedy actions."""
    snapshots = sorted((run / "snapshots").iterdir(), key=lambda it: int(it.stem[len("step-") :]))
    wins = [evaluate(snapshots[-1], "--against", early)["win_rate"] for early in snapshots[1:4]]
    words = f"{min(wins):.0%} against early snapshots"
    greedy, sampled = (evaluate(run, "--against", "random", *it) for it in (["--greedy"], []))
    return greedy["win_rate"], f"sampled {sampled['win_rate']:.1%}, {words}"


def spread(run: Path) -> Verdict:
    """The mean return of a player, with sampled actions."""
    return evaluate(run)["mean_return"], f"greedy {evaluate(run, '--greedy')['mean_return']:.1f}"


def speaker_listener(run: Path) -> Verdict:
    """The same, beside that of random play."""
    env, total = game_envs.speaker_listener(), 0.0
    for seed in range(_RANDOM_GAMES):
        env.reset(seed=seed)
        while env.agents:
            rewards = env.step({it: env.action_space(it).sample() for it in env.agents})[1]
            total += np.mean(list(rewards.values()))
    return evaluate(run)["mean_return"], f"random play {total / _RANDOM_GAMES:.0f}"


def kuhn(run: Path) -> Verdict:
    """Minus the exploitability."""
    agent = torchbeast.load(run).agent

    def chance_of_bet(card: int, moves: str) -> float:
        zero, seen = torch.zeros(1, 1), torch.from_numpy(kuhn_observation(card, moves))[None, None]
        player = torch.tensor([[len(moves) % 2]])
        step = torchbeast.Step(seen, zero.long(), zero, zero == 0, {}, player)
        return float(agent(step, ())[0].policy.probs[0, 0, 1])

    return -exploitability(functools.cache(chance_of_bet)), ""


def exploitability(chance_of_bet: Callable[[int, str], float]) -> float:
    """What a best response wins, as the mean over both seats. It tries all 64 pure strategies."""

    def payoff(seat: int, bets: dict[tuple[int, str], int], cards: Any, moves: str) -> float:
        if moves not in KUHN_TURNS:
            return kuhn_payoff(cards, moves) * (1 - 2 * seat)
        turn = cards[len(moves) % 2], moves
        chance = bets[turn] if len(moves) % 2 == seat else chance_of_bet(*turn)
        passing, betting = (payoff(seat, bets, cards, moves + it) for it in "pb")
        return (1 - chance) * passing + chance * betting

    def best(seat: int) -> float:
        turns = [(card, it) for card in range(3) for it in KUHN_TURNS if len(it) % 2 == seat]
        plans = (dict(zip(turns, it, strict=True)) for it in itertools.product((0, 1), repeat=6))
        deals = list(itertools.permutations(range(3), 2))
        return max(sum(payoff(seat, bets, cards, "") for cards in deals) for bets in plans) / 6

    return (best(0) + best(1)) / 2


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
