"""A static agent's acting and gradient in C++, against the same agent in eager torch."""

import copy
import itertools
import math

import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from support.checks import take
from support.networks import Board, Stacked, StaticStacked, path_of
from support.sampled import Echo
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchbeast
from torchbeast._core import Activation
from torchbeast.fast import guards, recorder

pytestmark = [
    pytest.mark.plain,
    pytest.mark.skipif(not guards.HAS_WIDE_VECTORS, reason="the kernels need AVX2"),
]

REPLAYED = "replayed in C++", "replayed on kernels"
CHOICES, VECTOR = spaces.Discrete(5, start=-2), spaces.Box(0, 3, (3,))
RECIPE = {"preset": "recipe", "minibatches": 1, "epochs": 1}


class Sparse(spaces.Box):
    def sample(self):
        return super().sample() * (self.np_random.random(self.shape) < 0.05)


PLANES = Sparse(0, 1, (10, 10, 4), bool)


def env_of(observations=VECTOR, actions=CHOICES):
    return lambda env_index: Echo(env_index, actions, observations)


def is_replayed(learner):
    return all(map(str.startswith, path_of(learner), REPLAYED))


def stock(**options):
    return {"agent_kwargs": options}


AGENTS = {
    "scalar": (spaces.Box(0, 3, ()), stock(hidden_sizes=[64])),
    "odd widths": (spaces.Box(0, 3, (2, 5)), stock(hidden_sizes=[100, 7, 192]) | {"loss": "appo"}),
    "no layers": (VECTOR, stock(hidden_sizes=[])),
    "two torsos on bytes": (spaces.Box(0, 255, (4,), np.uint8), stock(separate_value=True)),
    "recipe": (spaces.Box(-1e4, 3e4, (3,), np.float64), RECIPE),
    "integers": (spaces.Box(-9, 900, (3,), np.int64), RECIPE),
    "a choice": (CHOICES, RECIPE),
    "choices": (spaces.MultiDiscrete([[2, 7], [3, 1]], start=[[0, -4], [9, 1]]), {}),
    "planes": (PLANES, RECIPE),
    "plain planes": (PLANES, stock(layer_norm=False)),
    "pixels": (Sparse(0, 255, (3, 6, 9), np.uint8), {}),
    "a user's": (VECTOR, {"agent": StaticStacked} | stock(layers=[100, "norm", "relu", 9, "tanh"])),
    "a user's planes": (Sparse(-1, 1, (5, 4, 2)), {"agent": Board}),
}


def assert_acts_as_published(learner):
    """Each step has the log-probability of the weights that it names."""
    versions, named = [copy.deepcopy(learner.agent)], set()
    for _, rollout in zip(range(6), learner.rollouts(), strict=False):
        for version in rollout.policy_version.unique().tolist():
            with guards._Eagerly():
                policy = versions[version](rollout.steps, ())[0].policy
                expected = policy.log_prob(torch.cat([rollout.action, rollout.action[:1]]))[:-1]
            own = rollout.policy_version == version
            torch.testing.assert_close(rollout.log_prob[own], expected[own], atol=1e-4, rtol=1e-4)
            named.add(version)
        learner.update(rollout)
        versions.append(copy.deepcopy(learner.agent))
    assert len(named) > 2


@pytest.mark.parametrize(("space", "settings"), AGENTS.values(), ids=AGENTS)
def test_acting_follows_the_weights(make_learner, space, settings):
    sizes = {"num_actors": 70, "batch_size": 70, "learning_rate": 0.01}
    with make_learner(env_of(space), **settings | sizes) as learner:
        assert is_replayed(learner)
        assert_acts_as_published(learner)
    assert learner.metrics["busy/inference"] > 0


@pytest.mark.parametrize("core", ["gru", "lstm"])
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (env_of(CHOICES), RECIPE),
        (env_of(PLANES), {}),
        (env_of(actions=VECTOR), stock(hidden_sizes=[], core_kwargs={"size": 21, "layers": 3})),
    ],
)
def test_a_core_acts_from_the_state_that_learning_finds(make_learner, core, env, settings):
    sizes = {"num_actors": 70, "batch_size": 70, "unroll_length": 9, "learning_rate": 0}
    with make_learner(env, core=core, **settings | sizes) as learner:
        assert path_of(learner)[0] == REPLAYED[0]
        assert "no replay: it has a state" in path_of(learner)[1]
        learner.agent.policy.weight.data.normal_()
        rollouts = [it.columns(it.env_id.argsort()) for it in take(learner, 3)]
    assert any(rollout.steps.first[1:].any() for rollout in rollouts)
    for rollout, following in itertools.pairwise(rollouts):
        steps = optree.tree_map(lambda it: it[:-1], rollout.steps)
        with guards._Eagerly():
            output, state = learner.agent(steps, rollout.state)
        found, expected = rollout.log_prob, output.policy.log_prob(rollout.action)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(following.state, state, atol=1e-4, rtol=1e-4)


