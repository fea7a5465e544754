"""`torchbeast eval --video`: plays one env at a time, and records the episodes that it scores."""

import contextlib
import math
import sys
from typing import Any

import gymnasium
import torch

from torchbeast.acting.offers import Offer
from torchbeast.command_settings import EvalCommand
from torchbeast.config import Config
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.seeds import env_seed
from torchbeast.envs.spaces import holdable_part
from torchbeast.envs.tasks import Tasks
from torchbeast.envs.wrappers import check_statistics
from torchbeast.errors import UsageError
from torchbeast.evaluation.episodes import FIRST_SEED_KEY, Episode
from torchbeast.evaluation.saved_run import describe_exam, settings_for
from torchbeast.evaluation.scores import summarise
from torchbeast.learning import compute
from torchbeast.runs.checkpoints import load_checkpoint
from torchbeast.runs.directory import find_checkpoint
from torchbeast.trained.drawn_env import as_arguments, frame_of, make_drawn_env
from torchbeast.trained.outputs import check_output, require
from torchbeast.trained.policy import TrainedPolicy
from torchbeast.trained.restoring import offer_of, restore_agent
from torchbeast.trained.video_file import FORMATS, VideoFile

_USUAL_EPISODES = 3
_USUAL_FRAMES_PER_SECOND = 15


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
        offer = Offer(observations, env.action_space, offer_of(saved).info_shapes, False)
        offer = offer.with_actions(config.num_actions)
        return TrainedPolicy(restore_agent(path, saved, offer, config, command.greedy), offer)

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
    return describe_exam(path, saved, config) | score | {"video": str(output)}


def _play(
    policy: TrainedPolicy,
    env: gymnasium.Env[Any, Any],
    name: str,
    seed: int | None,
    config: Config,
    video: VideoFile,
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
