"""What a user sets on an agent, its optimiser or its learner takes effect, or raises."""

import itertools
import math
import random

import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Tiny, Uniform
from support.checks import read_log, take
from support.trained import Mixed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import distributions, nn

import torchbeast
from torchbeast.__main__ import main
from torchbeast.learning.optimizers import TfRMSprop


class Watched(Tiny):
    """Notes the rate of each step."""

    def make_optimizer(self):
        self.optimizer, self.rates = super().make_optimizer(), []
        self.optimizer.register_step_post_hook(self.note_rate)
        return self.optimizer

    def note_rate(self, optimizer, *_):
        self.rates.append(optimizer.param_groups[0]["lr"])


def updates(learner, count):
    return [learner.update(rollout) for rollout in itertools.islice(learner.rollouts(), count)]


@pytest.mark.parametrize("how", ["scheduler", "assignment", "hook", "set"])
def test_a_users_learning_rate_holds_and_is_logged(make_learner, how):
    settings = {"learning_rate": 1e-3, "minibatches": 3, "epochs": 2, "total_steps": 200}
    with make_learner(envs.Counter, Watched, **settings) as learner:
        optimizer = learner.agent.optimizer
        if how == "scheduler":
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.1)
        elif how == "assignment":
            optimizer.param_groups[0]["lr"] = 1e-4
        elif how == "hook":
            optimizer.register_step_pre_hook(lambda it, *_: it.param_groups[0].update(lr=1e-4))
        else:
            learner.set(learning_rate=1e-4)
        logged = [metrics["learning_rate"] for metrics in updates(learner, 4)]
    assert learner.agent.rates == pytest.approx([1e-4] * 24)
    assert [*logged, learner.metrics["learning_rate"]] == pytest.approx([1e-4] * 5)


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("linear", lambda x: 1 - x),
        ("cosine", lambda x: math.cos(math.pi * x / 2) ** 2),
        ("constant", lambda _: 1),
    ],
)
def test_the_schedule_follows_the_exact_step(make_learner, schedule, decay):
    settings = {"learning_rate": 0.01, "total_steps": 150, "warmup_steps": 60}
    with make_learner(envs.Counter, Tiny, lr_schedule=schedule, **settings) as learner:
        before = 0
        for rollout in learner.rollouts():
            assert learner.step == before + rollout.valid.sum()
            expected = 0.01 * decay(before / 150) * min(1, (before + 15) / 60)
            assert learner.update(rollout)["learning_rate"] == pytest.approx(expected)
            before = learner.step
    assert before == learner.metrics["step"] >= 150


@pytest.mark.parametrize("preset", ["default", "recipe"])
def test_what_a_loop_sets_reaches_the_loss_the_log_and_a_resume(make_learner, preset):
    with make_learner(envs.Counter, preset=preset, xpid="run", entropy_cost=0.5) as learner:
        assert updates(learner, 1)[0]["entropy_loss"] < 0
        learner.set(entropy_cost=0, epochs=2, minibatches=1)
        assert updates(learner, 1)[0]["entropy_loss"] == 0
        saved = torch.load(learner.save())
        assert (
            saved["counters"]["steps"] == learner.step == int(read_log(learner.run_dir)[-1]["step"])
        )
    assert learner.metrics["settings/epochs"] == 2
    with make_learner(None, xpid="run", epochs=5) as learner:
        assert (learner.config.entropy_cost, learner.agent.config.epochs) == (0, 5)


def test_what_cannot_take_effect_raises(make_learner, monkeypatch):
    with make_learner(envs.Counter, preset="default") as learner:
        for name, value in {"config": learner.config, "agent": None, "entropy_cost": 0}.items():
            with pytest.raises(torchbeast.UsageError, match=r"learner\.set"):
                setattr(learner, name, value)
        for settings, words in [
            ({"batch_size": 9}, "cannot change in a run"),
            ({"entropy_cots": 1}, "Did you mean entropy_cost"),
            ({"epochs": 0}, "--epochs cannot be 0"),
            ({"barrier_cost": 1}, "no effect without --loss ppo"),
        ]:
            with pytest.raises(torchbeast.UsageError, match=words):
                learner.set(**settings)
        learner.agent.config = learner.agent.config.model_copy(update={"epochs": 4})
        updates(learner, 1)
        assert learner.config.epochs == 4
        learner.agent.extra = nn.Linear(2, 2)
        with pytest.raises(torchbeast.UsageError, match="added, removed or replaced"):
            take(learner, 1)
    monkeypatch.setitem(vars(torchbeast), "impala_loss", print)
    with pytest.raises(torchbeast.UsageError, match=r"Override Agent\.loss"):
        make_learner(envs.Counter)


