"""Training on a GPU, and its CUDA graphs, against plain torch."""

import collections
import copy
import itertools
import math
import threading
import warnings

import optree
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Tallying, Tiny, Uniform
from support.checks import assert_exact, read_log, take
from support.commands import run
from support.ranks import needs_gpus
from support.sampled import NEST, WITH_IMAGES, Echo
from support.syncing import fixed_rollout
from support.tensor_envs import Counters
from torch import nn

import torchbeast

pytestmark = [pytest.mark.plain, needs_gpus(1)]

OPTIMIZERS = {
    "adam": {"optimizer": "adam"},
    "rmsprop": {"optimizer": "rmsprop"},
    "momentum": {"optimizer": "rmsprop", "momentum": 0.9},
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
with_and_without_graphs = pytest.mark.parametrize("graphs", ["on", "off"])


@pytest.fixture
def small(small):
    return small | {"disable_cuda": False}


def plain_optimizer(agent):
    config = agent.config
    if config.optimizer == "adam":
        return torch.optim.Adam(agent.parameters(), eps=config.epsilon)
    options = {"alpha": config.alpha, "eps": config.epsilon, "momentum": config.momentum}
    return torch.optim.RMSprop(agent.parameters(), **options)


@pytest.fixture
def replays(monkeypatch):
    """Counts them. A tensor env's acting counts as learning, whose thread it shares."""
    counts, replay = collections.Counter(), torch.cuda.CUDAGraph.replay

    def counted(graph):
        counts["acting" if "acting" in threading.current_thread().name else "learning"] += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return counts


class StaticTiny(Tiny):
    static = True
    temperature = 1.0

    def forward(self, step, state):
        out = self.heads(self.hidden(step.observation).tanh())
        policy = torch.distributions.Categorical(logits=out[..., 1:] / self.temperature)
        return torchbeast.Output(policy, out[..., 0]), state


def step_plainly(plain, stepper, rollout, metrics, max_norm):
    stepper.param_groups[0]["lr"] = metrics["learning_rate"]
    stepper.zero_grad()
    (loss := plain.loss(rollout)[0]).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_norm)
    stepper.step()
    assert metrics["total_loss"] == pytest.approx(loss.item(), rel=0.01, abs=0.01)
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=0.01)


