"""Acts for small stock networks in C++. In Python, acting and learning would share the GIL."""

import time
from typing import Any

import torch

from torchbeast import _core
from torchbeast.acting.actor import ThreadedActor, non_finite_policy
from torchbeast.agents.agent import Agent
from torchbeast.agents.networks import as_plain_network
from torchbeast.agents.plain_mlp import PolicyLoader
from torchbeast.learning.compute import Times


class NativeActor(ThreadedActor):
    """For an agent that is a `PlainMlp` or a `PlainConv`."""

    @staticmethod
    def takes(agent: Agent) -> bool:
        return as_plain_network(agent) is not None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._policy = _core.StockPolicy(seed=int(torch.randint(2**62, ())))
        self._load = self._make_loader()

    def _make_loader(self) -> PolicyLoader | None:
        """None once a user has changed the agent, before its first rollout."""
        network = as_plain_network(self.copy.agent)
        return network and network.loader(self._policy, self._steps.observation)

    def _renew_copy(self) -> None:
        super()._renew_copy()
        self._load = self._make_loader()

    def _begin(self) -> None:
        self._may_renew &= not self._load
        super()._begin()

    def take_times(self) -> Times:
        if self._load:
            self._acting_seconds = self._policy.seconds_in_act
        return super().take_times()

    def _note_new_weights(self) -> None:
        start = time.monotonic()
        if self._load:
            self._load(self._version)  # It waits for the end of a batch.
        self._waiting_seconds += time.monotonic() - start

    def _answer_batches(self) -> None:
        if not self._load:
            super()._answer_batches()
            return
        action, log_prob, _ = self._answers
        rows = self._steps.observation[0].reshape(action.shape[1], -1)
        if not self._pool.answer_with(self._policy, rows.numpy(), action.numpy(), log_prob.numpy()):
            raise non_finite_policy()
