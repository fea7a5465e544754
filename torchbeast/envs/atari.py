"""Atari games, through ale-py's native vector env."""

from typing import Any

from gymnasium.envs.registration import EnvSpec

from torchbeast.errors import UsageError

FRAMES_PER_STEP = 4


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def vector_env_arguments(spec: EnvSpec) -> dict[str, Any]:
    """The arguments of `AtariVectorEnv` that play the game of `spec` as its id says."""
    if not isinstance(spec.kwargs["frameskip"], int):
        raise UsageError(
            f"--env {spec.id} skips a random number of frames, which ale-py's vector env cannot. "
            f"Use ALE/{spec.name}-v5 or {spec.name}NoFrameskip-v4."
        )
    return {
        # The id's sticky actions must carry over: the vector env's own default is none.
        **spec.kwargs,
        # NoFrameskip ids leave the skipping to preprocessing, which the vector env does.
        "frameskip": FRAMES_PER_STEP,
        # The log needs the true score, so only the loss clips.
        "reward_clipping": False,
        # The first restarts the whole game at a lost life; the second ends without a reset.
        "episodic_life": False,
        "life_loss_info": False,
    }
