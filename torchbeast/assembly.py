"""Builds the parts of a learner that need torch, in order, and announces the run."""

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Callable, Sequence

import torch
from gymnasium.spaces import Tuple

from torchbeast.acting.actor import Actor, ThreadedActor
from torchbeast.acting.devices import Devices
from torchbeast.acting.lockstep import AheadActor, TurnTakingActor
from torchbeast.acting.policy import PolicySpec
from torchbeast.acting.probes import (
    check_ignores_critic_keys,
    find_heads,
    has_diverged,
    make_greedy,
    warn_of_modes,
)
from torchbeast.acting.source import RolloutSource
from torchbeast.acting.tensor_actor import TensorActor
from torchbeast.acting.tensor_envs import TensorEnvs
from torchbeast.agents.actor_critic import ActorCritic, build_agent, makers_of, name_for_log
from torchbeast.agents.agent import Agent, has_own_update, overrides
from torchbeast.agents.critic_keys import check_critic_keys
from torchbeast.agents.data import Rollout
from torchbeast.agents.precision import in_bfloat16
from torchbeast.collective.channel import Channel
from torchbeast.collective.group import gather_json
from torchbeast.collective.joining import (
    Terms,
    check_same_model,
    choose_device,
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
    share_checkpoint,
)
from torchbeast.runs.copies import Opened, copy_newest, open_on_each_disk, take_over
from torchbeast.runs.decision import StopDecision
from torchbeast.runs.directory import CHECKPOINT, METADATA
from torchbeast.runs.first_weights import give_weights
from torchbeast.runs.loop_settings import LoopSettings
from torchbeast.runs.metadata import now, read_metadata
from torchbeast.runs.metrics import Metrics
from torchbeast.runs.policies import Policies, Policy
from torchbeast.runs.record import Record
from torchbeast.runs.replays import Replays
from torchbeast.runs.run import Run
from torchbeast.runs.saved_policies import check_same_teams, saved_policies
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
    fleet: Fleet | None,
    signals: StopSignals,
    started_at: float,
    parts: contextlib.ExitStack,
) -> tuple[RolloutSource, Run]:
    """Returns the source of rollouts, and the run. Closing `parts` ends them both.

    There is no `fleet` under --vector_env tensor.
    """
    envs, channel, device = _start(plan, meeting, fleet, parts)
    env, place = envs.env_spaces(), plan.place
    teams = _teams_of(plan.config, env)
    spaces = [env.by_player[team[0]] if team else env for team in teams.values()]
    plan, agents = _fitted_and_built(plan, source, teams, spaces)
    config = plan.config
    for agent, own in zip(agents, spaces, strict=True):
        about = {"observations": own.observation_space, "actions": own.action_space}
        check_same_model(agent.to(device), meeting, about)
    # Built alike, but from here on each rank must draw its own actions.
    compute.seed(config.seed, plan.resumes, place.rank)
    devices = Devices(device, config.acting_device, has_streams=fleet is not None)
    specs, updater_makers = [], []
    for agent, own, team in zip(agents, spaces, teams.values(), strict=True):
        spec = PolicySpec(agent, own, team, is_training=True)
        spec, make_updater = _prepare(spec, config, devices, parts)
        specs.append(spec)
        updater_makers.append(make_updater)
    # These copy the agents, before --shard takes hold of their parameters.
    league = League(config, teams, specs, env) if config.self_play or config.opponents else None
    actor = _make_actor(league.specs if league else specs, envs, plan, devices)
    parts.callback(actor.close)
    replays = Replays(world(), config, place.local_size)
    for at, name in enumerate(teams):
        replays.adopt(name, agents[at], functools.partial(actor.blank_rollout, at))

    opened = open_on_each_disk(config.savedir, config.xpid, meeting, parts)
    config, path = config.model_copy(update={"xpid": opened.xpid}), opened.path
    if place.rank == 0:
        meeting.remember(plan.xpid_key, opened.xpid)
    if plan.earlier_metadata:
        opened.warnings.extend(copy_newest(opened, plan.holder, world()))
    saved = share_checkpoint(path / CHECKPOINT, world())
    metrics = Metrics(plan.share.tasks, list(teams) if env.players else [])
    earlier, by_name = plan.earlier_metadata.get("args", {}), dict(zip(teams, agents, strict=True))
    changes = changes_from(earlier, config, plan.given.model_fields_set) if saved else {}
    news = [f"From here on it changes {describe(changes)}."] * bool(changes)
    news += [f"Rank {plan.holder} had the newest copy of the run."] * bool(plan.holder)
    if saved:
        refuse_if_finished(changes, config, saved["counters"]["steps"], path)
        check_same_teams(saved, teams, env.players)
        metrics.load_state_dict(saved["counters"], has_same_task(saved["flags"], config))
    states = saved_policies(saved) if saved else {}
    news += give_weights(by_name, states, path, config, teams, env.players) + replays.describe()

    decision = StopDecision(metrics, signals, config, place, started_at)
    hosts, each, warnings = meeting.exchange(place.host), [], opened.warnings
    warnings += replays.restore(path, saved)
    for name, spec, make in zip(teams, specs, updater_makers, strict=True):
        updater = make(spec.agent, config, channel, hosts, decision, has_own_update(spec.agent))
        each.append(Policy(name, spec.players, spec.spaces, updater))
        if saved:
            each[-1].load_state_dict(states[name])
        warnings += updater.warnings()
    actor.watch_layers()  # The hooks of --shard are no change of the user's.
    settings = LoopSettings(config, [policy.updater for policy in each])
    policies = Policies(each, plan.share.batch_size, settings, metrics, decision, world())
    if league:
        assert isinstance(actor, Actor)
        league.attach(actor, each, path, world())
        warnings += league.load_state_dict(saved["league"]) if saved and "league" in saved else []

    # Only now is anything written, so that a refused resume changes nothing.
    record, date = None, meeting.exchange(now())[0]
    if opened.directory:
        start = metrics.steps, plan.earlier_metadata, changes, date
        record = Record(opened.directory, config, *start, is_copy=place.rank > 0)
    symptoms = Symptoms(agents[0], spaces[0][:2], metrics.steps)
    run = Run(
        path,
        settings,
        policies,
        replays,
        metrics,
        decision,
        world(),
        record,
        envs.event_log,
        symptoms,
    )
    run.league, run.vector_size = league, envs.vector_size
    is_in_turn = config.deterministic or not fleet
    run.has_diverged = functools.partial(_has_diverged, actor, devices, is_in_turn)
    if saved:
        run.restore(saved)
    if config.eval_interval:
        cores, opponent = plan.share.cores, league.yardstick if league else None
        run.evaluator = Evaluator(
            config, plan.factory, actor, world(), envs, cores, device, opponent
        )
    last_parts = parts.enter_context(contextlib.ExitStack())
    run.take_over = functools.partial(_take_over, plan, opened, run, last_parts)
    parts.push(lambda _kind, error, _traceback: run.close(error))
    parts.push(meeting)  # The others hear of an error before this rank spends time on saving.
    _announce(run, plan._replace(warnings=plan.warnings + warnings), device, envs, actor.path)
    if config.write_profiler_trace:
        run.trace = Trace(f".rank{place.rank}" * (place.size > 1), run.say)
        parts.callback(run.trace.close)
    for words in news:
        run.say(words)
    return actor, run


