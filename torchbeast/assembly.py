"""Builds the parts of a learner that need torch, in order, and announces the run."""

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import torch

from torchbeast.acting.actor import Actor, RolloutSource, ThreadedActor, TurnTakingActor
from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import Inference
from torchbeast.acting.probes import find_heads, has_diverged, make_greedy, warn_of_modes
from torchbeast.agents.actor_critic import ActorCritic, build_agent, custom_agent, name_for_log
from torchbeast.agents.agent import Agent, overrides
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
from torchbeast.envs.spaces import AnySpace
from torchbeast.evaluation.periodic import Evaluator
from torchbeast.fleet.fleet import Fleet
from torchbeast.learning import compute
from torchbeast.learning.compute import Trace
from torchbeast.learning.update import Updater
from torchbeast.planning import AgentSource, Plan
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
from torchbeast.runs.record import Record
from torchbeast.runs.run import Run
from torchbeast.runs.symptoms import Symptoms
from torchbeast.settings.changes import changes_from, describe, has_same_task, refuse_if_finished
from torchbeast.settings.config import Config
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
) -> tuple[Agent, RolloutSource, Run]:
    """Returns the agent, the source of its rollouts, and the run. Closing `parts` ends them all."""
    env_spaces = fleet.env_spaces()
    spaces = env_spaces.observation_space, env_spaces.action_space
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

    plan, agent = _fitted_and_built(plan, source, spaces)
    config, agent = plan.config, agent.to(device)
    check_same_model(agent, meeting, dict(zip(("observations", "actions"), spaces, strict=True)))
    # Built alike, but from here on each rank must draw its own actions.
    compute.seed(config.seed, plan.resumes, place.rank)
    if config.eval_interval and config.eval_greedy:
        make_greedy(copy.deepcopy(agent), env_spaces, device)
    if config.precision == "bfloat16":
        parts.enter_context(in_bfloat16(agent, find_heads(agent, env_spaces, device)))
    devices = Devices(device, config.acting_device, has_streams=True)
    make_inference: Callable[..., Inference] = Inference
    make_updater: Callable[..., Updater] = Updater
    if config.fast == "auto":
        from torchbeast.fast import accelerate  # Here, so that a run without it needs none of it.

        paths = accelerate(agent, config, env_spaces, devices, has_stock_loop)
        make_inference, make_updater = parts.enter_context(paths)
    # Its copy of the agent is made before --shard takes hold of the parameters.
    make_actor = TurnTakingActor if config.deterministic else ThreadedActor
    actor = make_actor(agent, fleet, plan.share, config.unroll_length, devices, make_inference)
    parts.callback(actor.close)
    if not config.disable_checkpoint:
        check_loadable(agent.state_dict())

    directory, xpid, path = _open_directory(plan, meeting, parts)
    config = config.model_copy(update={"xpid": xpid})
    saved = share_checkpoint(path / CHECKPOINT, world())
    metrics, news = Metrics(plan.share.tasks), []
    earlier = plan.earlier_metadata.get("args", {})
    changes = changes_from(earlier, config, plan.given.model_fields_set) if saved else {}
    if saved:
        refuse_if_finished(changes, config, saved["counters"]["steps"], path)
        restore_weights(agent, saved, path / CHECKPOINT, config)
        metrics.load_state_dict(saved["counters"], has_same_task(saved["flags"], config))
        news += [f"From here on it changes {describe(changes)}."] * bool(changes)
    else:
        if config.init_from and place.rank == 0:
            origin = find_checkpoint(config.init_from, config.savedir)
            news.append(copy_fitting_weights(agent, load_checkpoint(origin), origin))
        copy_from_first(agent, world())
    decision = StopDecision(metrics, signals, config, place, started_at)
    updater = make_updater(agent, config, channel, meeting.exchange(place.host), decision)
    actor.copy.watch_layers()  # The hooks of --shard are no change of the user's.
    if saved:
        updater.load_state_dict(saved)

    # Only now is anything written, so that a refused resume changes nothing.
    record = None
    if directory:
        record = Record(directory, config, metrics.steps, plan.earlier_metadata, changes)
    symptoms = Symptoms(agent, spaces, metrics.steps)
    settings = LoopSettings(config, updater)
    run = Run(
        path, settings, updater, metrics, decision, world(), record, fleet.event_log, symptoms
    )
    run.spaces = env_spaces.to_saved() | {"vector_size": fleet.vector_size}
    run.has_diverged = functools.partial(_has_diverged, actor, devices, config.deterministic)
    if saved:
        run.restore(saved)
    if config.eval_interval:
        cores = plan.share.cores
        run.evaluator = Evaluator(config, plan.factory, actor, world(), fleet, cores, device)
    parts.push(lambda _kind, error, _traceback: run.close(error))
    plan = plan._replace(warnings=plan.warnings + updater.warnings())
    _announce(run, plan, agent, device, fleet, (actor.inference.path, updater.path))
    if config.write_profiler_trace:
        run.trace = Trace(f".rank{place.rank}" * (place.size > 1), run.say)
        parts.callback(run.trace.close)
    for words in news:
        run.say(words)
    return agent, actor, run


