"""Builds the parts of a learner that need torch, in order, and announces the run."""

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from gymnasium.spaces import Tuple

from torchbeast.acting.actor import Actor, RolloutSource, ThreadedActor, TurnTakingActor
from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import Inference
from torchbeast.acting.policy import PolicySpec
from torchbeast.acting.probes import (
    check_ignores_critic_keys,
    find_heads,
    has_diverged,
    make_greedy,
    warn_of_modes,
)
from torchbeast.agents.actor_critic import ActorCritic, build_agent, makers_of, name_for_log
from torchbeast.agents.agent import Agent, overrides
from torchbeast.agents.critic_keys import check_critic_keys
from torchbeast.agents.data import Rollout
from torchbeast.agents.precision import in_bfloat16
from torchbeast.collective.group import gather_json
from torchbeast.collective.joining import (
    check_same_model,
    choose_device,
    copy_from_first,
    open_channel,
    world,
)
from torchbeast.collective.meeting import Meeting
from torchbeast.envs.images import describe_images
from torchbeast.errors import UsageError
from torchbeast.evaluation.periodic import Evaluator
from torchbeast.fleet.fleet import Fleet
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.learning import compute
from torchbeast.learning.compute import Trace
from torchbeast.learning.update import Updater
from torchbeast.planning import AgentSource, Plan
from torchbeast.players.league import League
from torchbeast.runs.checkpoints import (
    check_loadable,
    copy_fitting_weights,
    load_checkpoint,
    restore_weights,
    share_checkpoint,
)
from torchbeast.runs.decision import StopDecision
from torchbeast.runs.directory import CHECKPOINT, RunDirectory, find_checkpoint
from torchbeast.runs.loop_settings import LoopSettings
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.policies import Policy, check_same_teams, saved_policies, teams_in
from torchbeast.runs.record import Record
from torchbeast.runs.run import Run
from torchbeast.runs.symptoms import Symptoms
from torchbeast.settings.changes import changes_from, describe, has_same_task, refuse_if_finished
from torchbeast.settings.config import Config
from torchbeast.settings.policies import ALONE, Teams, assign_players, describe_teams
from torchbeast.settings.recipe import METHODS
from torchbeast.signals import StopSignals

_MOST_IMAGES = 8


def assemble(
    plan: Plan,
    source: AgentSource | None,
    meeting: Meeting,
    fleet: Fleet,
    signals: StopSignals,
    started_at: float,
    parts: contextlib.ExitStack,
    has_stock_loop: bool,
) -> tuple[RolloutSource, Run]:
    """Returns the source of rollouts, and the run. Closing `parts` ends them both."""
    env = fleet.env_spaces()
    config, place = plan.config, plan.place
    named_device = "cpu" if config.disable_cuda else place.device
    device = choose_device(named_device, config.backend, place.local_rank)
    channel = parts.enter_context(
        open_channel(
            meeting, config.backend, device, config.collective_timeout, config.check_collectives
        )
    )
    # How a sum is divided among threads changes its rounding.
    threads = 1 if config.deterministic else fleet.spare_cores // 2
    parts.enter_context(compute.threads(config.torch_threads or threads))
    if config.deterministic:
        parts.enter_context(compute.deterministic_kernels())
    compute.keep_freed_memory()

    teams = _teams_of(config, env)
    spaces = [env.by_player[team[0]] if team else env for team in teams.values()]
    plan, agents = _fitted_and_built(plan, source, teams, spaces)
    config = plan.config
    for agent, own in zip(agents, spaces, strict=True):
        about = {"observations": own.observation_space, "actions": own.action_space}
        check_same_model(agent.to(device), meeting, about)
    # Built alike, but from here on each rank must draw its own actions.
    compute.seed(config.seed, plan.resumes, place.rank)
    devices = Devices(device, config.acting_device, has_streams=True)
    specs, updater_makers = [], []
    for agent, own, team in zip(agents, spaces, teams.values(), strict=True):
        make_inference, make_updater = _prepare(agent, own, config, devices, has_stock_loop, parts)
        specs.append(PolicySpec(agent, own, team, make_inference=make_inference))
        updater_makers.append(make_updater)
    # These copy the agents, before --shard takes hold of their parameters.
    league = League(config, teams, specs, env) if config.self_play or config.opponents else None
    make_actor = TurnTakingActor if config.deterministic else ThreadedActor
    every_spec = league.specs if league else specs
    actor = make_actor(every_spec, fleet, plan.share, config.unroll_length, devices)
    parts.callback(actor.close)

    directory, xpid, path = _open_directory(plan, meeting, parts)
    config = config.model_copy(update={"xpid": xpid})
    saved = share_checkpoint(path / CHECKPOINT, world())
    metrics, news = Metrics(plan.share.tasks, list(teams) if env.players else []), []
    earlier = plan.earlier_metadata.get("args", {})
    changes = changes_from(earlier, config, plan.given.model_fields_set) if saved else {}
    if saved:
        refuse_if_finished(changes, config, saved["counters"]["steps"], path)
        check_same_teams(saved, teams, env.players)
        for name, agent in zip(teams, agents, strict=True):
            restore_weights(agent, saved_policies(saved)[name], path / CHECKPOINT, config)
        metrics.load_state_dict(saved["counters"], has_same_task(saved["flags"], config))
        news += [f"From here on it changes {describe(changes)}."] * bool(changes)
    else:
        if config.init_from and place.rank == 0:
            news += _copy_weights(config, dict(zip(teams, agents, strict=True)), teams, env.players)
        for agent in agents:
            copy_from_first(agent, world())
    decision = StopDecision(metrics, signals, config, place, started_at)
    hosts, policies = meeting.exchange(place.host), []
    for name, spec, make, acting in zip(teams, specs, updater_makers, actor.policies, strict=False):
        updater = make(spec.agent, config, channel, hosts, decision)
        policies.append(Policy(name, spec.players, spec.spaces, updater, plan.share.batch_size))
        acting.copy.watch_layers()  # The hooks of --shard are no change of the user's.
        if saved:
            updater.load_state_dict(own_state := saved_policies(saved)[name])
            policies[-1].rollouts = own_state["rollouts"]
    warnings = [words for policy in policies for words in policy.updater.warnings()]
    if league:
        league.attach(actor, policies, path, world())
        warnings += league.load_state_dict(saved["league"]) if saved and "league" in saved else []

    # Only now is anything written, so that a refused resume changes nothing.
    record = None
    if directory:
        record = Record(directory, config, metrics.steps, plan.earlier_metadata, changes)
    symptoms = Symptoms(agents[0], spaces[0][:2], metrics.steps)
    settings = LoopSettings(config, [policy.updater for policy in policies])
    run = Run(
        path, settings, policies, metrics, decision, world(), record, fleet.event_log, symptoms
    )
    run.league, run.vector_size = league, fleet.vector_size
    run.has_diverged = functools.partial(_has_diverged, actor, devices, config.deterministic)
    if saved:
        run.restore(saved)
    if config.eval_interval:
        cores, opponent = plan.share.cores, league.yardstick if league else None
        run.evaluator = Evaluator(
            config, plan.factory, actor, world(), fleet, cores, device, opponent
        )
    parts.push(lambda _kind, error, _traceback: run.close(error))
    plan = plan._replace(warnings=plan.warnings + warnings)
    _announce(run, plan, device, fleet, actor.policies[0].inference.path)
    if config.write_profiler_trace:
        run.trace = Trace(f".rank{place.rank}" * (place.size > 1), run.say)
        parts.callback(run.trace.close)
    for words in news:
        run.say(words)
    return actor, run


