"""Counts a run, and sums up all that happened on every learner since the last row of the log."""

import dataclasses
import itertools
import math
import operator
import statistics
import time
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchbeast.agents.data import Summary
from torchbeast.envs.factory import Tasks
from torchbeast.errors import EnvError, UsageError
from torchbeast.fleet.events import Events
from torchbeast.learning.compute import Times

# More would pass the 131,072 characters at which Python's csv module refuses a cell.
MAX_LISTED_RETURNS = 4096

# Summed over the learners when a row is made.
_TALLIES = ("dropped_columns", "env_faults", "server_faults", "lost_episodes")
_COUNTERS = ("steps", "rollouts", "episodes", "updates", "skipped_updates", *_TALLIES)
# The 2019 columns that come from the loss, kept in their place even if an agent has none.
_LOSS_COLUMNS = ("total_loss", "pg_loss", "baseline_loss", "entropy_loss")

LEARNING_COLUMN, INFERENCE_COLUMN = "busy/learning", "busy/inference"
# The weight of a row halves in this many seconds. Stages take turns in bursts.
_HALF_LIFE_SECONDS = 5.0

ADVICE = {
    "envs": "raise --num_servers or --groups_per_server, or add --env_servers",
    "inference": "raise --num_actors, or with a GPU try --acting_device",
    "learning": "try --num_learners or --torch_threads, if a core is idle",
}

# Judged over this many episodes at most, so that an env that breaks late is noticed.
_WINDOW_EPISODES = 1000
# The least faults, and the share of the episodes that may be lost to them. So many cannot be
# chance. A run that has ended can gather no more.
_WHILE_RUNNING, _AT_THE_END = (20, 0.25), (5, 0.5)
# Faults that are rarer than this are survived, though an env whose episodes never end loses all.
_RARE_STEPS = 10_000


@dataclasses.dataclass
class _Report:
    """One learner's part of a row."""

    seconds: float = 0.0
    steps: int = 0
    episode_step_sum: int = 0
    returns: list[list[float]] = dataclasses.field(default_factory=list)  # For each rollout.
    tasks: list[list[int]] = dataclasses.field(default_factory=list)  # Of those, if several.
    policies: list[list[int]] = dataclasses.field(default_factory=list)  # Too, with players.
    length_sum: int = 0
    lag_sum: float = 0.0
    max_lag: int = 0
    queued_columns: int = 0
    dropped_columns: int = 0
    env_faults: int = 0
    server_faults: int = 0
    lost_episodes: int = 0
    last_fault: str = ""
    servers_up: list[str] = dataclasses.field(default_factory=list)
    timed_seconds: float = 0.0
    learning_seconds: float = 0.0
    inference_seconds: float = 0.0
    updates: int = 0  # This and the next are since the start of the run.
    skipped_updates: int = 0
    values: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # A sum and a count.


