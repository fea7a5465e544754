"""Acts for the stock MLP in C++. In Python, acting and learning would take turns at the GIL."""

import time
from typing import Any

import torch

from torchbeast import _core
from torchbeast.acting.actor import non_finite_policy
from torchbeast.acting.schedules import ThreadedActor
from torchbeast.agents.agent import Agent
from torchbeast.agents.networks import as_plain_mlp
from torchbeast.agents.plain_mlp import PlainMlp
from torchbeast.learning.timing import Times


class NativeActor(ThreadedActor):
    """For an agent that is a `PlainMlp`."""

    @staticmethod
    def takes(agent: Agent) -> bool:
        return as_plain_mlp(agent) is not None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        mlp = PlainMlp.of(self._agent)
        assert mlp
        self._weights = mlp.acting_arrays()  # Views of the acting copy's.
        self._policy = _core.MlpPolicy(seed=int(torch.randint(2**62, ())))

    def take_times(self) -> Times:
        self._acting_seconds = self._policy.seconds_in_act
        return super().take_times()

    def _note_new_weights(self) -> None:
        start = time.monotonic()
        self._policy.load(self._weights, self._version)  # It waits for the end of a batch.
        self._waiting_seconds += time.monotonic() - start

    def _answer_batches(self) -> None:
        action, log_prob, _ = self._answers
        rows = self._steps.observation[0].reshape(action.shape[1], -1)
        if not self._pool.answer_with(self._policy, rows.numpy(), action.numpy(), log_prob.numpy()):
            raise non_finite_policy()
