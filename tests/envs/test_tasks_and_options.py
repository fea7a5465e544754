"""Several envs in one run, and options for their resets."""

import itertools

import numpy as np
import pytest
import torch
from support import envs
from support.agents import Uniform
from support.checks import read_log, take, take_until_each_env_has
from support.commands import env_server, run
from support.serving import serving

import torchbeast

TASKS = ["support.envs:small_task", "support.envs:large_task"]


def assert_scored_by_task(rows):
    for task, expected in zip(TASKS, (1, 100), strict=True):
        scores = {row[f"mean_episode_return/{task}"] for row in rows}
        assert scores - {"nan"} == {str(float(expected))}
        assert float(rows[-1][f"mean_return_100/{task}"]) == expected
    for row in rows:
        small, large = (int(row[f"episodes/{task}"]) for task in TASKS)
        assert small + large == int(row["episodes"])
        if small + large:
            pooled = (small + 100 * large) / (small + large)
            assert float(row["mean_episode_return"]) == pytest.approx(pooled)


@pytest.mark.parametrize(
    ("env", "num_actors", "num_servers"),
    [(", ".join(TASKS), 5, 0), ([envs.small_task, envs.large_task], 32, 1)],
)
def test_the_log_has_each_tasks_score(make_learner, env, num_actors, num_servers):
    with make_learner(env, num_actors=num_actors, num_servers=num_servers, xpid="run") as learner:
        take_until_each_env_has(learner, 12)
    assert ("a multiple of 2" in (learner.run_dir / "out.log").read_text()) == num_actors % 2
    with make_learner(None, xpid="run") as learner:
        take(learner, 1)
    assert_scored_by_task(read_log(learner.run_dir))


def test_a_remote_server_serves_several_tasks(make_learner):
    with (
        env_server("--env", ",".join(TASKS)) as (address, _),
        make_learner(None, env_servers=address, num_servers=None) as learner,
    ):
        take_until_each_env_has(learner, 12)
    assert_scored_by_task(read_log(learner.run_dir))


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("CartPole-v1,Acrobot-v1", r"CartPole-v1 has \(Box.* and Acrobot-v1 has \(Box"),
        (["CartPole-v1"] * 5, "--num_actors must be at least 5"),
        ([], "takes 1 to 1024 envs"),
    ],
)
def test_tasks_that_cannot_share_a_run_are_refused(make_learner, env, words):
    with pytest.raises(torchbeast.UsageError, match=words):
        make_learner(env)


def levels_of(rollouts):
    """For each env, the level of each episode. Asserts that none changes in an episode."""
    found = {}
    for rollout in rollouts:
        for env, rows in zip(
            rollout.env_id.tolist(), rollout.steps.observation.unbind(1), strict=True
        ):
            for _, _, t, level in rows[bool(env in found) :].tolist():
                if t == 0:
                    found.setdefault(env, []).append(level)
                assert level == found[env][-1]
    return found


def changes_of(rollouts):
    return {
        tuple(level for level, _ in itertools.groupby(own)) for own in levels_of(rollouts).values()
    }


@pytest.mark.parametrize(
    ("mode", "link"),
    [
        *((mode, {}) for mode in envs.MODES),
        ("single", {"num_servers": 1}),
        ("single", {"num_servers": 1, "transport": "grpc"}),
    ],
)
def test_every_env_gets_new_options_at_its_next_reset(make_learner, mode, link):
    env, rollouts = envs.in_mode(mode, envs.Obedient), []
    with make_learner(env, Uniform, env_options={"level": 1}, **link) as learner:
        for options in ({"level": 2, "padding": "x" * 200_000}, {}, None):
            rollouts += take_until_each_env_has(learner, 6)
            if options is not None:
                learner.env_options = options
    assert changes_of(rollouts) == {(1, 2, -1)}


def test_a_native_vector_env_is_reset_with_new_options(make_learner):
    with make_learner("CartPole-v1", Uniform) as learner:
        take(learner, 1)
        learner.env_options = {"low": 0.01, "high": 0.01}
        take(learner, 5)
        steps = torchbeast.Rollout.cat(take(learner, 40)).steps
    assert steps.first.sum() > 4
    torch.testing.assert_close(steps.observation[steps.first].unique(), torch.tensor([0.01]))


