"""IMPALA's inference and update in plain eager PyTorch, for the ceiling.

It shares no code with torchbeast, so a slow spot there cannot lower the ceiling.
"""

import torch
from torch import Tensor, nn


class PlainNetwork(nn.Module):
    def __init__(self, name: str, shape: tuple[int, ...], num_actions: int) -> None:
        super().__init__()
        self._name = name
        layers: list[nn.Module]
        if name == "mlp":
            width = 64
            layers = [nn.Linear(shape[0], 64), nn.Tanh(), nn.Linear(64, width), nn.Tanh()]
        elif name == "conv":
            width = 128
            layers = [nn.Conv2d(shape[2], 16, 3), nn.ReLU(), nn.Flatten()]
            layers += [nn.Linear(16 * (shape[0] - 2) * (shape[1] - 2), width), nn.ReLU()]
        else:
            width = 512
            layers = [nn.Conv2d(shape[0], 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
            layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()]
            layers += [nn.Linear(3136, width), nn.ReLU()]
        self.torso = nn.Sequential(*layers)
        self.policy = nn.Linear(width, num_actions)
        self.value = nn.Linear(width, 1)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Maps [N, ...] to log-probabilities [N, A] and values [N]."""
        if self._name == "conv":
            observation = observation.permute(0, 3, 1, 2).float()
        elif self._name == "nature":
            observation = observation / 255
        hidden = self.torso(observation)
        return self.policy(hidden).log_softmax(-1), self.value(hidden).squeeze(-1)


class NormedRelu(nn.Module):
    """What follows each dense layer of the `normed` network."""

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.layer_norm(rows, rows.shape[-1:]).relu()


@torch.inference_mode()
def infer(network: PlainNetwork, observation: Tensor) -> tuple[Tensor, Tensor]:
    """Maps [N, ...] to actions and their log-probabilities, each [N, 1]."""
    log_probs, _ = network(observation)
    action = torch.multinomial(log_probs.exp(), 1)
    return action, log_probs.gather(-1, action)


def update(
    network: PlainNetwork,
    optimizer: torch.optim.Optimizer,
    observation: Tensor,
    action: Tensor,
    acting_log_prob: Tensor,
    reward: Tensor,
    discount: Tensor,
) -> None:
    """`observation` is [T + 1, B, ...] and the other tensors are [T, B]."""
    log_probs, value = (
        x.unflatten(0, observation.shape[:2]) for x in network(observation.flatten(0, 1))
    )
    log_probs = log_probs[:-1]
    log_prob = log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1)
    with torch.no_grad():
        rho = (log_prob - acting_log_prob).exp().clamp(max=1)
        delta = rho * (reward + discount * value[1:] - value[:-1])
        decay = discount * rho
        corrections = [torch.zeros_like(value[0])]
        for t in reversed(range(len(reward))):
            corrections.append(delta[t] + decay[t] * corrections[-1])
        target = value + torch.stack(corrections[::-1])
        advantage = rho * (reward + discount * target[1:] - value[:-1])
    loss = (
        -(log_prob * advantage).sum()
        + 0.25 * (target[:-1] - value[:-1]).square().sum()
        + 0.01 * (log_probs.exp() * log_probs).sum()
    )
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 40)
    optimizer.step()
