"""The Python API, and that it learns."""

import math
import os
import signal
import threading

import pytest
import torch
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, read_log, take

import torchbeast

QUICK_LEARNING = {"num_actors": 32, "batch_size": 32, "unroll_length": 8, "learning_rate": 0.01}


@pytest.mark.parametrize(
    "disable_cuda",
    [
        True,
        pytest.param(
            False, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
    ],
    ids=["cpu", "cuda"],
)
@pytest.mark.plain
@pytest.mark.parametrize(("wait", "use_lstm"), [(0, False), (2, True)], ids=["reflex", "memory"])
def test_learns_to_repeat_a_cue(small, wait, use_lstm, disable_cuda):
    settings = small | QUICK_LEARNING | {"use_lstm": use_lstm, "disable_cuda": disable_cuda}
    result = torchbeast.train(envs.Cue, env_kwargs={"wait": wait}, total_steps=60_000, **settings)
    assert result.metrics["mean_return_100"] > 0.9  # Chance is 0.5.
    assert result.agent.policy.weight.is_cpu == disable_cuda


def test_acting_goes_on_during_an_update(make_learner):
    is_updating, acted_meanwhile = threading.Event(), threading.Event()

    class Waiting(Uniform):
        def act(self, step, state):
            if is_updating.is_set():
                acted_meanwhile.set()
            return super().act(step, state)

        def loss(self, rollout):
            is_updating.set()
            assert acted_meanwhile.wait(60)
            return super().loss(rollout)

    # Acting could fill this queue only by running for hours.
    with make_learner(
        lambda: envs.Counter(delay=0.01), Waiting, max_learner_queue_size=10**5
    ) as learner:
        learner.update(take(learner, 1)[0])


def test_one_env_on_one_core_fills_a_batch_of_eight(make_learner):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        for num_actors, num_servers in ((1, None), (5, 2), (1, 3)):
            settings = {"num_actors": num_actors, "num_servers": num_servers, "batch_size": 8}
            with make_learner(envs.Counter, **settings) as learner:
                rollouts = take(learner, 5)
                assert all(math.isfinite(learner.update(r)["total_loss"]) for r in rollouts)
            assert_exact(rollouts)
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.plain
def test_the_users_loop_may_break_replay_and_log(make_learner):
    with make_learner(envs.Counter) as learner:
        (old,) = take(learner, 1)
        for fresh in learner.rollouts():
            learner.update(torchbeast.Rollout.cat([old, fresh]))
            learner.update(fresh.columns([0]))
            learner.log({"a, b": 1}, replayed=torch.tensor(2))
            learner.log(replayed=4)
            break
        with pytest.raises(torchbeast.UsageError, match="own column step"):
            learner.log(step=1)
    row = read_log(learner.run_dir)[-1]
    assert (row["updates"], row["a, b"], row["replayed"]) == ("2", "1.0", "3.0")
    assert int(row["step"]) == old.valid.sum() + fresh.valid.sum()
    assert (learner.run_dir / "model.tar").exists()
    with pytest.raises(torchbeast.UsageError, match="closed"):
        take(learner, 1)


def test_acting_uses_a_frozen_copy_that_gets_the_users_changes(make_learner):
    class Introspective(Uniform):
        def forward(self, step, state):
            output, state = super().forward(step, state)
            is_learning = torch.full_like(step.first, self.training or torch.is_grad_enabled())
            return output._replace(extras=is_learning), state

    with make_learner(envs.Counter, Introspective) as learner:
        learner.agent.logits.data[:2] = -math.inf
        rollout = torchbeast.Rollout.cat(take(learner, 5))
    assert learner.agent.training
    assert not rollout.extras.any()
    assert (rollout.action == 2).all()


@pytest.mark.plain
def test_a_gradient_that_is_not_finite_changes_nothing(make_learner):
    with make_learner(envs.Counter) as learner:
        (rollout,) = take(learner, 1)
        before = {name: value.clone() for name, value in learner.agent.state_dict().items()}
        learner.update(rollout._replace(log_prob=rollout.log_prob * math.nan))
    torch.testing.assert_close(learner.agent.state_dict(), before, rtol=0, atol=0)
    assert (learner.metrics["updates"], learner.metrics["skipped_updates"]) == (0, 1)
    assert "its update was skipped" in (learner.run_dir / "out.log").read_text()


@pytest.mark.plain
def test_the_learning_rate_falls_linearly_with_the_steps(make_learner):
    with make_learner(lambda: envs.Counter(length=999), total_steps=60, learning_rate=1) as learner:
        rates = [learner.update(rollout)["learning_rate"] for rollout in learner.rollouts()]
    assert rates == [1, 0.75, 0.5, 0.25]


@pytest.mark.plain
def test_ctrl_c_ends_the_loop_saves_and_then_reaches_the_caller(make_learner):
    handler = signal.getsignal(signal.SIGINT)
    learner = make_learner(envs.Counter)
    for rollout in learner.rollouts():
        signal.raise_signal(signal.SIGINT)
        learner.update(rollout)
    with pytest.raises(KeyboardInterrupt):
        learner.close()
    assert torch.load(learner.run_dir / "model.tar")["counters"]["updates"] == 1
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_learners_closed_in_any_order_give_ctrl_c_back(make_learner, order):
    handler = signal.getsignal(signal.SIGINT)
    learners = [make_learner(envs.Counter) for _ in order]
    for index in order:
        assert signal.getsignal(signal.SIGINT) is not handler
        learners[index].close()
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_held_ctrl_c_outlasts_an_earlier_learner(make_learner):
    earlier, later = make_learner(envs.Counter), make_learner(envs.Counter)
    signal.raise_signal(signal.SIGINT)
    earlier.close()
    with pytest.raises(KeyboardInterrupt):
        later.close()


def test_a_seed_fixes_the_first_weights_and_the_envs_streams(make_learner):
    def start(seed, **settings):
        with make_learner(envs.Seeded, seed=seed, batch_size=4, **settings) as learner:
            rewards = take(learner, 1)[0].steps.reward[1]
        return learner.agent.policy.weight.tolist(), set(rewards.tolist())

    (weights, streams), (other_weights, other_streams) = start(0, xpid="a"), start(1)
    assert start(0) == (weights, streams)
    assert weights != other_weights
    resumed_streams = start(0, xpid="a")[1]
    assert len(streams | other_streams | resumed_streams) == 12


class BatchSecond(Uniform):
    def initial_state(self, batch_size):
        return torch.zeros(2, batch_size)


class NoTimeDimension(Uniform):
    def act(self, step, state):
        (action, log_prob, extras), state = super().act(step, state)
        return (action[0], log_prob, extras), state


class OutOfRange(Uniform):
    def act(self, step, state):
        (action, log_prob, extras), state = super().act(step, state)
        return (action * 0 - 1, log_prob, extras), state


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (BatchSecond, r"initial_state must be a tensor \[7, ...\], but one is \[2, 7\]"),
        (NoTimeDimension, r"is \[4\], not \[1, 4\]"),
        (OutOfRange, "chose action -1"),
        (lambda *_: torch.nn.Linear(1, 1), "subclass of torchbeast.Agent"),
        (torch.nn.Linear(1, 1), "not a Linear object"),
    ],
)
def test_a_misshapen_agent_is_told_what_is_wrong(small, agent, words):
    with pytest.raises((torchbeast.UsageError, torchbeast.EnvError), match=words):
        torchbeast.train(envs.Counter, agent, **small)


