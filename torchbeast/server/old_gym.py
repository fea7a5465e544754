"""Shows any env that --env takes through the old Gym API, as 2019 learners expect it."""

import secrets
from typing import Any

import numpy as np

from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.members import Members
from torchbeast.envs.spaces import flatten_actions, flatten_space
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import messages
from torchbeast.server.group import Group


class AsOldApi:
    """A group of one. On Atari a lost life is an end, and `reset` then plays on."""

    def __init__(self, factory: EnvFactory, members: Members | None = None) -> None:
        """`members` are for one env, whose index chooses its task."""
        self._members = members or Members([0], [secrets.randbits(30)])
        is_atari = "NoFrameskip" in factory.name or "ALE/" in factory.name
        hello = wire.Hello(
            env_indices=self._members.env_indices,
            seeds=self._members.seeds,
            tasks=[self._members.env_indices[0] % len(factory.split())],
            features=[messages.EPISODIC_LIFE] * is_atari,
        )
        try:
            self._members.build(factory, hello.tasks)
            self._group = group = Group(hello, self._members, replaces_envs=False)
            group.first_reply(memoryview(bytearray(group.max_reply_size)))
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space = group.observation_space, group.action_space
        self._observations = flatten_space(self.observation_space, "observation")[1]
        self._action_leaves, self._actions = flatten_actions(self.action_space)

    def reset(self) -> Any:
        if not self._group.writer.first[0]:
            self._group.reset()
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        parts = zip(self._action_leaves, self._actions.flatten_up_to(action), strict=True)
        arrays = [np.asarray(value, leaf.dtype).reshape(leaf.shape) for leaf, value in parts]
        self._group.step(b"".join(messages.padded_bytes(arrays)))
        writer = self._group.writer
        is_done = bool(writer.terminated[0] or writer.truncated[0])
        return self._observe(), float(writer.reward[0]), is_done, {}

    def close(self) -> None:
        self._members.close()

    def _observe(self) -> Any:
        return self._observations.unflatten(np.array(leaf[0]) for leaf in self._group.writer.leaves)
