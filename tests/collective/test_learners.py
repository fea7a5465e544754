"""Several learners through the Python API: counts, seeds, stopping and checkpoints."""

import ast
import itertools
import os
import signal
import time

import pytest
import torch
from support import envs
from support.agents import Tallying
from support.checks import assert_exact, read_log
from support.ranks import on_ranks
from support.syncing import weights_of

import torchbeast
from torchbeast.runs.decision import SHARED_ROW_SECONDS

pytestmark = pytest.mark.slow

SMALL = {"num_servers": 0, "num_actors": 8, "batch_size": 8, "unroll_length": 5, "seed": 0}
SMALL |= {"epochs": 1, "learning_rate": 0.001}
STRATEGIES = {"summed": {}, "local": {"sync_every": 3}, "sharded": {"shard": True}}


class Scenes:
    """Each method is what one rank does. They share two processes, which are slow to start."""

    def __init__(self, settings):
        self.settings, self.rank = settings, int(os.environ.get("RANK", 0))

    def learner(self, env=envs.Counter, agent=None, **settings):
        return torchbeast.Learner(env, agent, torchbeast.Config(**self.settings | settings))

    def totals(self):
        rollouts = []
        with self.learner(num_actors=5, batch_size=3, total_steps=600) as learner:
            for rollout in learner.rollouts():
                rollouts.append(rollout)
                learner.log(rank=self.rank, rank_loss=self.rank + 1)
                if len(rollouts) > 3:  # As when a replay buffer warms up.
                    learner.update(rollout)
        return rollouts, learner.run_dir, learner.metrics

    def streams(self):
        def start(**settings):
            with self.learner(envs.Seeded, **settings) as learner:
                rollout = next(learner.rollouts())
                episodes = torchbeast.Rollout.cat([rollout, next(learner.rollouts())])
            rewards = episodes.steps.reward
            return {"first": rewards[1, :4].tolist(), "second": rewards[4, 4:].tolist()} | {
                "actions": rollout.action.tolist()
            }

        return [start(xpid="streams"), start(), start(seed=1), start(xpid="streams")]

    def uneven(self, strategy, stop):
        """Rank 1's envs are ten times slower."""
        delay = 0.001 if self.rank else 0.0001
        settings = STRATEGIES[strategy] | {"total_steps": 500 if stop == "steps" else 10**9}
        updates, was_interrupted = 0, False
        try:
            with self.learner(lambda: envs.Counter(delay=delay), **settings) as learner:
                for rollout in learner.rollouts():
                    if (updates, self.rank, stop) == (4, 1, "signal"):
                        signal.raise_signal(signal.SIGINT)
                    if (updates, self.rank, stop) == (4, 0, "break"):
                        break
                    learner.update(rollout)
                    updates += 1
        except KeyboardInterrupt:
            was_interrupted = True
        return updates, weights_of(learner.agent), was_interrupted, learner.run_dir

    def lone_break(self, is_after_update, sync_every):
        """With all that adds collectives to a loop: minibatches, normalisers and a row."""
        settings = {"minibatches": 2, "normalize_returns": True, "total_steps": 10**9}
        with self.learner(sync_every=sync_every, **settings) as learner:
            for index, rollout in enumerate(learner.rollouts()):
                time.sleep(SHARED_ROW_SECONDS * (index == 1))
                if (index, self.rank, is_after_update) == (1, 1, False):
                    break
                learner.update(rollout)
                if (index, self.rank) == (1, 1):
                    break
        return weights_of(learner.agent)

    def resume(self, strategy, xpid, updates):
        settings = {"shard": False, "sync_every": 1} | STRATEGIES[strategy]
        with self.learner(xpid=xpid, total_steps=10**4, **settings) as learner:
            for rollout in itertools.islice(learner.rollouts(), updates):
                learner.update(rollout)
        return torch.load(learner.run_dir / "model.tar"), weights_of(learner.agent)

    def periodic_checkpoint(self, strategy):
        settings = STRATEGIES[strategy] | {"checkpoint_interval": 0, "total_steps": 10**9}
        # A normaliser would move with the rollout that follows the checkpoint.
        with self.learner(preset="default", **settings) as learner:
            for rollout in learner.rollouts():
                if learner.metrics:
                    torchbeast.collective.world().barrier()  # Rank 0 may still be writing.
                    saved = torch.load(learner.run_dir / "model.tar")
                    break
                learner.update(rollout)
        return saved, weights_of(learner.agent)

    def refusal(self, env=envs.Counter, agent=None, **settings):
        with pytest.raises((torchbeast.UsageError, torchbeast.CollectiveError)) as caught:
            self.learner(env, agent, **settings).close()
        return str(caught.value)

    def refusals(self):
        def tallying_on_rank_1(*arguments):
            agent = Tallying(*arguments)
            if self.rank:
                agent.logits = torch.nn.Parameter(torch.zeros(4))
            return agent

        return {
            "settings": self.refusal(learning_rate=self.rank + 1, seed=self.rank),
            "model": self.refusal(agent=tallying_on_rank_1),
            "spaces": self.refusal(lambda: envs.Cue() if self.rank else envs.Counter()),
            "too few": self.refusal(batch_size=1),
            "directory": self.refusal(savedir="/dev/null/runs"),
        }


STOPS = [
    *itertools.product(STRATEGIES, ["steps", "signal"]),
    ("summed", "break"),
    ("local", "break"),
]


