"""The seeds of envs, and of the global generators that they may draw from."""

import ctypes
import os
import random
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np

MAX_ENVS_PER_GROUP = 2**16
# ale-py takes 32-bit signed seeds, and a vector env adds each env's position to its seed.
_SEED_LIMIT = 2**31 - MAX_ENVS_PER_GROUP


def env_seed(run_seed: int | None, env_index: int, resumes: int, restarts: int) -> int:
    return _draw(run_seed, (env_index, resumes, restarts) if restarts else (env_index, resumes))


def replacement_seed(earlier_seed: int, env_index: int) -> int:
    return _draw(earlier_seed, (env_index,))


def seed_global_generators(first_seed: int) -> None:
    """Those of Python, NumPy, C and torch. `first_seed` is the group's."""
    python, numpy, c, torch = (_draw(first_seed, (0, which)) for which in range(4))
    random.seed(python)
    np.random.seed(numpy)
    ctypes.CDLL(None).srand(c)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(torch)
    else:
        sys.meta_path.insert(0, _TorchSeeder(torch))


class _TorchSeeder:
    """An import hook. torch takes seconds to load, so it is seeded only once an env imports it."""

    def __init__(self, seed: int) -> None:
        self._seed, self._pid = seed, os.getpid()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        # The processes that an env forks must not all draw the same numbers.
        if name != "torch" or os.getpid() != self._pid:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda torch: (load(torch), torch.manual_seed(self._seed))
        return spec


def _draw(entropy: int | None, key: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(entropy, spawn_key=key).generate_state(1)[0]) % _SEED_LIMIT
