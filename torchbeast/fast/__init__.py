"""Every kernel and CUDA graph, behind one call. Without it a run computes the same, more slowly.

There are two levels. For any agent, layers.py and losses.py run what they know on kernels, and the
agent's Python still runs. A static agent is recorded once, and then replayed: by replay.py on the
CPU, and by cuda_graphs.py on a GPU.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchbeast.acting.devices import Devices
from torchbeast.acting.inference import Inference, TensorInference
from torchbeast.acting.layout import made_up_step
from torchbeast.acting.policy import PolicySpec
from torchbeast.agents.agent import Agent, has_own_update
from torchbeast.agents.precision import wrapped
from torchbeast.fast.acting import KernelInference
from torchbeast.fast.cuda_graphs import describe_path
from torchbeast.fast.graphed_acting import GraphedInference, GraphedTensorInference
from torchbeast.fast.graphed_learning import GraphedUpdater
from torchbeast.fast.layers import on_kernels
from torchbeast.fast.learning import KernelUpdater
from torchbeast.fast.replay import describe
from torchbeast.learning.update import Updater
from torchbeast.settings.config import Config

# While it compiles, torch patches what every thread uses.
_compiler_lock = threading.RLock()


@contextlib.contextmanager
def accelerate(
    spec: PolicySpec, config: Config, devices: Devices
) -> Iterator[tuple[PolicySpec, Callable[..., Updater]]]:
    """Makes an agent faster inside the block, and yields how it acts and its kind of `Updater`.

    Its `state_dict` stays the same.
    """
    agent, env_spaces = spec.agent, spec.spaces
    with contextlib.ExitStack() as undo:
        no_layers = _first(
            config.compile and "--compile", config.precision != "float32" and "--precision"
        )
        # Once NumPy has seen a weight, sharding can no longer free it.
        no_weights = _first(no_layers, config.shard and "--shard")
        kernels = []
        if not no_weights and "cpu" in (devices.acting.type, devices.learning.type):
            kernels = undo.enter_context(on_kernels(agent))
        if config.compile:
            undo.enter_context(_compiled(agent))

        step = made_up_step(env_spaces, 1)
        is_forced = config.cuda_graphs == "on"
        no_graphs = _first(
            config.cuda_graphs == "off" and "--cuda_graphs off",
            config.deterministic and not is_forced and "--deterministic",
        )

        def make_inference(*arguments: Any) -> Inference:
            if devices.acting.type == "cpu":
                # torch's profiler would see nothing of it.
                is_traced = config.write_profiler_trace and "--write_profiler_trace"
                return KernelInference(
                    *arguments,
                    step=step,
                    kernels=kernels,
                    no_replay=_first(no_layers, is_traced),
                    draws_as_torch=config.deterministic,
                )
            if no_graphs or devices.stream_of_acting is None:
                return _with_reason(Inference(*arguments), no_graphs)
            return GraphedInference(*arguments, env_spaces=env_spaces, is_forced=is_forced)

        def make_tensor_inference(*arguments: Any) -> TensorInference:
            if devices.acting.type == "cpu":
                return TensorInference(*arguments)
            if no_graphs or devices.acting.type != "cuda":
                return _with_reason(TensorInference(*arguments), no_graphs)
            return GraphedTensorInference(*arguments, device=devices.acting, is_forced=is_forced)

        def make_updater(*arguments: Any) -> Updater:
            if has_own_update(agent):
                updater = Updater(*arguments)
                updater.path = describe(kernels, "it has its own update")
                return updater
            if devices.learning.type == "cpu":
                return KernelUpdater(*arguments, step=step, kernels=kernels, no_replay=no_weights)
            if no_graphs or devices.learning.type != "cuda":
                return _with_reason(Updater(*arguments), no_graphs)
            graphed = GraphedUpdater(*arguments, devices=devices, is_forced=is_forced)
            undo.callback(graphed.forget_graphs)
            return graphed

        faster = spec._replace(
            make_inference=make_inference, make_tensor_inference=make_tensor_inference
        )
        yield faster, make_updater


def _first(*reasons: Any) -> str | None:
    return next(filter(None, reasons), None)


def _with_reason(part: Any, reason: str | None) -> Any:
    part.path = describe_path(part.path, reason or "its device has none")
    return part


@contextlib.contextmanager
def _compiled(agent: Agent) -> Iterator[None]:
    from torch._functorch import config as autograd_config

    # Otherwise the backward pass is compiled later, outside the lock.
    with autograd_config.patch(force_non_lazy_backward_lowering=True), wrapped(agent, _compile):
        yield


def _compile(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with _compiler_lock:
        return _compiled_caller()(forward, arguments, options)


@functools.cache
def _compiled_caller() -> Callable[..., Any]:
    return torch.compile(lambda forward, arguments, options: forward(*arguments, **options))
