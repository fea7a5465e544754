"""The seeds of envs. With `seed + index`, runs 0 and 1 would share most of their streams."""

import numpy as np

from torchbeast.envs.protocol import MAX_ENVS_PER_GROUP

# ale-py takes 32-bit signed seeds, and a vector env adds each env's position to its seed.
_LIMIT = 2**31 - MAX_ENVS_PER_GROUP


def env_seed(run_seed: int | None, env_index: int, resumes: int, restarts: int) -> int:
    return _draw(run_seed, (env_index, resumes, restarts) if restarts else (env_index, resumes))


def replacement_seed(earlier_seed: int, env_index: int) -> int:
    return _draw(earlier_seed, (env_index,))


def _draw(entropy: int | None, key: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(entropy, spawn_key=key).generate_state(1)[0]) % _LIMIT
