"""The class that every agent extends."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from torchbeast.agents.data import Nest, Output, Rollout, Step
from torchbeast.agents.distributions import Greedy
from torchbeast.agents.normalization import Normalizers
from torchbeast.agents.policy_head import PolicyHead
from torchbeast.collective.joining import world
from torchbeast.envs.images import mark_images
from torchbeast.errors import UsageError
from torchbeast.learning import optimizers
from torchbeast.learning.losses import Loss, appo_loss, clip_and_scale, impala_loss
from torchbeast.learning.optimizers import Muon
from torchbeast.learning.ppo import ppo_loss
from torchbeast.learning.update import Optimize, minibatches
from torchbeast.settings.config import Config

LOSSES: dict[str, Callable[..., Loss]] = {
    "impala": impala_loss,
    "appo": appo_loss,
    "ppo": ppo_loss,
}
# Muon leaves a layer with fewer outputs, which is taken for a head, or with fewer inputs to Adam.
_FEWEST_OUTPUTS, _FEWEST_INPUTS = 32, 8
# A recording of `forward` and `act` holds none of these.
NEVER_RECORDED = ("__init__", "loss", "reward", "observe", "make_optimizer", "update")


class _UnlessLayer:
    """A plain attribute of the class would hide an agent's layer of the same name."""

    def __init__(self, default: Any) -> None:
        self._default = default

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: nn.Module | None, kind: type | None = None) -> Any:
        if agent is None:
            return self._default
        own = self._default.__get__(agent) if callable(self._default) else self._default
        return agent._modules.get(self._name, own)


class Agent(nn.Module):
    """A policy and how it learns. Only `forward` must be written.

    Acting runs on a copy, in eval mode and without gradients. Before each rollout it gets this
    agent's `state_dict` and the numbers that were assigned to it; what it writes to itself is lost.
    Whatever must survive a restart belongs in the `state_dict`. The attribute `normalizers` is
    reserved. `greedy` is true in greedy evaluation and export, and `act` must then draw nothing.

    A class that sets `static = True` promises that its `forward` and `act` do the same operations
    at every call, with the same numbers, on each env apart from the others, and nothing else. They
    may then be recorded once, and replayed without Python. A subclass that overrides them, or a
    method that they call, must make the promise again.
    """

    greedy: Any = _UnlessLayer(False)
    static: Any = _UnlessLayer(False)
    _is_given_standardized = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.static is True and _breaks_promise(cls):
            cls.static = False

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], config: Config
    ) -> None:
        super().__init__()
        mark_images(observation_space, config.channels)
        self.observation_space = observation_space
        self.action_space = action_space
        self.config = config
        self.normalizers = None
        if config.normalize_observations or config.normalize_returns:
            self.normalizers = Normalizers(
                observation_space if config.normalize_observations else None,
                config.normalize_returns,
                self._stock_network(),
            )
            if self.normalizers.observations:
                # On the instance: `self.forward` goes through it, and `super().forward` does not.
                self.forward = functools.partial(normalized_forward, self)  # type: ignore[method-assign]
                if overrides(self, "act"):
                    self.act = functools.partial(_normalized_act, self)  # type: ignore[method-assign]

    def forward(self, step: Step, state: Nest) -> tuple[Output, Nest]:
        """Answers `step` [T, B, ...] from `state` [B, ...], and returns the state after it."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(step, state)")

    def initial_state(self, batch_size: int) -> Nest:
        """The state at the start of an episode, [B, ...]."""
        return ()

    def act(self, step: Step, state: Nest) -> tuple[tuple[Nest, Tensor, Nest], Nest]:
        """Returns (action, log_prob, extras), each [1, B, ...], and the next state."""
        output, state = self(step, state)
        policy: Any = Greedy(output.policy) if self.greedy is True else output.policy
        action = policy.sample()
        return (action, policy.log_prob(action), output.extras), state

    def observe(self, rollout: Rollout) -> None:
        """Called once for each fresh rollout, before any loss. Update running statistics here."""

    @_UnlessLayer
    def update(self, rollout: Rollout, optimize: Optimize) -> None:
        """Learns from a fresh rollout. By default that is --epochs and --minibatches of `loss`.

        `optimize(loss_fn, name)` takes one step of the optimiser of that name, on the scalar that
        `loss_fn()` returns, alone or with a dict of metrics. It syncs and clips the gradient, skips
        a step that is not finite, and logs. All learners must make the same calls in one order.
        """
        config, is_alone = self.config, world().size == 1
        for part in minibatches(rollout, config.epochs, config.minibatches, is_alone):
            optimize(functools.partial(self.loss, part))

    def loss(self, rollout: Rollout) -> tuple[Tensor, Mapping[str, Tensor | float]]:
        """Returns a scalar to minimise and metrics to log. May run many times on one rollout."""
        output, _ = self(rollout.steps, rollout.state)
        return LOSSES[self.config.loss](output, rollout, self.config, self.reward(rollout))

    def reward(self, rollout: Rollout) -> Tensor:
        """[T, B]: what the loss learns from. By default the env's, clipped, scaled, normalised."""
        reward = clip_and_scale(rollout.steps.reward[1:], self.config)
        return reward if self.normalizers is None else self.normalizers.reward(reward)

    @_UnlessLayer
    def standardized(self, step: Step) -> Step:
        """A rollout's `step` as `forward` and `act` get it, for layers that run outside those."""
        if self._is_given_standardized or not (self.normalizers and self.normalizers.observations):
            return step
        return step._replace(observation=self.normalizers.observation(step.observation))

    def make_optimizer(self) -> Any:
        """Returns an optimiser or, for an `update` of your own, a dict of them by name.

        It is called once at each start. The learning rates follow --lr_schedule until you set them.
        """
        config = self.config
        if config.optimizer == "muon":
            matrices = _hidden_matrices(self)
            return Muon(self.parameters(), matrices, config.learning_rate, config.epsilon)
        if config.optimizer == "adam":
            return optimizers.Adam(
                self.parameters(), config.learning_rate, eps=config.epsilon, fused=True
            )
        kind = optimizers.RMSprop if config.optimizer == "rmsprop" else optimizers.TfRMSprop
        return kind(
            self.parameters(),
            config.learning_rate,
            alpha=config.alpha,
            eps=config.epsilon,
            momentum=config.momentum,
            foreach=True,
        )

    def _stock_network(self) -> str | None:
        return None