def test_a_run_that_cannot_learn_ends(make_learner):
    with make_learner(envs.Counter) as learner:
        (rollout,) = take(learner, 1)
        poisoned = rollout._replace(log_prob=rollout.log_prob * math.nan)
        with pytest.raises(torchbeast.UsageError, match="100 updates in a row"):
            list(map(learner.update, [poisoned] * 100))
    learner = make_learner(envs.Counter)
    learner.agent.policy.bias.data.fill_(math.nan)
    with pytest.raises(torchbeast.UsageError, match="policy is NaN"), learner:
        take(learner, 100)


def test_rollouts_too_large_for_the_host_are_refused(make_learner):
    with pytest.raises(torchbeast.UsageError, match=r"GB.*Lower --unroll_length"):
        make_learner(envs.Counter, unroll_length=10**13)


def test_an_update_passes_over_every_column_once_an_epoch(make_learner):
    seen = []

    class Noting(Uniform):
        def loss(self, rollout):
            seen.append(rollout.env_id.tolist())
            return super().loss(rollout)

    with make_learner(
        envs.Counter, Noting, num_actors=7, batch_size=7, epochs=4, minibatches=3
    ) as learner:
        (rollout,) = take(learner, 1)
        learner.update(rollout)
        learner.update(rollout.columns([0, 1]))
    assert list(map(len, seen[12:])) == [1] * 8
    epochs = [[env for part in seen[at : at + 3] for env in part] for at in range(0, 12, 3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(7))] * 4
    assert epochs[0] != epochs[1]
    assert learner.metrics["updates"] == len(seen) == 20


def test_layers_that_act_and_learn_differently_are_named_and_acting_changes_none(make_learner):
    class Noisy(Uniform):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.norm, self.drop = torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5)
            self.harmless = torch.nn.Dropout(0)

        def forward(self, step, state):
            self.drop(self.norm(step.observation.flatten(0, 1)))
            output, state = super().forward(step, state)
            return output._replace(extras=self.norm.running_mean.expand_as(step.observation)), state

    with make_learner(envs.Counter, Noisy, learning_rate=0) as learner:
        rollout = torchbeast.Rollout.cat(take(learner, 10))
    assert rollout.action.unique().tolist() == [0, 1, 2]
    assert not rollout.extras.any()
    assert not learner.agent.norm.running_mean.any()
    assert "norm (BatchNorm1d), drop (Dropout). Use" in (learner.run_dir / "out.log").read_text()


def test_extras_that_would_not_fit_in_memory_are_refused(make_learner):
    class Verbose(Uniform):
        def forward(self, step, state):
            output, state = super().forward(step, state)
            return output._replace(extras=torch.zeros(()).expand(*step.first.shape, 2**40)), state

    with pytest.raises(torchbeast.UsageError, match="Rollouts would take"):
        make_learner(envs.Counter, Verbose)
