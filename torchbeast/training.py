"""The training loop."""

import atexit
import contextlib
import copy
import json
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from torchbeast.envs.factory import EnvSource
from torchbeast.errors import UsageError
from torchbeast.fleet.fleet import Fleet
from torchbeast.fleet.handshake import encode_options
from torchbeast.importing import without_gc
from torchbeast.launching import count_learners_to_start, train_on_several
from torchbeast.planning import AgentSource, make_plan, meet
from torchbeast.runs.directory import CHECKPOINT, with_old_savedir
from torchbeast.settings.config import SETTABLE, Config
from torchbeast.settings.flags import with_file
from torchbeast.settings.placement import find_place
from torchbeast.signals import WARNING_SIGNALS, StopSignals

if TYPE_CHECKING:
    from torchbeast.agents.data import Rollout


class Result(NamedTuple):
    """What `train` returns."""

    run_dir: Path  # SAVEDIR/XPID
    metrics: dict[str, Any]  # The last row of logs.csv.
    agent: Any  # With the final weights. With several policies, a dict of agents by name.
    needs_resume: bool  # It was saved with steps, or the final evaluation, still to do.


def train(
    env: EnvSource | None = None, agent: AgentSource | None = None, **settings: Any
) -> Result:
    """Trains for `total_steps`. `settings` are the fields of `Config`, which are the flags."""
    config = with_old_savedir(with_file(Config(**settings)))
    if count := count_learners_to_start(env, agent, config):
        return Result(*train_on_several(count, _train_here, env, agent, config))
    learner = _train_here(env, agent, config)
    return Result(learner.run_dir, learner.metrics, learner.agent, learner.needs_resume)


def _train_here(env: EnvSource | None, agent: AgentSource | None, config: Config) -> "Learner":
    with Learner(env, agent, config) as learner:
        for rollout in learner.rollouts():
            learner.update(rollout)
    return learner


