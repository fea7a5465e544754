"""`torchbeast.load`: builds a checkpoint's agent with no env, to call on single observations."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchbeast.acting.probes import make_greedy
from torchbeast.agents.actor_critic import build_agent
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest, Step
from torchbeast.envs.spaces import AnySpace, Array, Leaf, choices_of, flatten_actions, flatten_space
from torchbeast.envs.values import ActionFormat, InfoFormat, ObservationFormat
from torchbeast.errors import UsageError
from torchbeast.evaluation.saved_run import check_importable
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.importing import name_of
from torchbeast.runs import trust
from torchbeast.runs.checkpoints import load_checkpoint, restore_weights
from torchbeast.runs.directory import find_checkpoint
from torchbeast.settings import presets
from torchbeast.settings.config import Config

_ATARI_SIDE = 84


def load(
    run: str | os.PathLike[str],
    *,
    greedy: bool = False,
    agent: str | Callable[..., Agent] | None = None,
    agent_kwargs: dict[str, Any] | None = None,
) -> "TrainedPolicy":
    """Returns the policy of a run directory, an xpid or a checkpoint, on the CPU.

    Args:
        greedy: take the most likely action in place of a sampled one.
        agent: the run's custom agent, as a class or `module:Class`, if not where the run had it.
        agent_kwargs: its arguments, or only the secret ones, which the run did not save.
    """
    path = find_checkpoint(os.fspath(run), Config().savedir)
    saved = load_checkpoint(path)
    given: dict[str, Any] = {"agent": None if callable(agent) else agent} if agent else {}
    given |= (
        Config(agent_kwargs=agent_kwargs).model_dump(exclude_unset=True) if agent_kwargs else {}
    )
    config = settings_of_agent(path, saved, given, "load(run, agent=Class)")
    env_spaces, make = env_spaces_of(saved), agent if callable(agent) else None
    config = config.model_copy(update={"agent": name_of(make)}) if make else config
    return TrainedPolicy(restore_agent(path, saved, env_spaces, config, greedy, make), env_spaces)


class TrainedPolicy:
    """Plays one env. It remembers the agent's state and its last action until `reset`."""

    def __init__(self, agent: Agent, env_spaces: EnvSpaces) -> None:
        self.agent = agent
        self._observations = ObservationFormat(env_spaces.observation_space)
        self._observation_structure = flatten_space(env_spaces.observation_space, "observation")[1]
        shapes = dict(env_spaces.info_shapes)
        self._infos = InfoFormat(list(shapes), [{key: np.zeros(shapes[key]) for key in shapes}])
        self._action_leaves, self._action_structure = flatten_actions(env_spaces.action_space)
        self._env_actions = EnvActions(env_spaces.action_space)
        self._action_format = ActionFormat(env_spaces.action_space, 1)
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """The next observation opens an episode."""
        self._is_first = True
        self._state = self.agent.initial_state(1)
        zeros = _as_row(_allocate(self._action_leaves))
        self._last_action = self._action_structure.unflatten(zeros)

    @torch.no_grad()
    def __call__(
        self, observation: Any, reward: float = 0.0, info: Mapping[str, Any] | None = None
    ) -> Any:
        """Takes what the env's `reset` or `step` returned, and gives an action for its `step`."""
        step = Step(
            self._read_observation(observation),
            self._last_action,
            torch.tensor([[0.0 if self._is_first else float(reward)]], dtype=torch.float32),
            torch.tensor([[self._is_first]]),
            self._read_info(info),
        )
        (action, log_prob, _), state = self.agent.act(step, self._state)
        if not log_prob.isfinite().all():
            raise UsageError("The agent's policy is NaN or infinite. Try an earlier checkpoint.")
        # As in the pool's buffers, whatever dtype the agent gave.
        action = optree.tree_map(lambda old, new: new.to(old), self._last_action, action)
        self._is_first, self._last_action, self._state = False, action, state
        arrays = [leaf[0].numpy() for leaf in optree.tree_leaves(self._env_actions(action))]
        return next(iter(self._action_format.for_each_env(arrays)))

    def _read_observation(self, observation: Any) -> Any:
        arrays = _allocate(self._observations.leaves)
        try:
            self._observations.write(observation, arrays, 0)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"Give one observation of {self.agent.observation_space}: {error}"
            ) from None
        if complaints := self._observations.find_bad(arrays):
            raise UsageError(f"The policy got a value for {complaints[0][1]}. Fix the env.")
        return self._observation_structure.unflatten(_as_row(arrays))

    def _read_info(self, info: Mapping[str, Any] | None) -> dict[str, torch.Tensor]:
        # An action mask that is left out would allow everything, in silence.
        if info is None and self._infos.keys:
            raise UsageError(
                f"This run has --info_keys {','.join(self._infos.keys)}. "
                "Call policy(observation, reward, info)."
            )
        arrays = _allocate(self._infos.leaves)
        self._infos.write(info or {}, arrays, 0)
        self._infos.drop_non_finite(arrays)
        return dict(zip((leaf.name for leaf in self._infos.leaves), _as_row(arrays), strict=True))


