"""The `options` that a learner sends for its envs' resets."""

import json
from typing import Any

import gymnasium

from torchbeast.envs.protocol import MAX_OPTIONS_BYTES
from torchbeast.errors import UsageError
from torchbeast.saved_values import check_is_json, from_saved


def encode_options(options: Any) -> bytes:
    try:
        if not isinstance(options, dict):
            raise TypeError(f"they are a {type(options).__name__}")
        check_is_json(options)
        data = json.dumps(from_saved(options)).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"Env options must be a dict of plain JSON data ({error}).") from None
    if len(data) > MAX_OPTIONS_BYTES:
        raise UsageError(f"Env options take at most {MAX_OPTIONS_BYTES:,} bytes as JSON.")
    return data if options else b""


class Options:
    """Those of one group."""

    def __init__(self, data: bytes) -> None:
        self.set(data)

    def set(self, data: bytes) -> None:
        try:
            if len(data) > MAX_OPTIONS_BYTES or not isinstance(json.loads(data or b"{}"), dict):
                raise ValueError
        except (ValueError, RecursionError):
            raise UsageError("Options must be a JSON object of at most 256 KiB.") from None
        self._data = data

    def __bool__(self) -> bool:
        return bool(self._data)

    def arguments(self) -> dict[str, Any]:
        """For `reset`. Each call makes a new copy, which the env may change."""
        return {"options": json.loads(self._data)} if self._data else {}


class WithOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For the envs inside a SyncVectorEnv, which resets them by itself."""

    def __init__(self, env: gymnasium.Env[Any, Any], options: Options) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, **self._options.arguments())
