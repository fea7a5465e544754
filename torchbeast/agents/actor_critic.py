"""The stock agent, and the choice between it and a user's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import nn

from torchbeast.agents.agent import Agent
from torchbeast.agents.cores import make_core
from torchbeast.agents.critic_keys import CriticKeys
from torchbeast.agents.data import Nest, Output, Step
from torchbeast.agents.networks import CentralValue, choose_network
from torchbeast.agents.policy_head import PolicyHead, action_mask_of
from torchbeast.envs.images import mark_images, reading_images
from torchbeast.errors import UsageError
from torchbeast.importing import check_arguments, import_callable, name_of
from torchbeast.settings.config import STOCK_AGENTS, Config
from torchbeast.settings.policies import Teams, agents_by_policy


class ActorCritic(Agent):
    """The stock agent: the layers of --network, any --core, a policy and a value.

    A subclass that overrides only `reward`, `loss`, `observe`, `make_optimizer` or its constructor
    keeps that network, and stays `static`. `core_kwargs` and `options` are its --agent_kwargs: the
    arguments of the core, and those of the network.
    """

    static = True
    baseline: Any  # A Linear, unless the value is central.

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        core_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        if core_kwargs and config.core == "none":
            raise UsageError("--agent_kwargs: core_kwargs has no effect without --core.")
        self._core_kwargs = core_kwargs or {}
        self._critic_keys = keys = CriticKeys(observation_space, config.critic_keys)
        # The other networks take one image and nothing else.
        self._sees_player = len(config.players) > 1 and config.network in ("auto", "normed", "mlp")
        player = [spaces.Discrete(len(config.players))] if self._sees_player else []
        visible = spaces.Tuple([keys.visible, *player]) if player else keys.visible
        network: Any = choose_network(config.network, visible)
        check_arguments(network, 2, options, "--agent_kwargs")
        if keys.keys and options.setdefault("separate_value", False):
            raise UsageError(
                "With --critic_keys the value has its own layers. Drop separate_value."
            )
        self._network = network(self, visible, **options)
        self.central_value: CentralValue | None = None
        if keys.keys:
            whole = spaces.Tuple([observation_space, *player]) if player else observation_space
            sizes = [2 * size for size in options.get("hidden_sizes") or (64, 64)]
            memory_size = 0 if self.core is None else self.core.size
            self.central_value, self.baseline = (
                CentralValue(whole, config, sizes, memory_size),
                None,
            )

    def initial_state(self, batch_size: int) -> Nest:
        """That of the core, or () without one."""
        return () if self.core is None else self.core.initial_state(batch_size)

    def forward(self, step: Step, state: Nest) -> tuple[Output, Nest]:
        """Answers `step` [T, B, ...]. The policy heeds an `action_mask`."""
        seen = step
        if self._critic_keys.keys:
            seen = seen._replace(observation=self._critic_keys.hide(step.observation))
        if self._sees_player:
            seen = seen._replace(observation=(seen.observation, step.player))
        hidden, for_value = self._network.features(self, seen)
        if self.core is not None:
            hidden, state = self.core(hidden, step.first, state, self.initial_state(1))
        if self.baseline is not None:
            value = self.baseline(hidden if for_value is None else for_value)
        elif self.central_value is not None:
            whole = (step.observation, step.player) if self._sees_player else step.observation
            value = self.central_value(whole, [hidden] * (self.core is not None))
        else:
            value = torch.zeros_like(hidden[..., :1])
        return Output(self.policy(hidden, action_mask_of(step)), value.squeeze(-1)), state

    def _drop_critic(self) -> None:
        """Under --critic_keys, leaves only what the policy needs. The value is then zero."""
        self.central_value = None
        if self.normalizers is not None:
            self.normalizers.forget(self._critic_keys.keys)

    def _stock_network(self) -> str | None:
        return self.config.network

    def _add_heads(self, num_features: int, core_size: int, core_layers: int = 1) -> None:
        options = {"size": core_size, "layers": core_layers, **self._core_kwargs}
        self.core = make_core(self.config.core, num_features, **options)
        num_features = num_features if self.core is None else self.core.size
        self.policy = PolicyHead(num_features, self.action_space)
        self.baseline = nn.Linear(num_features, 1)


def build_agent(
    make: Callable[..., Agent] | None,
    observation_space: Space[Any],
    action_space: Space[Any],
    config: Config,
) -> Agent:
    """Calls `make`, or else the config's --agent, or else builds the stock agent."""
    mark_images(observation_space, config.channels)
    make = make or (_import_agent(config.agent) if config.agent else ActorCritic)
    check_arguments(make, 3, config.agent_kwargs, "--agent_kwargs")
    with reading_images(config.channels):
        agent = make(observation_space, action_space, config, **config.agent_kwargs)
    if not isinstance(agent, Agent):
        raise UsageError(f"{name_of(make)} is no agent. Make it a subclass of torchbeast.Agent.")
    return agent


def makers_of(
    agent: Any, teams: Teams, players: Sequence[str]
) -> list[Callable[..., Agent] | None]:
    """For each policy, the class or function that `agent` names, or None for the stock agent."""
    sources = agents_by_policy(agent, teams, players).values()
    return [_import_agent(it) if it and isinstance(it, str) else it or None for it in sources]


def _import_agent(name: str) -> Callable[..., Agent]:
    if ":" not in (name := STOCK_AGENTS.get(name.lower(), name)):
        raise UsageError(f"--agent {name}: give {', '.join(STOCK_AGENTS)}, or your module:Name.")
    return import_callable(name, "--agent")


def name_for_log(agent: Agent) -> str:
    """The stock agent goes by the name of its network."""
    return type(agent._network if type(agent) is ActorCritic else agent).__name__
