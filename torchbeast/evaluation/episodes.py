"""Plays equally many episodes in each env, so that short ones are not favoured."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchbeast._core import RolloutSummary
from torchbeast.acting.devices import Devices
from torchbeast.acting.fleet import Fleet
from torchbeast.acting.offers import Offer
from torchbeast.acting.schedules import TurnTakingActor
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Rollout
from torchbeast.config import Config
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.tasks import Tasks
from torchbeast.journal import News
from torchbeast.learners.share import Share


class Episode(NamedTuple):
    env_id: int
    total_reward: float
    length: int
    is_cut: bool
    fault: str | None = None  # If that is what cut it.


class Exam(NamedTuple):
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


def play(
    exam: Exam, make_agent: Callable[[Offer], Agent], hear: Callable[[News], bool]
) -> list[Episode] | None:
    """`hear` gets the fleet's news, and may return True to stop. The result is then None."""
    size = len(exam.env_ids)
    # With one step a rollout, an episode's end and its cut cannot change places.
    config = exam.config.model_copy(
        update={"unroll_length": 1, "episodic_life": False, "deterministic": False}
        # Training's servers listen there.
        | {"pipes_basename": None, "shard": False}
    )
    share = Share(exam.env_ids, size, 2 * size, exam.cores, exam.tasks, 0, exam.vector_size)
    sheet = _Sheet(exam.env_ids, exam.episodes_each, config.eval_max_episode_steps)
    # Not every env can be reset in mid-episode. When only those that were cut remain, all restart.
    for start in range(exam.episodes_each if size else 0):
        with contextlib.ExitStack() as parts:
            fleet = Fleet(config, share, exam.factory, FIRST_SEED_KEY + start)
            parts.callback(fleet.close)
            while not fleet.wait_for_offer(_POLL_SECONDS):
                if hear(fleet.journal.take()):
                    return None
            agent = make_agent(fleet.offer())
            in_lockstep = config.model_copy(update={"deterministic": True})
            actor = TurnTakingActor(agent, fleet, in_lockstep, share, Devices(exam.device))
            parts.callback(actor.close)
            actor.publish(0)
            if not _fill(sheet, actor, fleet, hear):
                return None
        if sheet.is_full:
            break
    return sheet.episodes


def _fill(
    sheet: "_Sheet", actor: TurnTakingActor, fleet: Fleet, hear: Callable[[News], bool]
) -> bool:
    sheet.begin()
    # The envs of a remote server that is down wait for it, and so does the score.
    fleet.expect_every_server()
    while sheet.is_playing:
        if not (taken := actor.next_rollout(0, lambda: hear(fleet.journal.take()))):
            return False
        sheet.add(*taken)
        if sheet.has_unexplained_losses:
            sheet.explain_losses(fleet.last_fault())
    return not hear(fleet.journal.take())


class _Sheet:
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

    def add(self, rollout: Rollout, summary: RolloutSummary) -> None:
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
