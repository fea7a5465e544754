"""`torchbeast eval`: scores a checkpoint."""

import sys
from typing import Any

import torch

from torchbeast import presets
from torchbeast.acting.dialing import ask_env_names
from torchbeast.acting.offers import Offer
from torchbeast.agents.agent import Agent
from torchbeast.agents.building import build_agent
from torchbeast.collective.backends import choose_device
from torchbeast.command_settings import EvalCommand
from torchbeast.config import Config
from torchbeast.envs import rpcenv
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.tasks import Tasks
from torchbeast.errors import UsageError
from torchbeast.evaluation.episodes import Exam, play
from torchbeast.evaluation.scores import count_envs, summarise
from torchbeast.journal import News
from torchbeast.learners.quotas import count_cores
from torchbeast.learning import compute
from torchbeast.runs.checkpoints import load_checkpoint, restore_weights
from torchbeast.runs.directory import find_checkpoint


def score_run(run: str, command: EvalCommand, renders: bool = False) -> dict[str, Any]:
    path = find_checkpoint(run, Config().savedir)
    saved = load_checkpoint(path)
    config = _settings(saved["flags"], command, renders)
    device = choose_device("cpu" if config.disable_cuda else None, "auto", None)
    count, episodes_each = count_envs(config)
    factory = EnvFactory(config.env, config.env_kwargs, config.vector_env == "auto")
    tasks = Tasks.of_run(config.env, range(count))
    exam = Exam(config, factory, tasks, range(count), episodes_each, count_cores(), device)

    def make_agent(offer: Offer) -> Agent:
        agent = build_agent(None, offer.observation_space, offer.action_space, config).to(device)
        restore_weights(agent, saved, path, config)
        return agent

    def hear(news: News) -> bool:
        for _, text in news.messages:
            print(text, file=sys.stderr)
        return False

    torch.manual_seed(command.seed)
    with compute.threads(config.torch_threads or 1):
        episodes = play(exam, make_agent, hear)
    assert episodes
    about = {"checkpoint": str(path), "step": saved["counters"]["steps"], "env": config.env}
    return about | {"greedy": config.eval_greedy} | summarise(episodes, tasks)


def _settings(saved: dict[str, Any], command: EvalCommand, renders: bool) -> Config:
    own = {"episodes", "greedy", "max_episode_steps", "num_actors"}
    given = command.model_dump(exclude_unset=True, exclude={"as_json", *own})
    given |= {f"eval_{name}": getattr(command, name) for name in own}
    dropped = {"env_options", "num_servers", "disable_cuda", "pipes_basename"}
    if "env" in given:
        dropped |= {"env_servers", *["env_kwargs"] * (given["env"] != saved.get("env"))}
    saved = {name: value for name, value in saved.items() if name not in dropped}
    config = Config(**presets.layer(saved, given | {"seed": command.seed}))
    if renders:
        # A server's window would not open here.
        shown: dict[str, Any] = {
            "env_kwargs": config.env_kwargs | {"render_mode": "human"},
            "vector_env": "off",
        }
        shown |= {"env_servers": (), "num_servers": 1, "eval_num_actors": 1}
        config = config.model_copy(update=shown)
    if served := ask_env_names(config):
        config = config.model_copy(update={"env": next(iter(served.values()))})
    elif config.env == rpcenv.ENV_NAME:
        raise UsageError("This run's servers did not say what they serve. Give --env.")
    for flag, name in (("agent", config.agent or ""), ("env", "" if served else config.env)):
        if "<" in name or "__main__:" in name:
            raise UsageError(
                f"This run's {flag} is {name}, which only its script could build. "
                f"Put it in a module, and give --{flag} module:name."
            )
    return config