def test_options_survive_a_restart_and_a_resume(children, make_learner):
    def first_levels(learner):
        return {own[0] for own in levels_of(take_until_each_env_has(learner, 1)).values()}

    settings = {"num_servers": 1, "xpid": "run", "env_options": {"level": 1}}
    with make_learner(envs.Obedient, Uniform, **settings) as learner:
        take_until_each_env_has(learner, 10)
        learner.env_options = {"level": 5}
        children()[0].kill()
        for rollout in learner.rollouts():
            rows = rollout.steps.observation
            if (is_new := (rows[..., 1] == 0) & (rows[..., 2] == 0)).any():
                assert set(rows[is_new][:, 3].tolist()) == {5}
                break
    # The same command again, as after a requeue; then one that gives others.
    for given, expected in ((1, 5), (7, 7), (7, 7)):
        settings |= {"env_options": {"level": given}, "num_servers": 0}
        with make_learner(envs.Obedient, Uniform, **settings) as learner:
            assert (first_levels(learner), learner.env_options) == ({expected}, {"level": expected})


def test_new_options_outlast_a_start_that_saved_nothing(make_learner):
    with make_learner(envs.Obedient, xpid="run", env_options={"level": 1}) as learner:
        take(learner, 1)
    make_learner(None, xpid="run", env_options={"level": 2}, disable_checkpoint=True).close()
    with make_learner(None, xpid="run") as learner:
        assert learner.env_options == {"level": 2}


def test_options_reach_a_remote_server(make_learner):
    with (
        serving(envs.Obedient) as address,
        make_learner(None, Uniform, env_servers=address, num_servers=None) as learner,
    ):
        rollouts = take_until_each_env_has(learner, 3)
        learner.env_options = {"level": 4}
        assert changes_of(rollouts + take_until_each_env_has(learner, 6)) == {(-1, 4)}


def test_options_that_are_not_plain_json_are_refused(make_learner):
    with make_learner(envs.Obedient) as learner:
        for options in ([1], {"a": torch.ones(1)}, {"a": float("nan")}, {"a": "x" * 2**18}):
            with pytest.raises(torchbeast.UsageError, match="JSON"):
                learner.env_options = options
        with pytest.raises(TypeError):
            learner.env_options["level"] = 1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [[], ["--shard"]], ids=["summed", "sharded"])
def test_two_learners_start_from_a_run_and_score_its_tasks(small, run_dir, strategy):
    source = torchbeast.train(envs.Counter, total_steps=20, **small)
    flags = ["--env", ",".join(TASKS), "--init_from", source.run_dir, "--learning_rate", 0]
    flags += ["--num_learners", 2, "--num_servers", 0, "--num_actors", 4, "--total_steps", 4000]
    flags += ["--eval_interval", 2000, "--eval_episodes", 12, "--xpid", "run", *strategy]
    result = run("polybeast", *flags, "--disable_cuda")
    assert result.returncode == 0, result.stderr
    assert_scored_by_task(rows := read_log(run_dir))
    names = ["eval/episodes", "eval/mean_return", *(f"eval/mean_return/{task}" for task in TASKS)]
    scores = [[float(row[name]) for name in names] for row in rows if row[names[0]]]
    assert scores == [[12, 50.5, 1, 100]] * 2
    weights = torch.load(run_dir / "best.tar")["model_state_dict"]
    for name, weight in source.agent.named_parameters():
        torch.testing.assert_close(weights[name], weight)
    assert len(list(run_dir.glob("checkpoints/*"))) == len(list(run_dir.glob("tensorboard/*"))) == 1


def test_options_may_hold_numpy_scalars(make_learner):
    with make_learner(envs.Obedient, Uniform) as learner:
        learner.env_options = {"level": np.int64(3), "rates": [np.float32(0.5)]}
        assert learner.env_options == {"level": 3, "rates": [0.5]}
