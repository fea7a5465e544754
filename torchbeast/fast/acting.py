"""Acting on the CPU. A static agent acts in C++, where it does not share the learner's GIL."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbeast import _core
from torchbeast.acting.inference import Inference, non_finite_policy
from torchbeast.agents.agent import Agent, overrides
from torchbeast.agents.data import Nest, Step
from torchbeast.agents.distributions import Categorical
from torchbeast.agents.normalization import LIMIT
from torchbeast.fast import guards, replay
from torchbeast.fast.losses import logits_of
from torchbeast.fast.recording import NotRecordable, Recording

# Up to here, even an image with no zeros takes less time than torch's calls would.
_MOST_IMAGE_VALUES = 2**10


class KernelInference(Inference):
    """Replays a static agent. For any other, or once a user has changed it, it calls Python."""

    def __init__(
        self,
        *arguments: Any,
        step: Step,
        kernels: Sequence[str],
        no_replay: str | None,
        draws_as_torch: bool,
    ) -> None:
        """`step` [1, 1, ...] is like those to come. `kernels` are in the agent's layers already.

        If it `draws_as_torch`, it gives eager torch's actions, and its actor must not call `serve`.
        """
        super().__init__(*arguments)
        self._step, self._no_replay, self._draws_as_torch = step, no_replay, draws_as_torch
        self._policy = _core.NativePolicy(0 if draws_as_torch else int(torch.randint(2**62, ())))
        self._replayed: _ReplayedPolicy | None = None
        self._replay = replay.Replay(self._copy.agent, step, 1, _ReplayedPolicy)
        self._draws = guards.agrees(_trial_of_draws)
        self.path = "replayed in C++"
        if not self._current():
            self.path = replay.describe(kernels, no_replay or self._replay.refusal)

    @property
    def seconds_served(self) -> float:  # type: ignore[override]
        return self._policy.seconds_in_act

    def follow(self, version: int) -> None:
        self._replayed = self._current()
        if self._replayed:
            self._replayed.load_into(self._policy, version)  # It waits for the end of a batch.
        else:
            self._policy.suspend()

    def serve(self, pool: _core.ActorPool) -> bool:
        if not self._policy.is_current:
            return True
        action, log_prob, _ = self._batch.answers
        rows = self._batch.steps.observation[0].numpy()
        stop = pool.answer_with(self._policy, rows, action.numpy(), log_prob.numpy())
        if stop == _core.Stop.NOT_FINITE:
            raise non_finite_policy()
        return stop == _core.Stop.SUSPENDED

    def act(self, step: Step, state: Nest) -> Nest:
        agent = self._copy.agent
        if overrides(agent, "act") or agent.greedy is True or not self._draws:
            return agent.act(step, state)
        if self._replayed:
            outputs = self._policy.outputs(step.observation.numpy()[0])
            policy = self._replayed.make_policy(torch.from_numpy(outputs[None]))
            extras = self._batch.answers[2]  # A nest with no leaf.
        else:
            (policy, _, extras), state = agent(step, state)
        return (*_draw(policy, not self._draws_as_torch), extras), state

    def _current(self) -> "_ReplayedPolicy | None":
        agent = self._copy.agent
        if self._replay.agent is not agent:
            self._replay = replay.Replay(agent, self._step, 1, _ReplayedPolicy)
        if agent.static is True and (overrides(agent, "act") or agent.greedy):
            self._replay.refusal = "it has an act of its own, or is greedy"
            return None
        return None if self._no_replay else self._replay.current()


def _draw(policy: Any, may_draw_otherwise: bool) -> tuple[Nest, Tensor]:
    """An action and its log-probability. Our Categorical draws just as the kernel does."""
    logits = logits_of(policy) if may_draw_otherwise or type(policy) is Categorical else None
    if logits is None:
        action = policy.sample()
        return action, policy.log_prob(action)
    uniform = torch.rand(logits.shape[:-1], dtype=torch.float32)
    choice, log_prob = _core.draw(logits.numpy(force=True), uniform.numpy())
    return torch.from_numpy(choice), torch.from_numpy(log_prob)


def _trial_of_draws(random: np.random.Generator) -> Sequence[Tensor]:
    with torch.random.fork_rng([]):
        return _draw(Categorical(guards.random_values(random, 9, 4)), False)


class _ReplayedPolicy:
    def __init__(self, recording: Recording) -> None:
        self._input, self._gaussians = recording.input, recording.gaussians
        self._conv, dense = replay.split_off_conv(recording.policy.lineage())
        if self._conv and self._input.width > _MOST_IMAGE_VALUES:
            raise NotRecordable("its images are too large to gain")
        self._layers, self._width = replay.for_kernel(dense), dense[0].source.width
        self._outputs = recording.policy.width
        self._shape, self.make_policy = recording.shape, recording.make_policy

    def load_into(self, policy: _core.NativePolicy, version: int) -> None:
        size, divisor, norm = self._input
        scaling = np.zeros(size), np.full(size, 1 / divisor), math.inf
        if norm is not None:
            mean, scale = (
                np.broadcast_to(it.double().numpy(), self._shape).ravel()
                for it in (norm.mean, norm._safe_var().rsqrt())
            )
            scaling = mean, scale, LIMIT
        gaussians = None
        if (head := self._gaussians) is not None:
            assert head.log_std is not None
            parts = head.centre, head.radius, head.log_std + head.radius.log()
            gaussians = [part.numpy(force=True) for part in parts]
        conv = replay.conv_kernel(self._conv) if self._conv else None
        layers = _core.DenseNetwork(self._width, self._layers())
        policy.load(scaling, conv, layers, gaussians, version)

    def passes_check(self, agent: Agent, step: Step) -> bool:
        def act(random: np.random.Generator) -> tuple[Step, Tensor, Tensor]:
            rows = replay.random_step(random, step, 1, is_sparse=False)
            action, log_prob = rows.last_action.clone(), rows.reward.clone()
            self.load_into(policy := _core.NativePolicy(0), 0)
            policy.act(rows.observation[0].numpy(), action.numpy(), log_prob.numpy())
            return rows, action, log_prob

        def in_torch(random: np.random.Generator) -> list[Tensor]:
            rows, action, _ = act(random)
            output, _ = agent(rows, agent.initial_state(rows.first.shape[1]))
            return [output.policy.log_prob(action)]

        action = step.last_action
        is_choice = self._gaussians is None
        wanted = (torch.int64, 1) if is_choice else (torch.float32, self._outputs)
        if not isinstance(action, Tensor) or (action.dtype, action.numel()) != wanted:
            raise NotRecordable("its policy does not give the env's actions")
        return guards.agrees(lambda random: act(random)[2:], in_torch)