def only_action_1(_layer, _inputs, policy):
    return torchbeast.Categorical(policy.logits + torch.tensor([0, 99.0, 0]))


@pytest.mark.parametrize("preset", ["default", "recipe"])
def test_a_hook_reaches_acting(make_learner, preset):
    with make_learner(envs.Counter, preset=preset) as learner:
        learner.agent.policy.register_forward_hook(only_action_1)
        assert take(learner, 1)[0].action.unique().tolist() == [1]


def test_a_hook_that_comes_late_reaches_acting(make_learner):
    with make_learner(envs.Counter) as learner:
        take(learner, 1)
        hook = learner.agent.policy.register_forward_hook(only_action_1)
        assert take(learner, 9)[-1].action.unique().tolist() == [1]
        hook.remove()
        assert len(torchbeast.Rollout.cat(take(learner, 12)[8:]).action.unique()) == 3
    with make_learner(envs.Counter, preset="default") as learner:
        take(learner, 1)
        learner.agent.policy.register_forward_hook(only_action_1)
        assert take(learner, 9)[-1].action.unique().tolist() == [1]


@pytest.mark.plain
def test_methods_that_are_assigned_to_our_classes_are_used(make_learner, monkeypatch):
    stock = torchbeast.Agent.loss
    monkeypatch.setattr(torchbeast.Agent, "loss", lambda *it: (stock(*it)[0], {"mine": 3}))
    monkeypatch.setattr(torchbeast.Categorical, "sample", lambda it: it.mode * 0 + 2)
    with make_learner(envs.Counter) as learner:
        (rollout,) = take(learner, 1)
        assert (learner.update(rollout)["mine"], rollout.action.unique().tolist()) == (3, [2])


class Stateful(Uniform):
    noise = (0.0,)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.counts, self.scale = [0], abs

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts = state

    def forward(self, step, state):
        output, state = super().forward(step, state)
        seen = torch.tensor([self.counts[0], self.scale(self.noise[0])]).expand(
            *step.first.shape, 2
        )
        return output._replace(extras=seen), state


def test_acting_has_the_whole_state_dict_and_assigned_numbers(make_learner):
    with make_learner(envs.Counter, Stateful, xpid="run") as learner:
        take(learner, 1)
        learner.agent.counts[0], learner.agent.noise = 7, [0.5]
        assert take(learner, 9)[-1].extras[-1, 0].tolist() == [7, 0.5]
        learner.agent.scale = math.ceil
        assert take(learner, 9)[-1].extras[-1, 0].tolist() == [7, 1]
    with make_learner(envs.Counter, Stateful, xpid="run") as learner:
        assert take(learner, 1)[0].extras[0, 0].tolist() == [7, 0]


class Exploring(Tiny):
    def __init__(self, *arguments, how):
        super().__init__(*arguments)
        self.how = how

    def act(self, step, state):
        logits = self.heads(self.hidden(step.observation).tanh())[..., 1:]
        action = logits.argmax(-1)
        if self.how == "layers":
            action = torchbeast.Categorical(logits * 0).sample()
        elif self.how == "python" and random.random() < 0.1:
            action = (action + 1) % 3
        elif self.how == "heeding" and not self.greedy:
            action = torch.randint_like(action, 3)
        return (action, torch.zeros_like(step.reward), ()), state


