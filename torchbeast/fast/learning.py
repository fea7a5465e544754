"""Learning on the CPU. A static agent's stock loss and its gradient need no autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbeast import _core
from torchbeast.agents.agent import LOSSES, Agent, overrides
from torchbeast.agents.data import Output, Rollout, Step
from torchbeast.fast import guards, losses, replay
from torchbeast.fast.kernels import (
    MOST_DENSE_WEIGHTS,
    Floats,
    is_sparse_enough,
    with_known_gradients,
)
from torchbeast.fast.muon import speed_up
from torchbeast.fast.recording import NotRecordable, Recording, Weight
from torchbeast.learning.update import Updater
from torchbeast.settings.config import Config

# From the gradients of the policy's outputs and the value to that of each weight.
_Backward = Callable[[Floats, Floats], Sequence[Floats]]

_RECORDED_ROWS = 3


class KernelUpdater(Updater):
    """Replays a static agent's stock loss. For any other, a kernel takes the output of Python."""

    def __init__(
        self, *arguments: Any, step: Step, kernels: Sequence[str], no_replay: str | None
    ) -> None:
        """`step` [1, 1, ...] is like those to come. `kernels` are in the agent's layers already."""
        super().__init__(*arguments)
        self._like, self._no_replay = step, no_replay
        self._replay = replay.Replay(self.agent, step, _RECORDED_ROWS, _ReplayedLoss)
        has_own_loss = overrides(self.agent, "loss")
        # Logits may be a view of a parameter, which sharding could not free once NumPy saw it.
        self._fuses = not (self._config.shard or has_own_loss) and losses.passes_check(self._config)
        config = self._config
        speed_up(self.optimizers[""].optimizer)
        rows = config.batch_size * config.unroll_length // config.minibatches
        replayed = self._current() if self._fuses else None
        if replayed and guards.suits_one_thread(rows * replayed.num_products):
            self.path = "replayed on kernels" + " while its images are sparse" * replayed.has_conv
        else:
            reason = no_replay or ("it has its own loss" if has_own_loss else self._replay.refusal)
            reason = "torch's threads are faster on its minibatches" if replayed else reason
            self.path = replay.describe([*kernels, *["the loss"] * self._fuses], reason)

    def loss(self, rollout: Rollout) -> losses.Loss:
        agent = self.agent
        if not self._fuses or overrides(agent, "loss"):
            return agent.loss(rollout)
        # `reward` may read what `forward` has left on an agent that is not static.
        replayed = self._replayed_for(rollout)
        output = None if replayed else super().output(rollout)
        config, reward = agent.config, agent.reward(rollout)
        if replayed and losses.takes(rollout, config, reward) and replayed.has_actions(rollout):
            return replayed.loss(rollout, config, reward)
        return losses.stock_loss(output or super().output(rollout), rollout, config, reward)

    def output(self, rollout: Rollout) -> Output:
        if not (replayed := self._replayed_for(rollout)):
            return super().output(rollout)
        return replayed.output(rollout.steps.observation)

    def _current(self) -> "_ReplayedLoss | None":
        return None if self._no_replay else self._replay.current()

    def _replayed_for(self, rollout: Rollout) -> "_ReplayedLoss | None":
        """None too if a user's loop has changed the kind of its steps, or added a mask to them."""
        if not (self._fuses and (replayed := self._current())):
            return None
        steps, like = rollout.steps, self._like.observation
        is_like = (
            guards.is_plain(steps.observation, dtype=like.dtype)
            and steps.observation.shape == (*steps.first.shape, *like.shape[2:])
            and not steps.observation.requires_grad
            and steps.info.keys() == self._like.info.keys()
        )
        return replayed if is_like and replayed.gains_on(steps.observation) else None


