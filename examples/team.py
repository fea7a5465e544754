"""A team of three learns to cover three landmarks, with one policy and a central critic.

Each player sees only its own view. The value also sees the env's `state()`. It needs
`pip install mpe2`. Give it a number of steps, or it takes a million.
"""

import sys

from mpe2 import simple_spread_v4

import torchbeast


def make_env():
    return simple_spread_v4.parallel_env(continuous_actions=True)


if __name__ == "__main__":
    steps = sys.argv[1] if sys.argv[1:] else 1_000_000
    result = torchbeast.train(make_env, critic_keys="state", total_steps=steps)

    # The trained policy needs neither the state nor the critic.
    policy, env, total = torchbeast.load(result.run_dir, greedy=True), make_env(), 0.0
    observations, _ = env.reset(seed=0)
    while env.agents:
        actions = {player: policy(observations[player], player=player) for player in env.agents}
        observations, rewards, *_ = env.step(actions)
        total += sum(rewards.values()) / len(rewards)
    print(f"In one more game, a player earned {total:.1f}.")
