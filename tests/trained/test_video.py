import json
import sys

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from support.agents import Uniform
from support.trained import Painted

import torchbeast
from torchbeast.__main__ import main
from torchbeast.envs.factory import EnvFactory


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    small = {"num_servers": 0, "num_actors": 2, "batch_size": 2, "unroll_length": 2}
    config = torchbeast.Config(savedir=tmp_path_factory.mktemp("runs"), **small)
    with torchbeast.Learner(Painted, Uniform, config) as learner:
        next(learner.rollouts())
        learner.agent.logits.data = torch.tensor([0.3, 0.3, 0.4]).log()
    return learner.run_dir


@pytest.fixture
def record(capsys):
    def record(run_dir, *flags):
        """Returns the score, and the frames, [N, H, W, 3]."""
        capsys.readouterr()
        main(["eval", str(run_dir), "--json", *map(str, flags)])
        score = json.loads(capsys.readouterr().out)
        about, *frames = imageio_ffmpeg.read_frames(score["video"])
        shape = (len(frames), *about["size"][::-1], 3)
        return score, np.frombuffer(b"".join(frames), np.uint8).reshape(shape)

    return record


def steps_and_actions(frames):
    return (frames.mean((1, 2))[:, :2] / (20, 100)).round().T


@pytest.mark.parametrize("name", [None, "new folder/-a:b.webm"])
def test_the_video_shows_the_episodes_that_were_scored(painted, record, tmp_path, name):
    score, frames = record(painted, "--video", *[tmp_path / name] if name else [])
    assert score["video"] == str(tmp_path / name if name else painted / "model.mp4")
    steps, actions = steps_and_actions(frames)
    assert steps.tolist() == [0, 1, 2, 3, 4] * 3
    assert actions.reshape(3, 5).sum(1).tolist() == score["returns"]
    assert len(set(actions)) == 3
    assert frames.shape[1:3] == (230, 322)


def test_the_flags_of_an_evaluation_apply(painted, record, tmp_path):
    flags = ["--greedy", "--episodes", 2, "--max_episode_steps", 3, "--env_options", '{"bonus": 1}']
    tasks = "support.trained:Painted,support.trained:painted_vector"
    score, frames = record(painted, *flags, "--env", tasks, "--video", tmp_path / "a.gif")
    assert (score["returns"], score["cut_episodes"], len(score["tasks"])) == ([9, 9], 2, 2)
    assert steps_and_actions(frames)[:, :8].tolist() == [[0, 1, 2, 3] * 2, [0, 2, 2, 2] * 2]


def test_an_env_with_the_old_api_is_drawn(painted, record, tmp_path):
    flags = ["--env", "support.trained:PaintedIn2019", "--video", tmp_path / "a.mp4"]
    assert steps_and_actions(record(painted, *flags)[1])[0].tolist() == [0, 1, 2, 3, 4] * 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--video", "--env", "support.envs:Counter"], "support.envs:Counter draws nothing"),
        (["--video", "a.avi"], "end the name in .mp4 or .webm or .gif"),
        (["--video", "/dev/null/a.mp4"], "Cannot make /dev/null"),
        (["--video", "--env_servers", "127.0.0.1:1"], "drop --env_servers"),
    ],
)
def test_what_cannot_be_recorded_is_refused(painted, capsys, flags, words):
    with pytest.raises(SystemExit, match="2"):
        main(["eval", str(painted), *flags])
    assert words in capsys.readouterr().err


def test_cartpole_is_drawn_and_a_missing_package_is_named(small, record, capsys, monkeypatch):
    run_dir = torchbeast.train("CartPole-v1", total_steps=10, **small).run_dir
    score, frames = record(run_dir, "--video", "--episodes", 1, "--max_episode_steps", 4)
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=0)
    assert len(frames) == score["lengths"][0] + 1
    assert abs(frames[0] - env.render().astype(float)).mean() < 3
    env.close()
    for module, words in (("pygame", "gymnasium[classic"), ("imageio_ffmpeg", "imageio-ffmpeg")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(SystemExit, match="2"):
            main(["eval", str(run_dir), "--video"])
        assert words in capsys.readouterr().err.partition("pip install")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "kwargs"),
    [
        ("Breakout", {}),
        ("Freeway", {"img_height": 60, "img_width": 48, "stack_num": 2, "grayscale": False}),
        ("Pong", {"frameskip": 3, "maxpool": False, "use_fire_reset": False, "num_threads": 1}),
    ],
)
def test_a_drawn_atari_game_gives_the_observations_of_training(game, kwargs):
    name, kwargs = f"{game}NoFrameskip-v4", kwargs | {"noop_max": 0}
    drawn = EnvFactory(name, kwargs | {"render_mode": "rgb_array"}).make(0, 0, 1)
    native = EnvFactory(name, kwargs).make(0, 0, 1)
    assert drawn.observation_space == native.single_observation_space
    ours, theirs = drawn.reset(seed=0), native.reset(seed=0)
    for action in np.random.default_rng(0).integers(3, size=60):
        assert abs(ours[0].astype(int) - theirs[0][0]).max() <= 1
        ours, theirs = drawn.step(action), native.step(action[None])
        assert ours[1] == theirs[1][0]
