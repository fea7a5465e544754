"""FSDP2: gradients and optimiser state are divided within a host, and replicated across hosts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.distributed import DistError
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from torchbeast.collective.buckets import Buckets
from torchbeast.collective.channel import Channel
from torchbeast.collective.group import ranks_by_name
from torchbeast.collective.reducers import ComputeLoss, Reducer, Summed, Tally
from torchbeast.errors import UsageError


class _LossModule(nn.Module):
    """FSDP2 works only around a `forward`, and only on what that returns."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


def _leave_weights_in_place() -> None:
    """cuDNN would move them into one buffer, while FSDP2 went on gathering into the old ones."""


class Sharded(Reducer):
    """Between steps `module` holds whole, ordinary tensors, gathered for the next step."""

    is_replicated = False

    def __init__(
        self,
        module: nn.Module,
        choose_parameters: Callable[[], list[Tensor]],
        tally: Tally,
        channel: Channel,
        hosts: Sequence[str],
        in_bfloat16: bool,
    ) -> None:
        """`hosts` names the host of each rank. `module` must be equal on all ranks.

        `choose_parameters` is called while the module's parameters are this rank's shards.
        """
        _check_shardable(module)
        self._channel = channel
        device = next(module.parameters()).device
        if device.type == "cuda" and torch.distributed.get_backend() == "gloo":
            # torch crashes as it gathers the optimiser's state for a checkpoint.
            raise UsageError("--shard on GPUs needs NCCL. Drop it, or drop --backend gloo.")
        mesh = _make_mesh(channel, hosts, device)
        self._num_replicas = len(set(hosts))
        for part in module.modules():
            if isinstance(part, nn.RNNBase) and device.type == "cuda":
                part.flatten_parameters = _leave_weights_in_place  # type: ignore[method-assign]
        self._root: Any = fully_shard(
            _LossModule(module),
            mesh=mesh,
            reshard_after_forward=False,
            mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if in_bfloat16 else None),
            ignored_params={p for p in module.parameters() if not p.requires_grad},
        )
        super().__init__(choose_parameters(), tally)
        self._shards = [p for p in module.parameters() if p.requires_grad]
        self._gather_first_time(module)
        self._wholes = [p for p in module.parameters() if p.requires_grad]
        num_integers = len(tally.local()) + len(self._wholes)
        square = torch.zeros((), dtype=torch.float64, device=channel.device)
        self._buckets = Buckets(channel, [square], num_integers, 2**30, in_bfloat16=False)

    def forward(self, compute_loss: ComputeLoss) -> tuple[Tensor, tuple[Tensor, Any]]:
        if any(p.requires_grad and not isinstance(p, DTensor) for p in self.parameters):
            raise UsageError(
                "--shard needs make_optimizer to read the parameters when it is called, and "
                "frozen parameters to stay frozen."
            )
        for shard in self._shards:
            shard.grad = None
        results: list[tuple[Tensor, Any]] = []

        def compute() -> Tensor:
            results.append(compute_loss())
            # FSDP2 averages, and gloo refuses its other divide factors.
            scaled = results[0][0] * self._channel.size
            self._has_loss = scaled.requires_grad
            # Even a constant must lead backward to a parameter, or this rank would send nothing.
            return scaled if self._has_loss else scaled + self._wholes[0][:0].sum()

        return self._root(compute), results[0]

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        self._is_used = [False] * len(self._wholes)
        hooks = []
        for position, whole in enumerate(self._wholes):
            # FSDP2 sends the gradients that are there, so all ranks must have them all.
            whole.grad = torch.zeros_like(whole)
            hooks.append(whole.register_hook(functools.partial(self._note_use, position)))
        try:
            yield
        except RuntimeError as error:
            # gloo's errors have no type of their own, but they name its source files.
            is_backends = isinstance(error, DistError) or "gloo" in str(error)
            with self._channel.failures() if is_backends else contextlib.nullcontext():
                raise
        for hook in hooks:
            hook.remove()

    def allreduce(self) -> Summed:
        gradients = [_local(p.grad) for p in self.parameters if p.grad is not None]
        users = self._settle(torch.nn.utils.get_total_norm(gradients).double() ** 2, self._is_used)
        for shard, count in zip(self._shards, users, strict=True):
            if not count:
                shard.grad = None
        return gradients, (self._buckets.views[0].cpu() / self._num_replicas).sqrt()

    def after_step(self) -> None:
        with self._channel.failures():
            self._root.unshard()

    def sync(self) -> None:
        self._settle(torch.zeros(()), [False] * len(self._wholes))

    def gather(self, nest: Any) -> Any:
        def whole(leaf: Any) -> Any:
            return leaf.full_tensor().cpu() if isinstance(leaf, DTensor) else leaf

        with self._channel.failures():
            return optree.tree_map(whole, nest)

    def divide(self, value: Any, parameter: Tensor | None) -> Any:
        if isinstance(parameter, DTensor) and getattr(value, "shape", None) == parameter.shape:
            mesh, placements = parameter.device_mesh, parameter.placements
            return distribute_tensor(value, mesh, placements, src_data_rank=None)
        return value

    def _note_use(self, position: int, gradient: Tensor) -> None:
        self._is_used[position] = self._has_loss

    def _settle(self, square: Tensor, is_used: list[bool]) -> list[int]:
        counts = self._tally.local()
        self._buckets.views[0].copy_(square)
        totals = self._buckets.finish([*counts, *is_used])
        self._tally.settle(totals[: len(counts)])
        return totals[len(counts) :]

    def _gather_first_time(self, module: nn.Module) -> None:
        # FSDP2 now adds hooks by which `state_dict` would shard the module again. Called on one
        # rank only, that would put the ranks out of step.
        tables = [
            table
            for part in module.modules()
            for table in (part._state_dict_pre_hooks, part._load_state_dict_pre_hooks)
        ]
        earlier = [set(table) for table in tables]
        with self._channel.failures():
            self._root.unshard()
        for table, keys in zip(tables, earlier, strict=True):
            for key in table.keys() - keys:
                del table[key]


def _local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local()


def _check_shardable(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and (parameter.dim() == 0 or not parameter.is_contiguous()):
            raise UsageError(
                f"--shard cannot divide the parameter {name}. Make it contiguous, "
                "and give a scalar the shape [1]."
            )


def _make_mesh(channel: Channel, hosts: Sequence[str], device: torch.device) -> DeviceMesh:
    rows = ranks_by_name(hosts)
    if len(set(map(len, rows))) > 1:
        raise UsageError(
            f"--shard needs as many learners on each host, but the hosts have ranks {rows}."
        )
    within: Any = channel.split(rows).process_group
    if len(rows) == 1:
        return DeviceMesh.from_group(within, device.type)
    across: Any = channel.split([sorted(c) for c in zip(*rows, strict=True)]).process_group
    return DeviceMesh.from_group(
        [across, within], device.type, rows, mesh_dim_names=("replicate", "shard")
    )