# As they are before any user could assign to the class.
_STOCK_METHODS = {name: getattr(Agent, name) for name in vars(Agent)}


def overrides(agent: object, name: str, base: type[Agent] = Agent) -> bool:
    """Whether an agent, or its class, has a method of its own in place of that of `base`."""
    stock = _STOCK_METHODS[name] if base is Agent else vars(base).get(name, _STOCK_METHODS[name])
    method = getattr(agent, name, stock)
    return getattr(method, "__func__", method) is not stock and not (
        name == "update" and isinstance(method, nn.Module)
    )


def last_env_id(agent: Agent) -> int:
    """The `step.env_id` that it gets wherever it is not training."""
    return agent.config.num_actors - 1 if isinstance(agent.config, Config) else 0


def has_own_update(agent: Agent) -> bool:
    """Refuses a method of that name that the engine could not call."""
    if not overrides(agent, "update"):
        return False
    try:
        inspect.signature(agent.update).bind(None, None)
    except TypeError:
        raise UsageError(
            f"{type(agent).__name__}.update must take (rollout, optimize), because the learner "
            "calls it with each rollout. If it is for something else, rename it."
        ) from None
    return True


def promiser_of(kind: type[Agent]) -> type[Agent]:
    """The class that says whether agents of this kind are `static`."""
    return next(base for base in kind.__mro__ if "static" in vars(base))


def _breaks_promise(kind: type[Agent]) -> bool:
    """Whether it has a method in place of one that its promiser has, or calls."""
    promiser = promiser_of(kind)
    classes = (base for base in promiser.__mro__ if base not in Agent.__mro__)
    methods = (it for base in classes for it in vars(base).values())
    called = {name for it in methods if inspect.isfunction(it) for name in it.__code__.co_names}
    return any(
        (hasattr(promiser, name) or name in called) and name not in NEVER_RECORDED
        for base in kind.__mro__
        if base not in promiser.__mro__
        for name, it in vars(base).items()
        if inspect.isroutine(it) or isinstance(it, property)
    )


def _hidden_matrices(agent: Agent) -> list[Tensor]:
    """The weights of the linear and recurrent layers that are no heads."""
    return [
        weight
        for layer in agent.modules()
        if isinstance(layer, nn.Linear | nn.RNNBase | nn.RNNCellBase)
        and not isinstance(layer, PolicyHead)
        for weight in layer.parameters(recurse=False)
        if weight.dim() == 2
        and len(weight) >= _FEWEST_OUTPUTS
        and weight.shape[1] >= _FEWEST_INPUTS
    ]


def normalized_forward(agent: Any, step: Step, *arguments: Any, **options: Any) -> Any:
    return type(agent).forward(agent, Agent.standardized(agent, step), *arguments, **options)


def _normalized_act(agent: Any, step: Step, *arguments: Any, **options: Any) -> Any:
    """A user's `act` may run the layers itself, or pass the step on to `forward`."""
    step = Agent.standardized(agent, step)
    agent._is_given_standardized = True
    try:
        return type(agent).act(agent, step, *arguments, **options)
    finally:
        agent._is_given_standardized = False
