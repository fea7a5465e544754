from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

def catch_signal(number: int, socket: int) -> None:
    """From now on the signal only shuts `socket` for reading, or does nothing if that is -1.

    Python's `signal` module does not see this, and in a fork the signal acts as it did before.
    """

def step_each(
    envs: tuple[Any, ...],
    actions: tuple[Any, ...],
    first: NDArray[Any],
    reward: NDArray[Any],
    terminated: NDArray[Any],
    truncated: NDArray[Any],
    observations: NDArray[Any],
    takes_shortcut: bool,
    reset: Callable[[int], None],
    write: Callable[[int, Any], None],
    fail: Callable[[int, BaseException], None],
) -> None:
    """For each env: `reset(at)` if it is `first`, and otherwise `write(at, env.step(action))`.

    If `takes_shortcut`, a result that needs no conversion goes straight into the arrays, [N, ...]
    each, without `write`. What an env's turn raises goes to `fail`.
    """
