"""Where a run's time goes."""

import contextlib
from typing import Any, NamedTuple

from torch.autograd import profiler

_NO_SPAN = contextlib.nullcontext()


class Times(NamedTuple):
    """Seconds. The last two overlap."""

    wall: float
    learning: float  # All but the learner's waits for acting.
    inference: float


def span(name: str) -> contextlib.AbstractContextManager[Any]:
    """Names a block in a profiler's trace, and costs nothing while there is none."""
    return profiler.record_function(name) if profiler._is_profiler_enabled else _NO_SPAN
