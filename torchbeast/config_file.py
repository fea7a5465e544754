"""The --config file: settings in TOML."""

import tomllib
from pathlib import Path
from typing import Any

from torchbeast import presets
from torchbeast.config import Config
from torchbeast.errors import UsageError

MAX_BYTES = 2**20


def with_file(given: Config) -> Config:
    """`given` on top of the settings in its --config, all of which then count as given."""
    if given.config is None:
        return given
    try:
        below = Config(**_read(Path(given.config).expanduser()))
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        hint = (
            "" if isinstance(error, UsageError) else '. It must be UTF-8 TOML: env = "ALE/Pong-v5".'
        )
        raise UsageError(f"--config {given.config}: {cause}{hint}") from None
    flags = given.model_dump(exclude_unset=True, exclude={"config"})
    return Config(**presets.layer(below.model_dump(exclude_unset=True), flags))


def _read(path: Path) -> dict[str, Any]:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UsageError("It is over 1 MiB.")
    settings: dict[str, Any] = {}
    for key, value in tomllib.loads(text).items():
        name = key.lower().replace("-", "_").lstrip("_")
        if name in settings:
            raise UsageError(f"It sets {name} twice. Keep one.")
        if name == "config":
            raise UsageError("One file cannot name another. Drop its config.")
        if isinstance(value, dict) and not name.endswith(("kwargs", "options")):
            raise UsageError(f"Settings have no sections. Drop the line [{key}].")
        settings[name] = value
    return settings
