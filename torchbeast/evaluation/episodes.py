"""Plays equally many episodes in each env, so that short ones are not favoured, and scores them."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbeast.acting.devices import Devices
from torchbeast.acting.lockstep import TurnTakingActor
from torchbeast.acting.policy import PolicySpec
from torchbeast.acting.source import RolloutSource
from torchbeast.acting.tensor_actor import TensorActor
from torchbeast.acting.tensor_envs import TensorEnvs
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Rollout, Summary
from torchbeast.envs.factory import EnvFactory, Tasks
from torchbeast.errors import EnvError, UsageError
from torchbeast.fleet.events import Events, last_line
from torchbeast.fleet.fleet import Fleet
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.settings.config import Config
from torchbeast.settings.sizes import Share

_MAX_DEFAULT_ENVS = 32


class Episode(NamedTuple):
    """One that an evaluation has played."""

    env_id: int
    total_reward: float
    length: int
    is_cut: bool
    fault: str | None = None  # If that is what cut it.


class Evaluation(NamedTuple):
    """Which envs play, where, and how many episodes."""

    config: Config  # Says where the envs run.
    factory: EnvFactory
    tasks: Tasks
    env_ids: range
    episodes_each: int
    cores: int
    device: torch.device
    vector_size: int  # Each group gets a multiple of this many envs.


# Apart from those of training, which count the resumes in this place.
FIRST_SEED_KEY = 2**31
_POLL_SECONDS = 0.1


Hear = Callable[[Events], bool]  # Gets the fleet's events, and may return True to stop.


def play(
    evaluation: Evaluation, make_agent: Callable[[EnvSpaces], Agent], hear: Hear
) -> list[Episode] | None:
    """For a single-agent env. The result is None if `hear` has stopped it."""

    def make_specs(env: EnvSpaces) -> list[PolicySpec]:
        if env.players:
            raise UsageError("This env has players, and the run's env had none.")
        return [PolicySpec(make_agent(env), env)]

    is_tensor = evaluation.config.vector_env == "tensor"
    max_steps = evaluation.config.eval_max_episode_steps
    counter = _EpisodeCounter(evaluation.env_ids, evaluation.episodes_each, max_steps)
    # Not every env can be reset in mid-episode. When only those that were cut remain, all restart.
    for start in range(evaluation.episodes_each if evaluation.env_ids else 0):
        with (_acting_on_tensors if is_tensor else acting_on)(
            evaluation, start, make_specs, hear
        ) as started:
            if not started:
                return None
            started[0].publish([0])
            if not _fill(counter, started[0], started[1], hear):
                return None
        if counter.is_full:
            break
    return counter.episodes


@contextlib.contextmanager
def acting_on(
    evaluation: Evaluation,
    start: int,
    make_specs: Callable[[EnvSpaces], Sequence[PolicySpec]],
    hear: Hear,
) -> Iterator[tuple[TurnTakingActor, Fleet] | None]:
    """Starts a fleet, with other seeds for each `start`. Yields None if `hear` has stopped it."""
    config, factory, tasks, env_ids, _, cores, device, vector_size = evaluation
    # Training's servers may be listening on --pipes_basename.
    config = config.model_copy(
        update={"episodic_life": False, "deterministic": False, "pipes_basename": None}
    )
    share = Share(env_ids, len(env_ids), len(env_ids), cores, tasks, 0, vector_size)
    with contextlib.ExitStack() as parts:
        fleet = Fleet(config, share, factory, FIRST_SEED_KEY + start, config.eval_max_episode_steps)
        parts.callback(fleet.close)
        while not fleet.wait_for_env_spaces(_POLL_SECONDS):
            if hear(fleet.event_log.take()):
                yield None
                return
        # With one step a rollout, an episode's end and its cut cannot change places.
        actor = TurnTakingActor(make_specs(fleet.env_spaces()), fleet, share, 1, Devices(device))
        parts.callback(actor.close)
        # The envs of a remote server that is down wait for it, and so does the score.
        fleet.expect_every_server()
        yield actor, fleet


@contextlib.contextmanager
def _acting_on_tensors(
    evaluation: Evaluation,
    start: int,
    make_specs: Callable[[EnvSpaces], Sequence[PolicySpec]],
    hear: Hear,
) -> Iterator[tuple[TensorActor, TensorEnvs]]:
    config, factory, tasks, env_ids, _, cores, device, _ = evaluation
    share = Share(env_ids, len(env_ids), len(env_ids), cores, tasks)
    envs = TensorEnvs(config, share, factory, FIRST_SEED_KEY + start, device)
    with contextlib.closing(envs):
        yield TensorActor(make_specs(envs.env_spaces()), envs, len(env_ids), 1, device), envs


def _fill(
    counter: "_EpisodeCounter", actor: RolloutSource, fleet: Fleet | TensorEnvs, hear: Hear
) -> bool:
    counter.begin()
    while counter.is_playing:
        if not (waiting := actor.wait([0], lambda: hear(fleet.event_log.take()))):
            return False
        rollout, summary = actor.take(0, waiting[0])
        assert summary
        counter.add(rollout, summary)
        if counter.has_unexplained_losses:
            counter.explain_losses(fleet.last_fault())
    return not hear(fleet.event_log.take())


class _EpisodeCounter:
    def __init__(self, env_ids: range, episodes_each: int, max_steps: int) -> None:
        self.episodes: list[Episode] = []
        self._left = dict.fromkeys(env_ids, episodes_each)
        self._max_steps, self.has_unexplained_losses = max_steps, False

    @property
    def is_full(self) -> bool:
        return not any(self._left.values())

    @property
    def is_playing(self) -> bool:
        return bool(self._so_far)

    def begin(self) -> None:
        # The return and length of each env that owes an episode and is in one that can count.
        self._so_far = {env: (0.0, 0) for env, left in self._left.items() if left}

    def add(self, rollout: Rollout, summary: Summary) -> None:
        ended = dict(zip(summary.episode_columns, summary.episode_returns, strict=True))
        columns = rollout.env_id, rollout.steps.first[0], rollout.valid[0], rollout.steps.reward[1]
        for column, (env, is_first, is_valid, reward) in enumerate(
            zip(*map(Tensor.tolist, columns), strict=True)
        ):
            if not is_valid:
                # Playing a lost episode again would favour those that do not reach the fault.
                if env in self._so_far and (is_first or self._so_far[env][1]):
                    self._note(Episode(env, *self._so_far[env], is_cut=True, fault=""))
                    self.has_unexplained_losses = True
                self._so_far.pop(env, None)
                if self._left[env]:
                    self._so_far[env] = 0.0, 0
            elif env in self._so_far:
                total, length = self._so_far[env][0] + reward, self._so_far[env][1] + 1
                self._so_far[env] = total, length
                if column in ended or length == self._max_steps:
                    self._note(Episode(env, ended.get(column, total), length, column not in ended))

    def explain_losses(self, fault: str) -> None:
        self.has_unexplained_losses = False
        self.episodes = [
            episode._replace(fault=fault or "its server left") if episode.fault == "" else episode
            for episode in self.episodes
        ]

    def _note(self, episode: Episode) -> None:
        self.episodes.append(episode)
        self._left[env := episode.env_id] -= 1
        self._so_far[env] = 0.0, 0
        if episode.is_cut or not self._left[env]:
            del self._so_far[env]


def count_envs(config: Config, vector_size: int = 1) -> tuple[int, int]:
    """The number of envs, and of episodes in each. Their product is at least --eval_episodes.

    Each task gets whole vector envs of `vector_size`.
    """
    num_tasks = len(Tasks.names_in(config.env))
    of_each_task = math.ceil(config.eval_episodes / num_tasks)
    if config.eval_num_actors:
        envs_of_each = math.ceil(config.eval_num_actors / num_tasks)
    else:
        most = max(1, min(_MAX_DEFAULT_ENVS, config.num_actors) // num_tasks)
        most = min(most, of_each_task)
        envs_of_each = max(count for count in range(1, most + 1) if of_each_task % count == 0)
        # The exact number of episodes is not worth more than half the envs.
        if 2 * envs_of_each < most:
            envs_of_each = math.ceil(of_each_task / math.ceil(of_each_task / most))
    envs_of_each += -envs_of_each % vector_size
    return envs_of_each * num_tasks, math.ceil(of_each_task / envs_of_each)


def summarise(episodes: Sequence[Episode], tasks: Tasks) -> dict[str, Any]:
    """As JSON data. The pooled figures, and `tasks` with the same for each if there are several.

    Raises EnvError if faults have cut most of the episodes.
    """
    faults = [episode.fault for episode in episodes if episode.fault]
    if 2 * len(faults) > len(episodes):
        raise EnvError(
            f"{len(faults)} of {len(episodes)} episodes were lost to faults, so there is no "
            f"score. The last time, {faults[-1]}"
        )
    episodes = sorted(episodes, key=lambda episode: episode.env_id)
    by_task = {
        name: [e for e in episodes if tasks.of(e.env_id) == task]
        for task, name in enumerate(tasks.names)
    }
    pooled = _figures(episodes, list(by_task.values()))
    pooled["last_fault"] = last_line(faults[-1]) if faults else None
    if len(by_task) == 1:
        return pooled
    return pooled | {"tasks": {name: _figures(own, [own]) for name, own in by_task.items()}}


def _figures(episodes: Sequence[Episode], by_task: Sequence[Sequence[Episode]]) -> dict[str, Any]:
    returns = [episode.total_reward for episode in episodes]
    mean, interval = statistics.fmean(returns), None
    if min(map(len, by_task)) > 1:
        radius = _radius([[episode.total_reward for episode in own] for own in by_task])
        interval = [mean - radius, mean + radius]
    return {
        "mean_return": mean,
        "ci95": interval,
        "episodes": len(episodes),
        "cut_episodes": sum(episode.is_cut for episode in episodes),
        "lost_episodes": sum(bool(episode.fault) for episode in episodes),
        "mean_length": statistics.fmean(episode.length for episode in episodes),
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
    }


def _radius(by_task: Sequence[Sequence[float]]) -> float:
    """Each task's count is fixed, so the gaps between the tasks' means are no uncertainty."""
    counts = np.array([len(returns) for returns in by_task])
    variances = np.array([np.var(returns, ddof=1) for returns in by_task]) * counts
    if not (total := variances.sum()):
        return 0.0
    freedom = 1 / ((variances / total) ** 2 / (counts - 1)).sum()  # Welch and Satterthwaite's.
    return float(student_quantile(0.975, freedom) * total**0.5 / counts.sum())


def student_quantile(probability: float, freedom: float) -> float:
    """With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1)."""
    edges = np.linspace(-np.pi / 2, np.pi / 2, 200_001)
    cumulative = (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return freedom**0.5 * math.tan(np.interp(probability, cumulative / cumulative[-1], edges[1:]))