class Learner:
    """A run whose loop you write. It holds processes and files, so use it in a `with` block.

    Under torchrun it is one of several, which must all call `update` equally often.

    Args:
        env: a Gymnasium id, `module:id`, `module:callable`, or a callable that returns an env,
            a vector env or a PettingZoo env; or a list of those, for several tasks.
        agent: a subclass of `Agent`, or its `module:Class`; by default, a stock network. With
            several policies it may be a dict of those, by the policy's name.
        config: the settings. Those not given come from the resumed run or the preset.
    """

    run_dir: Path
    rank: int

    def __init__(
        self,
        env: EnvSource | None = None,
        agent: AgentSource | None = None,
        config: Config | None = None,
    ) -> None:
        started_at, given = time.monotonic(), with_old_savedir(with_file(config or Config()))
        _refuse_replaced_losses()
        place = find_place(given)
        signals = StopSignals(place.is_launched, saves=not given.disable_checkpoint)
        self._is_closed = False
        with contextlib.ExitStack() as parts:
            parts.push(lambda _kind, error, _traceback: signals.release(error))
            signals.hold(WARNING_SIGNALS)
            meeting = parts.enter_context(meet(place, given))
            plan = make_plan(env, agent, given, place, meeting)
            fleet = None
            if plan.config.vector_env != "tensor":
                fleet = Fleet(plan.fleet_config, plan.share, plan.factory, plan.resumes)
                parts.callback(fleet.close)
            # This imports torch, which takes seconds that the servers use to build their envs.
            with without_gc():
                from torchbeast.assembly import assemble

            self._source, self._run = assemble(
                plan, agent, meeting, fleet, signals, started_at, parts
            )
            self.env_options = self._run.env_options
            self.run_dir, self.rank = self._run.path, place.rank
            signals.hold()
            self._parts = parts.pop_all()
        atexit.register(self.close)

    def rollouts(self) -> Iterator["Rollout"]:
        """Yields rollouts until `total_steps`, `time_limit` or a signal. Each is yours to keep.

        Between two of them it publishes the weights to acting, evaluates, logs and checkpoints.
        """
        run, source = self._run, self._source
        while self._check_open() and run.keep_up():
            run.settings.follow_agent()
            source.publish(run.policies.versions)
            if waiting := source.wait(run.policies.min_versions, run.while_waiting):
                policy = run.policies.choose(waiting)
                yield run.take_in(*source.take(policy, waiting[policy]), source.take_times())
            elif run.is_stranded:
                return

    def update(self, rollout: "Rollout") -> dict[str, float]:
        """Runs `agent.update`: by default, a step for each minibatch. Returns the mean metrics."""
        self._check_open()
        return self._run.update(rollout)

    def log(self, values: Mapping[str, Any] = {}, /, **more: Any) -> None:
        """Adds columns to logs.csv. A row holds the mean of the values since the row before.

        An array or a tensor of any shape counts as its mean, and the trackers get its histogram.
        With several learners, a name that ends in `_loss` is summed over them.
        """
        self._check_open()
        self._run.log({**values, **more})

    def set(self, **settings: Any) -> None:
        """Changes settings of learning from the next update on. Call it alike on every learner.

        A `learning_rate` holds, unless `lr_schedule` comes with it. A resume keeps what was set.
        """
        self._check_open()
        self._run.settings.set(settings)

    def save(self) -> Path:
        """Writes model.tar now, and returns its path. Call it on every learner."""
        self._check_open()
        self._run.save_now()
        return self.run_dir / CHECKPOINT

    @property
    def agent(self) -> Any:
        """The `Agent` that learns. With several policies, a dict of them by name."""
        agents = {policy.name: policy.updater.agent for policy in self._run.policies}
        return agents if len(agents) > 1 else agents.popitem()[1]

    @property
    def config(self) -> Config:
        """All settings, as they are now. Change them with `set`."""
        return self._run.config

    @property
    def step(self) -> int:
        """The valid steps of all rollouts so far. Several learners count one at its update."""
        return self._run.step

    @property
    def metrics(self) -> dict[str, Any]:
        """The last row of logs.csv, which all learners see at the same rollout."""
        return dict(self._run.last_row)

    @property
    def needs_resume(self) -> bool:
        """Whether steps, or the final evaluation, are left. Never with `disable_checkpoint`."""
        return not (self._run.is_finished or self.config.disable_checkpoint)

    @property
    def env_options(self) -> Mapping[str, Any]:
        """What each reset of this learner's envs gets as `options`. Assign a dict of JSON data."""
        return MappingProxyType(copy.deepcopy(self._run.env_options))

    @env_options.setter
    def env_options(self, options: Mapping[str, Any]) -> None:
        self._check_open()
        data = encode_options(dict(options) if isinstance(options, Mapping) else options)
        self._source.set_env_options(data)
        self._run.env_options = json.loads(data or b"{}")

    def close(self) -> None:
        """Saves, stops the envs, and then passes on the signal that ended the loop, if one did."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_closed = True
        atexit.unregister(self.close)
        self._parts.__exit__(kind, error, traceback)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep a seed or an env of its own.
        if name in ("agent", "config", "step") or (name in SETTABLE and type(self) is Learner):
            raise UsageError(
                f"A Learner's {name} cannot be assigned to. Change settings with "
                "learner.set(name=value), and weights with learner.agent.load_state_dict."
            )
        super().__setattr__(name, value)

    def _check_open(self) -> bool:
        if self._is_closed:
            raise UsageError("This Learner is closed. Use it inside its `with` block.")
        return True


def _refuse_replaced_losses() -> None:
    package = sys.modules["torchbeast"]
    for name in vars(package).keys() & {"impala_loss", "appo_loss", "vtrace"}:
        if vars(package)[name] is not package.__getattr__(name):
            raise UsageError(
                f"torchbeast.{name} was replaced, but the stock loss does not call it by that "
                "name. Override Agent.loss."
            )
