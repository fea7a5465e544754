"""`train` with several learners on this host: starts them, and brings rank 0's result back."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from torchbeast.collective.meeting import Meeting
from torchbeast.envs.factory import EnvFactory, EnvSource
from torchbeast.envs.registry import PackedRegistry
from torchbeast.importing import import_callable
from torchbeast.planning import AgentSource, make_plan
from torchbeast.runs.directory import resumed_metadata
from torchbeast.settings.config import Config
from torchbeast.settings.placement import is_launched, places_to_start
from torchbeast.signals import requeue_only_if

if TYPE_CHECKING:
    from torchbeast.agents.agent import Agent

# Trains as one of the learners, and returns its closed Learner.
TrainHere = Callable[[EnvSource | None, AgentSource | None, Config], Any]


def count_learners_to_start(env: EnvSource | None, agent: AgentSource | None, given: Config) -> int:
    """0 if this process is itself the learner. Refuses what every one of them would."""
    if is_launched():
        return 0
    names_env = env is not None or "env" in given.model_fields_set
    saved = resumed_metadata(given.savedir, given.xpid, names_env).get("args", {})
    places = places_to_start(given, given.num_learners or saved.get("num_learners"))
    if len(places) == 1:
        return 0
    make_plan(env, agent, given, places[-1], Meeting())
    return len(places)


def train_on_several(
    count: int, train: TrainHere, env: EnvSource | None, agent: AgentSource | None, given: Config
) -> tuple[Path, dict[str, Any], "Agent", bool]:
    import torch

    from torchbeast.agents.actor_critic import build_agent
    from torchbeast.collective.launch import launch

    # The learners have neither this process's registry nor its `__main__`.
    name = env or (given.env if "env" in given.model_fields_set else None)
    source = name and EnvFactory(name).for_other_process().source
    registry = PackedRegistry()
    agent = agent or given.agent
    if isinstance(agent, str) and agent.startswith("__main__:"):
        agent = import_callable(agent, "--agent")
    settings = given.model_dump(exclude_unset=True) | {"num_learners": count}
    rank = functools.partial(_train_one, train, registry, source, agent, settings)
    with requeue_only_if(not given.disable_checkpoint):
        ending = launch(rank, count, given.collective_timeout)
    run_dir, metrics, needs_resume, spaces, config, weights = ending
    observations, actions = spaces

    trained = build_agent(agent if callable(agent) else None, observations, actions, config)
    trained.load_state_dict(torch.load(io.BytesIO(weights), "cpu", weights_only=False))
    return run_dir, metrics, trained, needs_resume


def _train_one(
    train: TrainHere, registry: PackedRegistry, env: Any, agent: Any, settings: Any, rendezvous: str
) -> Any:
    import torch

    registry.restore()
    if env:
        gymnasium.registry.update({task.id: task for task in env if isinstance(task, EnvSpec)})
        env = [task.id if isinstance(task, EnvSpec) else task for task in env]
    learner = train(env, agent, Config(**settings | {"rendezvous": rendezvous}))
    weights = io.BytesIO()
    torch.save(learner.agent.state_dict() if learner.rank == 0 else {}, weights)
    spaces = learner.agent.observation_space, learner.agent.action_space
    outcome = learner.run_dir, learner.metrics, learner.needs_resume
    return *outcome, spaces, learner.config, weights.getvalue()
