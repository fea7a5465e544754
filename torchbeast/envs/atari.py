"""Atari games: ale-py's native vector env, and a single game like it that can be drawn."""

import collections
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from torchbeast.envs.spaces import Array
from torchbeast.errors import UsageError

FRAMES_PER_STEP = 4

_FRAMES_PER_SECOND = 60
_NO_OP, _FIRE = 0, 1
# Arguments of the vector env that say only how it runs.
_OF_THE_VECTOR = ("batch_size", "num_threads", "thread_affinity_offset", "autoreset_mode")
_NOT_IMITATED = ("episodic_life", "life_loss_info", "continuous")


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


class DrawnAtari(gymnasium.Wrapper[Any, Any, Any, Any]):
    """It takes the arguments of `AtariVectorEnv`, and a `render_mode`."""

    def __init__(
        self,
        spec: EnvSpec,
        *,
        img_height: int = 84,
        img_width: int = 84,
        grayscale: bool = True,
        stack_num: int = 4,
        frameskip: int = FRAMES_PER_STEP,
        maxpool: bool = True,
        noop_max: int = 30,
        use_fire_reset: bool = True,
        reward_clipping: bool = False,
        **kwargs: Any,
    ) -> None:
        if refused := [name for name in _NOT_IMITATED if kwargs.pop(name, False)]:
            raise UsageError(
                f"A game with {refused[0]} cannot be drawn. Drop it from --env_kwargs."
            )
        settings = {name: value for name, value in kwargs.items() if name not in _OF_THE_VECTOR}
        settings |= {"frameskip": 1, "obs_type": "grayscale" if grayscale else "rgb"}
        super().__init__(gymnasium.make(spec, disable_env_checker=True, **settings))
        height, width, *colours = self.env.observation_space.shape or ()
        self._rows = _area_weights(height, img_height)
        self._columns = _area_weights(width, img_width)
        self._shape = (stack_num, img_height, img_width, *colours)
        self.observation_space = spaces.Box(0, 255, self._shape, np.uint8)
        self.metadata = self.env.metadata | {"render_fps": _FRAMES_PER_SECOND / frameskip}
        self._frameskip, self._pooled_frames = frameskip, 2 if maxpool else 1
        self._most_no_ops, self._clips_rewards = noop_max, reward_clipping
        game: Any = self.env.unwrapped
        self._fires = use_fire_reset and "FIRE" in game.get_action_meanings()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        screen, info = self.env.reset(seed=seed)
        no_ops = int(self.np_random.integers(self._most_no_ops + 1))
        for action in [_FIRE] * self._fires + [_NO_OP] * no_ops:
            screen, *_, info = self.env.step(action)
        self._frames = collections.deque(np.zeros(self._shape, np.uint8), self._shape[0])
        return self._observe(screen), info

    def step(self, action: Any) -> Any:
        screens, total = [], 0.0
        for _ in range(self._frameskip):
            screen, reward, terminated, truncated, info = self.env.step(action)
            screens.append(screen)
            total += float(reward)
            if terminated or truncated:
                break
        if self._clips_rewards:
            total = min(max(total, -1.0), 1.0)
        observation = self._observe(np.max(screens[-self._pooled_frames :], 0))
        return observation, total, terminated, truncated, info

    def _observe(self, screen: Array) -> Array:
        # Transposed, so that any colours come first.
        small = (self._columns @ screen.T @ self._rows.T).T
        self._frames.append(small.round().astype(np.uint8))
        return np.stack(self._frames)


def _area_weights(size: int, small_size: int) -> Array:
    """[small_size, size]: the share that each pixel has in each of the small image."""
    edges, pixels = np.linspace(0, size, small_size + 1)[:, None], np.arange(size)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return overlap.clip(0) * small_size / size