def _allocate(leaves: list[Leaf]) -> list[Array]:
    """[1, ...] for each leaf."""
    return [np.zeros((1, *leaf.shape), leaf.dtype) for leaf in leaves]


def _as_row(arrays: list[Array]) -> list[torch.Tensor]:
    """Maps [B, ...] to [1, B, ...]."""
    return [torch.from_numpy(array)[None] for array in arrays]


def env_spaces_of(saved: Mapping[str, Any]) -> EnvSpaces:
    if saved.get("spaces"):
        return EnvSpaces.from_saved(saved["spaces"])
    # In 2019 both networks took Atari's frames, and began with a convolution.
    weights = saved["model_state_dict"]
    channels = next(iter(weights.values())).shape[1]
    frames = spaces.Box(0, 255, (channels, _ATARI_SIDE, _ATARI_SIDE), np.uint8)
    return EnvSpaces(frames, spaces.Discrete(len(weights["policy.bias"])), [], has_lives=False)


def settings_of_agent(
    path: Path, saved: Mapping[str, Any], given: Mapping[str, Any], remedy: str
) -> Config:
    """The checkpoint's, beneath the `given` agent and agent_kwargs. `remedy` names an agent."""
    config = Config(**presets.layer(saved["flags"], given))
    check_importable("agent", config.agent or "", remedy)
    presets.require_secrets(config, ["agent_kwargs"])
    trust.check_saved({"agent": config.agent}, given, path)
    return config


def restore_agent(
    path: Path,
    saved: Mapping[str, Any],
    env_spaces: EnvSpaces,
    config: Config,
    greedy: bool,
    make: Callable[..., Agent] | None = None,
) -> Agent:
    """Ready to act. `make` takes the place of the config's agent."""
    # First weights that are thrown away should not move the caller's random stream.
    with torch.random.fork_rng(devices=[]):
        agent = build_agent(make, env_spaces.observation_space, env_spaces.action_space, config)
    restore_weights(agent, saved, path, config)
    if greedy:
        make_greedy(agent, env_spaces, torch.device("cpu"))
    return agent.eval().requires_grad_(False)


class EnvActions(nn.Module):
    """Maps sampled actions [..., *shape] to new tensors that lie in the env's space."""

    def __init__(self, space: AnySpace) -> None:
        super().__init__()
        leaves, self._structure = flatten_actions(space)
        self.parts = nn.ModuleList(_Offset(x) if x.is_choice else _Clip(x) for x in leaves)

    def forward(self, action: Nest) -> Nest:
        leaves = zip(self.parts, self._structure.flatten_up_to(action), strict=True)
        return self._structure.unflatten([convert(leaf) for convert, leaf in leaves])


def torch_dtype(dtype: np.typing.DTypeLike) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class _Offset(nn.Module):
    start: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._dtype = torch_dtype(np.dtype(leaf.space.dtype))
        self.register_buffer("start", torch.tensor(choices_of(leaf.space)[0]))

    def forward(self, indices: Tensor) -> Tensor:
        return (indices + self.start).to(self._dtype)


class _Clip(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        space, dtype = leaf.space, np.dtype(leaf.space.dtype)
        self._dtype = torch_dtype(dtype)
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
        low, high = np.array(bounds, np.result_type(dtype, np.float32))
        if dtype.kind != "f":
            # As a float, the largest int64 rounds up to a value that would wrap round.
            low, high = np.maximum(low, -(2.0**62)), np.minimum(high, 2.0**62)
        self.register_buffer("low", torch.tensor(low))
        self.register_buffer("high", torch.tensor(high))

    def forward(self, values: Tensor) -> Tensor:
        values = values if self._dtype.is_floating_point else values.round()
        return values.to(self.low.dtype).clamp(self.low, self.high).to(self._dtype)
