"""Batches of envs on tensors, with the habits of the simulators that people use."""

import dataclasses

import gymnasium
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from support.envs import Counter


class Counters(gymnasium.vector.VectorEnv):
    """`envs.Counter` with lengths that vary. It returns the same tensors at every call."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs, device, env_index=0, mode="NextStep", final_key="final_obs"):
        self.num_envs, self.mode, self.final_key = num_envs, AutoresetMode(mode), final_key
        self.metadata = {"autoreset_mode": self.mode}
        self.seen = torch.zeros(num_envs, 4, device=device)
        self.seen[:, 0], self.seen[:, 1] = env_index + torch.arange(num_envs), -1
        self.ended, self.reward = self.seen[:, 0] < 0, self.seen[:, 0].clone()
        self.bonus = 0

    def restart(self, mask):
        self.seen[:, 1] += mask
        self.seen[:, 2:] *= ~mask[:, None]

    def reset(self, *, seed=None, options=None):
        options = options or {}
        self.restart(options.get("reset_mask", torch.ones_like(self.ended)))
        self.ended, self.bonus = torch.zeros_like(self.ended), options.get("bonus", 0)
        return self.seen, {"t": self.seen[:, 2]}

    def step(self, action):
        self.seen[:, 2] += 1
        self.seen[:, 3] = action
        if self.mode is AutoresetMode.NEXT_STEP:
            self.restart(self.ended)
        env, episode, t, _ = self.seen.long().T
        self.ended, info = t == 1 + (3 * episode + env) % 7, {"t": self.seen[:, 2]}
        ends = self.ended & (episode % 2 == 0), self.ended & (episode % 2 == 1)
        if self.mode is AutoresetMode.SAME_STEP and self.ended.any():
            if self.final_key:
                info |= {self.final_key: self.seen.clone(), "final_info": {"t": t}}
            self.restart(self.ended)
        return self.seen, self.reward.fill_(1 + self.bonus), *ends, info


@dataclasses.dataclass
class Box:
    shape: tuple
    low: float = -1e6
    high: float = 1e6
    dtype: str = "float32"


@dataclasses.dataclass
class Dict:
    spaces: dict


class CashOut:
    """Staying pays 1 for ever, which is worth 10. Leaving pays 4. A time limit comes at step two.

    Like mjlab's envs, it has spaces of its own kind, and gives no final observation.
    """

    is_vector_env = True
    single_observation_space = Dict({"policy": Box((1,))})
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs=32):
        self.num_envs, self.age = num_envs, torch.zeros(num_envs)

    def reset(self, *, seed=None):
        return {"policy": torch.ones(self.num_envs, 1)}, {}

    def step(self, action):
        self.age += 1
        left, is_late = action == 1, self.age == 2
        self.age[left | is_late] = 0
        return self.reset()[0], 1 + 3 * action, left, is_late, {"stayed": ~left}


class Vmas:
    """One of VMAS's scenarios, with one policy that moves all of its agents."""

    def __init__(self, num_envs, device, seed):
        import vmas

        options = {"max_steps": 10, "terminated_truncated": True, "n_agents": 2, "seed": seed}
        self.env = vmas.make_env("balance", num_envs, device, **options)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = self.env.observation_space
        self.single_action_space = self.env.action_space

    def reset(self, *, seed=None, options=None):
        if not options:
            return self.env.reset(seed), {}
        for index in options["reset_mask"].nonzero()[:, 0].tolist():
            seen = self.env.reset_at(index)
        return seen, {}

    def step(self, action):
        seen, rewards, terminated, truncated, _ = self.env.step(list(action))
        return seen, sum(rewards), terminated, truncated, {}
