"""--fast auto and --fast off train alike, and the second needs nothing of the first."""

import tempfile

import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import envs
from support.checks import take
from support.commands import run
from support.networks import Stacked, StaticStacked, path_of
from support.sampled import Echo
from support.syncing import fixed_rollout
from torch.nn.utils import parameters_to_vector

import torchbeast
from torchbeast.fast import guards

SMALL = {"num_servers": 0, "num_actors": 4, "unroll_length": 5, "seed": 0, "disable_cuda": True}

blocks = st.tuples(
    st.integers(3, 130), st.sampled_from([(), ("norm",)]), st.sampled_from(["tanh", "relu", "gelu"])
)


@settings(max_examples=25)
@given(
    st.lists(blocks, max_size=3),
    st.sampled_from([Stacked, StaticStacked]),
    st.sampled_from(["impala", "appo", "ppo"]),
    st.booleans(),
)
def test_random_networks_have_the_same_outputs_and_gradients(torso, agent, loss, is_normalized):
    layers = [part for width, norm, activation in torso for part in (width, *norm, activation)]
    options = {"agent_kwargs": {"layers": layers}, "normalize_observations": is_normalized}
    options |= {"loss": loss, "epochs": 1, "minibatches": 1, "learning_rate": 0}

    def results(fast):
        with tempfile.TemporaryDirectory() as savedir:
            config = torchbeast.Config(fast=fast, savedir=savedir, **SMALL | options)
            with torchbeast.Learner(envs.Counter, agent, config) as learner:
                rollout = fixed_rollout(0, learner.agent, None)
                output, _ = learner.agent(rollout.steps, ())
                metrics = learner.update(rollout)
        gradients = [parameter.grad for parameter in learner.agent.parameters()]
        return output.policy.logits, output.value, metrics, gradients

    torch.testing.assert_close(results("auto"), results("off"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("loss", ["impala", "appo", "ppo"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
def test_a_replay_of_gaussians_has_the_same_gradients(make_learner, loss, shape):
    env = envs.in_mode("single", Echo, space=spaces.Box(-1, 5, shape))
    options = {"loss": loss, "epochs": 1, "minibatches": 1, "entropy_cost": 0.3}
    with make_learner(env, fast="off") as learner:
        rollout = take(learner, 3)[-1]
    rollout = rollout._replace(log_prob=rollout.log_prob + torch.linspace(-0.5, 0.5, 3))

    def results(fast):
        with make_learner(env, fast=fast, **options) as learner:
            metrics = learner.update(rollout)
        assert ("replayed" in path_of(learner)[1]) == (fast == "auto" and guards.HAS_WIDE_VECTORS)
        return metrics, [parameter.grad for parameter in learner.agent.parameters()]

    torch.testing.assert_close(results("auto"), results("off"), rtol=1e-3, atol=1e-4)


class OneDeviation(torchbeast.ActorCritic):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.policy.log_std = torch.nn.Parameter(torch.zeros(1))


def test_gaussians_may_share_a_deviation(make_learner):
    env = envs.in_mode("single", Echo, space=spaces.Box(-1, 5, (3,)))
    with make_learner(env, OneDeviation, fast="off") as learner:
        rollout = take(learner, 1)[0]

    def gradient(fast):
        with make_learner(env, OneDeviation, fast=fast, epochs=1, minibatches=1) as learner:
            learner.update(rollout)
        return learner.agent.policy.log_std.grad

    torch.testing.assert_close(gradient("auto"), gradient("off"), rtol=1e-3, atol=1e-4)


class Scripted(StaticStacked):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.torso[0] = torch.jit.script(self.torso[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("fast", ["auto", "off"])
def test_a_scripted_layer_learns_and_acting_follows_it(make_learner, fast):
    options = {"fast": fast, "deterministic": True, "max_policy_lag": 0, "eval_interval": 50}
    with make_learner(envs.Counter, Scripted, learning_rate=0.03, **options) as learner:
        start = learner.agent.torso[0].weight.detach().clone()
        for _, rollout in zip(range(4), learner.rollouts(), strict=False):
            policy = learner.agent(rollout.steps, ())[0].policy
            log_prob = policy.logits[:-1].gather(-1, rollout.action[..., None])[..., 0]
            torch.testing.assert_close(log_prob[rollout.valid], rollout.log_prob[rollout.valid])
            learner.update(rollout)
    assert not learner.agent.torso[0].weight.equal(start)


class Branching(Stacked):
    def features(self, observation):
        return self.torso(observation if observation[..., 2].mean() > 3 else -observation)


class Annealed(Stacked):
    coefficient = 1.0

    def features(self, observation):
        return self.torso(observation) * self.coefficient

    def observe(self, rollout):
        self.coefficient *= 0.8


class Hooked(StaticStacked):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.torso[0].register_forward_hook(lambda _layer, _inputs, output: -output)


class Curious(Stacked):
    def features(self, observation):
        self.seen = (hidden := self.torso(observation)).detach()
        return hidden

    def reward(self, rollout):
        return self.seen[1:].norm(dim=-1)


class Sharpened(Stacked):
    def forward(self, step, state):
        output, state = super().forward(step, state)
        policy = torchbeast.Categorical(output.policy.logits)
        policy.logits = (5 * policy.logits).log_softmax(-1)
        return output._replace(policy=policy), state


class Masking(StaticStacked):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.torso[0].weight.register_hook(lambda gradient: gradient * self.mask)

    def observe(self, rollout):
        self.mask = torch.tensor([1, 0, -1, 0])


class Overriding(torchbeast.ActorCritic):
    calls = 0

    def forward(self, step, state):
        self.calls += self.training
        output, state = super().forward(step, state)
        return output._replace(value=output.value + self.calls), state


AGENTS = None, StaticStacked, Branching, Annealed, Hooked, Curious, Sharpened, Masking, Overriding


@pytest.mark.parametrize("preset", ["default", "recipe"])
@pytest.mark.parametrize(
    ("env", "agent"), [*((envs.Counter, agent) for agent in AGENTS), ("Pendulum-v1", None)]
)
def test_a_deterministic_run_trains_as_it_does_in_eager_torch(make_learner, env, agent, preset):
    def weights(fast):
        # A large epsilon, or Adam would blow the rounding of a tiny gradient up to a whole step.
        options = {"fast": fast, "deterministic": True, "optimizer": "adam", "epsilon": 0.01}
        with make_learner(env, agent, preset=preset, **options) as learner:
            start = parameters_to_vector(learner.agent.parameters())
            for _, rollout in zip(range(6), learner.rollouts(), strict=False):
                learner.update(rollout)
        return parameters_to_vector(learner.agent.parameters()) - start

    fast, plain = weights("auto"), weights("off")
    # Rounding may tip a ReLU or two.
    assert (fast - plain).norm() < 0.02 * plain.norm()


def test_off_runs_no_kernel(make_learner):
    with make_learner(envs.Frames, fast="off") as learner:
        assert path_of(learner) == ("eager torch (--fast off)",) * 2
        assert not [it for it in learner.agent.modules() if ".fast." in type(it).__module__]
        learner.update(take(learner, 1)[0])
    with pytest.raises(torchbeast.UsageError, match="--fast off runs eager torch"):
        make_learner(envs.Counter, fast="off", compile=True)


@pytest.mark.slow
def test_the_product_works_without_the_fast_folder():
    script = """import sys; sys.modules["torchbeast.fast"] = None; import torchbeast
result = torchbeast.train("CartPole-v1", total_steps=2000, eval_interval=1000, fast="off")
print(torchbeast.load(result.run_dir)([0, 0, 0, 0]))"""
    result = run("python", "-c", script)
    assert result.stdout.strip() in ("0", "1"), result.stderr