def test_gaussians_are_replayed_too(make_learner):
    actions = spaces.Box(np.float32([[-1, 2], [0, -np.inf]]), np.float32([[1, 8], [0.1, np.inf]]))
    with make_learner(env_of(actions=actions), num_actors=70, batch_size=70, **RECIPE) as learner:
        assert path_of(learner)[0] == REPLAYED[0]
        assert_acts_as_published(learner)
    with make_learner(env_of(actions=actions), num_actors=70, batch_size=70, **RECIPE) as learner:
        drawn = torch.cat([rollout.action.flatten(0, 1) for rollout in take(learner, 10)])
    radius = torch.tensor([[1, 3], [0.05, 1]])
    standard = (drawn - torch.tensor([[0, 5], [0.05, 0]])) / (0.5 * radius)
    torch.testing.assert_close(standard.mean(0), 0 * radius, atol=0.12, rtol=0)
    torch.testing.assert_close(standard.flatten(1).T.cov(), torch.eye(4), atol=0.15, rtol=0)


def test_actions_come_as_often_as_the_policy_says(make_learner):
    shares = torch.tensor([0.1, 0, 0.2, 0.3, 0.4])
    with make_learner(env_of(), num_actors=100, batch_size=100, unroll_length=50) as learner:
        learner.agent.policy.weight.data.zero_()
        learner.agent.policy.bias.data = shares.log()
        actions = torch.cat([rollout.action for rollout in take(learner, 4)])
    seen = actions.flatten().bincount() / actions.numel()
    torch.testing.assert_close(seen, shares, atol=0.02, rtol=0)
    assert seen[1] == 0
    assert (actions[1:] == actions[:-1]).float().mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(
    ("env", "layer"),
    [
        (env_of(), "encoder.layers.0"),
        (env_of(actions=VECTOR), "policy"),
        (env_of(PLANES), "conv"),
        (env_of(PLANES), "fc"),
    ],
)
def test_a_policy_that_is_nan_is_refused(make_learner, env, layer):
    with make_learner(env) as learner:
        learner.agent.get_submodule(layer).weight.data.view(-1)[0] = math.nan
        with pytest.raises(torchbeast.UsageError, match="policy is NaN"):
            take(learner, 1)


def assert_update_has_plain_gradients(learner, rollout):
    """Rounding can tip a ReLU to its other side, but not for each of three sets of weights."""
    errors = []
    for _ in range(3):
        for parameter in learner.agent.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
        errors.append(error_of_gradients(learner, rollout))
    assert min(errors) < 1e-3


def error_of_gradients(learner, rollout):
    agent = learner.agent
    loss = [learner.update(rollout) for _ in range(2)][-1]["total_loss"]
    ours = [weight.grad for weight in agent.parameters()]
    agent.zero_grad()
    with guards._Eagerly():
        (plain := agent.loss(rollout)[0]).backward()
    assert loss == pytest.approx(plain.item(), rel=1e-3, abs=1e-3)
    theirs = [weight.grad for weight in agent.parameters()]
    assert [it is None for it in ours] == [it is None for it in theirs]
    pairs = ((a, b) for a, b in zip(ours, theirs, strict=True) if b is not None)
    return torch.stack([(a - b).norm() / (b.norm() + 1e-2) for a, b in pairs]).max()


STILL = {"learning_rate": 0, "grad_norm_clipping": 1e9}


@pytest.mark.parametrize(("space", "settings"), AGENTS.values(), ids=AGENTS)
@pytest.mark.usefixtures("each_instruction_set")
def test_the_gradient_is_that_of_the_plain_loss(make_learner, monkeypatch, space, settings):
    settings = {"loss": "impala", "num_actors": 23, "batch_size": 23} | settings | STILL
    with make_learner(env_of(space), **settings) as learner:
        (rollout,) = take(learner, 1)
        # Without autograd.
        monkeypatch.setattr("torchbeast.fast.losses.stock_loss", None)
        for part in (rollout, rollout.columns(slice(None, None, 2))):
            assert_update_has_plain_gradients(learner, part)


