"""Your own loop: each update mixes a fresh rollout with an old one, which V-trace corrects."""

import collections

import torch

import torchbeast

if __name__ == "__main__":
    config = torchbeast.Config(total_steps=100_000, batch_size=16, num_actors=64)
    memory = collections.deque(maxlen=50)
    with torchbeast.Learner("CartPole-v1", config=config) as learner:
        for fresh in learner.rollouts():
            memory.append(fresh)
            old = memory[torch.randint(len(memory), ())]
            learner.update(torchbeast.Rollout.cat([fresh, old]))
            learner.log(replay_age=(fresh.policy_version - old.policy_version).float().mean())
