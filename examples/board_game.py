"""Learns tic-tac-toe by self-play, and then plays you in the terminal.

Run it again, and it goes straight to the game. It needs `pip install pettingzoo pygame-ce`.
Give it a number of steps, or it takes a million.
"""

import sys

from pettingzoo.classic.tictactoe.tictactoe import env as tictactoe

import torchbeast


def ask(observation):
    planes = observation["observation"].reshape(9, 2)
    marks = ["X" if own else "O" if other else at for at, (own, other) in enumerate(planes, 1)]
    print("\n{} {} {}\n{} {} {}\n{} {} {}".format(*marks))
    free = [str(mark) for mark in marks if mark not in ("X", "O")]
    while (typed := input("Your move: ").strip()) not in free:
        print(f"Type one of {', '.join(free)}.")
    return int(typed) - 1


def play(policy, you):
    env = tictactoe()
    env.reset()
    policy.reset()
    for player in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        if terminated or truncated:
            if player == you:
                print({1: "You win.", 0: "A draw.", -1: "You lose."}[reward])
            env.step(None)
        else:
            env.step(ask(observation) if player == you else policy(observation, player=player))


if __name__ == "__main__":
    steps = sys.argv[1] if sys.argv[1:] else 1_000_000
    result = torchbeast.train(tictactoe, self_play=True, total_steps=steps, xpid="tictactoe")
    policy = torchbeast.load(result.run_dir, greedy=True)
    for you in policy.players:  # You go first, and then second.
        play(policy, you)