class Metrics:
    """`steps` grows at a sync. Episodes and the tallies are counted when a row is made."""

    def __init__(self, tasks: Tasks, policies: Sequence[str] = ()) -> None:
        """`policies` have names if the env has players."""
        self.steps = self.unsettled_steps = self.rollouts = self.episodes = 0
        self.updates = self.skipped_updates = self.dropped_columns = 0
        self.env_faults = self.server_faults = self.lost_episodes = 0
        self.by_optimizer = Counter[str]()  # The last two for each named optimiser, as columns.
        self.last_fault = ""
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.seen_info_keys: set[str] = set()
        self._tasks, self._by_task = tasks, Scores(tasks.names * (len(tasks.names) > 1))
        self._by_policy, self._has_players = Scores(policies), bool(policies)
        self._report, self._reported_at = _Report(), time.monotonic()
        self._reserved = {"_tick", "_time", *self._row([self._report], [])} - set(_LOSS_COLUMNS)
        self._reserved.update(self._by_task.add([], []), self._by_policy.add([], []))

    @property
    def seconds_since_row(self) -> float:
        return time.monotonic() - self._reported_at

    def add_rollout(self, summary: Summary, env_id: Tensor, policy: int, version: int) -> None:
        """`version` is that of the policy's weights now."""
        report = self._report
        report.steps += summary.valid_steps
        report.episode_step_sum += summary.episode_step_sum
        report.returns.append(summary.episode_returns)
        if len(self._tasks.names) > 1:
            env_ids = env_id.tolist()
            report.tasks.append([self._tasks.of(env_ids[at]) for at in summary.episode_columns])
        if self._has_players:
            report.policies.append([policy] * len(report.returns[-1]))
        report.lost_episodes += summary.lost_episodes
        report.length_sum += summary.episode_length_sum
        report.lag_sum += version - summary.mean_version
        report.max_lag = max(report.max_lag, version - summary.oldest_version)
        report.queued_columns = summary.queued_columns
        report.dropped_columns += summary.dropped_columns
        self.unsettled_steps += summary.valid_steps

    def add_times(self, times: Times) -> None:
        self._report.timed_seconds += times.wall
        self._report.learning_seconds += times.learning
        self._report.inference_seconds += times.inference

    def add_events(self, events: Events) -> None:
        self._report.env_faults += events.env_faults
        self._report.server_faults += events.server_faults
        self._report.servers_up = events.servers_up
        if events.env_faults or events.server_faults:
            self._report.last_fault = events.last_fault

    def settle_steps(self, of_all_learners: int) -> None:
        self.steps += of_all_learners
        self.unsettled_steps = 0

    def add_values(self, values: Mapping[str, SupportsFloat]) -> None:
        if taken := self._reserved.intersection(values):
            raise UsageError(f"The log has its own column {min(taken)}. Name yours otherwise.")
        for name, value in values.items():
            self.add_sum(name, float(value), 1)

    def count_step(self, is_applied: bool, suffix: str) -> None:
        """A step that was taken or skipped. `suffix` has its optimiser's name, if any."""
        self.updates += is_applied
        self.skipped_updates += not is_applied
        if suffix:
            self.by_optimizer[f"updates{suffix}"] += is_applied
            self.by_optimizer[f"skipped_updates{suffix}"] += not is_applied

    def add_info(self, info: Mapping[str, Tensor], keys: Sequence[str]) -> None:
        """`info` is a rollout's. Its row 0 was counted as the last row of an earlier one."""
        for key in keys:
            if count := int(info[f"_{key}"][1:].sum()):
                self.seen_info_keys.add(key)
            if info[key].dim() == 2:
                self.add_sum(f"info/{key}", float(info[key][1:].double().sum()), count)

    def drop_values(self, name: str) -> None:
        """Forgets this log column's values since the last row."""
        self._report.values.pop(name, None)

    def add_sum(self, name: str, total: float, count: int) -> None:
        so_far = self._report.values.setdefault(name, [0.0, 0])
        so_far[0] += total
        so_far[1] += count

    def take_report(self) -> dict[str, Any]:
        """As JSON data, for `merge`."""
        counts = {"updates": self.updates, "skipped_updates": self.skipped_updates}
        report = vars(self._report) | counts | {"seconds": self.seconds_since_row}
        self._report, self._reported_at = _Report(), time.monotonic()
        return report

    def merge(self, taken: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
        """The row of every learner's report, or None if nothing happened."""
        reports = [_Report(**report) for report in taken]
        if not any(r.returns or r.values or r.env_faults or r.server_faults for r in reports):
            return None
        returns = _in_turn([report.returns for report in reports])
        tasks = _in_turn([report.tasks for report in reports])
        self.episodes += len(returns)
        self.last_fault = next(filter(None, (r.last_fault for r in reports)), self.last_fault)
        for name in _TALLIES:
            setattr(self, name, getattr(self, name) + sum(getattr(r, name) for r in reports))
        self.recent_returns += returns
        by_policy = self._by_policy.add(_in_turn([report.policies for report in reports]), returns)
        return self._row(reports, returns) | self._by_task.add(tasks, returns) | by_policy

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return counters | {
            "by_optimizer": dict(self.by_optimizer),
            "recent_returns": list(self.recent_returns),
            "recent_returns_by_task": self._by_task.state_dict(),
            "recent_returns_by_policy": self._by_policy.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any], has_same_task: bool) -> None:
        # A 2019 checkpoint has only some of these.
        for name in _COUNTERS:
            setattr(self, name, saved.get(name, 0))
        self.by_optimizer = Counter(saved.get("by_optimizer", {}))
        if has_same_task:
            self.recent_returns.extend(saved.get("recent_returns", ()))
            self._by_task.load_state_dict(saved.get("recent_returns_by_task", {}))
            self._by_policy.load_state_dict(saved.get("recent_returns_by_policy", {}))

    def _row(self, reports: Sequence[_Report], returns: list[float]) -> dict[str, Any]:
        def total(name: str) -> Any:
            return sum(getattr(report, name) for report in reports)

        return {
            "step": self.steps,
            "episode_returns": tuple(returns[-MAX_LISTED_RETURNS:]),
            "mean_episode_return": _ratio(sum(returns), len(returns)),
            "mean_episode_step": _ratio(total("episode_step_sum"), total("steps")),
            **dict.fromkeys(_LOSS_COLUMNS),
            "learner_queue_size": total("queued_columns"),
            "episodes": len(returns),
            "mean_episode_length": _ratio(total("length_sum"), len(returns)),
            "mean_return_100": _ratio(sum(self.recent_returns), len(self.recent_returns)),
            "total_episodes": self.episodes,
            # Under --sync_every, each learner skips on its own.
            "updates": reports[0].updates,
            "skipped_updates": max(report.skipped_updates for report in reports),
            "steps_per_second": _ratio(total("steps"), reports[0].seconds),
            "mean_policy_lag": _ratio(total("lag_sum"), sum(len(r.returns) for r in reports)),
            "max_policy_lag": max(report.max_lag for report in reports),
            **{name: getattr(self, name) for name in _TALLIES},
            "servers_up": len({name for report in reports for name in report.servers_up}),
            LEARNING_COLUMN: _ratio(total("learning_seconds"), total("timed_seconds")),
            INFERENCE_COLUMN: _ratio(total("inference_seconds"), total("timed_seconds")),
            **_merge_values(reports),
            **self.by_optimizer,
        }


