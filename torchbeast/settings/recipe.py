"""The default settings. They follow from the spaces and the given settings, and never from a name.

docs/learning.md gives the reasons, and the scores that they reach.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchbeast.envs.images import SMALLEST_NATURE_SIDE, SMALLEST_SIDE, image_side
from torchbeast.envs.spaces import AnySpace, flatten_space, has_box
from torchbeast.protocol.addresses import count_on_ray, list_fixed_servers
from torchbeast.settings.config import Config

# What an env with vectors for observations gets, if no setting is given.
BASE: dict[str, Any] = {
    "num_actors": 64,
    "network": "normed",
    "total_steps": 1_000_000,
    "batch_size": 64,
    "unroll_length": 32,
    "loss": "ppo",
    "epochs": 3,
    "minibatches": 4,
    "trace_lambda": 0.85,
    "discounting": 0.995,
    "entropy_cost": 0.0,
    "barrier_cost": 0.1,
    "normalize_returns": True,
    "normalize_observations": True,
    "optimizer": "muon",
    "learning_rate": 0.003,
}

# The preset of that name. Its rollout is as large as the one above.
ATARI: dict[str, Any] = {
    "network": "normed_cnn",
    "num_actors": 128,
    "total_steps": 10_000_000,
    "batch_size": 128,
    "unroll_length": 16,
    "loss": "ppo",
    "epochs": 3,
    "minibatches": 8,
    "trace_lambda": 0.85,
    "reward_clipping": "abs_one",
    "normalize_returns": True,
    "normalize_observations": True,
    "optimizer": "muon",
    "learning_rate": 0.001,
    "episodic_life": True,
}

METHODS = ("loss", "update", "reward", "initial_state")

_ROLLOUT_STEPS = BASE["batch_size"] * BASE["unroll_length"]
_FEWEST_ENVS = 8
_FEWEST_ROLLOUTS = 100
_SHORTEST_UNROLL = 8
# A minibatch has this many steps, unless the rollout is too small or too large for that.
_MINIBATCH_STEPS, _FEWEST_MINIBATCH_STEPS, _MOST_MINIBATCHES = 512, 128, 32
# With fewer, the run would end before most envs had finished an episode of ordinary length.
_FEWEST_STEPS_PER_ENV = 1500


class Situation(NamedTuple):
    """What the recipe needs besides the settings. Spaces are None until the envs have started."""

    learners: int = 1
    observation_space: AnySpace | None = None
    action_space: AnySpace | None = None
    own_methods: Collection[str] = ()  # Those of `METHODS` that a custom agent overrides.
    has_stock_network: bool = False  # A custom agent has, if it extends ActorCritic.
    players: int = 1  # The most that share a policy.


def recipe(given: Mapping[str, Any], situation: Situation) -> dict[str, Any]:
    """Returns settings to put beneath the `given` ones."""
    settings = BASE | _sizes(given, situation)
    steps = settings["batch_size"] * settings["unroll_length"] / settings["minibatches"]
    if situation.observation_space is not None:
        settings |= _for_observations(situation.observation_space)
    settings |= _for_agent(given, situation)
    actions = situation.action_space
    if given.get("self_play") and actions is not None and not has_box(actions):
        # Otherwise both sides settle on a few lines of play, and never learn to answer the others.
        settings["entropy_cost"] = 0.15
    if given.get("loss", settings["loss"]) != "ppo":
        settings |= {"barrier_cost": 0.0, "entropy_cost": 0.003}
    # A smaller minibatch has a noisier gradient.
    settings["learning_rate"] *= math.sqrt(min(1, steps / _FEWEST_MINIBATCH_STEPS))
    return settings


def atari(given: Mapping[str, Any], situation: Situation) -> dict[str, Any]:
    """As `recipe`, for that preset. Its minibatches keep their size in any rollout."""
    width = given.get("batch_size") or max(given.get("num_actors", 0), ATARI["batch_size"])
    steps = width * given.get("unroll_length", ATARI["unroll_length"])
    count = _clamp(steps * ATARI["minibatches"] // _ROLLOUT_STEPS, 1, _MOST_MINIBATCHES)
    return ATARI | {
        "num_actors": max(width, _fewest_envs(Config(**given), situation.learners)),
        "batch_size": width,
        "minibatches": max(1, min(count, width // situation.learners)),
        "normalize_returns": "reward_scale" not in given,
    }


def warn_of_few_steps(given: Config, config: Config) -> list[str]:
    """No setting can make up for many envs in a short run."""
    each = config.total_steps // config.num_actors
    has_many = "num_actors" in given.model_fields_set and given.num_actors > BASE["num_actors"]
    return [
        f"Each env gets only {each} steps, so few long episodes will end, and the score will "
        "show an early policy. Raise --total_steps, or lower --num_actors."
    ] * (has_many and each < _FEWEST_STEPS_PER_ENV)


def _sizes(given: Mapping[str, Any], situation: Situation) -> dict[str, int]:
    """A rollout has a column for each env and player, so the policy lag is always about 1."""
    learners = situation.learners
    length = given.get("unroll_length", BASE["unroll_length"])
    width = given.get("total_steps", BASE["total_steps"]) // (_FEWEST_ROLLOUTS * length)
    width = _clamp(width, _FEWEST_ENVS, BASE["batch_size"])
    fewest = _fewest_envs(Config(**given), learners)
    envs = given.get("num_actors") or max(given.get("batch_size", width), fewest)
    least_width = learners * given.get("minibatches", 1)
    columns = envs * situation.players
    width = given.get("batch_size") or max(width, columns, least_width)
    if "batch_size" not in given and given.get("max_learner_queue_size"):
        width = min(width, given["max_learner_queue_size"])
    # A memory learns only from what happened within one column.
    has_memory = given.get("core", "none") != "none" or "initial_state" in situation.own_methods
    if "unroll_length" not in given and not has_memory:
        length = _clamp(_ROLLOUT_STEPS // width, _SHORTEST_UNROLL, length)
    steps = width * length
    count = max(steps // _MINIBATCH_STEPS, min(steps // _FEWEST_MINIBATCH_STEPS, 4))
    count = _clamp(count, 1, min(_MOST_MINIBATCHES, width // learners))
    return {
        "num_actors": envs,
        "total_steps": max(BASE["total_steps"], columns * _FEWEST_STEPS_PER_ENV),
        "batch_size": width,
        "unroll_length": length,
        "minibatches": given.get("minibatches", count),
    }


def _fewest_envs(config: Config, learners: int) -> int:
    """One for each task, and for each learner on each remote server."""
    named = list_fixed_servers(config.env_servers)
    # Ranks may name different servers, and must still agree.
    may_differ = learners > 1 and bool(config.env_servers or config.rank_table)
    tasks = config.env.count(",") + 1
    return max(
        learners * max(len(named), 1),
        tasks,
        count_on_ray(config.env_servers),
        BASE["num_actors"] * may_differ,
    )


def _for_observations(space: AnySpace) -> dict[str, Any]:
    largest = max(image_side(leaf.space) for leaf in flatten_space(space, "observation")[0])
    if largest < SMALLEST_SIDE:
        return {}
    # Images cost more to learn from, and their layers are wider.
    if largest >= SMALLEST_NATURE_SIDE:
        # `nature` does not scale wider integers, such as a depth camera's.
        is_scaled = image_side(space) and space.dtype in (np.uint8, np.bool_, np.float32)
        network = "nature" if is_scaled else "normed"
        return {"network": network, "epochs": 2, "learning_rate": 0.0005}
    # Planes of booleans have no units, and `conv` skips their zeros.
    planes = {"network": "conv", "epochs": 1, "learning_rate": 0.004}
    return planes if space.dtype == np.bool_ else {}


def _for_agent(given: Mapping[str, Any], situation: Situation) -> dict[str, Any]:
    """A user's code was written for the env's own units, unless its actions are continuous."""
    is_continuous = situation.action_space is not None and has_box(situation.action_space)
    settings: dict[str, Any] = {}
    if given.get("agent") and not situation.has_stock_network:
        # Its value may be poor, on raw observations or with few layers, so targets trust it less.
        settings |= {"network": "auto", "normalize_observations": is_continuous}
        settings["trace_lambda"] = 0.95
    has_own_loss = "loss" in situation.own_methods or "update" in situation.own_methods
    if has_own_loss:
        # ppo would call `forward` outside the loss, and judge it by a loss that is not in use.
        settings["loss"] = "appo"
        # It may train a predictor, whose error Muon's steps of one size would never let fall.
        settings["optimizer"] = "adam"
    if has_own_loss and not is_continuous:
        # It may have no clip to hold it back over many passes.
        settings["epochs"] = 2
    keeps_units = (has_own_loss or "reward" in situation.own_methods) and not is_continuous
    if not given.get("normalize_returns", not keeps_units and "reward_scale" not in given):
        # Raw values may be large, and fitting them would take over the layers that the policy uses.
        settings |= {"normalize_returns": False, "discounting": 0.99, "baseline_cost": 0.1}
    return settings


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
