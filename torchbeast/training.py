"""The training loop, and the wiring of its parts."""

import atexit
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, SupportsFloat

from torchbeast.acting.fleet import Fleet
from torchbeast.config import Config
from torchbeast.envs.factory import EnvSource
from torchbeast.errors import UsageError
from torchbeast.runs.directory import RunDirectory
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.signals import StopSignals
from torchbeast.startup import Plan, make_plan

if TYPE_CHECKING:
    from torchbeast.agents.agent import Agent
    from torchbeast.agents.data import Rollout

AgentSource = str | Callable[..., "Agent"]


class Result(NamedTuple):
    run_dir: Path
    metrics: dict[str, Any]  # The last row of logs.csv.
    agent: "Agent"


def train(
    env: EnvSource | None = None, agent: AgentSource | None = None, **settings: Any
) -> Result:
    """Trains for `total_steps`. `settings` are the fields of `Config`, which are the flags."""
    with Learner(env, agent, Config(**settings)) as learner:
        for rollout in learner.rollouts():
            learner.update(rollout)
    return Result(learner.run_dir, learner.metrics, learner.agent)


class Learner:
    """A run whose loop you write. It holds processes and files, so use it in a `with` block.

    Args:
        env: a Gymnasium id, `module:id`, `module:callable`, or a callable that returns an env or
            a vector env.
        agent: a subclass of `Agent`, or its `module:Class`; by default, a stock network.
        config: the settings. Those not given come from the resumed run or the preset.
    """

    agent: "Agent"
    config: Config
    run_dir: Path

    def __init__(
        self,
        env: EnvSource | None = None,
        agent: AgentSource | None = None,
        config: Config | None = None,
    ) -> None:
        plan = make_plan(env, agent, config or Config())
        self._metrics = Metrics()
        self._signals = StopSignals()
        self._is_closed = False
        with contextlib.ExitStack() as parts:
            self._parts = parts
            self._parts.callback(self._signals.release)
            fleet = Fleet(plan.config, plan.factory, plan.resumes)
            self._parts.callback(fleet.close)
            self._start(plan, fleet, agent if callable(agent) else None)
            self._signals.hold()
            self._parts = parts.pop_all()
        atexit.register(self.close)

    def rollouts(self) -> Iterator["Rollout"]:
        """Yields rollouts until `total_steps`, Ctrl-C or SIGTERM. Each is yours to keep.

        Between two of them it publishes the agent's weights to acting, logs and checkpoints.
        """
        metrics, max_lag = self._metrics, self.config.max_policy_lag
        while metrics.steps < self.config.total_steps:
            self._check_open()
            self._actor.publish(version=metrics.rollouts)
            self._run.keep_up()
            min_version = 0 if max_lag is None else metrics.rollouts - max_lag
            taken = self._actor.next_rollout(min_version, lambda: bool(self._signals.received))
            if taken is None:
                return
            rollout, summary = taken
            metrics.add_rollout(summary)
            self.agent.observe(rollout)
            yield rollout

    def update(self, rollout: "Rollout") -> dict[str, float]:
        """Takes one optimiser step on `agent.loss(rollout)`, and logs and returns its metrics."""
        self._check_open()
        values = self._updater.update(rollout)
        self._run.count_update(values)
        return values

    def log(self, values: Mapping[str, SupportsFloat] = {}, /, **more: SupportsFloat) -> None:
        """Adds columns to logs.csv. A row holds the mean of the values since the row before."""
        self._check_open()
        self._metrics.add_values({**values, **more})

    @property
    def metrics(self) -> dict[str, Any]:
        """The last row of logs.csv."""
        return dict(self._run.last_row)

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

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("This Learner is closed. Use it inside its `with` block.")

    def _start(self, plan: Plan, fleet: Fleet, make_agent: Callable[..., "Agent"] | None) -> None:
        # These import torch, which takes seconds that the servers use to build their envs.
        from torchbeast.acting.actor import Actor
        from torchbeast.agents.building import build_agent
        from torchbeast.learning import compute
        from torchbeast.learning.update import Updater
        from torchbeast.runs.run import Run

        config, metrics = plan.config, self._metrics
        spaces = fleet.spaces()
        device = compute.choose_device(config)
        self._parts.enter_context(compute.threads(config.torch_threads or fleet.spare_cores // 2))
        compute.keep_freed_memory()
        compute.seed(config.seed, plan.resumes)
        self.agent = build_agent(make_agent, *spaces, config).to(device)
        self._updater = Updater(
            self.agent, config.grad_norm_clipping, lambda: metrics.steps / config.total_steps
        )
        self._actor = Actor(self.agent, fleet, config, device)
        self._parts.callback(self._actor.close)

        directory = RunDirectory(config.savedir, config.xpid)
        self._parts.callback(directory.close)
        self.run_dir = directory.path
        self.config = config.model_copy(update={"xpid": directory.xpid})
        self._run = Run(directory, self.config, self._updater, metrics, plan.earlier_metadata)
        self._parts.push(lambda kind, *_: self._run.close(bool(kind or self._signals.received)))

        self._run.progress.say(
            f"Training {type(self.agent).__name__} on {config.env} with preset {config.preset}, "
            f"seed {config.seed}, device {device}: {fleet.describe()}."
        )
        action = f"Resuming from step {metrics.steps} in" if metrics.steps else "Writing to"
        self._run.progress.say(f"{action} {self.run_dir}")
        for warning in plan.warnings:
            self._run.progress.say(warning, logging.WARNING)
