"""`torchbeast eval --video`: plays one env at a time, and streams its frames to ffmpeg."""

import contextlib
import copy
import dataclasses
import math
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from torchbeast.envs.factory import EnvFactory, Tasks
from torchbeast.envs.members import check_statistics, env_seed
from torchbeast.envs.spaces import Array, holdable_part
from torchbeast.envs.values import info_of_one
from torchbeast.errors import SaveError, UsageError
from torchbeast.evaluation.episodes import FIRST_SEED_KEY, Episode, summarise
from torchbeast.evaluation.saved_run import describe_evaluation, settings_for
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.importing import missing_package
from torchbeast.learning import compute
from torchbeast.runs.checkpoints import load_checkpoint
from torchbeast.runs.directory import find_checkpoint
from torchbeast.settings.commands import EvalCommand
from torchbeast.settings.config import Config
from torchbeast.trained.outputs import check_output, require
from torchbeast.trained.policy import TrainedPolicy, env_spaces_of, restore_agent

_USUAL_EPISODES = 3
_USUAL_FRAMES_PER_SECOND = 15

# A palette for each frame, since one for all would have to wait for the last.
_OWN_PALETTES = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
# By suffix: the codec, its pixel format, and its options.
FORMATS = {
    ".mp4": ("libx264", "yuv420p", ["-crf", "20", "-preset", "veryfast"]),
    ".webm": ("libvpx-vp9", "yuv420p", ["-crf", "30", "-b:v", "0", "-deadline", "realtime"]),
    # No frame may refer to the one before, whose palette is another.
    ".gif": ("gif", "pal8", ["-vf", _OWN_PALETTES, "-gifflags", "0"]),
}
_SMALLEST_SIDE = 320
_CLOSE_SECONDS = 120


def record_run(run: str, command: EvalCommand) -> dict[str, Any]:
    """Returns what `score_run` does, and the path of the `video`."""
    require("imageio-ffmpeg", "--video")
    if command.env_servers:
        raise UsageError("A server sends no frames. For --video, drop --env_servers.")
    if command.num_servers or (command.num_actors or 1) > 1:
        print("--video plays one env at a time, in this process.", file=sys.stderr)
    path = find_checkpoint(run, command.savedir)
    output = check_output(command.video or path.with_suffix(".mp4"), "--video", FORMATS)
    saved = load_checkpoint(path)
    config = settings_for(path, saved, command, is_drawn=True)
    factories = EnvFactory(config.env, config.env_kwargs, use_vector_env=False).split()
    total = command.episodes if "episodes" in command.model_fields_set else _USUAL_EPISODES
    each = math.ceil(total / len(factories))

    def make_policy(env: gymnasium.Env[Any, Any]) -> TrainedPolicy:
        observations = holdable_part(env.observation_space)[0]
        env_spaces = EnvSpaces(
            observations, env.action_space, env_spaces_of(saved).info_shapes, False
        )
        env_spaces = env_spaces.with_actions(config.num_actions)
        return TrainedPolicy(
            restore_agent(path, saved, env_spaces, config, command.greedy), env_spaces
        )

    episodes = []
    torch.manual_seed(command.seed)
    with compute.threads(1), contextlib.closing(VideoFile(output)) as video:
        for index, factory in enumerate(factories):
            first_seed = env_seed(command.seed, index, FIRST_SEED_KEY, 0)
            with contextlib.closing(make_drawn_env(factory, index, first_seed)) as env:
                check_statistics(env, factory.name)
                policy = make_policy(env)
                for seed in [first_seed, *[None] * (each - 1)]:
                    result = _play(policy, env, factory.name, seed, config, video)
                    episodes.append(Episode(index, *result))
    score = summarise(episodes, Tasks.of_run(config.env, range(len(factories))))
    return describe_evaluation(path, saved, config) | score | {"video": str(output)}


def _play(
    policy: TrainedPolicy,
    env: gymnasium.Env[Any, Any],
    name: str,
    seed: int | None,
    config: Config,
    video: "VideoFile",
) -> tuple[float, int, bool]:
    """Returns the episode's return and length, and whether it was cut."""
    rate = env.metadata.get("render_fps") or _USUAL_FRAMES_PER_SECOND
    policy.reset()
    observation, info = env.reset(seed=seed, **as_arguments(config.env_options))
    video.add(frame_of(env, name), rate)
    reward: Any = 0.0
    total = 0.0
    for length in range(1, config.eval_max_episode_steps + 1):
        action = policy(observation, reward, info)
        observation, reward, terminated, truncated, info = env.step(action)
        video.add(frame_of(env, name), rate)
        total += float(reward)
        if terminated or truncated:
            return total, length, False
    return total, config.eval_max_episode_steps, True


