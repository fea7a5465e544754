"""Builds the agent of a run: the user's, or the stock one that suits the observation space."""

from collections.abc import Callable
from typing import Any

from gymnasium import Space, spaces

from torchbeast.agents.agent import Agent
from torchbeast.agents.inputs import ImageInput, is_image
from torchbeast.agents.networks import ImpalaResNet, Mlp, NatureCnn, SmallConv
from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.importing import check_arguments, import_callable, name_of

_IMAGE_NETWORKS: dict[str, type[NatureCnn | SmallConv | ImpalaResNet]] = {
    "nature": NatureCnn,
    "conv": SmallConv,
    "resnet": ImpalaResNet,
}


def build_agent(
    make: Callable[..., Agent] | None,
    observation_space: Space[Any],
    action_space: Space[Any],
    config: Config,
) -> Agent:
    if make is None and config.agent:
        make = import_callable(config.agent, "--agent")
    make = make or _stock_network(config.network, observation_space)
    check_arguments(make, 3, config.agent_kwargs, "--agent_kwargs")
    agent = make(observation_space, action_space, config, **config.agent_kwargs)
    if not isinstance(agent, Agent):
        raise UsageError(f"{name_of(make)} is no agent. Make it a subclass of torchbeast.Agent.")
    return agent


def _stock_network(name: str, space: Space[Any]) -> type[Agent]:
    if not isinstance(space, spaces.Box | spaces.Discrete):
        raise UsageError(
            f"The stock networks take a Box or Discrete observation, not a {type(space).__name__}. "
            "Wrap the env in gymnasium.wrappers.FlattenObservation, or give your own --agent."
        )
    side = min((images := ImageInput(space)).height, images.width) if is_image(space) else 0
    fitting = {key: net for key, net in _IMAGE_NETWORKS.items() if side >= net.SMALLEST_SIDE}
    if name == "auto":
        return fitting.get("nature") or fitting.get("conv") or Mlp
    if name == "mlp":
        return Mlp
    if name not in fitting:
        raise UsageError(
            f"--network {name} needs images with sides of {_IMAGE_NETWORKS[name].SMALLEST_SIDE} "
            f"or more, but observations have shape {space.shape}. Use --network auto."
        )
    return fitting[name]
