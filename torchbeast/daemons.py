"""Calls that may never return, on threads that hold up no exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_daemon(work: Callable[[], T], name: str) -> tuple[threading.Thread, Future[T]]:
    """Returns the thread, and the future of what `work` returns or raises."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    return thread, future
