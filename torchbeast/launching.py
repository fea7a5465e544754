"""`train` with several learners on this host: starts them, and brings rank 0's result back."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
) -> tuple[Path, dict[str, Any], Any, bool]:
    import torch

    from torchbeast.agents.actor_critic import ActorCritic, build_agent, makers_of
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
    run_dir, metrics, needs_resume, config, teams, parts = ending
    makers = makers_of(agent or config.agent, teams, config.players)
    trained = {}
    for name, make, (observations, actions, weights) in zip(teams, makers, parts, strict=True):
        trained[name] = build_agent(make or ActorCritic, observations, actions, config)
        trained[name].load_state_dict(torch.load(io.BytesIO(weights), "cpu", weights_only=False))
    return run_dir, metrics, trained if len(trained) > 1 else trained.popitem()[1], needs_resume


def _train_one(
    train: TrainHere, registry: PackedRegistry, env: Any, agent: Any, settings: Any, rendezvous: str
) -> Any:
    import torch

    registry.restore()
    if env:
        gymnasium.registry.update({task.id: task for task in env if isinstance(task, EnvSpec)})
        env = [task.id if isinstance(task, EnvSpec) else task for task in env]
    learner = train(env, agent, Config(**settings | {"rendezvous": rendezvous}))
    policies, parts = list(learner._run.policies), []
    for own in (policy.updater.agent for policy in policies):
        torch.save(own.state_dict() if learner.rank == 0 else {}, weights := io.BytesIO())
        parts.append((own.observation_space, own.action_space, weights.getvalue()))
    config = learner.config.with_players(policies[0].spaces.players)
    teams = {policy.name: policy.players for policy in policies}
    return learner.run_dir, learner.metrics, learner.needs_resume, config, teams, parts
