"""An env with the old Gym API, as dicts of tensors [1, 1, ...]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Environment:
    def __init__(self, gym_env: Any) -> None:
        self.gym_env = gym_env
        self.episode_return: Any = None
        self.episode_step: Any = None

    def initial(self) -> dict[str, Tensor]:
        self._start_counting()
        done, action = torch.ones(1, 1, dtype=torch.uint8), torch.zeros(1, 1, dtype=torch.int64)
        return self._row(self.gym_env.reset(), torch.zeros(1, 1), done, action)

    def step(self, action: Tensor) -> dict[str, Tensor]:
        """At an end, the frame opens the next episode and the rest closes the last."""
        frame, reward, done, _ = self.gym_env.step(action.item())
        self.episode_step += 1
        self.episode_return += reward
        frame = self.gym_env.reset() if done else frame
        row = self._row(
            frame, torch.tensor(reward).view(1, 1), torch.tensor([[bool(done)]]), action
        )
        if done:
            self._start_counting()
        return row

    def close(self) -> None:
        self.gym_env.close()

    def _start_counting(self) -> None:
        self.episode_return = torch.zeros(1, 1)
        self.episode_step = torch.zeros(1, 1, dtype=torch.int32)

    def _row(self, frame: Any, reward: Tensor, done: Tensor, action: Tensor) -> dict[str, Tensor]:
        return {
            "frame": torch.from_numpy(np.asarray(frame))[None, None],
            "reward": reward,
            "done": done,
            "episode_return": self.episode_return,
            "episode_step": self.episode_step,
            "last_action": action,
        }
