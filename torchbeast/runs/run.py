"""A run between its updates: the learners count, log, save and end it together."""

import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from torchbeast.agents.data import Rollout, Summary
from torchbeast.collective.group import Group, gather_json
from torchbeast.errors import CollectiveError, Diverged, EnvError, SaveError, UsageError
from torchbeast.fleet.events import MAX_MESSAGES, EventLog, Message
from torchbeast.learning import diagnostics
from torchbeast.learning.compute import Times, Trace
from torchbeast.runs.decision import ROW_SECONDS, StopDecision
from torchbeast.runs.loop_settings import LoopSettings
from torchbeast.runs.metrics import LostEpisodes, Metrics, as_numbers
from torchbeast.runs.policies import Policies
from torchbeast.runs.record import Ending, Record
from torchbeast.runs.replays import Replays
from torchbeast.runs.symptoms import Symptoms
from torchbeast.settings.changes import has_same_task, resumed_options
from torchbeast.settings.config import Config
from torchbeast.settings.saved_values import to_saved

_EVAL_SCORE = "eval/mean_return"
# A key of --info_keys may come only as an episode ends, and not with each.
_EPISODES_WITHOUT_INFO = 200


class Opponents(Protocol):
    """What a run needs of players/league.py."""

    rating: float

    def keep_up(self, metrics: Metrics) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def save(self, flags: Mapping[str, Any], save_index: Callable[[], None], step: int) -> None: ...


