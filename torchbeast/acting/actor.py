"""A copy of the agent answers the pool's batches: beside the learner, or in turn with it."""

import contextlib
import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from torchbeast import _core
from torchbeast._core import RolloutSummary
from torchbeast.acting.acting_copy import ActingCopy
from torchbeast.acting.devices import Devices
from torchbeast.acting.layout import (
    Layout,
    as_buffers,
    in_pool_order,
    made_up_step,
    pack_by_env,
    sizes_in_bytes,
)
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest, Rollout
from torchbeast.errors import Diverged, UsageError
from torchbeast.fast.cuda_graphs import GraphedBatches
from torchbeast.fleet.fleet import Fleet
from torchbeast.learning.compute import Times, span
from torchbeast.settings.config import Config
from torchbeast.settings.sizes import Share

# How often a learner that waits for a rollout looks for a stop request.
_POLL_SECONDS = 0.1
# How long `close` waits for a call of the agent to return.
_STOP_SECONDS = 20.0


class Actor:
    """Acting begins with the first `publish`."""

    def __init__(
        self, agent: Agent, fleet: Fleet, config: Config, share: Share, devices: Devices
    ) -> None:
        self._rollout_shape = config.unroll_length, share.batch_size
        self._devices, device = devices, devices.acting
        capacity, env_spaces = len(share.env_ids), fleet.env_spaces()
        self.copy = ActingCopy(agent, device)
        # FSDP takes hold of the learner's agent, which can then not be copied.
        self._may_renew = not config.shard
        self._weights_lock = threading.Lock()  # Guards the copy's weights and their version.
        self._version = 0
        self._has_begun = False
        self._acting_seconds = self._waiting_seconds = 0.0
        self._clock_readings = 0.0, 0.0, 0.0

        storage = config.unroll_length + 1, capacity + share.queue_limit
        with as_acting():
            self._layout = layout = Layout(
                self.copy.agent, env_spaces, device, devices.needs_pinned_memory, storage
            )
        self._store = _core.RolloutStore(
            observation=sizes_in_bytes(in_pool_order(layout.step)[:2]),
            action=sizes_in_bytes(layout.action),
            extras=sizes_in_bytes(layout.extras),
            state=sizes_in_bytes(layout.state),
            unroll_length=config.unroll_length,
            batch_size=share.batch_size,
            queue_limit=share.queue_limit,
        )
        self._steps, self._answers = layout.allocate((layout.step, layout.answer), 1, capacity)
        self._state, self._next_state = layout.allocate((layout.state, layout.state), capacity)
        self._log_prob = self._answers[1].numpy()[0]
        self._pool = _core.ActorPool(
            self._store,
            capacity=capacity,
            steps=as_buffers(in_pool_order(self._steps)),
            state=as_buffers(self._state),
            answers=as_buffers(self._answers),
            next_state=as_buffers(self._next_state),
            lockstep=config.deterministic,
        )
        self._fleet = fleet
        # Slicing the buffers would cost as much as a small network does.
        self._views = functools.lru_cache(maxsize=256)(self._make_views)
        self._graphs: GraphedBatches | None = None
        if devices.graph_stream is not None:
            optree.tree_map_(Tensor.copy_, self._steps, made_up_step(env_spaces, capacity))
            self._graphs = self._capture(capacity, devices.graph_stream)

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """Inside it, acting has no work on the GPU and draws no random number."""
        return self._weights_lock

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
            self._note_new_weights()
        if not self._has_begun:
            self._has_begun = True
            self.take_times()
            self._fleet.attach(self._pool, self._initial_state)
            self._begin()

    def take_times(self) -> Times:
        """Since the last call."""
        now = time.monotonic(), self._waiting_seconds, self._acting_seconds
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
    ) -> tuple[Rollout, _core.RolloutSummary] | None:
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
            del self._pool, self._store, self._views, self._graphs

    def _renew_copy(self) -> None:
        if self._graphs or not self._may_renew:
            raise UsageError(
                "The agent's layers, hooks or methods have changed, and acting cannot follow that "
                "under --shard, CUDA graphs or once it acts in C++. Make the change in the "
                "constructor of an agent of your own."
            )
        self.copy.renew()

    def _note_new_weights(self) -> None:
        self._devices.note_new_weights()

    def _begin(self) -> None:
        pass

    def _work_towards(
        self, take: Callable[..., _core.RolloutSummary | None]
    ) -> _core.RolloutSummary | None:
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
            (self._graphs or self._act)(count)
            self._devices.finish_acting()
            self._acting_seconds += time.monotonic() - start
        if not np.isfinite(self._log_prob[:count]).all():
            raise non_finite_policy()
        self._pool.answer(version)
        return True

    def _act(self, count: int) -> None:
        inputs, structure, outputs = self._views(count)
        _copy_result(self.copy.agent.act(*self._devices.for_acting(inputs)), structure, outputs)

    def _capture(self, capacity: int, stream: torch.cuda.Stream) -> GraphedBatches:
        # Not around the capture: the generator's tensors must not be inference tensors.
        act = as_acting()(self._act)
        with as_acting():
            optree.tree_map_(Tensor.copy_, self._state, self.copy.agent.initial_state(capacity))
        return GraphedBatches(act, capacity, stream)

    def _make_views(self, count: int) -> tuple[Nest, optree.PyTreeSpec, list[Tensor]]:
        """The first `count` envs of the batch buffers: `act`'s arguments, and its result."""
        steps, answers = optree.tree_map(lambda x: x[:, :count], (self._steps, self._answers))
        state, next_state = optree.tree_map(lambda x: x[:count], (self._state, self._next_state))
        outputs, structure = optree.tree_flatten((answers, next_state))
        return (steps, state), structure, outputs