def tie(agent):
    agent.encoder.layers[2].weight = agent.encoder.layers[1].weight


CHANGES = {
    "tied": tie,
    "frozen": lambda agent: agent.baseline.bias.requires_grad_(False),
    "tensor hook": lambda agent: agent.policy.weight.register_hook(lambda gradient: 2 * gradient),
    "hook": lambda agent: agent.baseline.register_forward_hook(lambda *call: 2 * call[-1]),
    "layer": lambda agent: agent.encoder.leaves.__setitem__(0, nn.Softplus()),
    "method": lambda agent: setattr(agent.encoder.layers[1], "forward", torch.neg),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_update_follows_what_a_loop_does_to_the_agent(make_learner, change):
    with make_learner(env_of(), **stock(hidden_sizes=[64] * 3) | STILL) as learner:
        (rollout,) = take(learner, 1)
        learner.update(rollout)
        learner.agent.zero_grad()
        change(learner.agent)
        assert_update_has_plain_gradients(learner, rollout)


def test_a_mask_that_a_loop_adds_is_honoured(make_learner):
    with make_learner(env_of(), **STILL) as learner:
        (rollout,) = take(learner, 1)
        mask = torch.rand(*rollout.steps.first.shape, CHOICES.n) < 0.5
        mask[:-1].scatter_(-1, rollout.action[..., None], True)
        steps = rollout.steps._replace(info={"action_mask": mask})
        assert_update_has_plain_gradients(learner, rollout._replace(steps=steps))


class Scaled(StaticStacked):
    static, scale = True, 1.0

    def features(self, observation):
        return self.torso(observation * self.scale)


def test_a_number_that_is_assigned_to_a_static_agent_is_recorded_again(make_learner):
    with make_learner(env_of(), Scaled, **STILL) as learner:
        assert path_of(learner) == REPLAYED
        learner.update(take(learner, 1)[0])
        learner.agent.scale = 7.0
        rollout = take(learner, 9)[-1]
        logits = learner.agent(rollout.steps, ())[0].policy.logits[:-1]
        assert_update_has_plain_gradients(learner, rollout)
    expected = logits.gather(-1, rollout.action[..., None])[..., 0]
    torch.testing.assert_close(rollout.log_prob, expected, atol=1e-4, rtol=0)


def static_with(features):
    return type("Mine", (Stacked,), {"static": True, "features": features})


def stale_view(agent, observation):
    hidden = agent.torso[0](observation)
    view = hidden.view(hidden.shape)
    hidden.relu_()
    return view


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view(x.shape)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Gated(nn.Module):
    def forward(self, x):
        return x


class WithOwnLayer(torchbeast.ActorCritic):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.encoder.layers.append(Gated())


class WarmStart(torchbeast.ActorCritic):
    static = True

    def initial_state(self, batch_size):
        return (torch.ones(batch_size, 1, self.core.size),)


class HalfState(torchbeast.ActorCritic):
    static = True

    def initial_state(self, batch_size):
        return (torch.zeros(batch_size, 1, self.core.size, dtype=torch.float16),)

    def forward(self, step, state):
        hidden, state = self.core(self.encoder(step.observation), step.first, state)
        return torchbeast.Output(self.policy(hidden), self.baseline(hidden)[..., 0]), state


class NeverReset(torchbeast.ActorCritic):
    static = True

    def forward(self, step, state):
        return super().forward(
            step._replace(first=torch.zeros(step.first.shape, dtype=bool)), state
        )


class Forgetful(torchbeast.ActorCritic):
    static = True

    def forward(self, step, state):
        return super().forward(step, state)[0], state


@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        (env_of(), {"agent": Stacked}, "Stacked is not static"),
        (env_of(), {"agent": WithOwnLayer}, "encoder.layers.2 is a Gated"),
        (env_of(), {"core": "transformer"}, "no kernel does its long"),
        (env_of(), {"agent": WarmStart, "core": "gru"}, "no kernel does its ones"),
        (env_of(), {"agent": HalfState, "core": "gru"}, "no kernel does its GRUCore"),
        (env_of(), {"agent": NeverReset, "core": "gru"}, "no kernel does its GRUCore"),
        (env_of(), {"agent": Forgetful, "core": "gru"}, "its state is not just that of"),
        (env_of(), {"precision": "bfloat16"}, "--precision"),
        (env_of(spaces.Tuple([VECTOR])), {}, "its observation is not one array"),
        (env_of(actions=spaces.MultiDiscrete([2, 2])), {}, "no kernel does its PolicyHead"),
        (env_of(spaces.Box(0, 255, (4, 36, 36), np.uint8)), {}, "its conv2d in that form"),
        (env_of(), stock(hidden_sizes=[600, 600]), "a layer of it is too large"),
        *(
            (env_of(), {"agent": static_with(features)}, reason)
            for features, reason in [
                (lambda it, x: it.torso(x).sigmoid(), "no kernel does its sigmoid"),
                (lambda it, x: it.torso(x if x.mean() > 1 else -x), "no kernel does its mean"),
                (lambda it, x: it.torso(x * it.value.bias.item()), "no kernel does its item"),
                (lambda it, x: it.torso(x).detach(), "no kernel does its detach"),
                (lambda it, x: it.torso(x[..., :1].expand(x.shape)), "no kernel does its expand"),
                (lambda it, x: it.torso(x.transpose(1, 2).reshape(x.shape)), "its linear in that"),
                (stale_view, "more than its layers"),
                (lambda it, x: Reversed.apply(it.torso(x)), "autograd does not see its view"),
            ]
        ),
    ],
)
def test_the_first_line_says_why_an_agent_runs_in_torch(make_learner, env, settings, reason):
    with make_learner(env, **settings) as learner:
        assert all("(no replay: " in path and reason in path for path in path_of(learner))
        assert math.isfinite(learner.update(take(learner, 1)[0])["grad_norm"])