class Run:
    """Counts rollouts and updates, logs, evaluates and saves. One rank a disk has a `record`."""

    def __init__(
        self,
        path: Path,
        settings: LoopSettings,
        policies: Policies,
        replays: Replays,
        metrics: Metrics,
        decision: StopDecision,
        learners: Group,
        record: Record | None,
        event_log: EventLog,
        symptoms: Symptoms,
    ) -> None:
        self.path, self.settings, self.metrics = path, settings, metrics
        self.last_row: dict[str, Any] = {}
        self.env_options = settings.at_start.env_options
        # Takes a function that says when to stop. Returns columns for the log, or None if stopped.
        self.evaluator: Callable[[Callable[[], bool]], dict[str, float] | None] | None = None
        self.has_diverged: Callable[[int, Rollout | None], bool] = lambda _policy, _rollout: False
        self.take_over: Callable[[], Record | None] = lambda: None
        # Whether it was told to stop while it had no server, and so may never get a rollout.
        self.is_stranded = False
        self.league: Opponents | None = None
        self._saved_league: dict[str, Any] = {}  # It outlasts a start without self-play.
        self.vector_size = 1
        self.trace: Trace | None = None
        self._evaluated_at = metrics.steps
        self.policies, self._replays, self._decision = policies, replays, decision
        self._learners, self._record = learners, record
        self._event_log = event_log
        # Messages wait for the next row to reach the other ranks' records.
        self._unsent: deque[Message] = deque(maxlen=MAX_MESSAGES)
        self._owes_sync = self._missed_an_evaluation = False
        # What all learners have found wrong together. It is raised once they have saved.
        self._failure: EnvError | None = None
        self._failed_at: int | None = None  # The step at which faults last ended the run.
        self._symptoms = symptoms
        self._lost_episodes = LostEpisodes(self.config.num_actors, metrics)
        self._logged_by_user: set[str] = set()
        self._awaited_info_keys, self._first_episode = self.config.info_keys, metrics.episodes

    @property
    def config(self) -> Config:
        return self.settings.current

    @property
    def step(self) -> int:
        """Several learners count a rollout at the sync after it, so that all have one count."""
        return self.metrics.steps + self.metrics.unsettled_steps * (self._learners.size == 1)

    @property
    def is_finished(self) -> bool:
        return self.metrics.steps >= self.config.total_steps and not self._owes_final_evaluation

    @property
    def _owes_final_evaluation(self) -> bool:
        is_past_the_end = self.metrics.steps >= self.config.total_steps > self._evaluated_at
        return is_past_the_end and bool(self.config.eval_interval)

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Takes from a checkpoint what neither the updater nor the metrics do."""
        self.last_row = saved["stats"] if has_same_task(saved["flags"], self.config) else {}
        self._evaluated_at = saved.get("evaluated_at", self._evaluated_at)
        # Not meta.json's: a start that was killed may have left newer ones there.
        self.env_options = resumed_options(self.config, saved["flags"], saved["env_options"])
        self._missed_an_evaluation = saved.get("missed_an_evaluation", False)
        self._failed_at = saved.get("failed_at")
        self._saved_league = {"league": saved["league"]} if "league" in saved else {}
        self.settings.restore(saved)

    def say(self, message: str, level: int = logging.INFO) -> None:
        if self._record:
            self._record.progress.say(message, level)

    def while_waiting(self) -> bool:
        """Passes on the fleet's events. Returns whether to stop waiting for a rollout."""
        self._take_events()
        has_lost_servers = bool(self.config.env_servers) and not self._event_log.servers_up
        self.is_stranded = has_lost_servers and self._decision.wants_to_stop
        return self._may_stop_alone() or self.is_stranded

    def _take_events(self) -> None:
        self.metrics.add_events(events := self._event_log.take())
        for level, text in events.messages:
            self.say(text, level)
        self._unsent += events.messages

    def _may_stop_alone(self) -> bool:
        """One of several must go on to the next sync, where the others hear of its signal."""
        return self._learners.size == 1 and self._decision.wants_to_stop

    def take_in(self, rollout: Rollout, summary: Summary | None, times: Times) -> Rollout:
        """Counts the chosen policy's rollout, which is blank if it has no `summary`. Returns it."""
        policy, chosen, metrics = self.policies.current, self.policies.chosen, self.metrics
        metrics.add_times(times)
        if summary:
            metrics.add_rollout(summary, rollout.env_id, chosen, policy.rollouts)
            metrics.add_info(rollout.steps.info, self.config.info_keys)
            self._symptoms.add_rollout(rollout, chosen == 0)
            policy.last_rollout = rollout
        metrics.rollouts, policy.rollouts = metrics.rollouts + 1, policy.rollouts + 1
        if self.league:
            metrics.add_sum("rating", self.league.rating, 1)
        self._owes_sync = True
        if self.trace:
            self.trace.note_rollout()
        self.policies.observe(rollout, is_blank=summary is None)
        return rollout._replace(policy=policy.name) if len(self.policies) > 1 else rollout

    def update(self, rollout: Rollout) -> dict[str, float]:
        self.settings.follow_agent()
        steps = self.policies.update(rollout)
        self._owes_sync = False
        unlogged = self._logged_by_user
        if len(self.policies) > 1 and not rollout.valid.any():
            unlogged = unlogged | {*diagnostics.COLUMNS}  # They would be means of no step.
        return self.policies.count(steps, unlogged)

    def log(self, values: Mapping[str, Any]) -> None:
        """A user's column takes the place of a diagnostic of the same name."""
        for name in (values.keys() & diagnostics.COLUMNS) - self._logged_by_user:
            self._logged_by_user.add(name)
            self.metrics.drop_values(name)
        arrays = {name: as_numbers(name, value) for name, value in values.items()}
        self.metrics.add_values({name: it.mean() for name, it in arrays.items() if it.size})
        for name, array in arrays.items():
            if array.size > 1 and self._record:
                self._record.add_histogram(name, self.metrics.steps, array)

    def save_now(self) -> None:
        """All learners call it, unless the reducer is replicated."""
        if self.config.disable_checkpoint:
            raise UsageError("This run has disable_checkpoint, so it cannot save.")
        if self._learners.size == 1 or not self.policies.reducer.is_replicated:
            self.policies.reducer.sync()
            if self._decision.is_anyone_leaving:
                return  # All will save as they leave.
            self._write_row(self._learners)
        self._save()

    def keep_up(self) -> bool:
        """Writes the row and the checkpoint that are due. Returns whether the run goes on."""
        decision, reducer = self._decision, self.policies.reducer
        if self._owes_sync or self._may_stop_alone():
            reducer.skip_step()
            self._owes_sync = False
        if self._is_evaluation_due():
            self._evaluate()
        if decision.is_over or self._failure:
            return False
        if decision.is_row_due:
            self._write_row(self._learners)
            if self.metrics.episodes - self._first_episode >= _EPISODES_WITHOUT_INFO:
                self._warn_of_absent_info()
            if self._has_lost_too_many(is_last=False):
                return False
        # Steps that were skipped may be the start of a divergence.
        is_unsure = self.policies.is_skipping and reducer.is_replicated
        if decision.is_save_due and self.metrics.rollouts and not is_unsure:
            try:
                self._save()
            except SaveError as error:
                self.say(f"{error} Training goes on, and will try again.", logging.WARNING)
        if self.league:
            self.league.keep_up(self.metrics)
        return True

    def close(self, error: BaseException | None) -> None:
        """A rank that fails must not talk: the others are elsewhere, or gone."""
        is_whole = is_saved = False
        has_diverged = isinstance(error, Diverged)
        if self._learners.size == 1:
            self.evaluator = None
        try:
            if error is None or self._learners.size == 1:
                self._leave_together()
                self._write_row_now(self._learners)
                is_whole = True
                self._has_lost_too_many(is_last=self.metrics.steps >= self.config.total_steps)
                is_saved, has_diverged = self._save_last(has_diverged)
                # No rank exits, which torchrun may take for a failure, before that is done.
                self._learners.barrier()
                if error is None:
                    self._check_ending(has_diverged)
        except BaseException as failure:
            error = failure
            raise
        finally:
            try:
                saves_alone = not is_whole and self.policies.reducer.is_replicated
                if saves_alone and not self._record and isinstance(error, CollectiveError):
                    self._record = self.take_over()
                if self._record and isinstance(error, Exception):
                    self._record.note_error(error)
                if self._record and saves_alone:
                    self._write_row_now(None)
                    is_saved, has_diverged = self._save_last(has_diverged)
            finally:
                if self._record:
                    did_all = self.is_finished and not (error or self._missed_an_evaluation)
                    ending = Ending(is_saved, did_all, self._owes_final_evaluation, has_diverged)
                    self._record.close(self.metrics, ending)

    def _check_ending(self, has_diverged: bool) -> None:
        self._warn_of_absent_info()
        if has_diverged:
            raise non_finite_weights()
        if self._failure:
            raise self._failure
        if self._failed_at == self.metrics.steps >= self.config.total_steps:
            raise EnvError("This run lost too many episodes to faults. Start a new one.")

    def _has_lost_too_many(self, is_last: bool) -> bool:
        if error := self._lost_episodes.check(is_last):
            self._failure, self._failed_at = error, self.metrics.steps
        return error is not None

    def _is_evaluation_due(self) -> bool:
        interval, steps, decision = self.config.eval_interval, self.metrics.steps, self._decision
        if not interval or self._failure or decision.is_interrupted or decision.is_anyone_leaving:
            return False
        return self._owes_final_evaluation or steps // interval > self._evaluated_at // interval

    def _evaluate(self) -> None:
        if not self.evaluator:
            return
        if (columns := self.evaluator(lambda: self._decision.wants_to_stop)) is None:
            self._decision.is_interrupted = True
            self.say(f"Step {self.metrics.steps}: evaluation stopped. A resume makes it up.")
            return
        if not columns and self._owes_final_evaluation:
            words = "The final evaluation failed, as the log says above. A resume tries again."
            self._failure = EnvError(words)
            return
        self._evaluated_at = self.metrics.steps
        self._missed_an_evaluation |= not columns
        if columns:
            self.metrics.add_values(columns)
            self._write_row_now(self._learners)
            lost = columns["eval/lost_episodes"]
            words = f", with {lost} episodes cut by the faults above" * bool(lost)
            self.say(f"Step {self.metrics.steps}: evaluated at {columns[_EVAL_SCORE]:.6g}{words}.")
            if not self.config.disable_checkpoint:
                contents = self._checkpoint()
                if self._record:
                    self._record.save_if_best(_EVAL_SCORE, contents)

    def _leave_together(self) -> None:
        # If this rank alone broke out of its loop, it must do what the others do until they hear.
        self._decision.leave()
        if self.keep_up():
            self.policies.choose([0] * len(self.policies))
            self.policies.share_statistics()
        while not self._decision.are_all_leaving:
            self.policies.reducer.sync()

    def _write_row_now(self, learners: Group | None) -> None:
        time.sleep(max(0.0, ROW_SECONDS - self.metrics.seconds_since_row))
        self._write_row(learners)

    def _write_row(self, learners: Group | None) -> None:
        self._decision.is_row_due = False
        self._take_events()
        ours = self.metrics.take_report(), list(self._unsent)
        self._unsent.clear()
        reports, unsent = zip(*(gather_json(learners, ours) if learners else [ours]), strict=True)
        for rank, messages in enumerate(unsent):
            for level, text in messages * (learners is not None and rank != learners.rank):
                self.say(f"Rank {rank}: {text}", level)
        if row := self.metrics.merge(reports):
            row |= self.settings.as_columns()
            if row["skipped_updates"] and not self.last_row.get("skipped_updates"):
                self.say(
                    "A gradient was NaN or infinite, so its update was skipped. "
                    "The log's skipped_updates counts them.",
                    logging.WARNING,
                )
            # A user's column may have a diagnostic's name and another meaning.
            theirs = self._logged_by_user.union(*(it.updater.metric_names for it in self.policies))
            theirs &= {*diagnostics.COLUMNS}
            self._symptoms.add_row({name: x for name, x in row.items() if name not in theirs})
            record = self._record
            self.last_row = record.write_row(row, self._symptoms.current) if record else row

    def _warn_of_absent_info(self) -> None:
        keys, self._awaited_info_keys = self._awaited_info_keys, ()
        for key in keys:
            if self.policies.current.last_rollout and key not in self.metrics.seen_info_keys:
                words = f"No step has had info[{key!r}] yet. Check its spelling in --info_keys."
                self.say(words, logging.WARNING)

    def _save(self) -> None:
        """Raises Diverged, and leaves model.tar as it is, if the weights are broken."""
        self._decision.note_save()
        if self.config.disable_checkpoint:
            return
        contents = self._checkpoint()
        if any(self.has_diverged(at, it.last_rollout) for at, it in enumerate(self.policies)):
            raise non_finite_weights()
        if record := self._record:
            save = functools.partial(record.save, contents)
            if self.league:
                self.league.save(contents["flags"], save, self.metrics.steps)
            else:
                save()
            if not self.config.eval_interval:
                record.save_if_best("rating" if self.league else "mean_return_100", contents)
        try:
            self._replays.save(self.path, contents["flags"], self.metrics.steps)
        except SaveError as error:  # The run can resume without it.
            self._event_log.say(logging.WARNING, str(error))
            self._take_events()

    def _save_last(self, has_diverged: bool) -> tuple[bool, bool]:
        """Returns whether it saved model.tar, and whether the agent has diverged."""
        # A run that failed before its first rollout must not bind its name to its settings.
        if self.config.disable_checkpoint or self.metrics.rollouts == 0:
            return False, has_diverged
        if not has_diverged:
            with contextlib.suppress(Diverged):
                self._save()
                return True, False
        contents = self._checkpoint()
        if self._record:
            self._record.save_diverged(contents)
        return False, True

    def _checkpoint(self) -> dict[str, Any]:
        """Every rank must call it, unless the reducer is replicated."""
        league = {"league": self.league.state_dict()} if self.league else self._saved_league
        return (
            self.policies.state_dict(self.vector_size)
            | league
            | {
                "flags": self.settings.at_start.model_dump(mode="json"),
                "set_by_loop": self.settings.changed,
                "stats": self.last_row,
                "counters": self.metrics.state_dict(),
                "env_options": to_saved(self.env_options),
                "evaluated_at": self._evaluated_at,
                "missed_an_evaluation": self._missed_an_evaluation,
                "failed_at": self._failed_at,
            }
        )


def non_finite_weights() -> Diverged:
    return Diverged(
        "The agent's weights or its policy are NaN or infinite. Look for the cause in its loss, "
        "or lower --learning_rate."
    )
