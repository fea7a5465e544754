"""--env_servers ray:N: has Ray place env servers, and keeps a list of them for the fleet.

Ray carries no step. The fleet follows that list, and dials the servers, as it does any others.
"""

import asyncio
import contextlib
import dataclasses
import io
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path
from typing import Any

from torchbeast.envs.factory import EnvFactory
from torchbeast.errors import EnvError, UsageError
from torchbeast.fleet.events import EventLog, last_line
from torchbeast.importing import import_installed, is_installed
from torchbeast.protocol.access import Access
from torchbeast.protocol.addresses import count_on_ray
from torchbeast.server.child_process import CLOSE_SECONDS
from torchbeast.server.child_server import ServerProcess, Service
from torchbeast.settings.config import Config
from torchbeast.signals import STOP_SIGNALS

MAX_CODE_BYTES = 2**27

_LOOK_SECONDS = 0.25
# A start goes on without the servers that have found no place so long after the last that did.
_STRAGGLER_SECONDS = 5.0
_RETRY_SECONDS = 2.0


class Placed:
    """The Ray actor. Its server is a child process, which ends when the actor does."""

    def start(self, service: Service, code: bytes) -> str:
        """Returns the server's address."""
        import ray

        folder = Path(tempfile.mkdtemp(prefix="torchbeast-"))
        zipfile.ZipFile(io.BytesIO(code)).extractall(folder)
        sys.path.insert(0, str(folder))
        host = ray.util.get_node_ip_address()
        self._server = ServerProcess(service, f"{f'[{host}]' if ':' in host else host}:0", folder)
        asyncio.run(self._server.wait_until_listening())
        return self._server.address

    def wait_for_exit(self) -> str:
        return asyncio.run(self._server.wait_for_exit())

    def stop(self) -> None:
        asyncio.run(self._server.close())


@dataclasses.dataclass
class _Slot:
    actor: Any
    address: str = ""  # Once it listens.


