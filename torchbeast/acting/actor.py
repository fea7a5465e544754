"""A copy of the agent answers the pool's batches: beside the learner, or in turn with it."""

import copy
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import ClassVar, Protocol

import numpy as np
import optree
import torch

from torchbeast import _core
from torchbeast._core import RolloutSummary
from torchbeast.acting.acting_copy import ActingCopy
from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import Batch, Inference, as_acting, non_finite_policy
from torchbeast.acting.layout import (
    Layout,
    as_buffers,
    in_pool_order,
    pack_by_env,
    sizes_in_bytes,
)
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Rollout
from torchbeast.errors import UsageError
from torchbeast.fleet.fleet import Fleet
from torchbeast.learning.compute import Times, span
from torchbeast.settings.sizes import Share

# How often a learner that waits for a rollout looks for a stop request.
_POLL_SECONDS = 0.1
# How long `close` waits for a call of the agent to return.
_STOP_SECONDS = 20.0


class RolloutSource(Protocol):
    """What a `Learner` needs of whatever steps its envs."""

    def publish(self, version: int) -> None:
        """Acts with the learner's present weights from now on, and marks those steps `version`."""

    def next_rollout(
        self, min_version: int, should_stop: Callable[[], bool]
    ) -> tuple[Rollout, RolloutSummary] | None:
        """Waits for a rollout with no older step than `min_version`, or until `should_stop`."""

    def take_times(self) -> Times:
        """Where the time since the last call went."""

    def set_env_options(self, env_options: bytes) -> None:
        """Gives every later reset this JSON as its `options`."""


