"""An agent's own update: each of its optimisers is synced, clipped, counted and saved."""

import functools
import math
import os

import pytest
import torch
from support import envs
from support.agents import Uniform
from support.checks import take
from support.ranks import on_ranks
from support.syncing import columns_of, fixed_rollout, weights_of
from torch import nn

import torchbeast

UPDATES, LIMIT = 4, 3.0


class TwoParts(Uniform):
    """The second loss goes through the first's layer, and steps only at every other update."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.logits.requires_grad_(False)
        self.first, self.second, self.calls = nn.Linear(4, 3), nn.Linear(3, 1), 0

    def make_optimizer(self):
        first = torch.optim.Adam(self.first.parameters(), 0.01, eps=0.01)
        self.optimizers = [first, torch.optim.SGD(self.second.parameters(), 0.002, momentum=0.9)]
        return dict(zip(["first", "second"], self.optimizers, strict=True))

    def update(self, rollout, optimize):
        seen, self.calls = rollout.steps.observation[1:], self.calls + 1
        optimize(lambda: (self.first(seen) - 1).square().sum(), "first")
        if self.calls % 2 == 0:
            optimize(functools.partial(self.second_loss, seen, rollout.log_prob), "second")

    def second_loss(self, seen, target):
        error = self.second(self.first(seen))[..., 0] - target
        return error.square().sum(), {"error": error.abs().mean()}


def plainly(start, rollouts):
    """The oracle, which has no code of the learner's."""
    agent = TwoParts(envs.Counter.observation_space, envs.Counter.action_space, torchbeast.Config())
    agent.load_state_dict(start)
    optimizers = agent.make_optimizer()

    def optimize(loss_fn, name):
        agent.zero_grad()
        (loss[0] if isinstance(loss := loss_fn(), tuple) else loss).backward()
        if nn.utils.clip_grad_norm_(getattr(agent, name).parameters(), LIMIT).isfinite():
            optimizers[name].step()

    for rollout in rollouts:
        agent.update(rollout, optimize)
    return weights_of(agent)


def on_fixed_rollouts(settings, rank=0, size=1):
    fixed = {"grad_norm_clipping": LIMIT, "lr_schedule": "constant"}
    with torchbeast.Learner(envs.Counter, TwoParts, torchbeast.Config(**settings | fixed)) as run:
        start = weights_of(run.agent)
        # The second update's second loss is NaN, on the last learner alone.
        rollouts = [fixed_rollout(at, run.agent, poisoned=1) for at in range(UPDATES)]
        for rollout in rollouts:
            run.update(columns_of(rollout, rank, size))
    return weights_of(run.agent), plainly(start, rollouts), run.metrics


def check(weights, expected, row):
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    counts = [
        row[f"{kind}/{name}"]
        for name in ("first", "second")
        for kind in ("updates", "skipped_updates")
    ]
    assert (counts, row["updates"], row["skipped_updates"]) == ([4, 0, 1, 1], 5, 1)


def test_one_learner_steps_as_plain_torch_does(small):
    check(*on_fixed_rollouts(small))


def with_two(rendezvous, settings):
    rank, settings = int(os.environ["RANK"]), settings | {"rendezvous": rendezvous}
    results = {"fixed": on_fixed_rollouts(settings | {"check_collectives": True}, rank, 2)}
    try:
        on_fixed_rollouts(settings | {"shard": True}, rank, 2)
    except torchbeast.UsageError as error:
        results["shard"] = str(error)
    sac = {"hidden_sizes": [8], "sample_size": 8, "samples_per_insert": 2, "min_steps": 25}
    settings |= {"env": "Pendulum-v1", "agent": "sac", "agent_kwargs": sac, "total_steps": 10**6}
    for name, more in {"summed": {}, "resumed": {}, "lost": {}, "local": {"sync_every": 2}}.items():
        if name == "lost" and rank == 1:
            (settings["savedir"] / "run0" / "replay-1.tar").unlink()
        config = torchbeast.Config(**settings | more, xpid=f"run{len(more)}")
        with torchbeast.Learner(config=config) as learner:
            held = learner.agent.replay.num_steps
            for count, rollout in enumerate(learner.rollouts()):
                learner.update(rollout)
                if count == 5 and rank == 1:  # The other learner does not know of this.
                    break
        results[name] = weights_of(learner.agent), held, learner.agent.replay.num_steps
    return results


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    sizes = {"num_actors": 4, "batch_size": 3, "unroll_length": 5}
    common = {"savedir": tmp_path_factory.mktemp("runs"), "num_servers": 0, "disable_cuda": True}
    return on_ranks(2, with_two, common | sizes | {"seed": 0})