def non_finite_policy() -> Diverged:
    return Diverged(
        "The agent's policy is NaN or infinite. Look for the cause in its forward, "
        "or lower --learning_rate."
    )


@contextlib.contextmanager
def as_acting() -> Iterator[None]:
    """Turns gradients off, and says of an error that it came from acting."""
    try:
        with torch.inference_mode():
            yield
    except Exception as error:
        error.add_note("This was raised while acting, by the agent's act or forward.")
        raise


def _copy_result(result: Nest, structure: optree.PyTreeSpec, outputs: list[Tensor]) -> None:
    leaves = structure.flatten_up_to(result)
    for index, (leaf, output) in enumerate(zip(leaves, outputs, strict=True)):
        # copy_ would broadcast some wrong shapes in silence.
        if leaf.shape != output.shape:
            raise UsageError(
                f"The agent's act must return ((action, log_prob, extras), state), but its leaf "
                f"{structure.paths()[index]} is {list(leaf.shape)}, not {list(output.shape)}."
            )
        output.copy_(leaf, non_blocking=leaf.is_cuda)


class ThreadedActor(Actor):
    """Acts on a thread of its own while the learner updates."""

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

    def _answer_batches(self) -> None:
        while self._answer_batch():
            pass

    def _run(self) -> None:
        # A new thread would otherwise let MKL use every core, until torch next sets its count.
        torch.set_num_threads(torch.get_num_threads())
        try:
            with as_acting(), self._devices.acting_stream():
                self._answer_batches()
        except BaseException as error:
            self._error = error
            self._pool.close()


class TurnTakingActor(Actor):
    """Acts on the learner's thread, and only until there is a rollout.

    So the policy lag is fixed, and all random numbers are drawn in one order, whoever draws them.
    """

    def _work_towards(self, take: Callable[..., RolloutSummary | None]) -> RolloutSummary | None:
        if summary := take(timeout=0):
            return summary
        with as_acting(), self._devices.acting_stream():
            self._answer_batch(_POLL_SECONDS)
        return None
