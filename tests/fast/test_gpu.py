"""Training on a GPU, and its CUDA graphs, against plain torch."""

import copy
import itertools
import math
import warnings

import optree
import pytest
import torch
from support import envs
from support.agents import Tallying, Uniform
from support.checks import assert_exact, read_log, take
from support.commands import run
from support.ranks import needs_gpus
from support.sampled import NEST, WITH_IMAGES, Echo
from support.syncing import fixed_rollout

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


def count_calls(module):
    """Of Python. A replay makes none."""
    calls = []
    module.register_forward_hook(lambda *_: calls.append(None))
    return calls


@each_optimizer
@with_and_without_graphs
def test_updates_are_those_of_plain_torch(make_learner, optimizer, graphs):
    settings = optimizer | {"epsilon": 0.01, "grad_norm_clipping": 5, "total_steps": 300}
    with make_learner(envs.Counter, use_lstm=True, cuda_graphs=graphs, **settings) as learner:
        plain = copy.deepcopy(learner.agent).cuda()
        stepper, calls, rates = plain_optimizer(plain), count_calls(learner.agent), set()
        for turn, whole in enumerate(itertools.islice(learner.rollouts(), 16)):
            rollout = whole.columns(slice(turn % 2, None))
            metrics = learner.update(rollout)
            stepper.param_groups[0]["lr"] = metrics["learning_rate"]
            rates.add(metrics["learning_rate"])
            stepper.zero_grad()
            (loss := plain.loss(rollout)[0]).backward()
            norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 5)
            stepper.step()
            assert metrics["total_loss"] == pytest.approx(loss.item(), rel=0.01, abs=0.01)
            assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=0.01)
    assert (len(rates), len(calls)) == (16, 8 if graphs == "on" else 16)
    torch.testing.assert_close(learner.agent.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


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
def test_every_kind_of_space_is_captured(small, settings):
    env = envs.in_mode("single", Echo, space=NEST, observation_space=WITH_IMAGES)
    result = torchbeast.train(env, total_steps=300, **small | settings)
    assert result.metrics["updates"] >= 20
    assert result.metrics["skipped_updates"] == 0


def test_auto_captures_neither_a_users_agent_nor_the_update_of_their_loop(small, make_learner):
    calls = {"act": 0, "loss": 0}

    class Counting(Uniform):
        def forward(self, step, state):
            calls["loss" if self.training else "act"] += 1
            return super().forward(step, state)

    result = torchbeast.train(envs.Counter, Counting, total_steps=600, **small)
    assert calls["loss"] == result.metrics["updates"]
    assert calls["act"] >= 600 / small["num_actors"]
    with make_learner(envs.Counter) as learner:
        losses, rollout = count_calls(learner.agent), next(learner.rollouts())
        for _ in range(10):
            learner.update(rollout)
    assert len(losses) == 10


def test_auto_captures_the_stock_loop(small):
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: calls.append(None) if isinstance(module, torchbeast.Agent) else None
    ):
        result = torchbeast.train(envs.Counter, total_steps=1000, **small)
    assert len(calls) < 10 < result.metrics["updates"]


class Reading(Uniform):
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
