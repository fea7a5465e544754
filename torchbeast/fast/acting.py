"""Acting on the CPU. A static agent acts in C++, where it does not share the learner's GIL."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from torchbeast import _core
from torchbeast.acting.inference import Batch, Inference, non_finite_policy
from torchbeast.agents.agent import Agent, overrides
from torchbeast.agents.data import Nest, Step
from torchbeast.agents.distributions import Categorical
from torchbeast.agents.encoder import FlatInput
from torchbeast.agents.normalization import LIMIT
from torchbeast.fast import guards, replay
from torchbeast.fast.cores import layers_of
from torchbeast.fast.kernels import Floats
from torchbeast.fast.losses import logits_of
from torchbeast.fast.recording import Layer, NotRecordable, Recording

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

        If it `draws_as_torch`, it gives eager torch's actions, unless its actor calls `serve`.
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

    def follow(self, version: int) -> None:
        self._replayed = self._current()
        if self._replayed:
            self._replayed.load_into(self._policy, version)
        else:
            self._policy.suspend()

    def serve(self, pool: _core.ActorPool) -> bool:
        return not self._policy.is_current or self._answer_with(pool, None)

    def detach(self, pool: _core.ActorPool, num_batches: int) -> Callable[[], object] | None:
        if not self._replayed:
            return None
        noise = self._replayed.draw_noise(num_batches, self._batch.steps.first.numel())
        return functools.partial(self._answer_with, pool, noise)

    def answer(self, count: int) -> None:
        if replayed := self._replayed:
            self._policy.act(self._arrays, count, replayed.draw_noise(1, count))
        else:
            super().answer(count)

    def act(self, step: Step, state: Nest) -> Nest:
        agent = self._copy.agent
        if overrides(agent, "act") or agent.greedy is True or not self._draws:
            return agent.act(step, state)
        (policy, _, extras), state = agent(step, state)
        return (*_draw(policy, not self._draws_as_torch), extras), state

    @functools.cached_property
    def _arrays(self) -> Any:
        return _arrays_of(self._batch)

    def _answer_with(self, pool: _core.ActorPool, noise: Floats | None) -> bool:
        stop = pool.answer_with(self._policy, self._arrays, noise)
        if stop == _core.Stop.NOT_FINITE:
            raise non_finite_policy()
        return stop == _core.Stop.DONE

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


def _arrays_of(batch: Batch) -> Any:
    steps, (action, log_prob, _) = batch.steps, batch.answers
    states = (
        [it.numpy() for it in optree.tree_leaves(of)] for of in (batch.state, batch.next_state)
    )
    observation, first, *answers = (
        it.numpy()[0] for it in (steps.observation, steps.first, action, log_prob)
    )
    return observation, first, *states, *answers


class _ReplayedPolicy:
    def __init__(self, recording: Recording) -> None:
        self._input, self._gaussians = recording.input, recording.gaussians
        self._conv, layers = replay.split_off_conv(recording.policy.lineage())
        if self._conv and self._input.width > _MOST_IMAGE_VALUES:
            raise NotRecordable("its images are too large to gain")
        torso, self._core, last = _split_at_core(layers)
        self._torso = _network_of(torso) if torso else None
        self._layers = _network_of(last)
        self._shape, self._outputs = recording.shape, recording.policy.width
        self._is_torchs = recording.kind is torch.distributions.Categorical

    def load_into(self, policy: _core.NativePolicy, version: int) -> None:
        gaussians = None
        if (head := self._gaussians) is not None:
            assert head.log_std is not None
            parts = head.centre, head.radius, head.log_std + head.radius.log()
            gaussians = [part.numpy(force=True) for part in parts]
        core = [
            _core.Recurrence(self._core._cell, [it.numpy(force=True) for it in parameters])
            for parameters in (layers_of(self._core) if self._core else ())
        ]
        torso = self._torso() if self._torso else None
        policy.load(self._reader(), torso, core, self._layers(), gaussians, version)

    def _reader(self) -> Any:
        size, divisor, reader = self._input
        if self._conv:
            return replay.conv_kernel(self._conv)
        if reader is None:
            return np.zeros(size), np.full(size, 1 / divisor), math.inf
        if isinstance(reader, FlatInput):
            return np.asarray(reader.offsets)
        parts = reader.mean, reader._safe_var().rsqrt()
        return *(np.broadcast_to(it.double().numpy(), self._shape).ravel() for it in parts), LIMIT

    def draw_noise(self, num_batches: int, num_envs: int) -> Floats:
        """The numbers that eager torch would draw for those, [num_batches, num_envs, 1 or A]."""
        is_uniform = self._gaussians is None and not self._is_torchs
        shape = num_batches, num_envs, 1 if is_uniform else self._outputs
        noise = torch.empty(shape, dtype=torch.float32, device="cpu")
        if is_uniform:
            return noise.uniform_().numpy()
        for of_batch in noise:  # These depend on how many are drawn at once.
            of_batch.exponential_() if self._is_torchs else of_batch.normal_()
        return noise.numpy()

    def passes_check(self, agent: Agent, step: Step) -> bool:
        def act(random: np.random.Generator) -> Batch:
            rows = replay.random_step(random, step, 1, self._input, is_sparse=False)
            state = optree.tree_map(
                lambda it: guards.random_values(random, *it.shape),
                agent.initial_state(count := rows.first.numel()),
            )
            answers = rows.last_action.clone(), rows.reward.clone(), ()
            batch = Batch(rows, state, answers, optree.tree_map(torch.clone, state))
            self.load_into(policy := _core.NativePolicy(0), 0)
            policy.act(_arrays_of(batch), count, None)
            return batch

        def replayed(random: np.random.Generator) -> list[Tensor]:
            batch = act(random)
            return optree.tree_leaves((batch.answers[1], batch.next_state))

        def in_torch(random: np.random.Generator) -> list[Tensor]:
            batch = act(random)
            output, state = agent(batch.steps, batch.state)
            return optree.tree_leaves((output.policy.log_prob(batch.answers[0]), state))

        action = step.last_action
        is_choice = self._gaussians is None
        wanted = (torch.int64, 1) if is_choice else (torch.float32, self._outputs)
        if not isinstance(action, Tensor) or (action.dtype, action.numel()) != wanted:
            raise NotRecordable("its policy does not give the env's actions")
        return guards.agrees(replayed, in_torch)


def _split_at_core(layers: Sequence[Layer]) -> tuple[Sequence[Layer], Any, Sequence[Layer]]:
    """The layers before the core, the core or None, and the other layers."""
    for at, layer in enumerate(layers):
        if layer.core:
            return layers[:at], layer.core, layers[at + 1 :]
    return (), None, layers


def _network_of(layers: Sequence[Layer]) -> Callable[[], _core.DenseNetwork]:
    """Returns a function that lays them out with their present values."""
    width, with_values = layers[0].source.width, replay.for_kernel(layers)
    return lambda: _core.DenseNetwork(width, with_values())
