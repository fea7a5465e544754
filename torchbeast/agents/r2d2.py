"""--agent r2d2. It uses public names only, so a copy of this file is an agent of your own."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

import torchbeast


class R2D2(torchbeast.Agent):
    """Double, dueling, n-step Q-learning from a prioritised replay (Kapturowski et al. 2019).

    With a --core it learns from whole columns, after a burn-in. Without one it is DQN, and learns
    from single steps. Env i of N takes a random action with probability epsilon^(1 + 7i / (N - 1)).

    Args:
        hidden_sizes: the widths of the dense layers.
        core_kwargs: the arguments of the core.
        sample_size: the items in one sample of the replay: by default 256 steps, or 16 columns.
        target_rate: how far the target network moves towards the other at each step.
        epsilon: that of env 0, which explores the most.
        replay_steps, replay_gigabytes, samples_per_insert, min_steps, n_step, priority_exponent:
            as in `Replay`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: torchbeast.Config,
        hidden_sizes: Sequence[int] = (128, 128),
        core_kwargs: Mapping[str, int] | None = None,
        sample_size: int | None = None,
        target_rate: float = 0.05,
        epsilon: float = 0.4,
        replay_steps: int | None = None,
        replay_gigabytes: float | None = None,
        samples_per_insert: float = 32,
        min_steps: int = 1000,
        n_step: int = 3,
        priority_exponent: float = 0.6,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        if not isinstance(action_space, spaces.Discrete):
            raise torchbeast.UsageError(
                f"R2D2 takes one Discrete action, not {action_space}. Use the stock agent, or "
                "--agent sac."
            )
        has_core = config.core != "none"
        if config.critic_keys:
            raise torchbeast.UsageError("R2D2 acts by its critic. Drop --critic_keys.")
        if not hidden_sizes or (core_kwargs and not has_core):
            raise torchbeast.UsageError("R2D2 needs hidden_sizes, and --core for any core_kwargs.")
        self.sample_size = sample_size or (16 if has_core else 256)
        self.target_rate, self.epsilon = target_rate, epsilon
        options = {"size": hidden_sizes[-1], **(core_kwargs or {})}
        core = torchbeast.make_core(config.core, hidden_sizes[-1], **options)
        self.network = _QNetwork(observation_space, int(action_space.n), hidden_sizes, core)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.replay = torchbeast.Replay(
            replay_steps,
            replay_gigabytes,
            samples_per_insert=samples_per_insert,
            min_steps=min_steps,
            n_step=n_step,
            columns=has_core,
            burn_in=has_core,
            priority_exponent=priority_exponent,
        )

    def initial_state(self, batch_size: int) -> Any:
        """That of the core, or () without one."""
        return () if self.network.core is None else self.network.core.initial_state(batch_size)

    def forward(self, step: torchbeast.Step, state: Any) -> tuple[torchbeast.Output, Any]:
        """The epsilon-greedy policy for `step` [T, B, ...], and the best action's value."""
        values, state = self.network(step, state)
        assert step.env_id is not None
        epsilon = self.epsilon ** (1 + 7 * step.env_id / max(1, self.config.num_actors - 1))
        is_allowed, (value, best) = values > -math.inf, values.max(-1)
        at_random = is_allowed / is_allowed.sum(-1, keepdim=True)
        is_best = functional.one_hot(best, values.shape[-1]).to(at_random)
        # Not quite 1, so that the best action is still the most likely.
        probs = is_best.lerp(at_random, epsilon.clamp(max=0.999)[..., None])
        return torchbeast.Output(torchbeast.Categorical(probs.log()), value), state

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Adam, for all but the target network."""
        rate, epsilon = self.config.learning_rate, self.config.epsilon
        return torch.optim.Adam(self.network.parameters(), rate, eps=epsilon, fused=True)

    def update(self, rollout: torchbeast.Rollout, optimize: Any) -> None:
        """Adds the rollout to the replay, and learns from the samples that it earns."""
        self.replay.add(rollout)
        weights = (weight.detach() for weight in self.network.parameters())
        pairs = list(zip(self.target.parameters(), weights, strict=True))
        for sample in self.replay.batches(self.sample_size):
            optimize(functools.partial(self.q_loss, sample))
            for target, weight in pairs:
                target.lerp_(weight, self.target_rate)

    def q_loss(self, sample: torchbeast.Sample) -> tuple[Tensor, dict[str, Tensor]]:
        """The network chooses the next action, and the target network values it."""
        reward, discount, row = sample.returns(self.reward(sample.rollout), self.config.discounting)
        if self.network.core is None:
            values, later = self._values(self.network, sample.steps), sample.steps_at(row)
            with torch.no_grad():
                choosing, valuing = (self._values(it, later) for it in (self.network, self.target))
        else:
            ours, theirs = (self._after_burn_in(it, sample) for it in (self.network, self.target))
            rows = row[..., None].expand(-1, -1, ours.shape[-1])
            values, choosing, valuing = (
                ours[: len(row)],
                ours.gather(0, rows),
                theirs.gather(0, rows),
            )
        target = reward + discount * _chosen(valuing, choosing.argmax(-1))
        error = (_chosen(values, sample.action) - target.detach()).where(sample.weight > 0, 0.0)
        self.replay.prioritize(sample, error)
        return (sample.weight * error.square()).sum(), {"target_value": target.mean()}

    def _values(self, network: nn.Module, step: torchbeast.Step) -> Tensor:
        return network(self.standardized(step), ())[0]

    def _after_burn_in(self, network: nn.Module, sample: torchbeast.Sample) -> Tensor:
        def run(step: torchbeast.Step, state: Any) -> Any:
            return network(self.standardized(step), state)

        return run(sample.rollout.steps, sample.burn_in(run))[0]


class _QNetwork(nn.Module):
    def __init__(
        self, space: Space[Any], num_actions: int, sizes: Sequence[int], core: Any
    ) -> None:
        super().__init__()
        self.encoder, self.layers = torchbeast.Encoder(space, ()), nn.Sequential()
        for linear in map(nn.Linear, [self.encoder.size, *sizes], sizes):
            self.layers.extend([linear, nn.LayerNorm(linear.out_features), nn.ReLU()])
        self.core = core
        self.head = nn.Linear(sizes[-1] if self.core is None else self.core.size, 1 + num_actions)

    def forward(self, step: torchbeast.Step, state: Any) -> tuple[Tensor, Any]:
        """Each action's value, [T, B, A], or minus infinity where a mask rules it out."""
        hidden = self.layers(self.encoder(step.observation))
        if self.core is not None:
            hidden, state = self.core(hidden, step.first, state)
        output = self.head(hidden).float()
        values = output[..., :1] + output[..., 1:] - output[..., 1:].mean(-1, keepdim=True)
        seen = step.observation if isinstance(step.observation, dict) else {}
        if (mask := seen.get("action_mask", step.info.get("action_mask"))) is not None:
            # A final observation's mask may allow nothing.
            is_ruled_out = (mask == 0) & (mask != 0).any(-1, keepdim=True)
            values = values.masked_fill(is_ruled_out, -math.inf)
        return values, state


def _chosen(values: Tensor, action: Tensor) -> Tensor:
    return values.gather(-1, action[..., None]).squeeze(-1)
