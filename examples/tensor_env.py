"""A batch of envs written in torch: each steers a point to a goal, on the learner's device."""

import gymnasium
import torch

import torchbeast


class Reach(gymnasium.vector.VectorEnv):
    """Pays 1 a step at the goal, and less further off. An episode has 50 steps."""

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.single_observation_space = gymnasium.spaces.Box(-4, 4, (4,))
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (2,))
        # An env is reset by the step after its end. Nothing then has to wait for a GPU.
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator = torch.Generator(self.device).manual_seed(seed)
        self.state, self.age = self.draw(), torch.zeros(self.num_envs, device=self.device)
        return self.state, {}

    def step(self, action):
        offset, velocity = self.state.chunk(2, 1)
        velocity = 0.8 * velocity + 0.05 * action
        moved = torch.cat([(offset + velocity).clamp(-4, 4), velocity], 1)
        was_over = self.age == 50
        self.state = torch.where(was_over[:, None], self.draw(), moved)
        self.age = torch.where(was_over, 0, self.age + 1)
        reward = (-2 * self.state[:, :2].norm(dim=1)).exp()
        return self.state, reward, torch.zeros_like(was_over), self.age == 50, {}

    def draw(self):
        offset = 2 * torch.rand(self.num_envs, 2, generator=self.generator, device=self.device) - 1
        return torch.cat([offset, torch.zeros_like(offset)], 1)


if __name__ == "__main__":
    torchbeast.train(Reach, vector_env="tensor", num_actors=256, total_steps=150_000)