def play_all(rendezvous, settings):
    scenes = Scenes(settings | {"rendezvous": rendezvous})
    return {
        "totals": scenes.totals(),
        "streams": scenes.streams(),
        "stops": {pair: scenes.uneven(*pair) for pair in STOPS},
        "breaks": [scenes.lone_break(after, k) for after in (False, True) for k in (1, 4, 25)],
        "from one": [scenes.resume(strategy, "one", 0) for strategy in STRATEGIES],
        "from two": {
            source: [scenes.resume(source, source, 4)]
            + [scenes.resume(target, source, 0) for target in STRATEGIES]
            for source in STRATEGIES
        },
        "periodic": [scenes.periodic_checkpoint(strategy) for strategy in ("summed", "sharded")],
        "refusals": scenes.refusals(),
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    # Far above what any scene takes, and far below the deadline of a test.
    limits = {"collective_timeout": 60, "disable_cuda": True}
    return Scenes(SMALL | limits | {"savedir": tmp_path_factory.mktemp("runs")})


@pytest.fixture(scope="module")
def saved_alone(alone):
    return alone.resume("summed", "one", 4)


@pytest.fixture(scope="module")
def ranks(alone, saved_alone):
    return on_ranks(2, play_all, alone.settings)


def test_settings_and_the_log_are_totals(ranks):
    (first, run_dir, row), (second, same_dir, same_row) = (rank["totals"] for rank in ranks)
    assert [set(assert_exact(rollouts)) for rollouts in (first, second)] == [{0, 1, 2}, {3, 4}]
    assert [len(rollouts[0].env_id) for rollouts in (first, second)] == [2, 1]
    joined = torchbeast.Rollout.cat(first + second)
    last_steps = first[-1].valid.sum() + second[-1].valid.sum()
    assert row["step"] - last_steps < 600 <= row["step"] == joined.valid.sum()
    assert run_dir == same_dir
    assert same_row["step"] == row["step"]
    assert (row["updates"], row["rank"], row["rank_loss"]) == (len(first) - 3, 0.5, 3)
    returns = [x for row in read_log(run_dir) for x in ast.literal_eval(row["episode_returns"])]
    assert returns == [7.0] * int((joined.steps.observation[1:, :, 2] == 7).sum())


def test_every_env_and_every_rank_has_a_random_stream_of_its_own(ranks):
    def rewards(run, episode="first"):
        return [reward for rank in ranks for reward in rank["streams"][run][episode]]

    assert rewards(0) == rewards(1)
    assert len({*rewards(0), *rewards(0, "second"), *rewards(2), *rewards(3)}) == 32
    assert ranks[0]["streams"][0]["actions"] != ranks[1]["streams"][0]["actions"]


@pytest.mark.parametrize("pair", STOPS, ids="-".join)
def test_ranks_of_uneven_speed_stop_together(ranks, pair):
    updates, weights, interruptions, (run_dir, _) = zip(
        *(rank["stops"][pair] for rank in ranks), strict=True
    )
    saved = torch.load(run_dir / "model.tar")
    for found in weights:
        torch.testing.assert_close(found, saved["model_state_dict"], rtol=0, atol=0)
    assert interruptions == (pair[1] == "signal",) * 2
    assert updates[0] == saved["counters"]["updates"]
    if pair[1] != "break":
        assert updates[0] == updates[1]
    if pair[1] == "signal":
        assert updates[0] == (6 if pair[0] == "local" else 5)


def test_a_break_on_one_rank_ends_the_other(ranks):
    torch.testing.assert_close(ranks[0]["breaks"], ranks[1]["breaks"], rtol=0, atol=0)


def assert_same_checkpoint(found, expected):
    def learned(saved, weights):
        optimizer = saved["optimizer_state_dict"]["state"]
        return saved["model_state_dict"], weights, optimizer, saved["counters"]

    (group,) = found[0]["optimizer_state_dict"]["param_groups"]
    assert group["lr"] == pytest.approx(0.001 * (1 - found[0]["counters"]["steps"] / 10**4))

    assert expected[0]["optimizer_state_dict"]["state"][0]["exp_avg"].any()
    torch.testing.assert_close(learned(*found), learned(*expected), rtol=0, atol=0)


def test_a_checkpoint_of_one_learner_resumes_on_two_with_any_strategy(ranks, saved_alone):
    for found in ranks[0]["from one"] + ranks[1]["from one"]:
        assert_same_checkpoint(found, saved_alone)


@pytest.mark.parametrize("source", STRATEGIES)
def test_a_checkpoint_of_any_strategy_resumes_on_any_other(ranks, alone, source):
    original = ranks[0]["from two"][source][0]
    for found in [*ranks[1]["from two"][source][1:], alone.resume("summed", source, 0)]:
        assert_same_checkpoint(found, original)
    assert alone.resume("summed", source, 2)[0]["counters"]["updates"] == 6


def test_checkpoints_come_on_a_timer(ranks):
    for saved, weights in ranks[1]["periodic"]:
        assert saved["counters"]["updates"] > 0
        torch.testing.assert_close(saved["model_state_dict"], weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("settings", "--learning_rate is 1.0 on rank 0 but 2.0 on rank 1; --seed is 0 on rank 0"),
        ("model", "logits is float32[3] on rank 0 but float32[4] on rank 1"),
        ("spaces", "actions is Discrete(3) on rank 0 but Discrete(2) on rank 1"),
        ("too few", "--batch_size is a total over the learners, so it must be at least 2"),
        ("directory", "Cannot write to /dev/null/runs"),
    ],
)
def test_every_rank_hears_what_is_wrong_at_start_up(ranks, name, words):
    for rank in ranks:
        assert words in rank["refusals"][name]


def test_a_learner_alone_says_how_to_get_several(make_learner):
    with pytest.raises(torchbeast.UsageError, match="torchrun --standalone --nproc-per-node 2"):
        make_learner(envs.Counter, num_learners=2)
