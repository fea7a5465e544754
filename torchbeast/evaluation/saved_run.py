"""`torchbeast eval`: scores a checkpoint."""

import json
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchbeast.acting.probes import make_greedy
from torchbeast.agents.actor_critic import build_agent
from torchbeast.agents.agent import Agent
from torchbeast.collective.joining import choose_device
from torchbeast.envs.factory import EnvFactory, Tasks, is_same_env
from torchbeast.errors import UsageError
from torchbeast.evaluation.episodes import Evaluation, count_envs, play, summarise
from torchbeast.evaluation.games import play_games, summarise_games
from torchbeast.fleet.dialing import ask_env_names, choose_env
from torchbeast.fleet.events import Events
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.learning import compute
from torchbeast.players.opponents import Entrant
from torchbeast.protocol import rpcenv
from torchbeast.protocol.addresses import are_running, count_on_ray, list_servers
from torchbeast.runs import trust
from torchbeast.runs.checkpoints import load_checkpoint, restore_weights
from torchbeast.runs.directory import find_checkpoint
from torchbeast.runs.saved_agents import check_importable
from torchbeast.runs.saved_policies import teams_in
from torchbeast.settings import presets
from torchbeast.settings.commands import EvalCommand
from torchbeast.settings.config import Config
from torchbeast.settings.saved_values import to_saved
from torchbeast.settings.sizes import count_cores


def score_run(run: str, command: EvalCommand, renders: bool = False) -> dict[str, Any]:
    """Against `command.against`, if that is given."""
    path = find_checkpoint(run, command.savedir)
    saved = load_checkpoint(path)
    ours, theirs = entrants_of(run, path, saved, command)
    config = settings_for(path, saved, command, is_drawn=renders)
    if renders:
        shown = config.env_kwargs | {"render_mode": "human"}
        config = config.model_copy(update={"env_kwargs": shown})
    if theirs and theirs.path:
        keys = (*config.info_keys, *theirs.saved["flags"]["info_keys"])
        config = config.model_copy(update={"info_keys": tuple(dict.fromkeys(keys))})
    device = choose_device("cpu" if config.disable_cuda else None, "auto", None)
    size = (
        1
        if config.env != saved["flags"].get("env")
        else saved.get("spaces", {}).get("vector_size", 1)
    )
    count, episodes_each = count_envs(config, size)
    factory = EnvFactory(config.env, config.env_kwargs, config.vector_env == "auto")
    tasks = Tasks.of_run(config.env, range(count), size)
    evaluation = Evaluation(
        config, factory, tasks, range(count), episodes_each, count_cores(), device, size
    )

    def make_agent(env_spaces: EnvSpaces) -> Agent:
        agent = build_agent(None, env_spaces.observation_space, env_spaces.action_space, config)
        restore_weights(agent.to(device), saved, path, config)
        if config.eval_greedy:
            make_greedy(agent, env_spaces, device)
        return agent

    def hear(events: Events) -> bool:
        for _, text in events.messages:
            _tell(text)
        return False

    torch.manual_seed(command.seed)
    with compute.threads(config.torch_threads or 1):
        if ours:
            games = play_games(
                evaluation, ours.specs, theirs.specs if theirs else None, hear, count
            )
            score = summarise_games(games or [], tasks, teams_in(saved)[1])
        else:
            score = summarise(play(evaluation, make_agent, hear) or [], tasks)
    return describe_evaluation(path, saved, config, theirs) | score


def entrants_of(
    run: str, path: Path, saved: Mapping[str, Any], command: EvalCommand
) -> tuple[Entrant | None, Entrant | None]:
    """The run, if its env has players, and its opponent. --greedy holds for both."""
    if "policies" not in saved:
        if command.against:
            raise UsageError(f"The env of {path} has no players, so nothing can play against it.")
        return None, None
    given = command.model_dump(exclude_unset=True, include={"agent", "agent_kwargs"})
    ours = Entrant(run, path, saved, given, command.greedy)
    if not command.against:
        return ours, None
    theirs = Entrant.named(command.against, command.savedir)._replace(is_greedy=command.greedy)
    # A snapshot's agent has moved to wherever the run's has.
    is_alike = theirs.path and theirs.saved["flags"].get("agent") == saved["flags"].get("agent")
    return ours, theirs._replace(given=given if is_alike else {})


