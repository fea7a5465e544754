"""The seeds of envs. With `seed + index`, runs 0 and 1 would share most of their streams."""

import ctypes
import random
import sys

import numpy as np

from torchbeast.envs.protocol import MAX_ENVS_PER_GROUP

# ale-py takes 32-bit signed seeds, and a vector env adds each env's position to its seed.
_LIMIT = 2**31 - MAX_ENVS_PER_GROUP


def env_seed(run_seed: int | None, env_index: int, resumes: int, restarts: int) -> int:
    return _draw(run_seed, (env_index, resumes, restarts) if restarts else (env_index, resumes))


def replacement_seed(earlier_seed: int, env_index: int) -> int:
    return _draw(earlier_seed, (env_index,))


def seed_global_generators(first_seed: int) -> None:
    """Those of Python, NumPy, C and, if it is loaded, torch. `first_seed` is the group's."""
    python, numpy, c = (_draw(first_seed, (0, which)) for which in range(3))
    random.seed(python)
    np.random.seed(numpy)
    ctypes.CDLL(None).srand(c)
    seed_torch(first_seed)


def seed_torch(first_seed: int) -> None:
    if torch := sys.modules.get("torch"):
        torch.manual_seed(_draw(first_seed, (0, 3)))


def _draw(entropy: int | None, key: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(entropy, spawn_key=key).generate_state(1)[0]) % _LIMIT
