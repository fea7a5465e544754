"""The --config file: settings in TOML."""

import tomllib
from typing import Any

from torchbeast import presets
from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.text_files import read_text


def with_file(given: Config) -> Config:
    """`given` on top of the settings in its --config, all of which then count as given."""
    if given.config is None:
        return given
    text = read_text(given.config, "--config")
    try:
        below = Config(**_parse(text))
    except (ValueError, RecursionError) as error:
        hint = "" if isinstance(error, UsageError) else '. It must be TOML: env = "ALE/Pong-v5".'
        raise UsageError(f"--config {given.config}: {error}{hint}") from None
    flags = given.model_dump(exclude_unset=True, exclude={"config"})
    return Config(**presets.layer(below.model_dump(exclude_unset=True), flags))


def _parse(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    # Only its text shows that 100.000 may not be 100.
    as_typed = tomllib.loads(text, parse_float=str)
    for key, value in tomllib.loads(text).items():
        name = key.lower().replace("-", "_").lstrip("_")
        if name in settings:
            raise UsageError(f"It sets {name} twice. Keep one.")
        if name == "config":
            raise UsageError("One file cannot name another. Drop its config.")
        if isinstance(value, dict) and not name.endswith(("kwargs", "options")):
            raise UsageError(f"Settings have no sections. Drop the line [{key}].")
        settings[name] = as_typed[key].replace("_", "") if isinstance(value, float) else value
    return settings
