"""One update: loss, backward, clip, step."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torchbeast.agents.agent import Agent
    from torchbeast.agents.data import Rollout


class Updater:
    """Owns an agent's optimiser and its schedule, which falls linearly with `progress()`."""

    def __init__(self, agent: "Agent", max_grad_norm: float, progress: Callable[[], float]) -> None:
        self._agent = agent
        self._max_grad_norm = max_grad_norm
        self._optimizer = agent.make_optimizer()
        self._parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        self._factor = lambda _updates: max(0.0, 1.0 - progress())
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(self._optimizer, self._factor)

    def update(self, rollout: "Rollout") -> dict[str, float]:
        """Returns the metrics of the loss. A gradient that is not finite changes nothing."""
        try:
            loss, terms = self._agent.loss(rollout)
            self._optimizer.zero_grad()
            loss.backward()
        except Exception as error:
            error.add_note("This was raised in the learner, by the agent's loss.")
            raise
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm).item()
        learning_rate = self._optimizer.param_groups[0]["lr"]
        if math.isfinite(grad_norm):
            self._optimizer.step()
            self._scheduler.step()
        metrics = {
            "total_loss": loss,
            **terms,
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
        }
        with torch.no_grad():
            return {name: float(value) for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "model_state_dict": self._agent.state_dict(),
            "optimizer_state_dict": self._optimizer.state_dict(),
            "scheduler_state_dict": self._scheduler.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restores what was learned. Hyperparameters stay those of this run's settings."""
        self._agent.load_state_dict(saved["model_state_dict"])
        self._optimizer.load_state_dict(
            self._optimizer.state_dict() | {"state": saved["optimizer_state_dict"]["state"]}
        )
        # A new scheduler takes one step, which also sets the rate for the restored progress.
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, self._factor, saved["scheduler_state_dict"]["last_epoch"] - 1
        )
