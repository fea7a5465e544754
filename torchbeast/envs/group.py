"""A group: the envs that step together behind one link."""

from collections.abc import Sequence

import numpy as np

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.actions import ActionFormat
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.faults import env_raised
from torchbeast.envs.infos import Info, InfoFormat
from torchbeast.envs.members import Members
from torchbeast.envs.observations import ObservationFormat, check_finite
from torchbeast.envs.protocol import Array, Block
from torchbeast.envs.spaces import Leaf
from torchbeast.envs.steppers import Final


class Group:
    """Build, step and close a group on one thread, as OpenGL needs. Building also resets it.

    Replies are views of the buffer given to `first_reply`, and valid until the next step.
    """

    def __init__(self, factory: EnvFactory, hello: wire.Hello) -> None:
        self._env_indices = np.array(hello.env_indices)
        self._size = len(hello.env_indices)
        self._members = Members(hello.env_indices)
        try:
            self.observation_space, self.action_space = self._members.build(factory, hello.seeds)
            self._observations = ObservationFormat(self.observation_space)
            self._actions = ActionFormat(self.action_space, self._size)
            self._steppers = self._members.steppers(self._observations, self._actions)
            self._reset(hello)
        except BaseException:
            self.close()
            raise
        self.actions_size = self._actions.size
        self.info_shapes = self._infos.shapes[: len(hello.info_keys)]
        self._sent_leaves = (
            self._observations.leaves + self._infos.leaves[: 2 * len(hello.info_keys)]
        )
        self.max_reply_size = protocol.max_reply_size(self._sent_leaves, self._size)
        self._returns = np.zeros(self._size)
        self._lengths = np.zeros(self._size, np.int64)

    def first_reply(self, buffer: memoryview) -> memoryview:
        """`buffer` holds `max_reply_size` zero bytes."""
        self._writer = protocol.ReplyWriter(buffer, self._sent_leaves, self._size)
        # The episode totals need more precision than the wire's rewards, and the true ends.
        scalars = np.zeros(self._size), *np.zeros((3, self._size), np.bool_)
        self._block = Block._make([*scalars, *self._split(self._writer.leaves)])
        self._parts = [self._block.envs(part) for _, part in self._steppers]
        for array, first in zip(self._block.observation, self._first_observations, strict=True):
            array[...] = first
        for position, info in enumerate(self._first_infos):
            self._write_info(info, self._block.info, position, position, "reset")
        del self._first_observations, self._first_infos
        self._block.first[:] = True
        self._lives = np.zeros(self._size, np.float32)
        self._finish_block()
        return self._writer.reply

    def step(self, action_bytes: bytes | memoryview) -> memoryview:
        actions = self._actions.read(action_bytes)
        finals = [
            final
            for (stepper, part), block in zip(self._steppers, self._parts, strict=True)
            for final in stepper.step([leaf[part] for leaf in actions], block, self._infos)
        ]
        self._finish_block()
        self._writer.clear_events()
        ended = (self._block.terminated | self._block.truncated).nonzero()[0]
        self._count_episodes(ended)
        if finals:
            self._write_finals(finals, ended[self._block.first[ended]])
        return self._writer.reply

    def close(self) -> None:
        self._members.close()

    def _reset(self, hello: wire.Hello) -> None:
        keys = list(hello.info_keys)
        arrays = self._first_observations = _allocate(self._observations.leaves, self._size)
        self._first_infos = [
            info
            for stepper, part in self._steppers
            for info in stepper.reset(
                hello.seeds[part], [a[part] for a in arrays], [*keys, "lives"]
            )
        ]
        self.ends_at_lost_lives = protocol.EPISODIC_LIFE in hello.features and any(
            "lives" in info for info in self._first_infos
        )
        self._infos = InfoFormat(keys + ["lives"] * self.ends_at_lost_lives, self._first_infos)

    def _split(self, sent: list[Array]) -> tuple[list[Array], list[Array]]:
        """The arrays of the observation, and those of `info`, with unsent ones for the lives."""
        count = len(self._observations.leaves)
        unsent = self._infos.leaves[len(sent) - count :]
        return sent[:count], sent[count:] + _allocate(unsent, len(sent[0]))

    def _finish_block(self) -> None:
        block, writer = self._block, self._writer
        writer.reward[:], writer.first[:] = block.reward, block.first
        writer.terminated[:], writer.truncated[:] = block.terminated, block.truncated
        check_finite("reward", writer.reward, self._env_indices)
        self._observations.check_values(block.observation, self._env_indices)
        self._infos.drop_non_finite(block.info)
        if self.ends_at_lost_lives:
            lives, is_known = block.info[-2:]
            goes_on = ~(block.first | block.terminated | block.truncated)
            # Some games show 0 lives for a while before they end.
            is_lost = goes_on & (lives > 0) & (lives < self._lives)
            writer.first[is_lost] = writer.terminated[is_lost] = True
            np.copyto(self._lives, lives, where=is_known | block.first)

    def _count_episodes(self, ended: Array) -> None:
        self._returns += self._block.reward
        self._lengths += 1
        if ended.size:
            self._writer.add_episodes(ended, self._returns[ended], self._lengths[ended])
        self._returns[self._block.first] = 0
        self._lengths[self._block.first] = 0

    def _write_finals(self, finals: Sequence[Final], envs: Array) -> None:
        arrays, info_arrays = self._split(self._writer.add_final_observations(envs))
        for position, (final, env) in enumerate(zip(finals, envs, strict=True)):
            try:
                self._observations.write(final.observation, arrays, position)
            except (ValueError, TypeError) as error:
                raise env_raised(error, [self._env_indices[env]], "step") from error
            self._write_info(final.info, info_arrays, position, env, "step")
        self._observations.check_values(arrays, self._env_indices[envs])
        self._infos.drop_non_finite(info_arrays)

    def _write_info(self, info: Info, arrays: list[Array], at: int, env: int, method: str) -> None:
        try:
            self._infos.write(info, arrays, at)
        except ValueError as error:
            raise env_raised(error, [self._env_indices[env]], method) from error


def _allocate(leaves: Sequence[Leaf], count: int) -> list[Array]:
    return [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in leaves]