@pytest.mark.slow
def test_two_learners_give_the_joined_batchs_step_for_each_optimizer(two):
    for rank in two:
        check(*rank["fixed"])
        assert "--shard cannot follow an agent with its own update" in rank["shard"]


@pytest.mark.slow
def test_two_learners_of_sac_stay_equal_when_one_leaves_and_each_resumes_its_replay(two):
    for name in ("summed", "resumed", "lost"):
        torch.testing.assert_close(two[0][name][0], two[1][name][0], rtol=0, atol=0)
        assert two[0][name][0]["critic_steps"] > 10
    one, other = (
        {k: it for k, it in rank["local"][0].items() if k != "critic_steps"} for rank in two
    )
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert [rank["summed"][1:] for rank in two] == [(0, 60), (0, 30)]
    assert [rank["resumed"][1] for rank in two] == [60, 30]
    assert [rank["lost"][1] > 0 for rank in two] == [True, False]


def test_each_optimizer_follows_the_schedule_and_set_keeps_their_ratio(make_learner):
    with make_learner(envs.Counter, TwoParts, total_steps=200) as learner:
        for rollout in learner.rollouts():
            metrics = learner.update(rollout)
            if learner.step > 100 and "error" in metrics:
                break
        assert metrics["learning_rate/first"] < 0.0065
        assert metrics["learning_rate/second"] == pytest.approx(metrics["learning_rate/first"] / 5)
        learner.set(learning_rate=0.5)
        rates = [it.param_groups[0]["lr"] for it in learner.agent.optimizers]
    assert rates == pytest.approx([0.5, 0.1])
    assert {"total_loss/first", "grad_norm/second", "error"} <= learner.metrics.keys()


def test_one_optimizer_that_never_steps_ends_the_run(make_learner):
    class Broken(TwoParts):
        def second_loss(self, seen, target):
            return super().second_loss(seen, target * math.nan)

    with make_learner(envs.Counter, Broken, disable_checkpoint=True) as learner:
        [rollout] = take(learner, 1)
        for _ in range(199):
            learner.update(rollout)
        with pytest.raises(Exception, match="gradient of second was NaN or infinite in 100"):
            learner.update(rollout)


def test_an_update_may_extend_the_stock_one(make_learner):
    class Phasic(torchbeast.ActorCritic):
        def update(self, rollout, optimize):
            super().update(rollout, optimize)
            optimize(lambda: self.baseline.weight.square().sum())

    with make_learner(envs.Counter, Phasic, epochs=2, minibatches=3) as learner:
        assert "pg_loss" in learner.update(next(learner.rollouts()))
    assert learner.metrics["updates"] == 7


@pytest.mark.parametrize("name", ["update", "greedy", "standardized"])
def test_a_layer_may_have_a_name_that_agent_uses(small, name):
    class Gated(torchbeast.ActorCritic):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            setattr(self, name, nn.Linear(4, 4))

        def forward(self, step, state):
            gated = getattr(self, name)(step.observation)
            return super().forward(step._replace(observation=gated), state)

    assert torchbeast.train(envs.Counter, Gated, total_steps=20, **small).metrics["pg_loss"]


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"update": torchbeast.Agent.update}, r"names its optimisers \(first, second\), so"),
        ({"update": lambda self: None}, r"must take \(rollout, optimize\)"),
        ({"update": lambda self, _, go: go(list, "frist")}, "Did you mean first.*of first, second"),
        ({"update": lambda self, _, go: go(list)}, "Give one of first, second"),
        ({"update": lambda self, _, go: go(torch.ones(()), "first")}, "takes a function"),
        ({"make_optimizer": lambda self: [1, 2]}, "an optimiser, or a dict of them by name"),
    ],
)
def test_misuse_is_named(small, methods, words):
    with pytest.raises(torchbeast.UsageError, match=words):
        torchbeast.train(envs.Counter, type("Wrong", (TwoParts,), methods), total_steps=20, **small)
