"""--eval_interval: scores the run while it trains. Each learner plays its share of the envs."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from torchbeast.acting.actor import Actor
from torchbeast.collective.group import Group, gather_json
from torchbeast.collective.shares import share_of
from torchbeast.config import Config
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.tasks import Tasks
from torchbeast.errors import EnvError, UsageError
from torchbeast.evaluation.episodes import Episode, Exam, play
from torchbeast.evaluation.scores import count_envs, summarise
from torchbeast.journal import Journal, News


class Examiner:
    def __init__(
        self,
        config: Config,
        factory: EnvFactory,
        actor: Actor,
        learners: Group,
        journal: Journal,
        cores: int,
        device: torch.device,
    ) -> None:
        self._actor, self._learners, self._journal = actor, learners, journal
        count, episodes_each = count_envs(config)
        # Simulators take ports by index, so these come after those of training.
        first, own = config.num_actors, share_of(count, learners.rank, learners.size)
        self._tasks = Tasks.of_run(config.env, range(first, first + count))
        config = config.model_copy(update={"env_options": {}})
        env_ids = range(first + own.start, first + own.stop)
        self._exam = Exam(config, factory, self._tasks, env_ids, episodes_each, cores, device)

    def __call__(self, should_stop: Callable[[], bool]) -> dict[str, float]:
        """All learners call it together, and get the same columns; none if any could not play."""
        parts = gather_json(self._learners, self._play(should_stop))
        if any(part is None for part in parts):
            return {}
        score = summarise([Episode(*episode) for part in parts for episode in part], self._tasks)
        columns = _columns(score, "")
        for name, figures in score.get("tasks", {}).items():
            columns |= _columns(figures, f"/{name}")
        return columns

    def _play(self, should_stop: Callable[[], bool]) -> list[Episode] | None:
        def hear(news: News) -> bool:
            for level, text in news.messages:
                self._journal.say(level, f"In evaluation: {text}")
            return should_stop()

        agent = self._actor.copy_agent()
        # Otherwise acting is drawing from the same stream meanwhile, and must not be set back.
        with torch.random.fork_rng(_gpus(self._exam.device), self._exam.config.deterministic):
            try:
                return play(self._exam, lambda _: agent, hear)
            except (EnvError, UsageError) as error:
                self._journal.say(logging.WARNING, f"Evaluation failed; training goes on. {error}")
                return None


def _gpus(device: torch.device) -> list[torch.device]:
    return [device] * (device.type == "cuda")


def _columns(figures: dict[str, Any], suffix: str) -> dict[str, float]:
    names = ("mean_return", "episodes", "cut_episodes", "mean_length")
    values = {name: figures[name] for name in names}
    values |= zip(("ci95_low", "ci95_high"), figures["ci95"] or (), strict=False)
    return {f"eval/{name}{suffix}": value for name, value in values.items()}
