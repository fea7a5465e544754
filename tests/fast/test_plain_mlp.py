"""The stock MLP's acting and gradient in C++, against the same agent in torch."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.checks import take
from support.sampled import Echo

import torchbeast
from torchbeast import _core
from torchbeast.acting.native_actor import NativeActor
from torchbeast.agents.networks import Mlp
from torchbeast.learning.compute import HAS_WIDE_VECTORS

pytestmark = [
    pytest.mark.plain,
    pytest.mark.skipif(not HAS_WIDE_VECTORS, reason="the dense kernel needs AVX2"),
]

CHOICES = spaces.Discrete(5, start=-2)


def env_of(shape=(3,), dtype=np.float32, actions=CHOICES):
    return lambda env_index: Echo(env_index, actions, spaces.Box(0, 3, shape, dtype))


def is_native(learner):
    return type(learner._actor) is NativeActor


@pytest.mark.parametrize(
    ("shape", "sizes"), [((), [64]), ((3,), [64, 64]), ((2, 5), [128, 64, 192])]
)
def test_each_step_has_the_log_prob_of_the_weights_that_it_names(make_learner, shape, sizes):
    settings = {"agent_kwargs": {"hidden_sizes": sizes}, "learning_rate": 0.02}
    with make_learner(env_of(shape), num_actors=300, batch_size=300, **settings) as learner:
        assert is_native(learner)
        versions, named = [], set()
        for _, rollout in zip(range(6), learner.rollouts(), strict=False):
            versions.append(copy.deepcopy(learner.agent).double())
            steps = rollout.steps._replace(observation=rollout.steps.observation[:-1].double())
            for version in rollout.policy_version.unique().tolist():
                agent, own = versions[version], rollout.policy_version == version
                hidden = steps.observation.reshape(*own.shape, -1)
                for layer in agent.encoder.layers:
                    hidden = layer(hidden).tanh()
                expected = agent.policy(hidden).log_prob(rollout.action).float()
                torch.testing.assert_close(rollout.log_prob[own], expected[own], atol=2e-5, rtol=0)
                named.add(version)
            learner.update(rollout)
    assert len(named) > 2
    assert learner.metrics["busy/inference"] > 0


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


def test_a_policy_that_is_nan_is_refused(make_learner):
    with make_learner(env_of()) as learner:
        learner.agent.encoder.layers[0].weight.data[0, 0] = math.nan
        with pytest.raises(torchbeast.UsageError, match="policy is NaN"):
            take(learner, 1)


@pytest.mark.parametrize("shapes", [[(64, 3)], [(64, 3), (2, 128)], [(32, 3), (2, 32)]])
def test_layers_that_do_not_fit_are_refused(shapes):
    layers = [(np.zeros(shape, np.float32), np.zeros(shape[0], np.float32)) for shape in shapes]
    with pytest.raises(ValueError, match="do not fit"):
        _core.StockPolicy(0).load(layers, _core.Activation.TANH, None, 0)


def gradients_of(agent, loss_and_terms):
    loss, terms = loss_and_terms
    learned = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    values = [torch.as_tensor(term).item() for term in terms.values()]
    return loss, values, torch.autograd.grad(3 * loss, learned)


def takes_one_pass(agent, rollout):
    node = agent._loss_to_minimise(rollout)[0].grad_fn
    return len(node.next_functions) == len(list(agent.parameters()))


@pytest.mark.parametrize("loss", ["impala", "appo"])
@pytest.mark.parametrize("sizes", [[64], [128, 64, 192]])
@pytest.mark.usefixtures("each_instruction_set")
def test_the_gradient_is_that_of_the_plain_loss(make_learner, loss, sizes):
    settings = {"agent_kwargs": {"hidden_sizes": sizes}, "loss": loss, "normalize_returns": True}
    with make_learner(env_of((2, 5)), num_actors=23, batch_size=23, **settings) as learner:
        (rollout,) = take(learner, 1)
    agent = learner.agent
    for parameter in agent.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    agent.baseline.bias.requires_grad_(False)
    for part in (rollout, rollout.columns(slice(None, None, 2))):
        assert takes_one_pass(agent, part)
        ours, plain = (gradients_of(agent, f(part)) for f in (agent._loss_to_minimise, agent.loss))
        torch.testing.assert_close(ours, plain, atol=2e-4, rtol=1e-4)


class Subclass(Mlp):
    pass


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (env_of(), {"agent": Subclass}),
        (env_of(), {"use_lstm": True}),
        (env_of(), {"normalize_observations": True}),
        (env_of(), {"precision": "bfloat16"}),
        (env_of(), {"agent_kwargs": {"hidden_sizes": [32]}}),
        (env_of(), {"agent_kwargs": {"hidden_sizes": []}}),
        (env_of(), {"agent_kwargs": {"separate_value": True}}),
        (env_of(dtype=np.uint8), {}),
        (env_of((1, 4, 4)), {"network": "mlp"}),
        (env_of(actions=spaces.MultiDiscrete([2, 2])), {}),
    ],
)
def test_any_other_agent_runs_in_torch(make_learner, env, settings):
    with make_learner(env, **settings) as learner:
        assert not is_native(learner)
        assert not takes_one_pass(learner.agent, take(learner, 1)[0])


@pytest.mark.parametrize("change", ["none", "hook", "frozen", "tied"])
def test_an_update_leaves_the_gradients_that_autograd_would(make_learner, change):
    settings = {"agent_kwargs": {"hidden_sizes": [64] * 3}, "grad_norm_clipping": 1e9}
    with make_learner(env_of(), learning_rate=0, **settings) as learner:
        agent, (rollout,) = learner.agent, take(learner, 1)
        if change == "tied":
            agent.encoder.layers[2].weight = agent.encoder.layers[1].weight
        if change == "hook":
            agent.policy.weight.register_hook(lambda gradient: gradient * 2)
        agent.baseline.bias.requires_grad_(change != "frozen")
        for _ in range(2):
            learner.update(rollout)
    ours = [weight.grad for weight in agent.parameters()]
    agent.zero_grad()
    agent.loss(rollout)[0].backward()
    torch.testing.assert_close(ours, [w.grad for w in agent.parameters()], rtol=1e-4, atol=1e-4)


def test_a_hook_or_a_mask_that_a_loop_adds_is_honoured(make_learner):
    with make_learner(env_of()) as learner:
        (rollout,) = take(learner, 1)
    agent, calls = learner.agent, []
    mask = torch.ones(*rollout.steps.first.shape, CHOICES.n)
    masked = rollout._replace(steps=rollout.steps._replace(info={"action_mask": mask}))
    assert not takes_one_pass(agent, masked)
    agent.baseline.register_forward_hook(lambda *_: calls.append(True))
    agent._loss_to_minimise(rollout)
    assert calls


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("encoder.leaves.0", torch.nn.Tanh()),
        ("baseline", torch.nn.Linear(64, 1, bias=False)),
        ("value_features", lambda step, hidden: 2 * hidden),
    ],
)
def test_a_replaced_part_is_honoured(make_learner, name, part):
    with make_learner(env_of()) as learner:
        (rollout,) = take(learner, 1)
    agent, (owner, _, own_name) = learner.agent, name.rpartition(".")
    setattr(agent.get_submodule(owner), own_name, part)
    ours, plain = (gradients_of(agent, f(rollout)) for f in (agent._loss_to_minimise, agent.loss))
    torch.testing.assert_close(ours, plain, atol=2e-4, rtol=1e-4)
