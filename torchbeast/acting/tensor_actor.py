"""A source of rollouts that steps a batch of tensor envs on the learner's own thread and device."""

import collections
import copy
import functools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray
from torch import Tensor

from torchbeast.acting.acting_copy import ActingCopy
from torchbeast.acting.inference import as_acting, check_result, non_finite_policy
from torchbeast.acting.layout import Layout, to_device
from torchbeast.acting.policy import PolicySpec
from torchbeast.acting.tensor_envs import Seen, Stepped, TensorEnvs, where
from torchbeast.agents.agent import Agent, last_env_id
from torchbeast.agents.data import Nest, Rollout, Step
from torchbeast.errors import EnvError
from torchbeast.learning.compute import Times, span

# Some of the envs, in order: all of them, or those at these positions.
_Envs = slice | NDArray[np.int64]
_ALL = slice(None)


class _Row(NamedTuple):
    """All that is kept of one row of N envs, or of [T + 1, B] rows."""

    step: Step
    extras: Nest
    action: Nest
    log_prob: Tensor
    version: Tensor
    terminated: Tensor  # This and the rest are of the step that led to the row.
    valid: Tensor
    has_ended: Tensor
    episode_return: Tensor
    episode_length: Tensor


class _Finished(NamedTuple):
    """B whole columns."""

    rows: _Row
    state: Nest
    env_id: Tensor

    def columns(self, index: Any) -> "_Finished":
        rows = optree.tree_map(lambda leaf: leaf[:, index], self.rows)
        return _Finished(rows, *optree.tree_map(lambda leaf: leaf[index], self[1:]))


class TensorSummary(NamedTuple):
    """A `Summary`."""

    valid_steps: int
    episode_step_sum: int
    episode_returns: list[float]
    episode_columns: list[int]
    episode_length_sum: int
    oldest_version: int
    mean_version: float
    queued_columns: int
    dropped_columns: int
    lost_episodes: int = 0


