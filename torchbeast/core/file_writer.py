"""Writes a run directory for a training loop of your own."""

import copy
import logging
import os
import time
from pathlib import Path
from typing import Any

from torchbeast.runs.directory import MESSAGES, METADATA, expand, point_latest_at
from torchbeast.runs.log_files import LogFiles
from torchbeast.runs.metadata import describe_start, now, write_metadata


def gather_metadata() -> dict[str, Any]:
    return describe_start()


class FileWriter:
    def __init__(
        self,
        xpid: str | None = None,
        xp_args: dict[str, Any] | None = None,
        rootdir: str = "~/logs",
        symlink_to_latest: bool = True,
    ) -> None:
        self.xpid = xpid or f"{os.getpid()}_{int(time.time())}"
        self.metadata = gather_metadata() | {
            "args": copy.deepcopy(xp_args or {}),
            "xpid": self.xpid,
        }
        (folder := expand(os.fspath(rootdir)) / self.xpid).mkdir(parents=True, exist_ok=True)
        self.basepath = str(folder)
        names = {"msg": MESSAGES, "logs": "logs.csv", "fields": "fields.csv", "meta": METADATA}
        self.paths = {key: str(folder / name) for key, name in names.items()}
        if symlink_to_latest:
            point_latest_at(folder.resolve(), expand(os.fspath(rootdir)))
        self._logger = logging.Logger("logs/out")
        self._logger.addHandler(logging.StreamHandler())
        self._logger.addHandler(logging.FileHandler(self.paths["msg"], encoding="utf-8"))
        self._logger.info("Saving logs to %s", self.basepath)
        if not (folder / METADATA).exists():
            write_metadata(folder / METADATA, self.metadata)
        self._files = LogFiles(folder, step=None)

    @property
    def fieldnames(self) -> list[str]:
        return self._files.columns or ["_tick", "_time"]

    def log(self, to_log: dict[str, Any], tick: int | None = None, verbose: bool = False) -> None:
        if tick is not None:
            raise NotImplementedError("FileWriter counts the ticks itself.")
        to_log |= self._files.write(to_log)
        if self._files.error:
            raise self._files.error
        if verbose:
            self._logger.info("LOG | %s", ", ".join(f"{k}: {to_log[k]}" for k in sorted(to_log)))

    def close(self, successful: bool = True) -> None:
        self.metadata |= {"date_end": now(), "successful": successful}
        write_metadata(Path(self.paths["meta"]), self.metadata)
        for handler in self._logger.handlers:
            handler.close()
