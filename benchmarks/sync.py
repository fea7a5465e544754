"""The cost of a gradient sync on two CPU ranks, beside DistributedDataParallel's."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchbeast import ActorCritic, Config, Step
from torchbeast.collective.buckets import Buckets
from torchbeast.collective.joining import Terms, open_channel, world
from torchbeast.collective.launch import launch
from torchbeast.collective.meeting import read_ranks
from torchbeast.collective.reducers import SummedGradients
from torchbeast.collective.store_meeting import StoreMeeting
from torchbeast.learning.compute import keep_freed_memory

RANKS = 2
NETWORKS: dict[Literal["mlp", "resnet"], spaces.Box] = {
    "mlp": spaces.Box(-1, 1, (4,)),
    "resnet": spaces.Box(0, 255, (4, 84, 84), np.uint8),
}
# Each is tried, and the fastest counts.
DDP_OPTIONS = [
    {"gradient_as_bucket_view": True, "static_graph": static, "bucket_cap_mb": megabytes}
    for static in (False, True)
    for megabytes in (1, 25)
]
_WARM_UP_ROUNDS = 5


class _Loss(nn.Module):
    """One step of one env, so that the sync is as large a part of the time as it can be."""

    def __init__(self, name: Any) -> None:
        super().__init__()
        space = NETWORKS[name]
        self.agent = ActorCritic(space, spaces.Discrete(6), Config(network=name))
        zero = torch.zeros(1, 1)
        observation = torch.from_numpy(space.sample())[None, None]
        self.step = Step(observation, zero.long(), zero, zero.bool(), {})

    def forward(self, scale: Tensor) -> Tensor:
        output, _ = self.agent(self.step, ())
        return scale * (output.policy.entropy() + output.value).sum()


class _Counts:
    """As many as a run sends. DistributedDataParallel sends none."""

    def local(self) -> list[int]:
        return [1] * 9

    def settle(self, totals: list[int]) -> None:
        pass


def measure_sync(name: str, seconds: float) -> dict[str, float]:
    """Median seconds of a forward and backward pass: "alone", "ours" and "ddp"."""
    return launch(functools.partial(_measure_on_rank, name, seconds), RANKS)


def _measure_on_rank(name: str, seconds: float, rendezvous: str) -> dict[str, float]:
    torch.set_num_threads(1)
    keep_freed_memory()
    ranks, config, one = read_ranks("RANK", "WORLD_SIZE"), Config(), torch.ones(())
    assert ranks
    meeting = StoreMeeting(rendezvous, *ranks, timeout=60)
    with open_channel(meeting, "gloo", torch.device("cpu"), Terms(60)) as channel:
        alone, ours = _Loss(name), _Loss(name)
        bucket_bytes = int(config.bucket_megabytes * 2**20)
        buckets = functools.partial(Buckets, channel, bucket_bytes=bucket_bytes, in_bfloat16=False)
        reducer = SummedGradients(list(ours.parameters()), _Counts(), buckets)

        def backward_and_sum(loss: Tensor) -> None:
            with reducer.during_backward():
                loss.backward()
            reducer.allreduce()

        peers = [
            DistributedDataParallel(copy.deepcopy(alone), **options)  # type: ignore[arg-type]
            for options in DDP_OPTIONS
        ]
        sides: list[tuple[nn.Module, Callable[[Tensor], object]]] = [
            (alone, Tensor.backward),
            (ours, backward_and_sum),
            *((peer, Tensor.backward) for peer in peers),
        ]
        times: list[list[float]] = [[] for _ in sides]
        end = time.monotonic() + seconds
        while len(times[0]) <= _WARM_UP_ROUNDS or world().broadcast(one * (time.monotonic() < end)):
            for (module, backward), spent in zip(sides, times, strict=True):
                module.zero_grad()
                world().barrier()
                start = time.perf_counter()
                backward(module(one))
                spent.append(time.perf_counter() - start)
        # A pass is over when its slower rank is done.
        slowest = world().all_reduce(torch.tensor(times)[:, _WARM_UP_ROUNDS:], "max").tolist()
    medians = list(map(statistics.median, slowest))
    return {"alone": medians[0], "ours": medians[1], "ddp": min(medians[2:])}
