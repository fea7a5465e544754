"""The settings that a resume changes."""

import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torchbeast.errors import UsageError
from torchbeast.settings.config import AccessSettings, Config, EvaluationSettings
from torchbeast.settings.saved_values import HIDDEN, comparable, filled_from, hidden_keys, to_saved

# These say which run it is, where it ran and what it wrote, and not what was tried.
INCIDENTAL = {
    *("xpid", "savedir", "config", "time_limit", "disable_cuda", "torch_threads"),
    *("env_servers", "num_servers", "groups_per_server", "transport", "pipes_basename"),
    *("backend", "rendezvous", "rank_table", "check_collectives", *AccessSettings.model_fields),
    *("connect_timeout", "start_timeout", "step_timeout", "collective_timeout"),
    *("checkpoint_interval", "keep_checkpoints", "disable_checkpoint", "write_profiler_trace"),
    *("disable_tensorboard", "wandb_project", "status_line", "acting_device", "cuda_graphs"),
    *("fast", "peer_timeout"),
}

Changes = dict[str, list[Any]]  # For each setting, its value before and after, as they are saved.


def changes_from(saved: Mapping[str, Any], config: Config, given: Collection[str]) -> Changes:
    """A setting that `saved` lacks has changed only if it is `given`."""
    before = Config().model_dump(mode="json") | dict(saved)
    after = config.model_dump(mode="json", exclude=INCIDENTAL)
    # A launcher writes one learner out.
    for settings in (before, after):
        settings["num_learners"] = settings["num_learners"] or 1
    return {
        name: [to_saved(before[name]), value]
        for name, value in after.items()
        if comparable(value) != comparable(before[name]) and (name in saved or name in given)
    }


def describe(changes: Changes) -> str:
    return ", ".join(f"--{name} from {old} to {new}" for name, (old, new) in changes.items())


def refuse_if_finished(changes: Changes, config: Config, steps: int, path: Path) -> None:
    """The run's files would claim settings with which it never trained."""
    idle = {k: it for k, it in changes.items() if k not in EvaluationSettings.model_fields}
    if idle and steps >= config.total_steps:
        raise UsageError(
            f"{path} has finished, at step {steps}, so this would change {describe(idle)} and "
            "train no step. Choose another --xpid for a new run, or raise --total_steps."
        )


def has_same_task(saved: Mapping[str, Any], config: Config) -> bool:
    """Whether the returns of a run with the `saved` settings count for this one."""
    now = config.model_dump(mode="json", include={"env", "env_kwargs"})
    return all(comparable(saved.get(name, it)) == comparable(it) for name, it in now.items())


def resumed_options(config: Config, saved: Mapping[str, Any], last: Any) -> dict[str, Any]:
    """The `last` options of a run with the `saved` settings go on, unless others are given."""
    if last is None or comparable(config.env_options) != comparable(saved.get("env_options")):
        return config.env_options
    if keys := hidden_keys(options := filled_from(last, config.env_options)):
        raise UsageError(
            f"The run did not save the secret {keys[0]} of its last options. Give them again: "
            f"--env_options {shlex.quote(json.dumps(last))}, with its value in place of {HIDDEN}."
        )
    return options