def _teams_of(config: Config, env: EnvSpaces) -> Teams:
    if not env.players:
        if config.policies != "auto" or config.self_play or config.opponents:
            raise UsageError(
                "--policies, --self_play and --opponents need a PettingZoo env, and this one has "
                "no players. Drop them."
            )
        return ALONE
    teams = assign_players(config.policies, env.players, env.by_player)
    if len(teams) > 1 and (config.shard or config.sync_every > 1):
        raise UsageError(
            "--shard and --sync_every take one policy. Drop them. "
            + describe_teams(teams, env.players)
        )
    return teams


def _prepare(
    agent: Agent,
    spaces: EnvSpaces,
    config: Config,
    devices: Devices,
    has_stock_loop: bool,
    parts: contextlib.ExitStack,
) -> tuple[Callable[..., Inference], Callable[..., Updater]]:
    """Checks an agent, and returns what to use for its `Inference` and its `Updater`."""
    device = devices.learning
    check_ignores_critic_keys(agent, spaces, device)
    if not config.disable_checkpoint:
        check_loadable(agent.state_dict())
    if config.eval_interval and config.eval_greedy:
        make_greedy(copy.deepcopy(agent), spaces, device)
    if config.precision == "bfloat16":
        parts.enter_context(in_bfloat16(agent, find_heads(agent, spaces, device)))
    if config.fast == "off":
        return Inference, Updater
    from torchbeast.fast import accelerate  # Here, so that a run without it needs none of it.

    return parts.enter_context(accelerate(agent, config, spaces, devices, has_stock_loop))


def _has_diverged(
    actor: Actor, devices: Devices, is_deterministic: bool, policy: int, rollout: Rollout | None
) -> bool:
    # Otherwise acting is drawing from the same stream meanwhile, and must not be set back.
    with compute.forked_rng(devices.acting, is_deterministic):
        return has_diverged(actor.copy_agent(policy), rollout, devices.acting)