class TensorActor:
    """A `RolloutSource` whose rows follow the pool's rule for episode boundaries.

    An env that resets on the same step gives two rows at once, so columns end at different times.
    With any other, they stay level, and only `take` waits for a GPU.
    """

    def __init__(
        self,
        specs: Sequence[PolicySpec],
        envs: TensorEnvs,
        batch_size: int,
        unroll_length: int,
        device: torch.device,
    ) -> None:
        [spec] = self.specs = specs
        self._envs, self._batch_size, self._length = envs, batch_size, unroll_length
        self._copy, self._device, count = ActingCopy(spec.agent, device), device, len(envs.env_ids)
        storage = unroll_length + 1, 2 * count + batch_size
        with as_acting(torch.no_grad):
            self._layout = Layout(self._copy.agent, spec.spaces, device, False, storage)
            self._state = optree.tree_map(
                torch.clone, to_device(self._copy.agent.initial_state(count), device)
            )
        ids = torch.tensor(envs.env_ids, device=device)
        self._seen_ids = ids if spec.is_training else torch.full_like(ids, last_env_id(spec.agent))
        self._columns = _Columns(ids, unroll_length)
        self._action = to_device(self._layout.allocate(self._layout.action, count), device)
        self._no = torch.zeros(count, dtype=torch.bool, device=device)
        self._in_episode, self._version = self._no.clone(), torch.zeros_like(ids)
        self._return, self._episode_length = torch.zeros_like(ids).double(), torch.zeros_like(ids)
        self._seen = envs.first_seen
        self._is_new, self._owes_reset, self._dropped = True, False, 0
        self._waiting_seconds = self._acting_seconds = 0.0
        self._timed_at = time.monotonic()
        self._inference = spec.make_tensor_inference(self._copy, self._advance)
        self.path = self._inference.path

    def publish(self, versions: Sequence[int]) -> None:
        with span("publishing"):
            self._copy.follow()
            self._inference.follow()
        self._version.fill_(versions[0])

    def wait(
        self, min_versions: Sequence[int], should_stop: Callable[[], bool]
    ) -> list[int] | None:
        start = time.monotonic()
        try:
            while True:
                self._dropped += self._columns.drop_older_than(min_versions[0])
                if should_stop():
                    return None
                if self._columns.num_finished >= self._batch_size:
                    return [self._columns.num_finished]
                with torch.no_grad():
                    self._step()
        finally:
            self._waiting_seconds += time.monotonic() - start

    def take(self, policy: int, waiting: int) -> tuple[Rollout, TensorSummary]:
        rows, state, env_id = taken = self._columns.take(self._batch_size)
        _check_finite(taken)
        action, log_prob = optree.tree_map(lambda leaf: leaf[:-1], (rows.action, rows.log_prob))
        results = rows.terminated[1:], rows.valid[1:], rows.version[:-1]
        rollout = Rollout(rows.step, rows.extras, action, log_prob, *results, state, env_id)
        dropped, self._dropped = self._dropped, 0
        return rollout, _summarise(rows, self._columns.num_finished, dropped)

    def blank_rollout(self, policy: int) -> Rollout:
        return to_device(self._layout.blank_rollout(self._length, 0), self._device)

    def take_times(self) -> Times:
        wall, self._timed_at = time.monotonic() - self._timed_at, time.monotonic()
        times = Times(wall, wall - self._waiting_seconds, self._acting_seconds)
        self._waiting_seconds = self._acting_seconds = 0.0
        return times

    def set_env_options(self, env_options: bytes) -> None:
        if (options := json.loads(env_options or b"{}")) != self._envs.options:
            self._envs.options = options
            # Any other resets its envs out of our reach, so this is its one chance to hear.
            self._owes_reset = self._envs.mode is not AutoresetMode.DISABLED

    def copy_agent(self, policy: int) -> Agent:
        self._copy.copy_state_to(agent := copy.deepcopy(self._copy.agent))
        return agent

    def watch_layers(self) -> None:
        self._copy.watch_layers()

    def close(self) -> None:
        del self._columns, self._inference

    def _step(self) -> None:
        if self._is_new or self._owes_reset:
            self._open_episodes(_ALL, self._envs.reset() if self._owes_reset else self._seen)
            self._is_new = self._owes_reset = False
            return
        with span("waiting for envs"):
            result = self._envs.step(self._action)
        if (mode := self._envs.mode) is AutoresetMode.NEXT_STEP:
            self._continue_episodes(result)
            return
        has_ended = result.terminated | result.truncated
        if not len(ended := np.flatnonzero(has_ended.cpu())):
            self._continue_episodes(result)
        elif mode is AutoresetMode.DISABLED:
            self._continue_episodes(result)
            self._open_episodes(ended, self._envs.reset(has_ended))
        else:
            # With no final observation the one before stands in, so a time limit is still no end.
            final = result.final or self._seen._replace(info=result.seen.info)
            seen = optree.tree_map(functools.partial(where, has_ended), final, result.seen)
            self._continue_episodes(result._replace(seen=seen))
            self._open_episodes(ended, result.seen)

    def _continue_episodes(self, result: Stepped) -> None:
        self._seen, start = result.seen, time.monotonic()
        with span("acting"):
            row, state = self._inference.answer(result._replace(final=None))
        self._acting_seconds += time.monotonic() - start
        self._columns.write(_ALL, row, state)

    def _advance(self, result: Stepped) -> tuple[_Row, Nest]:
        """A row for every env. One whose episode ended a step ago has now been reset."""
        valid = self._in_episode.clone()
        has_ended = (result.terminated | result.truncated) & valid
        torch.logical_not(has_ended, out=self._in_episode)
        reward, first = result.reward.where(valid, 0.0), ~valid
        self._return.add_(reward).masked_fill_(first, 0.0)
        self._episode_length.add_(1).masked_fill_(first, 0)
        action = optree.tree_map(lambda leaf: where(valid, leaf, 0), self._action)
        step = Step(result.seen.observation, action, reward, first, result.seen.info)
        return self._act(_ALL, step, (result.terminated & valid, valid, has_ended))

    def _open_episodes(self, envs: _Envs, seen: Seen) -> None:
        index, no, start = self._columns.index_of(envs), self._no, time.monotonic()
        self._return[index], self._episode_length[index] = 0, 0
        action = optree.tree_map(torch.zeros_like, self._action)
        step = Step(seen.observation, action, no.float(), ~no, seen.info)
        step, no = optree.tree_map(lambda leaf: leaf[index], (step, no))
        with span("acting"):
            row, state = self._act(index, step, (no, no, no))
        self._acting_seconds += time.monotonic() - start
        self._columns.write(envs, row, state)
        self._in_episode.fill_(True)
        self._seen = seen

    def _act(
        self, index: slice | Tensor, step: Step, results: tuple[Tensor, Tensor, Tensor]
    ) -> tuple[_Row, Nest]:
        """Returns the row of these envs, and their state before it."""
        step = step._replace(env_id=self._seen_ids[index])
        state = optree.tree_map(lambda leaf: leaf[index].clone(), self._state)
        with as_acting(torch.no_grad):
            # Copies, because an agent may write to what it is given.
            inputs = optree.tree_map(lambda leaf: leaf[None].clone(), step)
            result = self._copy.agent.act(inputs, optree.tree_map(torch.clone, state))
            answer, next_state = check_result(result, self._layout, len(step.first))
        action, log_prob, extras = optree.tree_map(lambda leaf: leaf[0], answer)
        kept = (self._action, self._state), (action, next_state)
        optree.tree_map_(lambda old, new: old.__setitem__(index, new), *kept)
        totals = self._return[index], self._episode_length[index]
        return _Row(step, extras, action, log_prob, self._version[index], *results, *totals), state