class _ReplayedLoss:
    def __init__(self, recording: Recording) -> None:
        self._input, self._width = recording.input, recording.policy.width
        self._gaussians, self._make_policy = recording.gaussians, recording.make_policy
        lineages = [*recording.policy.lineage(), *recording.value.lineage()]
        if any(layer.core for layer in lineages):
            raise NotRecordable("it has a state")
        self._conv, dense = replay.split_off_conv(lineages)
        layers = [self._conv, *dense] if self._conv else dense
        self._weights: list[Weight] = [it for layer in layers for it in layer.dense.parameters]
        self._first = first = dense[0]
        self.has_conv = self._conv is not None
        self.num_products = sum(layer.width * layer.source.width for layer in dense)
        if any(it.width * it.source.width > MOST_DENSE_WEIGHTS for it in dense[self.has_conv :]):
            raise NotRecordable("a layer of it is too large to gain")
        self._layers = replay.for_kernel(dense)
        if self._conv:
            # Its kernel also takes the first product, so that the maps never leave the cache.
            sizes = first.width, self._conv.width
            is_shared = all(layer.source is not self._conv for layer in dense[1:])
            if not (is_shared and first.dense.bias) or any(n % _core.DENSE_WIDTH for n in sizes):
                raise NotRecordable("no kernel takes the layer after its convolution")
            self._layers = replay.for_kernel(dense, without_first_product=True)

    def gains_on(self, observation: Tensor) -> bool:
        """Whether a replay is likely to be faster than torch, for `observation` [T, B, ...]."""
        rows = observation.shape[0] * observation.shape[1]
        if not (rows and guards.suits_one_thread(rows * self.num_products)):
            return False
        return not self._conv or is_sparse_enough(observation.numpy()[0])

    def has_actions(self, rollout: Rollout) -> bool:
        """Whether those of `rollout` are of its policy's kind."""
        if self._gaussians is None:
            return losses.has_choices(rollout)
        shape = *rollout.valid.shape, *self._gaussians._leaves[0].shape
        return guards.is_on_cpu(action := rollout.action) and action.shape == shape

    def output(self, observation: Tensor) -> Output:
        """With no gradient."""
        results, value, _ = self._forward(observation, keeps=False)
        return Output(self._make_policy(torch.from_numpy(results)), torch.from_numpy(value))

    def _forward(self, observation: Tensor, keeps: bool) -> tuple[Floats, Floats, _Backward]:
        """The policy's outputs [T, B, A], the value [T, B], and, if it `keeps`, their way back."""
        shape, (size, divisor, reader) = observation.shape[:2], self._input
        rows: NDArray[Any] = (observation if reader is None else reader(observation)).numpy()
        rows = np.ascontiguousarray(rows).reshape(-1, size)
        if self._conv:
            weight, bias = (it.numpy(force=True) for it in self._first.dense[:2])
            torso = _core.ConvDense(replay.conv_kernel(self._conv), weight, bias)
            x = torso.apply(rows)
        else:
            x = rows.astype(np.float32, copy=False)
            x = x if divisor == 1 else x / np.float32(divisor)
        network = _core.DenseNetwork(x.shape[-1], self._layers())
        (logits, value), kept = network.apply(x, keeps)

        def backward(*of_results: Floats) -> Sequence[Floats]:
            of_x, found = network.gradients(x, kept, of_results, self.has_conv)
            return [*torso.gradients(rows, of_x), *found] if self._conv else found

        return logits.reshape(*shape, -1), value.reshape(shape), backward

    def loss(self, rollout: Rollout, config: Config, reward: Tensor) -> losses.Loss:
        """The stock loss, with its gradient worked out here. `reward` is [T, B]."""
        results, value, backward = self._forward(rollout.steps.observation, keeps=True)
        totals: dict[Any, Floats] = {}
        if (head := self._gaussians) is None:
            terms, *of_results = losses.of_logits(results, value, rollout, config, reward)
        else:
            found = losses.of_means(head, results, value, rollout, config, reward)
            terms, *of_results, totals[head.log_std] = found
        for (whole, positions), gradient in zip(self._weights, backward(*of_results), strict=True):
            if positions is not None:
                part, gradient = gradient, np.zeros(whole.shape, np.float32)
                gradient.reshape(-1)[positions] = part.reshape(positions.shape)
            totals[whole] = totals[whole] + gradient if whole in totals else gradient
        return with_known_gradients(sum(terms.values()), [*totals], [*totals.values()]), terms

    def passes_check(self, agent: Agent, step: Step) -> bool:
        config = agent.config

        def trial(is_replayed: bool, random: np.random.Generator) -> list[Tensor]:
            steps = replay.random_step(random, step, _RECORDED_ROWS + 1, self._input, self.has_conv)
            rollout = losses.random_rollout(random, steps, self._width)
            if self._gaussians is not None:
                rollout = _with_own_actions(agent, rollout)
            if is_replayed:
                loss, _ = self.loss(rollout, config, rollout.log_prob)
            else:
                output, _ = agent(steps, agent.initial_state(steps.first.shape[1]))
                loss, _ = LOSSES[config.loss](output, rollout, config, rollout.log_prob)
            return guards.with_gradients(loss, agent.parameters())

        return guards.agrees(*(functools.partial(trial, it) for it in (True, False)))


@torch.no_grad()
def _with_own_actions(agent: Agent, rollout: Rollout) -> Rollout:
    """Any others might be so unlikely that no gradient of the policy would be checked."""
    policy = agent(rollout.steps, rollout.state)[0].policy
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        action = policy.sample()
    log_prob, anchor = policy.log_prob(action)[:-1], rollout.anchor
    assert anchor
    return rollout._replace(
        action=action[:-1],
        log_prob=log_prob + rollout.log_prob / 4,
        anchor=anchor._replace(log_prob=log_prob + anchor.log_prob / 4),
    )
