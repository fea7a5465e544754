"""The replays of one learner's agents, and their file beside the checkpoint."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Rollout
from torchbeast.collective.group import Group
from torchbeast.errors import UsageError
from torchbeast.files import replace_atomically
from torchbeast.learning.replay import Replay, refuse_if_too_large
from torchbeast.settings.changes import has_same_task
from torchbeast.settings.config import Config

FORMAT_VERSION = 1


class Replays:
    """Each rank writes a file of its own, so no replay travels between hosts."""

    def __init__(self, learners: Group, config: Config, local_size: int) -> None:
        """`local_size` learners share this host's memory."""
        self._learners, self._config, self._local_size = learners, config, local_size
        self._replays: dict[str, Replay] = {}
        self._steps = self._bytes = 0

    def adopt(self, policy: str, agent: Agent, make_like: Callable[[], Rollout]) -> None:
        """Takes an agent's, and refuses what cannot fit. `make_like` returns a blank rollout."""
        for name, replay in agent.named_modules(prefix=policy):
            if isinstance(replay, Replay):
                like = make_like()
                replay._attach(like, self._learners, agrees=self._config.sync_every == 1)
                columns, size = replay._size_for(like)
                self._replays[name] = replay
                self._steps, self._bytes = (
                    self._steps + columns * len(like.valid),
                    self._bytes + size,
                )
                refuse_if_too_large(self._bytes * self._local_size)

    def describe(self) -> list[str]:
        """Words for the start of a run."""
        each = " on each learner" * (self._learners.size > 1)
        words = f"The replay holds up to {self._steps} steps, in {self._bytes / 1e9:.2g} GB{each}."
        return [words] * bool(self._replays)

    def save(self, folder: Path, flags: Mapping[str, Any], step: int) -> None:
        """Call it after the checkpoint is written. Raises SaveError."""
        if not self._replays:
            return
        about = {"format_version": FORMAT_VERSION, "step": step, "flags": flags}
        about["learners"] = self._learners.size
        replays = {name: it._to_saved() for name, it in self._replays.items()}
        # Another host has no run directory yet. If this fails, the next line says why.
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        with replace_atomically(self._path_in(folder)) as file:
            torch.save(about | {"replays": replays}, file)

    def restore(self, folder: Path, checkpoint: Mapping[str, Any] | None) -> list[str]:
        """Does nothing for a new run, which has no `checkpoint`. Returns warnings."""
        if not (self._replays and checkpoint):
            return []
        problem = self._load(path := self._path_in(folder), checkpoint["counters"]["steps"])
        return [f"{path} {problem}."] if problem else []

    def _load(self, path: Path, step: int) -> str | None:
        refills = "so the replay refills before learning goes on"
        try:
            # Mapped, since it may be most of the memory.
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            flags, replays, version = saved["flags"], saved["replays"], saved["format_version"]
        except FileNotFoundError:
            return f"is missing, {refills}"
        except Exception as error:  # What a damaged file raises depends on where the damage is.
            return f"cannot be read ({type(error).__name__}), {refills}"
        if version > FORMAT_VERSION:
            raise UsageError(f"A later torchbeast wrote {path}. Upgrade, or move that file away.")
        if saved["step"] > step or not has_same_task(flags, self._config):
            return f"is of a later checkpoint or another env, {refills}"
        fits = [
            name in replays and (replays[name] is None or replay._restore(replays[name]))
            for name, replay in self._replays.items()
        ]
        if not all(fits):
            return f"does not fit this agent's replay, or its --unroll_length, {refills}"
        if (before := saved["learners"]) > self._learners.size:
            return f"is one of {before} learners' files, and the steps in the others are left out"
        # A kill between the two files leaves the replay one save behind.
        return f"lacks the steps after {saved['step']}" if saved["step"] < step else None

    def _path_in(self, folder: Path) -> Path:
        return folder / f"replay-{self._learners.rank}.tar"