def make_drawn_env(factory: EnvFactory, env_index: int, seed: int) -> gymnasium.Env[Any, Any]:
    # MuJoCo and pygame would first look for a display, and complain.
    if not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    drawn = dataclasses.replace(factory, kwargs={**factory.kwargs, "render_mode": "rgb_array"})
    try:
        env = drawn.make(env_index, seed, 1)
    except UsageError as error:
        if "'render_mode'" not in str(error):
            raise
        # It may draw without being asked.
        env = factory.make(env_index, seed, 1)
    return _FirstEnv(env) if isinstance(env, VectorEnv) else env


def frame_of(env: gymnasium.Env[Any, Any], name: str) -> Any:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    except ModuleNotFoundError as error:
        raise missing_package(error, f"Drawing {name}") from None
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"Cannot draw {name}: {' '.join(str(error).split())}") from None
    if frame is None:
        raise UsageError(
            f"{name} draws nothing. For --video it must be a Gymnasium env that takes "
            'render_mode="rgb_array", and whose render() returns an image.'
        )
    return frame


class _FirstEnv(gymnasium.Env[Any, Any]):
    """The first of a vector env. Any others get its actions, and are not looked at."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        self._envs, self.metadata = envs, envs.metadata
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._first_of(*self._envs.reset(seed=seed, **as_arguments(options)))

    def step(self, action: Any) -> Any:
        space, count = self.action_space, self._envs.num_envs
        empty: Any = create_empty_array(space, count)
        actions = concatenate(space, [action] * count, empty)
        observations, *scalars, infos = self._envs.step(actions)
        observation, info = self._first_of(observations, infos)
        return observation, *(values[0] for values in scalars), info

    def render(self) -> Any:
        frames = self._envs.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._envs.close()

    def _first_of(self, observations: Any, infos: Any) -> Any:
        keys = [key for key, values in infos.items() if not isinstance(values, dict)]
        first = next(iterate(self._envs.observation_space, observations))
        return first, info_of_one(infos, 0, keys)


def as_arguments(options: dict[str, Any] | None) -> dict[str, Any]:
    """For a `reset`, which may change its options, or take none."""
    return {"options": copy.deepcopy(options)} if options else {}


class VideoFile:
    """All frames take the size of the first. A small one is enlarged, in whole pixels."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Generator[None, Any, None] | None = None

    def add(self, frame: Any, frames_per_second: float) -> None:
        """`frame` is [H, W], or [H, W, 3 or 4]: 0 to 255, or floats from 0 to 1."""
        pixels = _as_rgb(np.asarray(frame))
        if self._writer is None:
            self._writer = self._start(pixels.shape[:2], frames_per_second)
        rows, columns = (
            np.arange(new) * old // new for new, old in zip(self._size, pixels.shape, strict=False)
        )
        try:
            self._writer.send(pixels.take(rows, 0).take(columns, 1))
        except OSError:
            raise SaveError(f"Cannot write {self._path}. ffmpeg's reason is above.") from None

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _start(self, size: tuple[int, ...], rate: float) -> Generator[None, Any, None]:
        import imageio_ffmpeg  # An extra.

        scale = math.ceil(_SMALLEST_SIDE / max(size))
        # Players need even sides.
        self._size = height, width = [side * scale + side * scale % 2 for side in size]
        codec, pixel_format, options = FORMATS[self._path.suffix.lower()]
        writer = imageio_ffmpeg.write_frames(
            self._path,
            (width, height),
            pix_fmt_out=pixel_format,
            fps=float(rate),
            quality=None,
            codec=codec,
            macro_block_size=1,
            ffmpeg_log_level="error",
            ffmpeg_timeout=_CLOSE_SECONDS,
            output_params=list(options),
        )
        writer.send(None)
        return writer


def _as_rgb(frame: Array) -> Array:
    """Returns uint8 [H, W, 3]."""
    pixels = frame[..., None] if frame.ndim == 2 else frame
    is_image = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size
    if not is_image or pixels.dtype.kind not in "buif":
        raise UsageError(
            f"The env's render() gave {frame.dtype} {list(frame.shape)}, which is no image. "
            "Make it return uint8 [height, width, 3]."
        )
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255.0
    rgb = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    return rgb if rgb.dtype == np.uint8 else rgb.clip(0, 255).round().astype(np.uint8)
