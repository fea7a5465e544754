"""An agent that does no work."""

from typing import Any

import torch
from torch import Tensor, nn

from torchbeast import Agent, Config, Step


class Constant(Agent):
    """Always takes action 0. It cannot learn."""

    def __init__(self, observation_space: Any, action_space: Any, config: Config) -> None:
        super().__init__(observation_space, action_space, config)
        self.for_the_optimizer = nn.Parameter(torch.zeros(1))

    def act(self, step: Step, state: Any) -> tuple[tuple[Tensor, Tensor, Any], Any]:
        return (torch.zeros_like(step.last_action), torch.zeros_like(step.reward), ()), state