def _start(
    plan: Plan, meeting: Meeting, fleet: Fleet | None, parts: contextlib.ExitStack
) -> tuple[Fleet | TensorEnvs, Channel, torch.device]:
    """Waits for the envs, joins the other learners, and sets torch up for the run."""
    config, place = plan.config, plan.place
    named_device = "cpu" if config.disable_cuda else place.device
    device = choose_device(named_device, config.backend, place.local_rank)
    if not fleet:
        compute.seed(config.seed, plan.resumes, place.rank)  # Its constructor may draw.
    envs = fleet or parts.enter_context(
        contextlib.closing(
            TensorEnvs(plan.fleet_config, plan.share, plan.factory, plan.resumes, device)
        )
    )
    envs.env_spaces()
    terms = Terms(config.collective_timeout, config.peer_timeout, config.check_collectives)
    channel = parts.enter_context(open_channel(meeting, config.backend, device, terms))
    # How a sum is divided among threads changes its rounding.
    threads = 1 if config.deterministic else (fleet.spare_cores if fleet else plan.share.cores) // 2
    parts.enter_context(compute.threads(config.torch_threads or threads))
    if config.deterministic:
        parts.enter_context(compute.deterministic_kernels())
    compute.keep_freed_memory()
    return envs, channel, device


def _make_actor(
    specs: Sequence[PolicySpec], envs: Fleet | TensorEnvs, plan: Plan, devices: Devices
) -> RolloutSource:
    length = plan.config.unroll_length
    if isinstance(envs, TensorEnvs):
        return TensorActor(specs, envs, plan.share.batch_size, length, devices.learning)
    make: type[Actor] = ThreadedActor
    if plan.config.deterministic:
        may_be_replayed = specs[0].agent.static is True and not specs[0].players
        make = AheadActor if may_be_replayed else TurnTakingActor
    return make(specs, envs, plan.share, length, devices)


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
    spec: PolicySpec, config: Config, devices: Devices, parts: contextlib.ExitStack
) -> tuple[PolicySpec, Callable[..., Updater]]:
    """Checks an agent. Returns how it is to act, and what to use for its `Updater`."""
    agent, spaces, device = spec.agent, spec.spaces, devices.learning
    check_ignores_critic_keys(agent, spaces, device)
    if not config.disable_checkpoint:
        check_loadable(agent.state_dict())
    if config.eval_interval and config.eval_greedy:
        make_greedy(copy.deepcopy(agent), spaces, device)
    if config.precision == "bfloat16":
        parts.enter_context(in_bfloat16(agent, find_heads(agent, spaces, device)))
    if config.fast == "off":
        return spec, Updater
    from torchbeast.fast import accelerate  # Here, so that a run without it needs none of it.

    return parts.enter_context(accelerate(spec, config, devices))


