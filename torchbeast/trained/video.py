"""`torchbeast eval --video`: plays one env at a time in this process, and records its frames."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from torchbeast.acting.probes import make_greedy
from torchbeast.agents.agent import Agent
from torchbeast.agents.critic_keys import CriticKeys
from torchbeast.envs.factory import EnvFactory, Tasks
from torchbeast.envs.games import Game
from torchbeast.envs.members import check_statistics
from torchbeast.envs.seeds import env_seed
from torchbeast.envs.spaces import holdable_part
from torchbeast.envs.values import info_of_one
from torchbeast.errors import UsageError
from torchbeast.evaluation.episodes import FIRST_SEED_KEY, Episode, summarise
from torchbeast.evaluation.games import Played, sides_against_opponent, summarise_games
from torchbeast.evaluation.saved_run import describe_evaluation, entrants_of, settings_for
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.importing import missing_package
from torchbeast.learning import compute
from torchbeast.players.opponents import Entrant, RandomAgent
from torchbeast.runs.checkpoints import load_checkpoint
from torchbeast.runs.directory import find_checkpoint
from torchbeast.runs.saved_agents import env_spaces_of, restore_agent
from torchbeast.runs.saved_policies import teams_in
from torchbeast.settings.commands import EvalCommand
from torchbeast.settings.config import Config
from torchbeast.trained.outputs import check_output, require
from torchbeast.trained.policy import TrainedPolicy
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
    ours, theirs = entrants_of(run, path, saved, command)
    factories = EnvFactory(config.env, config.env_kwargs, use_vector_env=False).split()
    total = command.episodes if "episodes" in command.model_fields_set else _USUAL_EPISODES
    each = math.ceil(total / len(factories))

    def make_policy(env: gymnasium.Env[Any, Any]) -> TrainedPolicy:
        observations = holdable_part(env.observation_space)[0]
        env_spaces = EnvSpaces(
            observations, env.action_space, env_spaces_of(saved).info_shapes, False
        )
        env_spaces = env_spaces.with_actions(config.num_actions)
        agent = restore_agent(path, saved, env_spaces, config)
        if command.greedy:
            make_greedy(agent, env_spaces, torch.device("cpu"))
        return TrainedPolicy(agent, env_spaces)

    episodes: list[Episode] = []
    games: list[Played] = []
    torch.manual_seed(command.seed)
    with compute.threads(1), contextlib.closing(VideoFile(output)) as video:
        for index, factory in enumerate(factories):
            first_seed = env_seed(command.seed, index, FIRST_SEED_KEY, 0)
            with contextlib.closing(make_drawn_env(factory, index, first_seed)) as env:
                check_statistics(env, factory.name)
                seeds = itertools.chain([first_seed], itertools.repeat(None))
                draw = functools.partial(_draw, video, env, factory.name)
                if isinstance(env, Game) and ours:
                    for (side, policies), seed in zip(
                        _lineups(env, ours, theirs, each), seeds, strict=False
                    ):
                        _play_game(policies, env, seed, config, draw)
                        games.append(
                            Played(index, side, env.returns_so_far(), env.length, not env.is_over)
                        )
                elif isinstance(env, Game) or ours:
                    raise UsageError("Only one of this env and the run's env has players.")
                else:
                    policy = make_policy(env)
                    for seed in itertools.islice(seeds, each):
                        episodes.append(Episode(index, *_play(policy, env, seed, config, draw)))
    tasks = Tasks.of_run(config.env, range(len(factories)))
    score = (
        summarise_games(games, tasks, teams_in(saved)[1]) if ours else summarise(episodes, tasks)
    )
    return describe_evaluation(path, saved, config, theirs) | score | {"video": str(output)}


def _draw(video: VideoFile, env: gymnasium.Env[Any, Any] | Game, name: str) -> None:
    drawn = env.env if isinstance(env, Game) else env
    rate = getattr(drawn, "metadata", {}).get("render_fps") or _USUAL_FRAMES_PER_SECOND
    video.add(frame_of(drawn, name), rate)


def _lineups(
    game: Game, ours: Entrant, theirs: Entrant | None, count: int
) -> list[tuple[list[int], dict[int, TrainedPolicy]]]:
    """For at least `count` games: the run's side, and each player's policy."""
    own = ours.agents(game.players)
    policies = _by_player(own)
    if not theirs:
        return [(list(range(len(game.players))), policies)] * count
    # A random player heeds the same masks as the run does.
    at_random = [
        (RandomAgent(_unwrapped(agent, it)), _unwrapped(agent, it), team) for agent, it, team in own
    ]
    others = _by_player(theirs.agents(game.players) if theirs.path else at_random)
    sides = sides_against_opponent([team for _, _, team in own])
    lineups = [(side, others | {player: policies[player] for player in side}) for side in sides]
    return lineups * math.ceil(count / len(sides))


def _unwrapped(agent: Agent, env_spaces: EnvSpaces) -> EnvSpaces:
    visible = CriticKeys.of(agent, env_spaces.is_wrapped).visible
    return env_spaces._replace(observation_space=visible, is_wrapped=False)


def _by_player(agents: Sequence[tuple[Agent, EnvSpaces, list[int]]]) -> dict[int, TrainedPolicy]:
    return {at: TrainedPolicy(agent, own, [at]) for agent, own, team in agents for at in team}


def _play_game(
    policies: dict[int, TrainedPolicy],
    game: Game,
    seed: int | None,
    config: Config,
    draw: Callable[[], None],
) -> None:
    rows = game.reset(seed=seed, **as_arguments(config.env_options))
    while True:
        actions = {}
        for row in rows:
            if row.first:
                policies[row.player].reset()
            if not row.episode:
                actions[row.player] = policies[row.player](row.observation, row.reward, row.info)
        draw()
        if game.is_over or game.length == config.eval_max_episode_steps:
            return
        rows = game.step(actions)


def _play(
    policy: TrainedPolicy,
    env: gymnasium.Env[Any, Any],
    seed: int | None,
    config: Config,
    draw: Callable[[], None],
) -> tuple[float, int, bool]:
    """Returns the episode's return and length, and whether it was cut."""
    policy.reset()
    observation, info = env.reset(seed=seed, **as_arguments(config.env_options))
    draw()
    reward: Any = 0.0
    total = 0.0
    for length in range(1, config.eval_max_episode_steps + 1):
        action = policy(observation, reward, info)
        observation, reward, terminated, truncated, info = env.step(action)
        draw()
        total += float(reward)
        if terminated or truncated:
            return total, length, False
    return total, config.eval_max_episode_steps, True


def make_drawn_env(
    factory: EnvFactory, env_index: int, seed: int
) -> gymnasium.Env[Any, Any] | Game:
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


def frame_of(env: Any, name: str) -> Any:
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
            f"{name} draws nothing. For --video it must be an env that takes "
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
