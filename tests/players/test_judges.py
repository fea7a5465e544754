"""The judges and envs behind the scores in docs/learning.md."""

import pytest
from pettingzoo.test import api_test
from support.games import InTurn

from benchmarks import game_envs, game_judges


def test_the_exploitability_of_known_kuhn_strategies():
    # Kuhn's equilibrium in which the first player never opens with a bet.
    bets = {(1, "pb"): 1 / 3, (2, "pb"): 1, (0, "p"): 1 / 3, (2, "p"): 1, (1, "b"): 1 / 3}
    bets[2, "b"] = 1
    assert game_judges.exploitability(lambda *turn: bets.get(turn, 0)) == pytest.approx(0)
    assert game_judges.exploitability(lambda *_: 0.5) == pytest.approx(11 / 24)


def test_minimax_beats_a_poor_player_and_draws_with_a_perfect_one():
    def perfect(board):
        following = game_judges._following(board)
        return min(following, key=lambda square: game_judges._value(following[square]))

    for seat in (1, 2):
        assert set(game_judges.ends_against_minimax(perfect, seat)) == {0}
        assert -1 in game_judges.ends_against_minimax(lambda board: board.index(0), seat)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env", [game_envs.kuhn, InTurn])
def test_our_turn_based_envs_keep_to_pettingzoos_rules(env):
    api_test(env(), num_cycles=50)
