"""One policy's part of the pool: its copy of an agent, its batch, and its columns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import optree

from torchbeast import _core
from torchbeast._core import RolloutSummary
from torchbeast.acting.acting_copy import ActingCopy
from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import Batch, Inference, TensorInference, as_acting
from torchbeast.acting.layout import (
    Layout,
    as_buffers,
    in_pool_order,
    pack_by_env,
    sizes_in_bytes,
)
from torchbeast.agents.agent import Agent, last_env_id
from torchbeast.agents.data import Rollout
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.settings.sizes import Share


class PolicySpec(NamedTuple):
    """An agent, and whom it may play."""

    agent: Agent
    spaces: EnvSpaces  # Of the env, or of each of its `players`.
    players: Sequence[int] = ()
    learns: bool = True  # Otherwise its steps reach no rollout.
    make_inference: Callable[[ActingCopy, Batch, Devices], Inference] = Inference
    make_tensor_inference: Callable[..., TensorInference] = TensorInference
    is_training: bool = False  # Otherwise its `step.env_id` is that of training's last env.


class ActingPolicy:
    """Its actor calls `publish`, `inference` and `initial_state` under the lock of acting."""

    def __init__(
        self,
        spec: PolicySpec,
        share: Share,
        unroll_length: int,
        devices: Devices,
        lockstep_depth: int,
    ) -> None:
        self.spec, self.version = spec, 0
        self.copy = ActingCopy(spec.agent, devices.acting)
        capacity = len(share.env_ids) * max(1, len(spec.players))
        # In lockstep, acting stops by itself, and no group may be held back.
        queue_limit = lockstep_depth * (share.batch_size + capacity) or share.queue_limit
        sizes = (unroll_length, share.batch_size, queue_limit) if spec.learns else (1, 0, 1)
        self._length, self.batch_size, queue_limit = sizes

        storage = self._length + 1, capacity + queue_limit
        with as_acting():
            self._layout = layout = Layout(
                self.copy.agent, spec.spaces, devices.acting, devices.needs_pinned_memory, storage
            )
        self.store = _core.RolloutStore(
            observation=sizes_in_bytes(in_pool_order(layout.step)[0]),
            action=sizes_in_bytes(layout.action),
            extras=sizes_in_bytes(layout.extras),
            state=sizes_in_bytes(layout.state),
            unroll_length=self._length,
            batch_size=self.batch_size,
            queue_limit=queue_limit,
        )
        steps, answers = layout.allocate((layout.step, layout.answer), 1, capacity)
        state, next_state = layout.allocate((layout.state, layout.state), capacity)
        steps.env_id.fill_(last_env_id(spec.agent))
        self.log_prob = answers[1].numpy()[0]
        self.for_pool = (
            self.store,
            capacity,
            as_buffers(in_pool_order(steps)),
            as_buffers(state),
            as_buffers(answers),
            as_buffers(next_state),
            as_buffers(steps.env_id if spec.is_training else ()),
            spec.players,
        )
        self.inference = spec.make_inference(
            self.copy, Batch(steps, state, answers, next_state), devices
        )

    def publish(self, version: int) -> None:
        """Brings the copy up to date with its agent."""
        self.copy.follow()
        self.version = version
        self.inference.follow(version)

    def initial_state(self, num_envs: int) -> bytes:
        """Packed as the pool takes it."""
        with as_acting():
            return pack_by_env(self.copy.agent.initial_state(num_envs))

    @property
    def has_state(self) -> bool:
        return bool(optree.tree_leaves(self._layout.state))

    def take(self, waiting: int) -> tuple[Rollout, RolloutSummary | None]:
        """A rollout of the oldest of the `waiting` columns, or with none a blank one."""
        if not waiting:
            return self.blank_rollout(), None
        rollout = self._layout.allocate_rollout(self._length, min(waiting, self.batch_size))
        summary = self.store.take(
            steps=as_buffers(in_pool_order(rollout.steps)),
            extras=as_buffers(rollout.extras),
            decisions=as_buffers((rollout.action, rollout.log_prob, rollout.policy_version)),
            transitions=as_buffers((rollout.terminated, rollout.valid)),
            state=as_buffers(rollout.state),
            env_id=rollout.env_id.numpy(),
        )
        rollout.steps.env_id.numpy()[:] = rollout.env_id.numpy()  # type: ignore[union-attr]
        return rollout, summary

    def blank_rollout(self) -> Rollout:
        return self._layout.blank_rollout(self._length, [*self.spec.players, 0][0])

    def close(self) -> None:
        """Frees the storage. Only `copy` stays."""
        del self.store, self.for_pool, self.inference