def as_numbers(name: str, value: Any) -> NDArray[np.float64]:
    """A flat copy of what a user logs: a number, a list, an array or a tensor."""
    try:
        if isinstance(value, Tensor):
            value = value.detach().double().cpu().numpy()
        elif isinstance(value, list | tuple):
            value = np.concatenate([[], *(as_numbers(name, part) for part in value)])
        elif not isinstance(value, np.ndarray):
            value = float(value)
        return np.array(value, np.float64).ravel()
    except (TypeError, ValueError):
        raise UsageError(f"The log takes numbers, but {name} is {value!r:.60}.") from None


def _in_turn(by_learner: Sequence[list[list[Any]]]) -> list[Any]:
    """Rollout by rollout, so that the last 100 episodes are not all of the last learner."""
    turns = itertools.zip_longest(*by_learner, fillvalue=[])
    return [value for parts in turns for part in parts for value in part]


def _merge_values(reports: Sequence[_Report]) -> dict[str, float]:
    merged = {}
    for name in dict.fromkeys(name for report in reports for name in report.values):
        sums, counts = zip(*(r.values[name] for r in reports if name in r.values), strict=True)
        # A loss is a sum over the batch, of which each learner has a part.
        is_loss = name.endswith("_loss") or name.partition("/")[0].endswith("_loss")
        is_summed = is_loss and not name.startswith("info/")
        merged[name] = (
            sum(map(_ratio, sums, counts)) if is_summed else _ratio(sum(sums), sum(counts))
        )
    return merged


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan


class Scores:
    """The log's columns for each of some tasks, or of some policies."""

    def __init__(self, names: Sequence[str]) -> None:
        self._recent = {name: deque[float](maxlen=100) for name in names}

    def add(self, owners: Sequence[int], returns: Sequence[float]) -> dict[str, float]:
        """Takes a row's episodes, each with its place in the names, and returns its columns."""
        ended: list[list[float]] = [[] for _ in self._recent]
        for owner, value in zip(owners, returns, strict=False):
            ended[owner].append(value)
        columns: dict[str, float] = {}
        for (name, recent), own in zip(self._recent.items(), ended, strict=True):
            recent += own
            columns[f"episodes/{name}"] = len(own)
            columns[f"mean_episode_return/{name}"] = _mean(own)
            columns[f"mean_return_100/{name}"] = _mean(recent)
        return columns

    def state_dict(self) -> dict[str, list[float]]:
        return {name: list(recent) for name, recent in self._recent.items()}

    def load_state_dict(self, saved: Mapping[str, Sequence[float]]) -> None:
        for name, recent in self._recent.items():
            recent += saved.get(name, ())


def _mean(values: Collection[float]) -> float:
    return statistics.fmean(values) if values else math.nan


class Bottleneck:
    """Which stage holds a run back, judged by where its time goes."""

    def __init__(self, now: float) -> None:
        self._time = now
        self._seconds = self._learning = self._inference = 0.0

    def add(self, row: Mapping[str, Any]) -> None:
        seconds, self._time = max(0.0, row["_time"] - self._time), row["_time"]
        if math.isfinite(row[LEARNING_COLUMN]):
            kept = 0.5 ** (seconds / _HALF_LIFE_SECONDS)
            self._seconds = kept * self._seconds + seconds
            self._learning = kept * self._learning + seconds * row[LEARNING_COLUMN]
            self._inference = kept * self._inference + seconds * row[INFERENCE_COLUMN]

    @property
    def stage(self) -> str:
        """The busiest. When neither of the other two works, both are waiting for the envs."""
        busy = {"learning": self._learning, "inference": self._inference}
        busy["envs"] = self._seconds - max(busy.values())
        return max(busy, key=busy.__getitem__)


class LostEpisodes:
    """Ends a run whose envs fail so often that its score would be that of the survivors.

    The counts change only as a row is made, so all learners decide alike.
    """

    def __init__(self, num_envs: int, metrics: Metrics) -> None:
        self._num_envs, self._metrics = num_envs, metrics
        self._start = self._counts()

    def check(self, is_last: bool) -> EnvError | None:
        """Returns the error that should end the run, if any."""
        lost, ended, steps, faults = map(operator.sub, self._counts(), self._start)
        fewest, share = _AT_THE_END if is_last else _WHILE_RUNNING
        # The episodes that are under way may yet end.
        is_most = lost > share * (lost + ended + self._num_envs * (not is_last or not ended))
        if not (is_most and faults >= steps / _RARE_STEPS):
            if lost + ended >= max(_WINDOW_EPISODES, 4 * self._num_envs):
                self._start = self._counts()
        elif faults >= fewest:
            return EnvError(
                f"{lost} of the last {lost + ended} episodes were lost to faults, so a score "
                f"would count only the survivors. The last time, {self._metrics.last_fault}"
            )
        return None

    def _counts(self) -> tuple[int, int, int, int]:
        metrics = self._metrics
        faults = metrics.env_faults + metrics.server_faults
        return metrics.lost_episodes, metrics.episodes, metrics.steps, faults
