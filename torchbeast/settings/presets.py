"""Fills in the settings that the user left out: from a resumed run, or else from a preset."""

import importlib.util
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from torchbeast.errors import UsageError
from torchbeast.protocol.addresses import are_running, count_on_ray, numbered_pipes
from torchbeast.settings.config import STOCK_AGENTS, AccessSettings, Config, EvaluationSettings
from torchbeast.settings.recipe import ATARI, BASE, Situation, atari, recipe
from torchbeast.settings.saved_values import HIDDEN, hidden_keys, with_secrets

_ATARI_OF_IMPALA = {
    "optimizer": "rmsprop",
    "epsilon": 0.01,
    "reward_clipping": "abs_one",
    "discounting": 0.99,
    "baseline_cost": 0.5,
    "grad_norm_clipping": 40.0,
    "episodic_life": True,
}

# With few envs, each has played many episodes by the end of a short run.
_OFF_POLICY = {
    "num_actors": 16,
    "batch_size": 16,
    "unroll_length": 16,
    "normalize_observations": True,
    "normalize_returns": True,
    "epsilon": 1e-8,
}

PRESETS: dict[str, dict[str, Any]] = {
    # `recipe` and `atari` adapt theirs to the spaces and to the settings that are given.
    "recipe": BASE,
    # Config's own defaults: a starting point, tuned to no env.
    "default": {},
    # Tuned on CartPole. Its values reach 100; unscaled, fitting them saturates the shared tanh
    # layers and the policy stalls or collapses. So does IMPALA's loss at this policy lag.
    "classic": {
        "loss": "appo",
        "trace_lambda": 0.9,
        "num_actors": 256,
        "num_servers": 1,
        "total_steps": 1_500_000,
        "reward_scale": 0.05,
        "entropy_cost": 0.0005,
        "learning_rate": 0.003,
    },
    # Tuned on HalfCheetah.
    "continuous": {
        "loss": "appo",
        "total_steps": 3_000_000,
        "batch_size": 64,
        "unroll_length": 32,
        "epochs": 3,
        "minibatches": 4,
        "discounting": 0.98,
        "trace_lambda": 0.9,
        "entropy_cost": 0.0,
        "learning_rate": 0.002,
        "normalize_observations": True,
        "normalize_returns": True,
    },
    "minatar": {
        "loss": "appo",
        "num_actors": 128,
        "total_steps": 5_000_000,
        "batch_size": 64,
        "unroll_length": 16,
        "minibatches": 4,
        "trace_lambda": 0.8,
        "reward_scale": 0.3,
        "learning_rate": 0.003,
    },
    "sac": {**_OFF_POLICY, "num_actors": 8, "batch_size": 8, "unroll_length": 8},
    "r2d2": {**_OFF_POLICY, "learning_rate": 0.002},
    "atari": ATARI,
    # The Atari values of the IMPALA paper (Espeholt et al. 2018). Not verified by a full run.
    "impala": {
        **_ATARI_OF_IMPALA,
        "optimizer": "tf_rmsprop",
        "num_actors": 64,
        "total_steps": 50_000_000,
        "batch_size": 32,
        "unroll_length": 20,
        "entropy_cost": 0.01,
        "learning_rate": 0.0006,
    },
    # The defaults of the 2019 TorchBeast's polybeast. Not verified by a full run.
    "torchbeast": {
        **_ATARI_OF_IMPALA,
        "network": "resnet",
        "status_line": "polybeast",
        "num_actors": 4,
        "total_steps": 100_000,
        "batch_size": 8,
        "unroll_length": 80,
        "entropy_cost": 0.0006,
        "learning_rate": 0.00048,
    },
}

_IDS = {
    "torchbeast": r".*NoFrameskip-v\d+|Mock|rpcenv",
    "atari": r"ALE/.*",
}

# A checkpoint is of no use under another value of these.
_FIXED_FOR_A_RUN = (
    "preset",
    "network",
    "channels",
    "core",
    "use_lstm",
    "critic_keys",
    "policies",
    "optimizer",
    "normalize_observations",
    "normalize_returns",
    "init_from",
)
# A run that starts from another's weights takes these, unless they are given.
_OF_THE_WEIGHTS = (
    "network",
    "channels",
    "core",
    "use_lstm",
    "critic_keys",
    "normalize_observations",
    "agent",
    "agent_kwargs",
)
_OF_THE_TASK = ("num_actions", "env", "env_kwargs", "vector_env", "info_keys", "policies")
# Giving one of these puts the preset's or the saved value of the other aside.
_RIVALS = (("num_servers", "env_servers"), ("shard", "sync_every"))
# These say how one command runs, so a resume does not inherit them.
_FOR_ONE_START = (
    *("backend", "rendezvous", "rank_table", "collective_timeout", "check_collectives"),
    *("disable_checkpoint", "time_limit", "pipes_basename", "write_profiler_trace"),
    *("acting_device", "peer_timeout"),
)