def _has_diverged(
    actor: Actor, devices: Devices, is_deterministic: bool, rollout: Rollout | None
) -> bool:
    # Otherwise acting is drawing from the same stream meanwhile, and must not be set back.
    with compute.forked_rng(devices.acting, is_deterministic):
        return has_diverged(actor.copy_agent(), rollout, devices.acting)


def _fitted_and_built(
    plan: Plan, source: AgentSource | None, spaces: tuple[AnySpace, AnySpace]
) -> tuple[Plan, Agent]:
    """The settings depend on the agent's methods, and the agent on the settings."""

    def fitted_to(agent: object) -> Plan:
        is_stock = issubclass(agent if isinstance(agent, type) else type(agent), ActorCritic)
        base = ActorCritic if is_stock else Agent
        own_methods = [name for name in METHODS if make and overrides(agent, name, base)]
        return plan.fitted_to(spaces, own_methods, is_stock)

    def build(config: Config) -> Agent:
        compute.seed(config.seed, plan.resumes)
        return build_agent(make, *spaces, config)

    make = source if callable(source) else custom_agent(plan.config)
    guess = fitted_to(make)
    agent = build(guess.config)
    # Only its result shows which methods a function's agent has.
    fitted = fitted_to(agent)
    return fitted, agent if fitted.config == guess.config else build(fitted.config)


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


def _announce(
    run: Run, plan: Plan, agent: Agent, device: torch.device, fleet: Fleet, paths: tuple[str, str]
) -> None:
    """Says what trains where, how it computes, and what looks wrong."""
    config, size = run.config, plan.place.size
    what = f"{name_for_log(agent)} on {config.env} with preset {config.preset}, seed {config.seed}"
    what = ", ".join([what, *describe_images(agent.observation_space)[:_MOST_IMAGES]])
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
    steps = run.metrics.steps
    run.say(f"{f'Resuming from step {steps} in' if steps else 'Writing to'} {run.path}")
    if plan.earlier_metadata and not steps:
        run.say("This run has no checkpoint, so it starts again with its saved settings.")
    warnings = plan.warnings + warn_of_modes(agent)
    if plan.given.episodic_life and not fleet.env_spaces().has_lives:
        warnings.append('--episodic_life has no effect: the env\'s reset gives no info["lives"].')
    if plan.given.normalize_observations and not (
        agent.normalizers and agent.normalizers.observations
    ):
        warnings.append("--normalize_observations has no effect: no leaf is a Box of floats.")
    for warning in dict.fromkeys(itertools.chain(*gather_json(world(), warnings))):
        run.say(warning, logging.WARNING)
