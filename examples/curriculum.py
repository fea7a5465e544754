"""A curriculum: start near the end of a corridor, and move the start back as the agent succeeds.

With --plain it always starts at the far end, and never finds the way.
"""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces

import torchbeast

LENGTH = 20


class Corridor(gymnasium.Env):
    """Each room has three doors. One leads on and the others end the episode. The exit pays 1."""

    observation_space = spaces.Discrete(LENGTH + 1)
    action_space = spaces.Discrete(3)
    doors = np.random.default_rng(0).integers(3, size=LENGTH + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.distance = (options or {}).get("distance", LENGTH)
        return self.distance, {}

    def step(self, action):
        is_right = action == self.doors[self.distance]
        self.distance -= int(is_right)
        is_out = self.distance == 0
        info = {"solved_from": self.start} if is_out else {}
        return self.distance, float(is_out), is_out or not is_right, False, info


if __name__ == "__main__":
    config = torchbeast.Config(
        env_options={} if "--plain" in sys.argv else {"distance": 1},
        info_keys=["solved_from"],
        total_steps=200_000,
        unroll_length=16,
        # A table. Hidden layers would carry their certainty into new rooms, and never try a door.
        agent_kwargs={"hidden_sizes": []},
        learning_rate=0.1,
        eval_interval=100_000,  # Its envs get no options, so they start at the far end.
        eval_greedy=True,
    )
    with torchbeast.Learner(Corridor, config=config) as learner:
        for rollout in learner.rollouts():
            learner.update(rollout)
            # A resumed run gets its options back, so they are the curriculum's whole state.
            distance = learner.env_options.get("distance", LENGTH)
            info = rollout.steps.info
            counts = [(info["solved_from"][1:] == distance).sum(), rollout.terminated.sum()]
            solved, ended = torchbeast.collective.world().all_reduce(counts)
            if solved > 0.5 * ended and distance < LENGTH:
                learner.env_options = {"distance": distance + 1}
            learner.log(distance=distance)
    print(f"From the far end: {learner.metrics['eval/mean_return']}")
