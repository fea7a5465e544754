"""Builds the agent of a run: the user's, or the stock one that suits the observation space."""

from collections.abc import Callable
from typing import Any

from gymnasium import Space
from torch import nn

from torchbeast.agents.agent import Agent
from torchbeast.agents.networks import ImpalaResNet, Mlp, NatureCnn, NormedMlp, SmallConv
from torchbeast.envs.images import image_side, mark_images, reading_images
from torchbeast.errors import UsageError
from torchbeast.importing import check_arguments, import_callable, name_of
from torchbeast.settings.config import Config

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
    mark_images(observation_space, config.channels)
    make = make or custom_agent(config) or _stock_network(config.network, observation_space)
    check_arguments(make, 3, config.agent_kwargs, "--agent_kwargs")
    with reading_images(config.channels):
        agent = make(observation_space, action_space, config, **config.agent_kwargs)
    if not isinstance(agent, Agent):
        raise UsageError(f"{name_of(make)} is no agent. Make it a subclass of torchbeast.Agent.")
    return agent


def custom_agent(config: Config) -> Callable[..., Agent] | None:
    return import_callable(config.agent, "--agent") if config.agent else None


def _stock_network(name: str, space: Space[Any]) -> type[Agent]:
    side = image_side(space)
    fitting = {key: net for key, net in _IMAGE_NETWORKS.items() if side >= net.SMALLEST_SIDE}
    if name == "auto":
        return fitting.get("nature") or fitting.get("conv") or Mlp
    if name in ("mlp", "normed"):
        return Mlp if name == "mlp" else NormedMlp
    if name not in fitting:
        raise UsageError(
            f"--network {name} needs images with sides of {_IMAGE_NETWORKS[name].SMALLEST_SIDE} "
            f"or more, but observations are {space}. Use --network auto."
        )
    return fitting[name]


def warn_of_modes(agent: Agent) -> list[str]:
    """Names the layers that act in one way, in eval mode, and learn in another."""
    kinds = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm, nn.RReLU)

    def differs(module: nn.Module) -> bool:
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            return module.dropout > 0
        return isinstance(module, kinds) and getattr(module, "p", 1) > 0

    layers = [
        f"{name} ({type(module).__name__})"
        for name, module in agent.named_modules()
        if module.training and differs(module)
    ]
    return [
        f"Acting runs in eval mode, so these layers give the learner other log-probabilities "
        f"than the actor's: {', '.join(layers)}. Use LayerNorm, or call eval() on them."
    ] * bool(layers)