def test_an_agent_whose_recording_fails_runs_in_torch(make_learner):
    agent = static_with(lambda it, x: checkpoint(it.torso, x, use_reentrant=False))
    with make_learner(env_of(), agent) as learner:
        assert "recording it raised" in path_of(learner)[1]
        assert math.isfinite(learner.update(take(learner, 1)[0])["grad_norm"])


def test_a_layer_may_be_named_static():
    agent = Stacked(VECTOR, CHOICES, torchbeast.Config())
    agent.static = layer = nn.Linear(2, 2)
    assert agent.static is layer


def test_a_replay_that_disagrees_with_torch_is_not_used(make_learner, monkeypatch):
    monkeypatch.setitem(recorder._ACTIVATIONS, "tanh", Activation.RELU)
    with make_learner(env_of(), StaticStacked) as learner:
        assert all("does not agree with torch" in path for path in path_of(learner))


def test_static_passes_only_to_subclasses_that_keep_what_was_recorded():
    def subclass(*names, bases=(StaticStacked,), **values):
        return type("Sub", bases, dict.fromkeys(names, lambda self: None) | values)

    mixin = subclass("features", bases=())
    assert subclass("__init__", "reward", "loss", "observe", "make_optimizer", "helper").static
    assert subclass("features", static=True).static
    assert not any(subclass(name).static for name in ("forward", "act", "features"))
    assert not subclass(bases=(mixin, StaticStacked)).static
    assert not subclass("reward", bases=(subclass("forward"),)).static
    abstract = subclass(static=True, features=lambda self, x: self.embed(x))
    assert not subclass("embed", bases=(abstract,)).static
    assert (torchbeast.ActorCritic.static, torchbeast.Agent.static) == (True, False)


class Bonus(torchbeast.ActorCritic):
    def reward(self, rollout):
        return super().reward(rollout) + (rollout.action == 3)


@pytest.mark.parametrize("space", [VECTOR, PLANES])
def test_a_subclass_with_its_own_reward_keeps_the_stock_network_and_its_replay(make_learner, space):
    with make_learner(env_of(space), **RECIPE) as learner:
        stock_state = learner.agent.state_dict()
    with make_learner(env_of(space), Bonus, **RECIPE | STILL) as learner:
        assert is_replayed(learner)
        kept = {name for name in stock_state if not name.startswith("normalizers.returns")}
        assert learner.agent.state_dict().keys() == kept
        learner.set(learning_rate=0.01)
        for _, rollout in zip(range(150), learner.rollouts(), strict=False):
            learner.update(rollout)
        assert torchbeast.Rollout.cat(take(learner, 20)).action.flatten().mode().values == 3
