"""A group: the envs that step together behind one link, with their episodes' totals."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.members import Members
from torchbeast.envs.spaces import Array, Leaf
from torchbeast.envs.steppers import Block, Final, Options
from torchbeast.envs.values import ActionFormat, InfoFormat, ObservationFormat, find_non_finite
from torchbeast.errors import EnvError, UsageError
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import messages
from torchbeast.protocol.frame_stacks import FramePacker, find_axes
from torchbeast.protocol.messages import ReplyWriter, fault_text, space_to_wire

Failures = dict[int, EnvError]  # By position in the group.


class Group:
    """Build, step and close a group on one thread, as OpenGL needs. Building also resets it.

    Replies are views of the buffer given to `first_reply`, and valid until the next step.
    """

    def __init__(self, hello: wire.Hello, members: Members, replaces_envs: bool = True) -> None:
        """The caller builds and closes `members`."""
        if members.players:
            raise UsageError("This env has players, which the 2019 TorchBeast does not know.")
        self._env_indices, self._members = list(hello.env_indices), members
        self._replaces_envs = replaces_envs
        self._size = size = len(hello.env_indices)
        [(self.observation_space, self.action_space)] = members.spaces
        self._observations = ObservationFormat(self.observation_space)
        self._actions = ActionFormat(self.action_space, size)
        self._options = Options(hello.options)
        self._steppers = members.steppers(self._observations, self._actions, self._options)
        self._reset(hello)
        self._totals = Totals(size)
        self.actions_size = self._actions.size
        self._info_shapes = self._infos.shapes[: len(hello.info_keys)]
        self.sent_leaves = (
            self._observations.leaves + self._infos.leaves[: 2 * len(hello.info_keys)]
        )
        self.max_reply_size = messages.max_reply_size(self.sent_leaves, size)

    def welcome(self) -> wire.Welcome:
        features = {messages.EPISODIC_LIFE: self.has_lives, messages.FRAME_STACKS: self.stack_axes}
        stacks = self.stack_axes.items()
        return wire.Welcome(
            observation_space=space_to_wire(self.observation_space),
            action_space=space_to_wire(self.action_space),
            features=[name for name, is_used in features.items() if is_used],
            info_shapes=[wire.Shape(sizes=shape) for _, shape in self._info_shapes],
            frame_stacks=[wire.FrameStack(leaf=at, axis=axis) for at, axis in stacks],
        )

    def first_reply(self, buffer: memoryview) -> memoryview:
        """`buffer` holds `max_reply_size` zero bytes."""
        self.writer = messages.ReplyWriter(buffer, self.sent_leaves, self._size)
        # The episode totals need more precision than the wire's rewards, and the true ends.
        scalars = np.zeros(self._size), *np.zeros((3, self._size), np.bool_)
        self._block = block = Block._make([*scalars, *self._split(self.writer.leaves)])
        self._parts = [block.envs(part) for _, part in self._steppers]
        for array, first in zip(block.observation, self._first_observations, strict=True):
            array[...] = first
        for position, info in enumerate(self._first_infos):
            self._infos.write(info, block.info, position)
        del self._first_observations, self._first_infos
        block.first[:] = True
        self._refuse_bad_values()
        self._finish_block()
        return self.writer.reply

    def step(self, action_bytes: bytes | memoryview) -> memoryview:
        """Replaces the envs that fail. Raises EnvError if a replacement fails too."""
        if len(action_bytes) > self.actions_size:
            action_bytes = self._take_options(memoryview(action_bytes))
        actions = self._actions.read(action_bytes)
        finals: dict[int, Final] = {}
        failures: Failures = {}
        for (stepper, part), block in zip(self._steppers, self._parts, strict=True):
            ended, failed = stepper.step([leaf[part] for leaf in actions], block, self._infos)
            if not (ended or failed):
                continue
            finals.update((part.start + at, final) for at, final in ended.items())
            failures.update((part.start + at, error) for at, error in failed.items())
        self._find_bad_values(failures)
        final_arrays = self._gather_finals(finals, failures) if finals else []
        reasons = self._replace(failures) if failures else {}

        self._finish_block()
        self.writer.clear_events()
        self._totals.add(self._block, self.writer)
        if finals:
            self._write_finals(np.array(list(finals)), final_arrays)
        if reasons:
            self.writer.add_replacements(reasons)
        return self.writer.reply

    def last_reply(self) -> bytes:
        """For a message. Call it once for each reply: it leaves out frames that were sent."""
        return self._packer.pack() if self.stack_axes else bytes(self.writer.reply)

    @functools.cached_property
    def _packer(self) -> FramePacker:
        return FramePacker(self.writer, self.sent_leaves, self.stack_axes)

    def reset(self) -> None:
        """Starts new episodes in all envs, wherever they are."""
        for (stepper, _), block in zip(self._steppers, self._parts, strict=True):
            stepper.owe_reset(block)
        self.step(bytes(self.actions_size))

    def _take_options(self, request: memoryview) -> memoryview:
        if (data := messages.read_options_event(request[self.actions_size :])) is None:
            return request
        self._options.set(data)
        for stepper, _ in self._steppers:
            stepper.note_new_options()
        return request[: self.actions_size]

    def _reset(self, hello: wire.Hello) -> None:
        keys, wants_lives = list(hello.info_keys), messages.EPISODIC_LIFE in hello.features
        arrays = self._first_observations = _allocate(self._observations.leaves, self._size)
        self._first_infos = [
            info
            for stepper, part in self._steppers
            for info in stepper.reset(
                hello.seeds[part], [a[part] for a in arrays], keys + ["lives"] * wants_lives
            )
        ]
        self.has_lives = wants_lives and any("lives" in info for info in self._first_infos)
        self._lives = Lives(self._size)
        self._infos = InfoFormat(keys + ["lives"] * self.has_lives, self._first_infos)
        wants_stacks = messages.FRAME_STACKS in hello.features
        self.stack_axes = find_axes(self._observations.leaves, arrays) if wants_stacks else {}

    def _split(self, sent: list[Array]) -> tuple[list[Array], list[Array]]:
        """The arrays of the observation, and those of `info`, with unsent ones for the lives."""
        count = len(self._observations.leaves)
        unsent = self._infos.leaves[len(sent) - count :]
        return sent[:count], sent[count:] + _allocate(unsent, len(sent[0]))

    def _find_bad_values(self, failures: Failures) -> None:
        self.writer.reward[:] = self._block.reward
        complaints = find_non_finite("reward", self.writer.reward)
        for position, words in complaints + self._observations.find_bad(self._block.observation):
            failures.setdefault(position, self._bad_value(position, words))

    def _refuse_bad_values(self) -> None:
        failures: Failures = {}
        self._find_bad_values(failures)
        if failures:
            raise failures[min(failures)]

    def _bad_value(self, position: int, words: str) -> EnvError:
        return EnvError(f"env {self._env_indices[position]} returned a value for {words}")

    def _finish_block(self) -> None:
        block, writer = self._block, self.writer
        writer.first[:] = block.first
        writer.terminated[:], writer.truncated[:] = block.terminated, block.truncated
        if block.info:
            self._infos.drop_non_finite(block.info)
        if self.has_lives:
            is_lost = self._lives.find_lost(block)
            writer.first[is_lost] = writer.terminated[is_lost] = True

    def _gather_finals(self, finals: dict[int, Final], failures: Failures) -> list[Array]:
        """Returns [len(finals), ...] for each leaf that is sent."""
        sent = _allocate(self.sent_leaves, len(finals))
        arrays, info_arrays = self._split(sent)
        for row, (position, final) in enumerate(finals.items()):
            try:
                self._observations.write(final.observation, arrays, row)
            except ENV_EXCEPTIONS as error:
                failures[position] = env_raised(error, [self._env_indices[position]], "step")
            self._infos.write(final.info, info_arrays, row)
        positions = list(finals)
        for row, words in self._observations.find_bad(arrays):
            failures.setdefault(positions[row], self._bad_value(positions[row], words))
        self._infos.drop_non_finite(info_arrays)
        return sent

    def _write_finals(self, positions: Array, arrays: list[Array]) -> None:
        # An env that was replaced has not ended.
        if (kept := (self._block.terminated | self._block.truncated)[positions]).any():
            targets = self.writer.add_final_observations(positions[kept])
            for target, array in zip(targets, arrays, strict=True):
                target[...] = array[kept]

    def _replace(self, failures: Failures) -> dict[int, str]:
        """Builds anew each env or vector env that failed. Returns why, by its first position."""
        if not self._replaces_envs:
            raise next(iter(failures.values()))
        reasons: dict[int, str] = {}
        for position, error in failures.items():
            reasons.setdefault(self._members.first_of(position), fault_text(error))
        replace_each(reasons, self._rebuild)
        return reasons

    def _rebuild(self, first: int) -> None:
        self._members.rebuild(first, self._block, self._infos)
        failures: Failures = {}
        self._find_bad_values(failures)
        for position, error in failures.items():
            if self._members.first_of(position) == first:
                raise error


def replace_each(reasons: dict[int, str], rebuild: Callable[[int], None]) -> None:
    """Calls `rebuild` with each position. If that fails, the error says why it was called."""
    for position, reason in reasons.items():  # worker.py reads `reason` off the stack.
        try:
            rebuild(position)
        except (EnvError, UsageError) as error:
            raise type(error)(f"{reason}\nIts replacement failed too: {error}") from None


def _allocate(leaves: Sequence[Leaf], count: int) -> list[Array]:
    return [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in leaves]


class Totals:
    """The return and the length of each env's episode so far."""

    def __init__(self, size: int) -> None:
        self._returns, self._lengths = np.zeros(size), np.zeros(size, np.int64)

    def add(self, block: Block, writer: ReplyWriter) -> None:
        """Writes the event of the episodes that `block` ends."""
        self._returns += block.reward
        self._lengths += 1
        if (ended := (block.terminated | block.truncated).nonzero()[0]).size:
            writer.add_episodes(ended, self._returns[ended], self._lengths[ended])
        self._returns[block.first] = 0
        self._lengths[block.first] = 0


class Lives:
    """The lives that each env has left, for --episodic_life."""

    def __init__(self, size: int) -> None:
        self._lives = np.zeros(size, np.float32)

    def find_lost(self, block: Block) -> Array:
        """[N]: who lost a life and plays on. The block's last key of `info` must be "lives"."""
        lives, is_known = block.info[-2:]
        goes_on = ~(block.first | block.terminated | block.truncated)
        # Some games show 0 lives for a while before they end.
        is_lost = goes_on & (lives > 0) & (lives < self._lives)
        np.copyto(self._lives, lives, where=is_known | block.first)
        return is_lost