def _fitted_and_built(
    plan: Plan, source: AgentSource | None, teams: Teams, spaces: Sequence[EnvSpaces]
) -> tuple[Plan, list[Agent]]:
    """The settings depend on the agents' methods, and the agents on the settings."""
    players = spaces[0].players
    observations = [own.observation_space for own in spaces]
    actions = [own.action_space for own in spaces]
    check_critic_keys(plan.config.critic_keys, observations)
    # All policies have one set of settings, so it must suit the spaces of each.
    joined = (Tuple(observations), Tuple(actions)) if players else spaces[0][:2]

    def fitted_to(agents: Sequence[object]) -> Plan:
        custom = [agent for agent, make in zip(agents, makers, strict=True) if make]
        bases = [ActorCritic if _is_stock(agent) else Agent for agent in custom]
        own = [name for name in METHODS if any(map(overrides, custom, [name] * len(custom), bases))]
        return plan.fitted_to(joined, own, Agent not in bases, max(1, *map(len, teams.values())))

    def build(config: Config) -> list[Agent]:
        compute.seed(config.seed, plan.resumes)
        return [
            build_agent(make or ActorCritic, *own[:2], config.with_players(players))
            for make, own in zip(makers, spaces, strict=True)
        ]

    makers = makers_of(source or plan.config.agent, teams, players)
    guess = fitted_to(makers)
    agents = build(guess.config)
    # Only its result shows which methods a function's agent has.
    fitted = fitted_to(agents)
    return fitted, agents if fitted.config == guess.config else build(fitted.config)


def _is_stock(agent: object) -> bool:
    return issubclass(agent if isinstance(agent, type) else type(agent), ActorCritic)


def _copy_weights(
    config: Config, agents: Mapping[str, Agent], teams: Teams, players: Sequence[str]
) -> list[str]:
    """For --init_from. A policy takes the weights of that which had one of its players."""
    assert config.init_from
    path = find_checkpoint(config.init_from, config.savedir)
    saved, news = load_checkpoint(path), []
    sources, names = list(saved_policies(saved).values()), teams_in(saved)[1]
    by_player = {names[player]: source for source in sources for player in source["players"]}
    for name, agent in agents.items():
        known = [by_player[players[at]] for at in teams[name] if players[at] in by_player]
        if known or len(sources) == 1:
            words = copy_fitting_weights(agent, [*known, *sources][0], path)
            news.append(f"{name}: " * (len(agents) > 1) + words)
        elif by_player.keys() & players:
            news.append(f"{name}: {path} has none of its players, so it starts anew.")
        else:
            raise UsageError(
                f"--init_from: this env has none of the players of {path}. "
                + describe_teams(*teams_in(saved))
            )
    return news


def _open_directory(
    plan: Plan, meeting: Meeting, parts: contextlib.ExitStack
) -> tuple[RunDirectory | None, str, Path]:
    """Rank 0 opens the run directory, and tells all ranks its xpid and its path."""
    directory = None
    if meeting.rank == 0:
        directory = RunDirectory(plan.config.savedir, plan.config.xpid)
        parts.callback(directory.close)
        meeting.remember(plan.xpid_key, directory.xpid)
    xpid, path = meeting.exchange(directory and [directory.xpid, str(directory.path)])[0]
    return directory, xpid, Path(path)


def _announce(run: Run, plan: Plan, device: torch.device, fleet: Fleet, acting_path: str) -> None:
    """Says what trains where, how it computes, and what looks wrong."""
    config, size = run.config, plan.place.size
    agents = [policy.updater.agent for policy in run.policies]
    paths = acting_path, run.policies[0].updater.path
    names = " and ".join(dict.fromkeys(map(name_for_log, agents)))
    what = f"{names} on {config.env} with preset {config.preset}, seed {config.seed}"
    what = ", ".join([what, *describe_images(agents[0].observation_space)[:_MOST_IMAGES]])
    here = f"device {device}: {fleet.description}."
    acting, learning = (path + " (--fast off)" * (config.fast == "off") for path in paths)
    computing = f"Acting: {acting}. Learning: {learning}."
    if acting == learning:
        computing = f"Acting and learning: {acting}."
    if not plan.place.is_launched:
        run.say(f"Training {what}, {here} {computing}")
    else:
        how = "shard" if config.shard else f"sync every {config.sync_every}"
        backend = torch.distributed.get_backend()
        run.say(f"Training {what}, learners {size}, backend {backend}, {how}. {computing}")
        for rank, text in enumerate(gather_json(world(), here)):
            run.say(f"Rank {rank}, {text}")
    if players := fleet.env_spaces().players:
        run.say(describe_teams({it.name: list(it.players) for it in run.policies}, players))
    steps = run.metrics.steps
    run.say(f"{f'Resuming from step {steps} in' if steps else 'Writing to'} {run.path}")
    if plan.earlier_metadata and not steps:
        run.say("This run has no checkpoint, so it starts again with its saved settings.")
    warnings = plan.warnings + [words for agent in agents for words in warn_of_modes(agent)]
    if plan.given.episodic_life and not fleet.env_spaces().has_lives:
        warnings.append('--episodic_life has no effect: the env\'s reset gives no info["lives"].')
    if plan.given.normalize_observations and not any(
        agent.normalizers and agent.normalizers.observations for agent in agents
    ):
        warnings.append("--normalize_observations has no effect: no leaf is a Box of floats.")
    for warning in dict.fromkeys(itertools.chain(*gather_json(world(), warnings))):
        run.say(warning, logging.WARNING)