_OF_SERVERS = (
    *("num_servers", "groups_per_server", "transport", "max_learner_queue_size"),
    *("start_timeout", "step_timeout", "connect_timeout"),
)
_OF_ACTOR_CRITIC = (
    *("network", "loss", "epochs", "minibatches", "clip_ratio", "trace_lambda", "entropy_cost"),
    *("barrier_cost", "baseline_cost", "optimizer", "alpha", "momentum"),
)

MAY_HAVE_SECRETS = ("env_kwargs", "agent_kwargs", "env_options", "eval_env_options")


def over_saved(given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings on top of the `saved` ones of the run that is resumed."""
    # With a table, the saved servers are those of rank 0 alone.
    dropped = _FOR_ONE_START + ("env_servers",) * bool(saved.get("rank_table"))
    saved = {name: value for name, value in saved.items() if name not in dropped}
    for name in _FIXED_FOR_A_RUN:
        value = given.get(name, "auto")
        value = list(value) if isinstance(value, tuple) else value  # As JSON has it.
        if name in saved and value not in ("auto", saved[name]):
            raise UsageError(
                f"--{name} cannot change from {saved[name]} to {given[name]} on a resume. "
                "Leave it out, or start a new run with another --xpid."
            )
    return layer(saved, given) | {name: saved[name] for name in _FIXED_FOR_A_RUN if name in saved}


def over_source(given: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings on top of those that a new run needs from its --init_from."""
    names = set(_OF_THE_WEIGHTS)
    if given.get("agent", source.get("agent")) != source.get("agent"):
        names.remove("agent_kwargs")
    if not {"env", "env_servers"} & given.keys():
        names.update(_OF_THE_TASK)
    return layer({name: source[name] for name in names if name in source}, given)


def complete(settings: Mapping[str, Any], situation: Situation | None = None) -> Config:
    """`settings` on top of their preset."""
    partial = Config(**settings)
    preset = _preset_for(partial) if partial.preset == "auto" else partial.preset
    below = PRESETS[preset]
    if preset == "recipe":
        below = recipe(partial.model_dump(exclude_unset=True), situation or Situation())
    elif preset == "atari":
        below = atari(partial.model_dump(exclude_unset=True), situation or Situation())
    config = Config(**layer(below, {**settings, "preset": preset}))
    # In 2019 each actor had a server, and there were four of both.
    is_as_in_2019 = preset == "torchbeast" and not {"num_actors", "num_servers"} & settings.keys()
    if is_as_in_2019 and not config.env_servers:
        config = config.model_copy(update={"num_servers": config.num_actors})
    if "minibatches" not in settings and config.minibatches > config.batch_size:
        config = config.model_copy(update={"minibatches": config.batch_size})
    _check_together(config)
    return config


def unused_settings(given: Config, config: Config) -> list[str]:
    """Warnings for the settings that were given but have no effect."""
    is_stock = config.agent is None
    has_own_options = config.eval_env_options or "eval_env_options" in given.model_fields_set
    evaluates_plainly = bool(config.eval_interval) and not has_own_options
    reasons = {
        **dict.fromkeys(
            ("alpha", "momentum"),
            is_stock and "rmsprop" not in config.optimizer and "without --optimizer rmsprop",
        ),
        "clip_ratio": is_stock and config.loss == "impala" and "with --loss impala",
        "barrier_cost": config.loss != "ppo" and "without --loss ppo",
        "reward_scale": config.normalize_returns and "with --normalize_returns",
        **dict.fromkeys(
            (name for name in EvaluationSettings.model_fields if name != "eval_interval"),
            not config.eval_interval and "without --eval_interval",
        ),
        "env_options": evaluates_plainly and "on evaluation; see --eval_env_options",
        **dict.fromkeys(
            ("num_learner_threads", "num_inference_threads"), "any more; see --torch_threads"
        ),
        **dict.fromkeys(
            ("snapshot_interval", "max_snapshots"), not config.self_play and "without --self_play"
        ),
        "num_buffers": "any more; see --max_learner_queue_size",
        "groups_per_server": config.deterministic and "with --deterministic",
        **dict.fromkeys(
            AccessSettings.model_fields, not config.env_servers and "without --env_servers"
        ),
        "max_learner_queue_size": config.deterministic and "with --deterministic",
    }
    if config.vector_env == "tensor":
        reasons |= dict.fromkeys(_OF_SERVERS, "with --vector_env tensor")
    if config.agent in STOCK_AGENTS:
        reasons |= dict.fromkeys(_OF_ACTOR_CRITIC, f"with --agent {config.agent}")
    return [
        f"--{name} has no effect {reason}."
        for name, reason in reasons.items()
        if reason and name in given.model_fields_set
    ]


def layer(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    def is_chosen(name: str) -> bool:
        default = Config.model_fields[name].default
        return above.get(name, default) not in (default, [])

    pairs = (pair for rivals in _RIVALS for pair in (rivals, rivals[::-1]))
    set_aside = {rival for name, rival in pairs if is_chosen(name)}
    kept = {name: value for name, value in below.items() if name not in set_aside}
    return kept | {name: with_secrets(below.get(name), value) for name, value in above.items()}


def require_secrets(config: Config, names: Iterable[str]) -> None:
    """Refuses these settings while they lack a value that was not saved."""
    for name in names:
        if keys := hidden_keys(getattr(config, name)):
            saved = json.dumps(config.model_dump(mode="json")[name])
            raise UsageError(
                f"The run did not save its secret {keys[0]}. Give it again: --{name} "
                f"{shlex.quote(saved)}, with its value in place of {HIDDEN}."
            )


def _preset_for(config: Config) -> str:
    if config.agent in STOCK_AGENTS:
        return config.agent
    env_id = config.env.partition(",")[0].strip().rpartition(":")[2]
    name = next((name for name, ids in _IDS.items() if re.fullmatch(ids, env_id)), "recipe")
    return "impala" if name == "atari" and not _suits_atari(config) else name


def _suits_atari(config: Config) -> bool:
    """Its other settings are for its own agent and method, on the vector env's frames."""
    chosen = {"network", "loss", "optimizer"} & config.model_fields_set
    is_same = all(getattr(config, name) == ATARI[name] for name in chosen)
    return is_same and not config.agent and config.vector_env == "auto"


def check_tensor_env(config: Config) -> None:
    if config.vector_env != "tensor":
        return
    for name in ("env_servers", "pipes_basename", "num_actions", "acting_device"):
        if getattr(config, name):
            raise UsageError(f"--vector_env tensor steps its envs in the learner. Drop --{name}.")
    if "," in config.env:
        raise UsageError("--vector_env tensor takes one --env. Mix the tasks inside its batch.")


def _check_together(config: Config) -> None:
    if (config.max_learner_queue_size or config.batch_size) < config.batch_size:
        raise UsageError(
            f"--max_learner_queue_size must be at least --batch_size ({config.batch_size})."
        )
    if config.env_servers and config.num_servers is not None:
        raise UsageError("--env_servers takes the place of local servers. Drop --num_servers.")
    if count_on_ray(config.env_servers) and (config.token_file or config.tls_ca or config.tls_cert):
        raise UsageError(
            "ray:N makes its own token, and has no TLS. Drop --token_file and --tls_*."
        )
    if are_running(config.env_servers) and (config.env_kwargs or config.vector_env != "auto"):
        raise UsageError(
            "A server chooses what it runs. Give --env_kwargs and --vector_env to polybeast_env."
        )
    if config.mode != "train":
        raise UsageError(f"--mode {config.mode} is for the commands. Call `torchbeast eval`.")
    if config.pipes_basename is not None:
        numbered_pipes(config.pipes_basename, 0)
        if config.env_servers or config.num_servers == 0:
            raise UsageError("--pipes_basename names the sockets of local servers. Drop it.")
    if config.wandb_project and not importlib.util.find_spec("wandb"):
        raise UsageError("--wandb_project needs the package wandb: pip install wandb")
    if config.fast == "off" and (config.compile or config.cuda_graphs == "on"):
        raise UsageError("--fast off runs eager torch. Drop it, or --compile and --cuda_graphs on.")
    if config.shard and config.sync_every > 1:
        raise UsageError("--shard syncs at every update. Drop it, or drop --sync_every.")
    if config.num_servers == 0 and config.transport == "grpc":
        raise UsageError("--transport grpc needs a server. Drop it, or drop --num_servers 0.")