@each_optimizer
@with_and_without_graphs
def test_updates_are_those_of_plain_torch(make_learner, optimizer, graphs, replays):
    settings = optimizer | {"epsilon": 0.01, "grad_norm_clipping": 5, "total_steps": 300}
    with make_learner(envs.Counter, use_lstm=True, cuda_graphs=graphs, **settings) as learner:
        plain = copy.deepcopy(learner.agent).cuda()
        stepper, rates = plain_optimizer(plain), set()
        for turn, whole in enumerate(itertools.islice(learner.rollouts(), 16)):
            rollout = whole.columns(slice(turn % 2, None))
            metrics = learner.update(rollout)
            rates.add(metrics["learning_rate"])
            step_plainly(plain, stepper, rollout, metrics, 5)
    assert (len(rates), replays["learning"]) == (16, 10 if graphs == "on" else 0)
    torch.testing.assert_close(learner.agent.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("network", ["nature", "resnet", "normed_cnn"])
@with_and_without_graphs
def test_convolutions_learn_as_plain_torch_does_on_the_cpu(make_learner, network, graphs, replays):
    settings = {"network": network, "cuda_graphs": graphs, "epsilon": 0.01, "learning_rate": 1e-4}
    # With TensorFloat-32, torch's default, a convolution keeps only three digits.
    exactly = torch.backends.cudnn.flags(True, allow_tf32=False)
    with exactly, make_learner(envs.Frames, **settings) as learner:
        plain = copy.deepcopy(learner.agent).cpu()
        stepper, first = plain_optimizer(plain), weights_in_a_row(plain)
        for rollout in itertools.islice(learner.rollouts(), 8):
            step_plainly(plain, stepper, rollout.to("cpu"), learner.update(rollout), 40)
    assert replays["learning"] == (5 if graphs == "on" else 0)
    ours, expected = weights_in_a_row(learner.agent), weights_in_a_row(plain)
    assert (ours - expected).norm() < 0.02 * (expected - first).norm()


def weights_in_a_row(agent):
    return torch.cat([it.detach().cpu().flatten() for it in agent.parameters()])


@each_optimizer
@with_and_without_graphs
def test_an_update_reads_from_the_gpu_once(make_learner, optimizer, graphs):
    settings = optimizer | {"epochs": 2, "minibatches": 2, "loss": "appo", "cuda_graphs": graphs}
    with make_learner(envs.Frames, **settings) as learner:
        rollout = next(learner.rollouts())
        for _ in range(2):
            learner.update(rollout)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                learner.update(rollout)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    syncs = [w.filename for w in caught if "called a synchronizing" in str(w.message)]
    assert [name.rpartition("/")[2] for name in syncs] == ["step.py"]


@each_optimizer
@with_and_without_graphs
def test_a_bad_gradient_changes_nothing(make_learner, optimizer, graphs):
    with make_learner(envs.Counter, cuda_graphs=graphs, **optimizer) as learner:
        rollout = next(learner.rollouts())
        for _ in range(5):
            learner.update(rollout)
        state = (
            learner.agent.state_dict(),
            learner._run.policies.current.updater.state_dict()["optimizer_state_dict"],
        )
        before = copy.deepcopy(state)
        for poison in (math.nan, 1e30):
            steps = rollout.steps._replace(reward=rollout.steps.reward + poison)
            assert not math.isfinite(learner.update(rollout._replace(steps=steps))["grad_norm"])
        torch.testing.assert_close(
            (state[0], state[1]["state"]), (before[0], before[1]["state"]), rtol=0, atol=0
        )
        learner.update(rollout)
    assert not state[0]["policy.weight"].equal(before[0]["policy.weight"])
    assert (learner.metrics["updates"], learner.metrics["skipped_updates"]) == (6, 2)


@with_and_without_graphs
def test_batches_of_any_size_get_the_published_weights(make_learner, graphs):
    settings = {"num_actors": 41, "num_servers": 3, "batch_size": 8, "learning_rate": 0.01}
    with make_learner(envs.Counter, cuda_graphs=graphs, **settings) as learner:
        versions, rollouts = [], []
        for rollout in itertools.islice(learner.rollouts(), 40):
            versions.append(copy.deepcopy(learner.agent))
            learner.update(rollout)
            rollouts.append(rollout)
    assert_exact([rollout.to("cpu") for rollout in rollouts])
    joined = torchbeast.Rollout.cat(rollouts)
    logits = torch.stack([agent(joined.steps, ())[0].policy.logits[:-1] for agent in versions])
    chosen = logits.take_along_dim(joined.action[None, ..., None], -1)[..., 0]
    expected = chosen.take_along_dim(joined.policy_version[None], 0)[0]
    torch.testing.assert_close(joined.log_prob, expected, rtol=0, atol=1e-4)
    assert len(joined.policy_version.unique()) > 3


def test_each_replay_samples_anew_and_carries_state(make_learner):
    with make_learner(envs.Counter, Tallying, cuda_graphs="on", num_actors=20) as learner:
        joined = torchbeast.Rollout.cat(take(learner, 100))
    left = joined.extras["left"][..., 0].float()
    assert left.equal(100 - joined.steps.observation[..., 2])
    repeats = (joined.action[1:] == joined.action[:-1]).float().mean()
    assert repeats == pytest.approx(1 / 3, abs=0.1)


def test_a_replaced_buffer_is_refused(small):
    with pytest.raises(torchbeast.UsageError, match="Change it in place"):
        torchbeast.train(envs.Counter, Tallying, total_steps=300, **small | {"cuda_graphs": "on"})


@pytest.mark.parametrize(
    "settings",
    [
        {"use_lstm": True, "precision": "bfloat16"},
        {"preset": "continuous", "minibatches": 2, "eval_interval": 100, "eval_episodes": 2},
    ],
    ids=["bfloat16", "normalised"],
)
def test_every_kind_of_space_is_captured(small, settings, replays):
    env = envs.in_mode("single", Echo, space=NEST, observation_space=WITH_IMAGES)
    result = torchbeast.train(env, total_steps=300, **small | settings)
    assert result.metrics["updates"] >= 20
    assert set(replays) == {"acting", "learning"}
    assert result.metrics["skipped_updates"] == 0


def test_auto_does_not_capture_an_agent_that_is_not_static(small, replays):
    assert torchbeast.train(envs.Counter, Tiny, total_steps=600, **small).metrics["updates"] > 10
    assert not replays


@pytest.mark.parametrize("agent", [None, StaticTiny])
def test_auto_captures_a_static_agent_in_a_users_loop(make_learner, agent, replays):
    with make_learner(envs.Counter, agent) as learner:
        for rollout in itertools.islice(learner.rollouts(), 10):
            learner.agent.zero_grad()
            norm = learner.update(rollout)["grad_norm"]
            gradients = [it.grad for it in learner.agent.parameters()]
            assert nn.utils.get_total_norm(gradients).item() == pytest.approx(min(norm, 40), 1e-3)
    assert replays["learning"] == 7
    assert replays["acting"] > 10


def test_a_loop_that_holds_a_gradient_gets_graphs_once_it_lets_go(make_learner, replays):
    with make_learner(envs.Counter) as learner:
        for turn, rollout in enumerate(itertools.islice(learner.rollouts(), 12)):
            held = learner.agent(rollout.steps, ()) if 3 <= turn < 8 else None
            learner.update(rollout)
            del held
    assert replays["learning"] == 4


CHANGES = {
    "number": lambda agent: setattr(agent, "temperature", 3.0),
    "frozen": lambda agent: agent.hidden.requires_grad_(False),
    "moved": lambda agent: setattr(agent.heads.bias, "data", agent.heads.bias.data + 1),
    "hook": lambda agent: agent.hidden.register_forward_hook(lambda _, x, y: -y),
    "gradient hook": lambda agent: agent.heads.weight.register_hook(lambda gradient: -gradient),
}


@pytest.mark.parametrize("change", CHANGES)
def test_graphs_follow_what_a_loop_does_to_the_agent(make_learner, change, replays):
    with make_learner(envs.Counter, StaticTiny, epsilon=0.01) as learner:
        plain = copy.deepcopy(learner.agent)
        stepper = plain_optimizer(plain)
        for turn, rollout in enumerate(itertools.islice(learner.rollouts(), 14)):
            for agent in (learner.agent, plain) * (turn == 6):
                CHANGES[change](agent)
            step_plainly(plain, stepper, rollout, learner.update(rollout), 40)
        late = take(learner, 10)[-1]
    assert replays["learning"] == (3 if "hook" in change else 7)
    torch.testing.assert_close(learner.agent.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)
    assert_acted_by(plain, late)


def assert_acted_by(agent, rollout):
    rollout = rollout.to("cuda")
    policy = agent(rollout.steps, rollout.state)[0].policy
    log_prob = policy.log_prob(torch.cat([rollout.action, rollout.action[-1:]]))[:-1]
    torch.testing.assert_close(rollout.log_prob, log_prob, rtol=0, atol=1e-4)


@pytest.mark.parametrize("change", ["number", "hook"])
def test_a_tensor_env_is_answered_by_a_graph_that_follows_the_agent(small, change, replays):
    settings = small | {"vector_env": "tensor", "num_servers": None, "batch_size": 4}
    with torchbeast.Learner(Counters, StaticTiny, torchbeast.Config(**settings)) as learner:
        before = take(learner, 4)
        assert_acted_by(learner.agent, before[-1])
        assert replays.pop("learning") == 4 * 5 - 3
        CHANGES[change](learner.agent)
        after = take(learner, 4)
    assert_acted_by(learner.agent, after[-1])
    assert replays["learning"] == (0 if change == "hook" else 3 * 5 - 3)
    assert_exact(before + after, length=0)


class Gaussian(torchbeast.Agent):
    static = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mean = nn.Parameter(torch.full((2,), 3.0))

    def forward(self, step, state):
        mean = self.mean.expand(*step.first.shape, 2)
        normal = torch.distributions.Normal(mean, torch.full_like(mean, 0.5))
        return torchbeast.Output(torch.distributions.Independent(normal, 1), mean[..., 0]), state


def test_torchs_normal_is_captured(make_learner, replays):
    env = envs.in_mode("single", Echo, space=spaces.Box(-9, 9, (2,)))
    with make_learner(env, Gaussian) as learner:
        action = torchbeast.Rollout.cat(take(learner, 100)).action
    assert replays["acting"] > 100
    assert (action.mean().item(), action.std().item()) == pytest.approx((3, 0.5), abs=0.05)


@pytest.mark.parametrize("core", ["lstm", "gru", "transformer"])
def test_each_core_is_captured_and_acts_as_it_learns(make_learner, core, replays):
    with make_learner(envs.Counter, core=core, learning_rate=0) as learner:
        for rollout in itertools.islice(learner.rollouts(), 10):
            learner.update(rollout)
    assert replays["learning"] == 7
    assert replays["acting"] > 10
    assert_acted_by(learner.agent, rollout)


@pytest.mark.parametrize(("agent", "env"), [("sac", "Pendulum-v1"), ("r2d2", "CartPole-v1")])
def test_an_off_policy_agent_trains_and_resumes(tmp_path, agent, env):
    settings = {"agent": agent, "num_servers": 0, "savedir": tmp_path, "xpid": "run", "seed": 0}
    first, second = (torchbeast.train(env, total_steps=it, **settings) for it in (2000, 2500))
    assert next(second.agent.parameters()).is_cuda
    assert 0 < first.metrics["updates"] < second.metrics["updates"]
    assert second.metrics["skipped_updates"] == 0


class Reading(Uniform):
    static = True

    def __init__(self, *arguments, where):
        super().__init__(*arguments)
        self.where = where

    def forward(self, step, state):
        if self.training == (self.where == "loss"):
            step.reward.sum().item()
        return super().forward(step, state)


@pytest.mark.parametrize("where", ["act", "loss"])
def test_an_agent_that_cannot_be_captured_is_told_why(where):
    flags = ["--agent", "fast.test_gpu:Reading", "--agent_kwargs", f'{{"where": "{where}"}}']
    flags += ["--env", "support.envs:Counter", "--num_servers", 0, "--cuda_graphs", "on"]
    result = run("polybeast", *flags, "--total_steps", 20_000)
    assert result.returncode == 2, result.stderr
    assert f"The agent's {where} cannot be captured as a CUDA graph" in result.stderr


def test_auto_does_without_the_graphs_that_cannot_be_captured(small, replays):
    settings = small | {"total_steps": 300}
    torchbeast.train(envs.Counter, Reading, agent_kwargs={"where": "act"}, **settings)
    assert set(replays) == {"learning"}
    replays.clear()
    with pytest.warns(UserWarning, match=r"waits for the GPU at .*test_gpu\.py"):
        torchbeast.train(envs.Counter, Reading, agent_kwargs={"where": "loss"}, **settings)
    assert set(replays) == {"acting"}


@each_optimizer
def test_a_run_moves_between_the_gpu_and_the_cpu(small, optimizer):
    for turn, disable_cuda in enumerate([False, True, False], 1):
        settings = small | optimizer | {"disable_cuda": disable_cuda, "xpid": "run"}
        result = torchbeast.train(envs.Counter, total_steps=200 * turn, **settings)
    saved = torch.load(result.run_dir / "model.tar", "cpu")["optimizer_state_dict"]
    assert saved["state"][0]["step"] == int(read_log(result.run_dir)[-1]["updates"])
    assert not any(torch.is_tensor(leaf) for leaf in optree.tree_leaves(saved["param_groups"]))


def test_the_recipe_learns_alike_with_and_without_graphs(small):
    def weights(graphs):
        settings = small | {"preset": "recipe", "cuda_graphs": graphs, "epsilon": 0.01}
        with torchbeast.Learner(envs.Counter, config=torchbeast.Config(**settings)) as learner:
            for index in range(4):
                learner.update(fixed_rollout(index, learner.agent, None).to("cuda"))
        return learner.agent.state_dict()

    torch.testing.assert_close(weights("on"), weights("off"), rtol=0, atol=1e-4)


def test_a_deterministic_run_repeats(small):
    settings = small | {"deterministic": True, "minibatches": 2, "use_lstm": True}
    runs = [torchbeast.train(envs.Frames, total_steps=300, **settings) for _ in range(2)]
    torch.testing.assert_close(*(result.agent.state_dict() for result in runs), rtol=0, atol=0)