class Actor:
    """A source of rollouts from a fleet of servers. Acting begins with the first `publish`."""

    # Whether every batch waits for all groups.
    _is_in_lockstep: ClassVar[bool]

    def __init__(
        self,
        agent: Agent,
        fleet: Fleet,
        share: Share,
        unroll_length: int,
        devices: Devices,
        make_inference: Callable[[ActingCopy, Batch, Devices], Inference] = Inference,
    ) -> None:
        self._rollout_shape = unroll_length, share.batch_size
        self._devices, device = devices, devices.acting
        capacity, env_spaces = len(share.env_ids), fleet.env_spaces()
        self.copy = ActingCopy(agent, device)
        self._weights_lock = devices.acting_lock  # Guards the copy's weights and their version.
        self._version = 0
        self._has_begun = False
        self._acting_seconds = self._waiting_seconds = 0.0
        self._clock_readings = 0.0, 0.0, 0.0

        storage = unroll_length + 1, capacity + share.queue_limit
        with as_acting():
            self._layout = layout = Layout(
                self.copy.agent, env_spaces, device, devices.needs_pinned_memory, storage
            )
        self._store = _core.RolloutStore(
            observation=sizes_in_bytes(in_pool_order(layout.step)[:2]),
            action=sizes_in_bytes(layout.action),
            extras=sizes_in_bytes(layout.extras),
            state=sizes_in_bytes(layout.state),
            unroll_length=unroll_length,
            batch_size=share.batch_size,
            queue_limit=share.queue_limit,
        )
        steps, answers = layout.allocate((layout.step, layout.answer), 1, capacity)
        state, next_state = layout.allocate((layout.state, layout.state), capacity)
        self._log_prob = answers[1].numpy()[0]
        self._pool = _core.ActorPool(
            self._store,
            capacity=capacity,
            steps=as_buffers(in_pool_order(steps)),
            state=as_buffers(state),
            answers=as_buffers(answers),
            next_state=as_buffers(next_state),
            lockstep=self._is_in_lockstep,
        )
        self._fleet = fleet
        self.inference = make_inference(
            self.copy, Batch(steps, state, answers, next_state), devices
        )

    def set_env_options(self, env_options: bytes) -> None:
        self._fleet.set_env_options(env_options)

    def publish(self, version: int) -> None:
        """Brings the acting copy up to date, between two batches."""
        start = time.monotonic()
        with span("publishing"), self._weights_lock:
            self._waiting_seconds += time.monotonic() - start
            if not self.copy.follow_attributes():
                self.copy.check_same_parameters()
                self._renew_copy()
            self.copy.copy_state_to(self.copy.agent)
            self._version = version
            self.inference.follow(version)
        if not self._has_begun:
            self._has_begun = True
            self.take_times()
            self._fleet.attach(self._pool, self._initial_state)
            self._begin()

    def take_times(self) -> Times:
        """Since the last call."""
        acting_seconds = self._acting_seconds + self.inference.seconds_served
        now = time.monotonic(), self._waiting_seconds, acting_seconds
        wall, waiting, acting = (a - b for a, b in zip(now, self._clock_readings, strict=True))
        self._clock_readings = now
        return Times(wall, wall - waiting, acting)

    def copy_agent(self) -> Agent:
        """With the learner's weights. The learner's own agent cannot be copied under --shard."""
        with self._weights_lock:
            agent = copy.deepcopy(self.copy.agent)
        self.copy.copy_state_to(agent)
        return agent

    def next_rollout(
        self, min_version: int, should_stop: Callable[[], bool]
    ) -> tuple[Rollout, RolloutSummary] | None:
        """Waits for a rollout, in memory of its own. Raises whatever has ended acting."""
        rollout = self._layout.allocate_rollout(*self._rollout_shape)
        take = functools.partial(
            self._store.take,
            steps=as_buffers(in_pool_order(rollout.steps)),
            extras=as_buffers(rollout.extras),
            decisions=as_buffers((rollout.action, rollout.log_prob, rollout.policy_version)),
            transitions=as_buffers((rollout.terminated, rollout.valid)),
            state=as_buffers(rollout.state),
            env_id=rollout.env_id.numpy(),
            min_version=min_version,
        )
        while not should_stop():
            self._fleet.raise_if_failed()
            start = time.monotonic()
            with span("waiting for a rollout"):
                summary = self._work_towards(take)
            self._waiting_seconds += time.monotonic() - start
            if summary:
                return self._devices.for_learning(rollout), summary
        return None

    def close(self) -> None:
        self._pool.close()
        self._fleet.detach()
        # The pool holds the storage and the links, which a closed Learner should not keep.
        if self._end():
            del self._pool, self._store, self.inference

    def _renew_copy(self) -> None:
        if not (self.inference.follows_new_layers and self.copy.can_be_renewed):
            raise UsageError(
                "The agent's layers, hooks or methods have changed, and acting cannot follow that "
                "under --shard or CUDA graphs. Make the change in the constructor of an agent of "
                "your own."
            )
        self.copy.renew()

    def _begin(self) -> None:
        pass

    def _work_towards(self, take: Callable[..., RolloutSummary | None]) -> RolloutSummary | None:
        """Returns `take(timeout=...)`, soon, whether or not there is a rollout."""
        raise NotImplementedError

    def _end(self) -> bool:
        """Returns whether nothing uses the closed pool any more."""
        return True

    def _initial_state(self, num_envs: int) -> bytes:
        """The fleet's thread calls this."""
        if not optree.tree_leaves(self._layout.state):
            return b""
        with self._weights_lock, as_acting():
            return pack_by_env(self.copy.agent.initial_state(num_envs))

    def _answer_batch(self, timeout: float = math.inf) -> bool:
        """Waits for a batch, or for `close`. Returns False after that."""
        with span("waiting for envs"):
            count = self._pool.next_batch(timeout)
        if not count:
            return count is not None
        with span("acting"), self._weights_lock:
            start, version = time.monotonic(), self._version
            self.inference.answer(count)
            self._devices.finish_acting()
            self._acting_seconds += time.monotonic() - start
        if not np.isfinite(self._log_prob[:count]).all():
            raise non_finite_policy()
        self._pool.answer(version)
        return True


class ThreadedActor(Actor):
    """Acts on a thread of its own while the learner updates."""

    _is_in_lockstep = False
    _thread: threading.Thread | None = None
    _error: BaseException | None = None

    def _begin(self) -> None:
        self._thread = threading.Thread(target=self._run, name="torchbeast acting", daemon=True)
        self._thread.start()

    def _work_towards(self, take: Callable[..., RolloutSummary | None]) -> RolloutSummary | None:
        if self._error:
            raise self._error
        return take(timeout=_POLL_SECONDS)

    def _end(self) -> bool:
        if self._thread:
            self._thread.join(_STOP_SECONDS)
        return not (self._thread and self._thread.is_alive())

    def _run(self) -> None:
        # A new thread would otherwise let MKL use every core, until torch next sets its count.
        torch.set_num_threads(torch.get_num_threads())
        try:
            with as_acting(), self._devices.acting_stream():
                while self.inference.serve(self._pool) and self._answer_batch():
                    pass
        except BaseException as error:
            self._error = error
            self._pool.close()


class TurnTakingActor(Actor):
    """Acts on the learner's thread, and only until there is a rollout.

    So the policy lag is fixed, and all random numbers are drawn in one order, whoever draws them.
    """

    _is_in_lockstep = True

    def _work_towards(self, take: Callable[..., RolloutSummary | None]) -> RolloutSummary | None:
        if summary := take(timeout=0):
            return summary
        with as_acting(), self._devices.acting_stream():
            self._answer_batch(_POLL_SECONDS)
        return None