@pytest.mark.parametrize("how", ["layers", "python", "heeding"])
def test_greedy_actions_are_equal_for_equal_inputs_or_refused(small, capsys, how):
    settings = small | {"total_steps": 20, "agent_kwargs": {"how": how}}
    run = torchbeast.train(envs.Counter, Exploring, **settings).run_dir
    if how == "heeding":
        policy = torchbeast.load(run, greedy=True)
        assert len({int(policy([1, 2, 3, 4])) for _ in range(50)}) == 1
        return
    with pytest.raises(torchbeast.UsageError, match=r"agent\.greedy"):
        torchbeast.load(run, greedy=True)
    with pytest.raises(torchbeast.UsageError, match=r"agent\.greedy"):
        torchbeast.train(envs.Counter, Exploring, eval_interval=9, eval_greedy=True, **settings)
    for command in (["export"], ["eval", "--num_servers", "0"]):
        with pytest.raises(SystemExit, match="2"):
            main([*command, str(run), "--greedy"])
        assert "agent.greedy" in capsys.readouterr().err


@pytest.mark.parametrize("space", [spaces.Discrete(3), Mixed.action_space])
def test_the_divergence_of_two_policies_is_the_mean_log_ratio(space):
    torch.manual_seed(0)
    heads = [torchbeast.PolicyHead(4, space) for _ in range(2)]
    for parameter in (parameter for head in heads for parameter in head.parameters()):
        parameter.data += 0.15 * torch.randn_like(parameter)
    p, q = (head(torch.ones(1, 40_000, 4)) for head in heads)
    action = p.sample()
    sampled = (p.log_prob(action) - q.log_prob(action)).mean().item()
    assert distributions.kl_divergence(p, q)[0, 0].item() == pytest.approx(sampled, rel=0.08)


@pytest.mark.filterwarnings("error")
def test_a_vector_is_logged_as_its_mean_and_a_histogram(make_learner):
    with make_learner(envs.Counter, Tiny) as learner:
        loss = learner.agent.loss(take(learner, 1)[0])[0]
        learner.log(x=torch.arange(5.0, requires_grad=True), y=[1, 2], own=loss)
        learner.log(near=[0.3, 0.1 + 0.2])
        with pytest.raises(torchbeast.UsageError, match="takes numbers, but z is 'text'"):
            learner.log(z="text")
    assert [learner.metrics[name] for name in ("x", "y", "own")] == [2, 1.5, loss.item()]
    (event,) = (
        EventAccumulator(str(learner.run_dir / "tensorboard")).Reload().Histograms("x/histogram")
    )
    assert (sum(event.histogram_value.bucket), event.histogram_value.max) == (5, 4)


def test_plain_layers_that_give_logits_stay_in_float32(make_learner):
    with make_learner(envs.Counter, Tiny, precision="bfloat16") as learner:
        (rollout,), dtypes = take(learner, 1), []
        for layer in (learner.agent.hidden, learner.agent.heads):
            layer.register_forward_hook(lambda _layer, _inputs, out: dtypes.append(out.dtype))
        learner.agent(rollout.steps, rollout.state)
    assert dtypes == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("skips_on_device", [False, True])
def test_impalas_rmsprop_has_its_epsilon_under_the_root(skips_on_device):
    weight, expected, square = nn.Parameter(torch.zeros(1, dtype=torch.float64)), 0.0, 1.0
    optimizer = TfRMSprop([weight], 0.1, alpha=0.9, eps=0.01)
    if skips_on_device:
        optimizer.found_inf = torch.zeros(())
    for gradient in [1e-3, -2.0, 1e-3] * 20:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
        square = 0.9 * square + 0.1 * gradient**2
        expected -= 0.1 * gradient / math.sqrt(square + 0.01)
    assert weight.item() == pytest.approx(expected, rel=1e-5)


def test_a_normaliser_that_was_asked_for_is_not_skipped_by_a_loop(make_learner):
    with make_learner(envs.Counter, Tiny, normalize_returns=True) as learner:
        (rollout,) = take(learner, 1)
        output = learner.agent(rollout.steps, rollout.state)[0]
        with pytest.raises(torchbeast.UsageError, match=r"reward=self\.reward"):
            torchbeast.impala_loss(output, rollout, learner.config)
