"""--agent sac. It uses public names only, so a copy of this file is an agent of your own."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import optree
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

import torchbeast


class SAC(torchbeast.Agent):
    """Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905).

    Args:
        hidden_sizes: the widths of the actor's layers, and of each critic's.
        sample_size: the steps in one sample of the replay.
        actor_every: the actor and the temperature take a step after this many of the critics.
        target_rate: how far the target critics move towards the critics at each of their steps.
        replay_steps, replay_gigabytes, samples_per_insert, min_steps, n_step: as in `Replay`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: torchbeast.Config,
        hidden_sizes: Sequence[int] = (256, 256),
        sample_size: int = 256,
        actor_every: int = 2,
        target_rate: float = 0.01,
        replay_steps: int | None = None,
        replay_gigabytes: float | None = None,
        samples_per_insert: float = 128,
        min_steps: int = 1000,
        n_step: int = 1,  # Longer sums are of older policies' actions. With 3, HalfCheetah stalls.
    ) -> None:
        super().__init__(observation_space, action_space, config)
        if config.core != "none" or not _is_continuous(action_space):
            raise torchbeast.UsageError(
                f"SAC takes Box actions and no --core, not {action_space} and --core "
                f"{config.core}. Use the stock agent, or --agent r2d2."
            )
        if min(*hidden_sizes or [0], sample_size, actor_every) < 1:
            raise torchbeast.UsageError(
                "SAC's hidden_sizes, sample_size and actor_every start at 1."
            )
        self.sample_size, self.actor_every, self.target_rate = sample_size, actor_every, target_rate
        self.encoder = torchbeast.Encoder(observation_space, ())
        self.torso = _layers(self.encoder.size, hidden_sizes)
        self.policy = torchbeast.PolicyHead(hidden_sizes[-1], action_space, squashed=True)
        self.critics = _Critics(observation_space, len(self.policy.radius), hidden_sizes)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        # --normalize_returns keeps values near 1, so a step's entropy must be worth far less.
        self.log_temperature = nn.Parameter(torch.tensor([math.log(0.01)]))
        self.register_buffer("critic_steps", torch.tensor(0))
        self.replay = torchbeast.Replay(
            replay_steps,
            replay_gigabytes,
            samples_per_insert=samples_per_insert,
            min_steps=min_steps,
            n_step=n_step,
        )

    def forward(self, step: torchbeast.Step, state: Any) -> tuple[torchbeast.Output, Any]:
        """The policy for `step` [T, B, ...]. Its value is zero: only the critics know one."""
        policy = self.policy(self.torso(self.encoder(step.observation)))
        return torchbeast.Output(policy, torch.zeros_like(step.reward)), state

    def make_optimizer(self) -> dict[str, torch.optim.Optimizer]:
        """Adam for the `critic`, and for the `actor` with its temperature."""
        actor = nn.ModuleList([self.encoder, self.torso, self.policy]).parameters()
        parts = {"critic": [*self.critics.parameters()], "actor": [*actor, self.log_temperature]}
        rate, epsilon = self.config.learning_rate, self.config.epsilon
        return {k: torch.optim.Adam(it, rate, eps=epsilon, fused=True) for k, it in parts.items()}

    def update(self, rollout: torchbeast.Rollout, optimize: Any) -> None:
        """Adds the rollout to the replay, and learns from the samples that it earns."""
        self.replay.add(rollout)
        steps = int(self.get_buffer("critic_steps"))
        weights = (weight.detach() for weight in self.critics.parameters())
        pairs = list(zip(self.targets.parameters(), weights, strict=True))
        for sample in self.replay.batches(self.sample_size):
            optimize(functools.partial(self.critic_loss, sample), "critic")
            for target, weight in pairs:
                target.lerp_(weight, self.target_rate)
            if (steps := steps + 1) % self.actor_every == 0:
                optimize(functools.partial(self.actor_loss, sample), "actor")
        self.get_buffer("critic_steps").fill_(steps)

    def critic_loss(self, sample: torchbeast.Sample) -> tuple[Tensor, dict[str, Tensor]]:
        """The squared error of both critics, against the lower of the targets' soft values."""
        with torch.no_grad():
            reward, discount, row = sample.returns(
                self.reward(sample.rollout), self.config.discounting
            )
            value, log_prob = self._draw_and_judge(self.targets, sample.steps_at(row))
            target = reward + discount * (value - self.log_temperature.exp() * log_prob)
        error = self._judge(self.critics, sample.steps, sample.action) - target
        return (sample.weight * error.square()).sum(), {"target_value": target.mean()}

    def actor_loss(self, sample: torchbeast.Sample) -> tuple[Tensor, dict[str, Tensor]]:
        """Raises the soft value, and moves the temperature until the entropy is at its target."""
        value, log_prob = self._draw_and_judge(self.critics, sample.steps)
        temperature, target_entropy = self.log_temperature.detach().exp(), -len(self.policy.radius)
        of_temperature = -self.log_temperature * (log_prob.detach() + target_entropy)
        loss = (sample.weight * (temperature * log_prob - value + of_temperature)).sum()
        return loss, {"entropy": -log_prob.mean(), "temperature": temperature}

    def _draw_and_judge(self, critics: nn.Module, step: torchbeast.Step) -> tuple[Tensor, Tensor]:
        """A new action's lower value, and its log-probability as if each Box were [-1, 1]."""
        action, log_prob = self(step, ())[0].policy.rsample_with_log_prob()
        return self._judge(critics, step, action).amin(0), log_prob + self.policy.radius.log().sum()

    def _judge(self, critics: nn.Module, step: torchbeast.Step, action: Any) -> Tensor:
        values = torch.cat([it[..., None].flatten(2) for it in optree.tree_leaves(action)], -1)
        in_units = (values - self.policy.centre) / self.policy.radius
        return critics(self.standardized(step).observation, in_units)


class _Critics(nn.Module):
    def __init__(self, space: Space[Any], action_size: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.encoder = torchbeast.Encoder(space, ())
        self.heads = nn.ModuleList(
            _layers(self.encoder.size + action_size, sizes).append(nn.Linear(sizes[-1], 1))
            for _ in range(2)
        )

    def forward(self, observation: Any, action: Tensor) -> Tensor:
        """Maps leaves [T, B, ...] and `action` [T, B, N] to both values, [2, T, B]."""
        inputs = torch.cat([self.encoder(observation), action], -1)
        return torch.stack([head(inputs).squeeze(-1) for head in self.heads])


def _layers(input_size: int, sizes: Sequence[int]) -> nn.Sequential:
    layers = nn.Sequential()
    for linear in map(nn.Linear, [input_size, *sizes], sizes):
        layers.extend([linear, nn.LayerNorm(linear.out_features), nn.ReLU()])
    return layers


def _is_continuous(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_continuous, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box)
