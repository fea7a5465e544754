"""Learning on a GPU. Each optimiser step of a static agent is replayed as one CUDA graph."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from torchbeast.acting.devices import Devices
from torchbeast.agents.agent import overrides
from torchbeast.agents.data import Rollout
from torchbeast.collective.reducers import Reducer
from torchbeast.errors import UsageError
from torchbeast.fast import cuda_graphs
from torchbeast.fast.changes import Watch, why_not_static
from torchbeast.fast.cuda_graphs import CannotCapture, Capturer, GraphedCall
from torchbeast.learning.compute import weights_of
from torchbeast.learning.step import Readings, can_skip_on_device
from torchbeast.learning.update import StepResult, Updater
from torchbeast.settings.config import Config

# Each graph keeps the memory of a step. Uneven minibatches have two shapes.
_MAX_SHAPES = 4
# They run in each step, and `static` promises nothing of them.
_OF_A_STEP = "loss", "reward", "make_optimizer"


class GraphedUpdater(Updater):
    """The update after any change to the agent is eager, and later ones are captured anew."""

    _refusal: str | None  # Why there are no graphs.

    def __init__(self, *arguments: Any, devices: Devices, is_forced: bool) -> None:
        """If it `is_forced`, all of a step is taken for static, and no capture is an error."""
        super().__init__(*arguments)
        self._optimizer, self._is_forced = self.optimizers[""].optimizer, is_forced
        self._acting_lock, device = devices.acting_lock, devices.learning
        self._capturer = Capturer("loss", torch.cuda.Stream(device))
        self._device_rates = [torch.zeros((), device=device) for _ in self._optimizer.param_groups]
        self._calls: dict[Hashable, GraphedCall] = {}
        self._addresses: list[int] = []  # Of the parameters and buffers that the graphs read.
        self._is_unsettled = False
        self._look_at_agent()
        self.path = cuda_graphs.describe_path(self.path, self._refusal)

    def configure(self, config: Config, has_new_rate: bool) -> None:
        super().configure(config, has_new_rate)
        self.forget_graphs()

    def update(self, rollout: Rollout) -> list[StepResult]:
        has_changed = self._watch.has_changed() or self._training != self._describe_training()
        if has_changed and not self._is_forced:
            self.forget_graphs()
        if self._addresses and self._addresses != self._list_addresses():
            if self._is_forced:
                raise UsageError(
                    "A parameter or buffer of the agent was replaced, but a CUDA graph reads the "
                    "old one. Change it in place, as with copy_ or +=, or give --cuda_graphs off."
                )
            self.forget_graphs()
        results = super().update(rollout)
        if self._is_unsettled:
            self._look_at_agent()
            self._is_unsettled = False
        return results

    def step(self, rollout: Rollout) -> Readings:
        if self._refusal or self._is_unsettled or not (call := self._call_for(rollout)):
            return super().step(rollout)
        for rate, group in zip(self._device_rates, self._optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        try:
            with self._capturing() if call.is_next_a_capture else contextlib.nullcontext():
                readings, gradients = call(rollout)
        except CannotCapture as error:
            if self._is_forced:
                raise
            warnings.warn(f"Learning goes on without a graph. {error}", stacklevel=1)
            self._refusal = error.reason
            return super().step(rollout)
        # A user's loop may have dropped them, and each graph has its own.
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        self.reducer.after_step()
        assert readings.unread is not None
        return readings._replace(unread=readings.unread.clone())

    def forget_graphs(self) -> None:
        """They hold the settings and the layers of their capture."""
        self._calls.clear()
        self._addresses, self._is_unsettled = [], True

    def _call_for(self, rollout: Rollout) -> GraphedCall | None:
        leaves, structure = optree.tree_flatten(rollout)
        if not all(isinstance(x, Tensor) and x.is_cuda and not x.requires_grad for x in leaves):
            return None
        shape = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if shape not in self._calls and len(self._calls) < _MAX_SHAPES:
            self._calls[shape] = GraphedCall(self._eager_step, self._capturer, self._acting_lock)
        call = self._calls.get(shape)
        return call if call and (call.has_graph or not _is_in_autograd(self._parameters)) else None

    def _eager_step(self, rollout: Rollout) -> tuple[Readings, list[Tensor | None]]:
        return super().step(rollout), [parameter.grad for parameter in self._parameters]

    def _look_at_agent(self) -> None:
        self._modules, self._parameters = list(self.agent.modules()), list(self.agent.parameters())
        self._watch, self._training = Watch(self.agent), self._describe_training()
        self._refusal = self._why_no_graph()

    def _why_no_graph(self) -> str | None:
        # No step may wait for the GPU, and one of several learners reads what they summed.
        if type(self.reducer) is not Reducer:
            return "it is one of several learners"
        if not can_skip_on_device(self._optimizer):
            return "its optimiser is not fused"
        if self._is_forced:
            return None
        if any(has_hook for _, has_hook in self._training):
            return "a parameter has a hook"
        own = (f"it has its own {name}" for name in _OF_A_STEP if overrides(self.agent, name))
        return why_not_static(self.agent) or next(own, None)

    def _describe_training(self) -> list[tuple[bool, bool]]:
        """For each parameter, whether it learns, and whether its gradient has a hook."""
        return [
            (it.requires_grad, bool(it._backward_hooks or it._post_accumulate_grad_hooks))
            for it in self._parameters
        ]

    def _list_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in weights_of(self._modules)]

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        """A rate would stay as it is, were it a float. Checkpoints and the schedule keep floats."""
        groups = self._optimizer.param_groups
        earlier = [dict(group) for group in groups]
        for group, rate in zip(groups, self._device_rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
            self._addresses = self._list_addresses()
        finally:
            for group, settings in zip(groups, earlier, strict=True):
                del group["capturable"]
                group.update(settings)


def _is_in_autograd(parameters: Sequence[Tensor]) -> bool:
    """Whether a user's loop holds a result with a gradient, which ties them to another stream."""

    def node_of(parameter: Tensor) -> Any:
        return torch.autograd.graph.get_gradient_edge(parameter).node

    def is_held(parameter: Tensor) -> bool:
        # The mark outlives this line only if something else keeps the node.
        node_of(parameter).metadata[__name__] = True
        return node_of(parameter).metadata.pop(__name__, False)

    return any(is_held(parameter) for parameter in parameters if parameter.requires_grad)
