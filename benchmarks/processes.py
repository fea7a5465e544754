"""Runs each measurement in fresh processes, so that none inherits another's heap or threads."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
_POLL_SECONDS = 0.1
_STOP_SECONDS = 5.0
# It frees the shared memory of the others once they are gone, and then exits.
_CLEANER = "torch_shm_manager"


class MeasurementError(Exception):
    pass


def in_fresh_process(measure: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


class Launched:
    """A command that runs in a folder of its own."""

    def __init__(self, command: Sequence[str], folder: Path, environ: Mapping[str, str]) -> None:
        self.folder, self._name = folder, " ".join(command[:3])
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with (folder / "output").open("w") as output:
            self.launched_at = time.time()
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "PYTHONPATH": paths, **environ},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def told(self, event: str) -> dict[str, Any] | None:
        """What the command gave to `side.tell`, if it has."""
        path = self.folder / f"{event}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def wait_for(
        self, look: Callable[[], T | None], deadline: float, poll: float = _POLL_SECONDS
    ) -> T | None:
        """Returns None if the command ends well first, or `deadline` seconds after its launch."""
        while True:
            status = self._process.poll()
            if (found := look()) is not None:
                return found
            if status:
                raise self.error(f"exited with status {status}")
            # Sample Factory waits for ever for a worker that has raised.
            if "Traceback (most recent call last)" in self._output():
                raise self.error("raised an exception")
            if status == 0 or time.time() - self.launched_at > deadline:
                return None
            time.sleep(poll)

    def error(self, what: str) -> MeasurementError:
        lines = self._output().splitlines()
        return MeasurementError("\n".join([f"{self._name} {what}. Its last output:", *lines[-20:]]))

    def megabytes(self) -> float:
        """The PSS of all its processes."""
        return sum(process.memory_full_info().pss for process in self._family()) / 1e6

    def stop(self) -> None:
        family = self._family()
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if number == signal.SIGKILL or process.name() != _CLEANER:
                        process.send_signal(number)
            end = time.monotonic() + _STOP_SECONDS
            while any(map(_is_running, family)) and time.monotonic() < end:
                time.sleep(0.02)
        self._process.communicate(timeout=_STOP_SECONDS)

    def _output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def _family(self) -> set[psutil.Process]:
        """Its session, which keeps the orphans of a crash, and the children that left that."""
        family = set()
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) == self._process.pid:
                    process = psutil.Process(pid)
                    family |= {process, *process.children(recursive=True)}
        return set(filter(_is_running, family))


@contextlib.contextmanager
def launch(command: Sequence[str], environ: Mapping[str, str] = {}) -> Iterator[Launched]:
    """Ends all of the command's processes on the way out."""
    with tempfile.TemporaryDirectory() as folder:
        launched = Launched(command, Path(folder), environ)
        try:
            yield launched
        finally:
            launched.stop()


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
