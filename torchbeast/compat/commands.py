"""What `polybeast`, `polybeast_learner` and `monobeast` do with their settings."""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbeast.compat.flags import DEFAULT_PIPES
from torchbeast.errors import UsageError
from torchbeast.fleet.events import LOG_FORMAT
from torchbeast.protocol.addresses import numbered_pipes
from torchbeast.runs.directory import CHECKPOINT, expand, find_checkpoint, with_old_savedir
from torchbeast.settings.commands import EvalCommand
from torchbeast.settings.config import OLD_SAVEDIR, Config
from torchbeast.signals import REQUEUE_STATUS

_TEST_EPISODES = 10


def set_up_process() -> None:
    """As importing a 2019 learner did."""
    os.environ["OMP_NUM_THREADS"] = "1"
    logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger().setLevel(0)
    for name in ("asyncio", "grpc", "tensorboard"):
        logging.getLogger(name).setLevel(logging.WARNING)


def learner_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """`polybeast_learner` starts no server: actor i dials `pipes_basename`.i."""
    settings = {"preset": "torchbeast", "savedir": OLD_SAVEDIR, "connect_timeout": 600, **given}
    basename = settings.pop("pipes_basename", DEFAULT_PIPES)
    if not {"env_servers", "num_servers", "rank_table"} & given.keys():
        count = Config(num_actors=given.get("num_actors", 4)).num_actors
        settings["env_servers"] = numbered_pipes(basename, count)
    return settings


def monobeast_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"preset": "torchbeast", "network": "auto", "status_line": "monobeast", **given}
    if (buffers := given.get("num_buffers")) is not None:
        if buffers <= given.get("num_actors", 4):
            raise UsageError("num_buffers should be larger than num_actors")
        if buffers < given.get("batch_size", 8):
            raise UsageError("num_buffers should be larger than batch_size")
    return settings


def run(settings: Mapping[str, Any]) -> None:
    """Trains or tests, as --mode says."""
    if settings.get("mode", "train") != "train":
        test(settings)
        return
    from torchbeast.training import train  # Only now: --help should not wait for it.

    if train(**settings).needs_resume:
        sys.exit(REQUEUE_STATUS)


def test(settings: Mapping[str, Any], num_episodes: int = _TEST_EPISODES) -> None:
    from torchbeast.evaluation.saved_run import score_run

    config = with_old_savedir(Config(**settings))
    is_here = config.xpid is None and Path("latest", CHECKPOINT).exists()
    savedir = "." if is_here else config.savedir
    path = find_checkpoint(str(expand(savedir) / (config.xpid or "latest")), savedir)
    flags = {name: settings[name] for name in EvalCommand.model_fields if name in settings}
    flags |= {"episodes": num_episodes, "greedy": True, "num_actors": None}
    renders = config.mode == "test_render"
    if config.env_servers:
        flags |= {"num_actors": 1, "env_servers": config.env_servers[:1]}
    score = score_run(str(path), EvalCommand(**flags), renders)

    logger = logging.Logger("torchbeast")
    logger.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    for length, total in zip(score["lengths"], score["returns"], strict=True):
        logger.info("Episode ended after %d steps. Return: %.1f", length, total)
    logger.info("Average returns over %d steps: %.1f", score["episodes"], score["mean_return"])
