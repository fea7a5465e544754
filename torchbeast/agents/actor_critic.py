"""The stock agent, and the choice between it and a user's."""

from collections.abc import Callable
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest, Output, Step
from torchbeast.agents.networks import choose_network
from torchbeast.agents.policy_head import PolicyHead, action_mask_of
from torchbeast.agents.recurrence import unroll
from torchbeast.envs.images import mark_images, reading_images
from torchbeast.errors import UsageError
from torchbeast.importing import check_arguments, import_callable, name_of
from torchbeast.settings.config import Config


class ActorCritic(Agent):
    """The stock agent: the layers of --network, an LSTM under --use_lstm, a policy and a value.

    A subclass that overrides only `reward`, `loss`, `observe`, `make_optimizer` or its constructor
    keeps that network, and stays `static`. `options` are the network's --agent_kwargs.
    """

    static = True

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        network: Any = choose_network(config.network, observation_space)
        check_arguments(network, 1, options, "--agent_kwargs")
        self._network = network(self, **options)

    def initial_state(self, batch_size: int) -> Nest:
        """(h, c), each [B, layers, hidden]; () without an LSTM."""
        if self.core is None:
            return ()
        shape = (batch_size, self.core.num_layers, self.core.hidden_size)
        return self.policy.weight.new_zeros(shape), self.policy.weight.new_zeros(shape)

    def forward(self, step: Step, state: Nest) -> tuple[Output, Nest]:
        """Answers `step` [T, B, ...]. The policy heeds an `action_mask`."""
        hidden, for_value = self._network.features(self, step)
        if self.core is not None:
            hidden, state = unroll(self._lstm_row, hidden, step.first, state, self.initial_state(1))
        value = self.baseline(hidden if for_value is None else for_value).squeeze(-1)
        return Output(self.policy(hidden, action_mask_of(step)), value), state

    def _standardizes_any_box(self) -> bool:
        return self.config.network == "normed"

    def _add_heads(self, num_features: int, lstm_size: int, lstm_layers: int = 1) -> None:
        self.core = None
        if self.config.use_lstm:
            self.core = nn.LSTM(num_features, lstm_size, lstm_layers)
            num_features = lstm_size
        self.policy = PolicyHead(num_features, self.action_space)
        self.baseline = nn.Linear(num_features, 1)

    def _lstm_row(self, row: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        assert self.core is not None
        layers_first = tuple(leaf.transpose(0, 1).contiguous() for leaf in state)
        output, layers_first = self.core(row.unsqueeze(0), layers_first)
        return output.squeeze(0), tuple(leaf.transpose(0, 1) for leaf in layers_first)


def build_agent(
    make: Callable[..., Agent] | None,
    observation_space: Space[Any],
    action_space: Space[Any],
    config: Config,
) -> Agent:
    """Calls `make`, or else the config's --agent, or else builds the stock agent."""
    mark_images(observation_space, config.channels)
    make = make or custom_agent(config) or ActorCritic
    check_arguments(make, 3, config.agent_kwargs, "--agent_kwargs")
    with reading_images(config.channels):
        agent = make(observation_space, action_space, config, **config.agent_kwargs)
    if not isinstance(agent, Agent):
        raise UsageError(f"{name_of(make)} is no agent. Make it a subclass of torchbeast.Agent.")
    return agent


def custom_agent(config: Config) -> Callable[..., Agent] | None:
    return import_callable(config.agent, "--agent") if config.agent else None


def name_for_log(agent: Agent) -> str:
    """The stock agent goes by the name of its network."""
    return type(agent._network if type(agent) is ActorCritic else agent).__name__