def _has_diverged(
    actor: RolloutSource, devices: Devices, is_in_turn: bool, policy: int, rollout: Rollout | None
) -> bool:
    # Otherwise acting is drawing from the same stream meanwhile, and must not be set back.
    with compute.forked_rng(devices.acting, is_in_turn):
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


def _take_over(plan: Plan, opened: Opened, run: Run, parts: contextlib.ExitStack) -> Record | None:
    """A record for this rank, if the rank that wrote to its directory has died."""
    config = run.settings.at_start
    if not (directory := take_over(opened, config.savedir, plan.place.rank)):
        return None
    parts.callback(directory.close)
    earlier = read_metadata(directory.path / METADATA)
    return Record(directory, config, run.metrics.steps, earlier, {}, now(), is_copy=True)


def _announce(
    run: Run, plan: Plan, device: torch.device, envs: Fleet | TensorEnvs, acting_path: str
) -> None:
    """Says what trains where, how it computes, and what looks wrong."""
    config, size = run.config, plan.place.size
    agents = [policy.updater.agent for policy in run.policies]
    paths = acting_path, run.policies.current.updater.path
    names = " and ".join(dict.fromkeys(map(name_for_log, agents)))
    what = f"{names} on {config.env} with preset {config.preset}, seed {config.seed}"
    what = ", ".join([what, *describe_images(agents[0].observation_space)[:_MOST_IMAGES]])
    here = f"device {device}: {envs.description}."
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
    if players := envs.env_spaces().players:
        run.say(describe_teams({it.name: list(it.players) for it in run.policies}, players))
    steps = run.metrics.steps
    run.say(f"{f'Resuming from step {steps} in' if steps else 'Writing to'} {run.path}")
    if plan.earlier_metadata and not steps:
        run.say("This run has no checkpoint, so it starts again with its saved settings.")
    warnings = plan.warnings + [words for agent in agents for words in warn_of_modes(agent)]
    if plan.given.episodic_life and not envs.env_spaces().has_lives:
        warnings.append('--episodic_life has no effect: the env\'s reset gives no info["lives"].')
    if plan.given.normalize_observations and not any(
        agent.normalizers and agent.normalizers.observations for agent in agents
    ):
        warnings.append("--normalize_observations has no effect: no leaf is a Box of floats.")
    for warning in dict.fromkeys(itertools.chain(*gather_json(world(), warnings))):
        run.say(warning, logging.WARNING)
