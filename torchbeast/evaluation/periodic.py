"""--eval_interval: scores the run while it trains. Each learner plays its share of the envs."""

import logging
import time
from collections.abc import Callable
from typing import Any, Literal

import torch

from torchbeast.acting.policy import PolicySpec
from torchbeast.acting.probes import set_greedy
from torchbeast.acting.source import RolloutSource
from torchbeast.acting.tensor_envs import TensorEnvs
from torchbeast.collective.group import Group, gather_json
from torchbeast.collective.meeting import share_of
from torchbeast.envs.factory import EnvFactory, Tasks
from torchbeast.errors import EnvError, UsageError
from torchbeast.evaluation.episodes import Episode, Evaluation, count_envs, play, summarise
from torchbeast.evaluation.games import Played, play_games, summarise_games
from torchbeast.fleet.events import Events
from torchbeast.fleet.fleet import Fleet
from torchbeast.learning.compute import forked_rng
from torchbeast.players.opponents import RATES, Entrant
from torchbeast.settings.config import Config

_ROLL_CALL_SECONDS = 1.0

_State = Literal["playing", "done", "stopped", "failed"]


class Evaluator:
    """Scores the present weights of a run, on a fleet of its own."""

    def __init__(
        self,
        config: Config,
        factory: EnvFactory,
        actor: RolloutSource,
        learners: Group,
        fleet: Fleet | TensorEnvs,
        cores: int,
        device: torch.device,
        opponent: Entrant | None,
    ) -> None:
        """`actor` and `fleet` are those of training."""
        self._opponent = opponent.specs if opponent else None
        self._actor, self._learners = actor, learners
        self._fleet, self._event_log = fleet, fleet.event_log
        self._players = fleet.env_spaces().players
        size = max(gather_json(learners, fleet.vector_size))
        count, episodes_each = count_envs(config, size)
        self._count = count
        # Simulators take ports by index, so these come after those of training.
        first, own = config.num_actors, share_of(count // size, learners.rank, learners.size)
        self._tasks = Tasks.of_run(config.env, range(first, first + count), size)
        config = config.model_copy(update={"env_options": config.eval_env_options})
        env_ids = range(first + own.start * size, first + own.stop * size)
        self._evaluation = Evaluation(
            config, factory, self._tasks, env_ids, episodes_each, cores, device, size
        )

    def __call__(self, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        """All learners call it together, and get the same columns.

        There are none if any learner could not play. The result is None if any was stopped.
        """
        roll = _RollCall(self._learners, self._evaluation.config.collective_timeout)
        try:
            episodes = self._play(lambda: should_stop() or roll.has_anyone_quit())
            states = roll.wait_for_all("stopped" if episodes is None else "done")
        except (EnvError, UsageError) as error:
            self._warn_of(error)
            states = roll.wait_for_all("failed")
        if "failed" in states:
            return {}
        if "stopped" in states:
            return None
        played = [each for part in gather_json(self._learners, episodes) for each in part]
        try:
            if self._players:
                games = [Played(*each) for each in played]
                score = summarise_games(games, self._tasks, self._players)
            else:
                score = summarise([Episode(*each) for each in played], self._tasks)
        except EnvError as error:
            self._warn_of(error)
            return {}
        columns = _columns(score, "")
        for name, figures in score.get("tasks", {}).items():
            columns |= _columns(figures, f"/{name}")
        return columns

    def _warn_of(self, error: Exception) -> None:
        self._event_log.say(logging.WARNING, f"Evaluation failed. {error}")

    def _play(self, should_stop: Callable[[], bool]) -> list[Episode] | list[Played] | None:
        def hear(events: Events) -> bool:
            for level, text in events.messages:
                self._event_log.say(level, f"In evaluation: {text}")
            return should_stop()

        evaluation, config = self._evaluation, self._evaluation.config
        specs = [
            PolicySpec(self._actor.copy_agent(at), spec.spaces, spec.players, learns=False)
            for at, spec in enumerate(self._actor.specs)
            if spec.learns
        ]
        for spec in specs * config.eval_greedy:
            set_greedy(spec.agent)
        # The envs of a server that is down would never play.
        fleet = self._fleet if isinstance(self._fleet, Fleet) else None
        if fleet:
            evaluation = evaluation._replace(config=config.model_copy(update=fleet.live_servers()))
        # Otherwise acting is drawing from the same stream meanwhile, and must not be set back.
        with forked_rng(evaluation.device, config.deterministic or not fleet):
            if not self._players:
                return play(evaluation, lambda _: specs[0].agent, hear)
            return play_games(evaluation, lambda _: specs, self._opponent, hear, self._count)


class _RollCall:
    """Learners that still play answer those that wait, so no collective lasts an evaluation."""

    def __init__(self, learners: Group, collective_timeout: float) -> None:
        self._learners = learners
        self._seconds = min(_ROLL_CALL_SECONDS, collective_timeout / 4)
        self._called_at = time.monotonic()

    def has_anyone_quit(self) -> bool:
        is_due = time.monotonic() - self._called_at >= self._seconds
        return is_due and not self._call("playing") <= {"playing", "done"}

    def wait_for_all(self, state: _State) -> set[_State]:
        """The others' own deadlines bound this wait."""
        while "playing" in (states := self._call(state)):
            pass
        return states

    def _call(self, state: _State) -> set[_State]:
        states = set(gather_json(self._learners, state))
        self._called_at = time.monotonic()
        return states


def _columns(figures: dict[str, Any], suffix: str) -> dict[str, float]:
    names = ("mean_return", "episodes", "cut_episodes", "lost_episodes", "mean_length")
    values = {name: figures[name] for name in (*names, *RATES) if name in figures}
    values |= zip(("ci95_low", "ci95_high"), figures["ci95"] or (), strict=False)
    return {f"eval/{name}{suffix}": value for name, value in values.items()}
