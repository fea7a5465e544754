"""The learning rate over a run. A rate that a user's code sets is left alone from then on."""

import math
from typing import Any

from torch import Tensor, optim

from torchbeast.settings.config import Config


def rate_factor(config: Config, share_done: float) -> float:
    """What the first learning rate is multiplied by, with `share_done` of the steps taken."""
    share = min(share_done, 1.0)
    decays = {"linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2, "constant": 1.0}
    # With the rollout at hand, so that the first update is not wasted.
    steps = share_done * config.total_steps + config.batch_size * config.unroll_length
    return decays[config.lr_schedule] * min(1.0, steps / max(config.warmup_steps, 1))


class LearningRates:
    """Those of an optimiser's groups."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        groups = optimizer.param_groups
        self._firsts = [float(group["lr"]) for group in groups]
        self._made_with = list(self._firsts)
        # What we last wrote, or None for a user's rate. torch's schedulers set initial_lr.
        self._written = [None if "initial_lr" in it else float(it["lr"]) for it in groups]
        for group, first in zip(groups, self._firsts, strict=True):
            group.setdefault("initial_lr", first)
        self._of_last_step: Any = None
        # After the user's hooks before a step, and before their hooks after it.
        hook = optimizer.register_step_post_hook(self._note_rate)
        hooks: Any = optimizer._optimizer_step_post_hooks
        hooks.move_to_end(hook.id, last=False)

    def scale(self, factor: float) -> None:
        for at, group in enumerate(self._optimizer.param_groups[: len(self._firsts)]):
            if float(group["lr"]) != self._written[at]:
                self._written[at] = None
            else:
                self._write(at, self._firsts[at] * factor)

    def restart_from(self, rate: float, lead: "LearningRates") -> None:
        """The first group of `lead` gets `rate`, and each of ours keeps its ratio to that one."""
        unit = lead._made_with[0]
        self._firsts = [rate * (own / unit if unit else 1) for own in self._made_with]
        for at, first in enumerate(self._firsts):
            self._write(at, first)

    def take_rate_in_use(self) -> float:
        """The first group's, in the step just taken."""
        rate, self._of_last_step = self._of_last_step, None
        return float(self._optimizer.param_groups[0]["lr"] if rate is None else rate)

    def state_dict(self, steps: int) -> dict[str, Any]:
        """With the keys of torch's LambdaLR, which the 2019 checkpoints have."""
        return {
            "base_lrs": list(self._firsts),
            "last_epoch": steps,
            "_step_count": steps + 1,
            "_last_lr": [float(group["lr"]) for group in self._optimizer.param_groups],
            "lr_lambdas": [None] * len(self._firsts),
        }

    def _write(self, at: int, rate: float) -> None:
        group = self._optimizer.param_groups[at]
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        self._written[at] = float(group["lr"])

    def _note_rate(self, optimizer: optim.Optimizer, *_: Any) -> None:
        # Reading a tensor would wait for the GPU.
        if not isinstance(rate := optimizer.param_groups[0]["lr"], Tensor):
            self._of_last_step = rate