class RayServers:
    """Keeps `count` servers up, until `close`. `settings` tell a fleet how to use them."""

    def __init__(self, config: Config, factory: EnvFactory, count: int, events: EventLog) -> None:
        """Waits for the first servers, for up to --connect_timeout."""
        self._ray, self._events = import_installed("ray", "--env_servers ray:N"), events
        access, code = Access(token=secrets.token_hex(32)), _own_code(factory)
        service = Service(factory.pack(), access, config.keepalive)
        self._slots: dict[Any, _Slot] = {}  # By the call that each is in.
        self._is_closing, self._last_fault = threading.Event(), ""
        with contextlib.ExitStack() as parts:
            folder = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="torchbeast-")))
            self._list, token = folder / "servers", folder / "token"
            token.write_text(access.token)
            self.settings = {"env_servers": (f"@{self._list}",), "token_file": str(token)}
            self._connect(parts)
            # One thread waits for the server's exit, and the other may stop it.
            options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "max_concurrency": 2}
            self._actors = self._ray.remote(**options)(Placed)
            self._orders = service, self._ray.put(code)
            parts.callback(self._stop_all)
            # One learner must not take all of a small cluster before the others have asked.
            for wanted in [1] * (1 < count < count_on_ray(config.env_servers)) + [count]:
                while len(self._slots) < wanted:
                    self._place()
                self._wait_for_first(wanted, config.connect_timeout)
            keeper = threading.Thread(target=self._keep, name="torchbeast ray", daemon=True)
            keeper.start()
            parts.callback(keeper.join, CLOSE_SECONDS)
            parts.callback(self._is_closing.set)
            self.close = parts.pop_all().close

    def _connect(self, parts: contextlib.ExitStack) -> None:
        if self._ray.is_initialized():
            return
        with contextlib.ExitStack() as undo:
            # Ray's handler would end the process before the run has saved.
            for number in STOP_SIGNALS * (threading.current_thread() is threading.main_thread()):
                undo.callback(signal.signal, number, signal.getsignal(number))
            try:
                # With no address Ray would start a cluster, open to this host's whole network.
                self._ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
            except ConnectionError:
                raise UsageError(
                    "--env_servers ray:N finds no Ray cluster. Start one with `ray start --head`, "
                    "or set RAY_ADDRESS."
                ) from None
        parts.callback(self._ray.shutdown)

    def _place(self) -> None:
        actor = self._actors.remote()
        self._slots[actor.start.remote(*self._orders)] = _Slot(actor)

    def _wait_for_first(self, count: int, timeout: float) -> None:
        deadline, num_up = time.monotonic() + timeout, 0
        while num_up < count and time.monotonic() < deadline:
            if num_up < (num_up := self._look()):
                deadline = time.monotonic() + _STRAGGLER_SECONDS
        if not num_up:
            raise EnvError(
                f"Ray started no env server within {timeout:g} s. Each needs a free CPU, on a node "
                f"that has torchbeast. Add nodes, or raise --connect_timeout. {self._last_fault}"
            )
        if num_up < count:
            self._events.say(
                logging.WARNING,
                f"Ray has room for {num_up} of {count} servers. The rest start as nodes arrive.",
            )

    def _keep(self) -> None:
        while not self._is_closing.is_set():
            self._look()

    def _look(self) -> int:
        """Lists the servers that have come up, and replaces those that have gone. Counts them."""
        self._ray.wait(calls := list(self._slots), timeout=_LOOK_SECONDS)
        done, has_failed = self._ray.wait(calls, num_returns=len(calls), timeout=0)[0], False
        for call in done:
            slot = self._slots.pop(call)
            try:
                answer = self._ray.get(call)
                if not slot.address:
                    self._slots[slot.actor.wait_for_exit.remote()] = _Slot(slot.actor, answer)
                    continue
            except self._ray.exceptions.RayError as error:
                answer = last_line(str(error))
            if not slot.address:
                has_failed, fault = True, f"A server could not start on Ray: {answer}."
                if fault != self._last_fault:
                    self._events.say(logging.WARNING, fault)
                self._last_fault = fault
            self._ray.kill(slot.actor)
            self._place()
        addresses = [slot.address for slot in self._slots.values() if slot.address]
        if done:
            (partial := self._list.with_suffix(".new")).write_text("\n".join(addresses))
            partial.replace(self._list)
        self._is_closing.wait(_RETRY_SECONDS * has_failed)
        return len(addresses)

    def _stop_all(self) -> None:
        slots = list(self._slots.values())
        if stops := [slot.actor.stop.remote() for slot in slots if slot.address]:
            self._ray.wait(stops, num_returns=len(stops), timeout=CLOSE_SECONDS)
        for slot in slots:
            self._ray.kill(slot.actor)


def _own_code(factory: EnvFactory) -> bytes:
    """A zip of the user's modules and packages that this process has imported, with the env's."""
    factory.import_code(range(len(factory.split())))
    roots = set()
    for name, module in list(sys.modules.items()):
        spec = None if "." in name or name == "__main__" else getattr(module, "__spec__", None)
        if spec and (
            places := spec.submodule_search_locations or [spec.origin] * spec.has_location
        ):
            roots |= {Path(place) for place in places if not is_installed(Path(place).resolve())}
    files = {
        path.relative_to(root.parent): path
        for root in roots
        for path in (root, *root.rglob("*"))
        if path.is_file() and not any(map(_is_private, path.relative_to(root.parent).parts))
    }
    if (size := sum(path.stat().st_size for path in files.values())) > MAX_CODE_BYTES:
        raise UsageError(
            f"The code to send to Ray's nodes has {size / 2**20:.0f} MiB, and the limit is "
            f"{MAX_CODE_BYTES // 2**20}. Move data out of {', '.join(map(str, sorted(roots)))}, or "
            "install that on every node, with no --editable."
        )
    with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for name_in_zip, path in files.items():
            archive.write(path, name_in_zip)
    return data.getvalue()


def _is_private(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"
