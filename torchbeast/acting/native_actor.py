"""Acts for small stock networks in C++. In Python, acting and learning would share the GIL."""

import time
from typing import Any

import torch

from torchbeast import _core
from torchbeast.acting.actor import non_finite_policy
from torchbeast.acting.schedules import ThreadedActor
from torchbeast.agents.agent import Agent
from torchbeast.agents.networks import as_plain_network
from torchbeast.learning.timing import Times


class NativeActor(ThreadedActor):
    """For an agent that is a `PlainMlp` or a `PlainConv`."""

    @staticmethod
    def takes(agent: Agent) -> bool:
        return as_plain_network(agent) is not None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        network = as_plain_network(self._agent)
        assert network
        self._policy = _core.StockPolicy(seed=int(torch.randint(2**62, ())))
        self._load = network.loader(self._policy, self._steps.observation)

    def take_times(self) -> Times:
        self._acting_seconds = self._policy.seconds_in_act
        return super().take_times()

    def _note_new_weights(self) -> None:
        start = time.monotonic()
        self._load(self._version)  # It waits for the end of a batch.
        self._waiting_seconds += time.monotonic() - start

    def _answer_batches(self) -> None:
        action, log_prob, _ = self._answers
        rows = self._steps.observation[0].reshape(action.shape[1], -1)
        if not self._pool.answer_with(self._policy, rows.numpy(), action.numpy(), log_prob.numpy()):
            raise non_finite_policy()