class _Columns:
    """The column that each env is writing, and those that are finished, oldest first."""

    def __init__(self, env_id: Tensor, length: int) -> None:
        self._env_id, self._length = env_id, length
        self._next_row = np.zeros(len(env_id), np.int64)  # On the host, so nothing waits for it.
        self._rows: list[Tensor] = []  # [T + 1, N, ...]
        self._finished: collections.deque[_Finished] = collections.deque()
        self.num_finished = 0

    def index_of(self, envs: _Envs) -> slice | Tensor:
        is_all = isinstance(envs, slice) or len(envs) == len(self._env_id)
        return _ALL if is_all else torch.from_numpy(envs).to(self._env_id.device)

    def write(self, envs: _Envs, row: _Row, state: Nest) -> None:
        """`state` is that before the row. The first write is for all envs."""
        if not self._rows:
            leaves, self._structure = optree.tree_flatten(row)
            self._rows = [it.new_empty(self._length + 1, *it.shape) for it in leaves]
            self._by_time = list(zip(*self._rows, strict=True))
            self._state = optree.tree_map(torch.clone, state)
        rows, positions = self._next_row[envs], np.arange(len(self._env_id))[envs]
        leaves = self._structure.flatten_up_to(row)
        if len(rows) == len(self._env_id) and (rows == rows[0]).all():
            torch._foreach_copy_(self._by_time[rows[0]], leaves)
        else:
            place = tuple(torch.from_numpy(np.stack([rows, positions])).to(self._env_id.device))
            for kept, leaf in zip(self._rows, leaves, strict=True):
                kept[place] = leaf
        if len(full := np.flatnonzero(rows == self._length)):
            own = _ALL if len(full) == len(rows) else torch.from_numpy(full)
            self._finish(positions[full], optree.tree_map(lambda leaf: leaf[own], state))
        self._next_row[envs] += 1

    def take(self, count: int) -> _Finished:
        parts = []
        self.num_finished -= count
        while count:
            part = self._finished.popleft()
            if len(part.env_id) > count:
                self._finished.appendleft(part.columns(slice(count, None)))
                part = part.columns(torch.arange(count, device=part.env_id.device))
            parts.append(part)
            count -= len(part.env_id)
        if len(parts) == 1 and parts[0].rows.valid.is_contiguous():
            return parts[0]
        rows = optree.tree_map(lambda *it: torch.cat(it, 1), *(part.rows for part in parts))
        return _Finished(rows, *optree.tree_map(lambda *it: torch.cat(it), *(p[1:] for p in parts)))

    def drop_older_than(self, version: int) -> int:
        """Returns how many columns it dropped."""
        if version <= 0 or not self._finished:
            return 0
        fresh = (part.columns(part.rows.version[0] >= version) for part in self._finished)
        self._finished = collections.deque(part for part in fresh if len(part.env_id))
        before, self.num_finished = self.num_finished, sum(len(it.env_id) for it in self._finished)
        return before - self.num_finished

    def _finish(self, envs: NDArray[np.int64], state: Nest) -> None:
        """Their last row becomes the first of their next column, before which they had `state`."""
        index = self.index_of(envs)
        whole = _Finished(self._structure.unflatten(self._rows), self._state, self._env_id)
        part = whole.columns(index)
        self._finished.append(optree.tree_map(torch.clone, part) if index is _ALL else part)
        for kept in self._rows:
            kept[0, index] = kept[-1, index]
        optree.tree_map_(lambda old, new: old.__setitem__(index, new), self._state, state)
        self._next_row[envs], self.num_finished = 0, self.num_finished + len(envs)


def _check_finite(columns: _Finished) -> None:
    rows = columns.rows
    named = [("an observation", it) for it in optree.tree_leaves(rows.step.observation)]
    named += [("a reward", rows.step.reward), ("", rows.log_prob)]
    named = [pair for pair in named if pair[1].is_floating_point()]
    # Zero times a value is zero, unless that is NaN or infinite.
    for (words, leaf), total in zip(
        named, torch.stack([(0 * it).sum() for _, it in named]).tolist(), strict=True
    ):
        if total and not words:
            raise non_finite_policy()
        if total:
            env = columns.env_id[(~leaf.isfinite()).nonzero()[0, 1]]
            raise EnvError(f"Env {env} gave {words} that is NaN or infinite. Fix the env.")


def _summarise(rows: _Row, queued: int, dropped: int) -> TensorSummary:
    length, version, has_ended = rows.episode_length[1:], rows.version[:-1], rows.has_ended[1:]
    counts = rows.valid[1:].sum(), length.sum(), (length * has_ended).sum(), version[0].min()
    steps, step_sum, length_sum, oldest, version_sum = torch.stack(
        [*counts, version.sum()]
    ).tolist()
    times, columns = has_ended.nonzero().unbind(1)
    returns = rows.episode_return[1:][times, columns].tolist()
    versions = oldest, version_sum / version.numel()
    return TensorSummary(
        steps, step_sum, returns, columns.tolist(), length_sum, *versions, queued, dropped
    )
