"""Makes sure that the ranks start from one model."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchbeast.collective.differences import check_same
from torchbeast.collective.group import Group
from torchbeast.collective.meeting import Meeting
from torchbeast.collective.packing import describe


def check_same_model(module: nn.Module, meeting: Meeting, more: Mapping[str, Any]) -> None:
    """Compares the ranks' parameters and buffers, but not their values, and the text of `more`."""
    if meeting.size == 1:
        return
    view = {name: str(value) for name, value in more.items()}
    for name, parameter in module.named_parameters():
        view[name] = describe(parameter) + " (frozen)" * (not parameter.requires_grad)
        if not parameter.is_contiguous():
            view[name] += f" with strides {parameter.stride()}"
    view |= {name: describe(buffer) for name, buffer in module.named_buffers()}
    order = hashlib.sha256(" ".join(view).encode(errors="replace")).hexdigest()[:8]
    fix = "Give them all the same code and envs."
    check_same(meeting.exchange(view), "the model", fix)
    check_same(meeting.exchange({"the order of its layers": order}), "the model", fix)


@torch.no_grad()
def copy_from_first(module: nn.Module, group: Group) -> None:
    if group.size > 1:
        tensors = [*module.parameters(), *module.buffers()]
        for ours, first in zip(tensors, group.broadcast(tensors), strict=True):
            ours.copy_(first)