def describe_evaluation(
    path: Path, saved: Mapping[str, Any], config: Config, opponent: Entrant | None
) -> dict[str, Any]:
    return {
        "checkpoint": str(path),
        "step": saved["counters"]["steps"],
        "env": config.env,
        "env_options": to_saved(config.env_options),
        "greedy": config.eval_greedy,
    } | ({"against": str(opponent.path or opponent.name)} if opponent else {})


def settings_for(
    path: Path, saved: Mapping[str, Any], command: EvalCommand, is_drawn: bool
) -> Config:
    """The command's on top of the checkpoint's. Says where the envs differ from training's."""
    flags = saved["flags"]
    own = {"episodes", "greedy", "max_episode_steps", "num_actors"}
    given = command.model_dump(exclude_unset=True, exclude={"as_json", "video", "against", *own})
    given |= {f"eval_{name}": getattr(command, name) for name in own}
    dropped = {"num_servers", "disable_cuda", "pipes_basename"}
    if count_on_ray(flags.get("env_servers", ())):
        dropped.add("env_servers")
    if "env" in given:
        dropped |= {"env_servers", *["env_kwargs"] * (given["env"] != flags.get("env"))}
    kept = {name: value for name, value in flags.items() if name not in dropped}
    if "policies" in saved:
        kept["critic_keys"] = ()  # No server need send the state.
    kept["env_options"] = flags.get("eval_env_options", {})
    config = Config(**presets.layer(kept, given | {"seed": command.seed}))
    if is_drawn and config.vector_env == "tensor":
        raise UsageError("A tensor env cannot be drawn here. Play it with torchbeast.load.")
    if is_drawn:
        # What a remote server draws would not be seen here.
        alone = {"env_servers": (), "num_servers": 1, "eval_num_actors": 1, "vector_env": "off"}
        config = config.model_copy(update=alone)
    check_importable("agent", config.agent or "", "--agent module:name")
    presets.require_secrets(config, ("env_kwargs", "agent_kwargs", "env_options"))
    is_served = are_running(config.env_servers)
    trust.check_saved(config.model_dump() | ({"env": None} if is_served else {}), given, path)
    if is_served:
        config = _on_servers(config, command)
    else:
        _check_local_env(config, had_servers=are_running(flags.get("env_servers", ())))
    if (
        saved["env_options"] not in ({}, to_saved(config.env_options))
        and "env_options" not in given
    ):
        _tell(
            "The envs do not get the options that the run last trained with. For those, give "
            f"--env_options {shlex.quote(json.dumps(saved['env_options']))}"
        )
    return config


def _on_servers(config: Config, command: EvalCommand) -> Config:
    if command.env_kwargs:
        raise UsageError(
            f"The server at {config.env_servers[0]} chooses what it runs. Give --env_kwargs to "
            "polybeast_env, or score on local envs, with --env and no --env_servers."
        )
    # An env waits for its server, so one that has left the fleet would hold up the score.
    answers = ask_env_names(config)
    for silent in (at for at in list_servers(config.env_servers) if at not in answers):
        _tell(f"The server at {silent} does not answer, so it plays no episode.")
    served = choose_env(answers, config.env, bool(command.env))
    named = {at: name for at, name in answers.items() if name != rpcenv.ENV_NAME}
    for other in [at for at, name in named.items() if not is_same_env(name, served)]:
        _tell(f"The server at {other} serves {answers.pop(other)}, so it plays no episode.")
    return config.model_copy(update={"env": served, "env_servers": tuple(answers)})


def _check_local_env(config: Config, had_servers: bool) -> None:
    if config.env == rpcenv.ENV_NAME:
        raise UsageError("This run's servers did not say what they serve. Give --env.")
    check_importable("env", config.env, "--env module:name")
    if had_servers:
        _tell(
            "This run trained on remote servers, whose --env_kwargs it does not know. It now "
            f"plays a local {config.env} with --env_kwargs {json.dumps(config.env_kwargs)}."
        )


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
