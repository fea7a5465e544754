import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

import torchbeast
from torchbeast.agents import encoder
from torchbeast.agents.actor_critic import build_agent, name_for_log

ATARI = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = 6


def stock(space, **settings):
    return build_agent(None, space, spaces.Discrete(ACTIONS), torchbeast.Config(**settings))


def random_step(space, length=3, width=2):
    samples = np.array([[space.sample() for _ in range(width)] for _ in range(length)])
    shape = (length, width)
    first = torch.zeros(shape, dtype=torch.bool)
    first[1, 0] = True
    action = torch.randint(ACTIONS, shape)
    return torchbeast.Step(torch.from_numpy(samples), action, 3 * torch.randn(shape), first, {})


@pytest.mark.parametrize("use_lstm", [False, True])
@pytest.mark.parametrize(
    ("space", "network", "name"),
    [
        (spaces.Box(-1, 1, (4,), np.float64), "auto", "Mlp"),
        (spaces.Box(-1, 1, ()), "auto", "Mlp"),
        (spaces.Box(-1, 1, (2, 2, 2)), "auto", "Mlp"),
        (spaces.Discrete(5, start=3), "auto", "Mlp"),
        (spaces.Box(0, 1, (10, 10, 4), bool), "auto", "SmallConv"),
        (ATARI, "auto", "NatureCnn"),
        (spaces.Box(0, 255, (36, 51, 3), np.uint8), "auto", "NatureCnn"),
        (spaces.Box(0, 255, (17, 9, 3), np.uint8), "resnet", "ImpalaResNet"),
    ],
)
def test_row_by_row_equals_all_rows_at_once(space, network, name, use_lstm):
    agent = stock(space, network=network, use_lstm=use_lstm)
    assert name_for_log(agent) == name
    step = random_step(space)
    whole, end_state = agent(step, agent.initial_state(2))
    assert whole.value.shape == (3, 2)
    assert len(end_state) == 2 * use_lstm

    state = agent.initial_state(2)
    for t in range(3):
        row, state = agent(torchbeast.Step(*(x[t : t + 1] for x in step[:4]), {}), state)
        torch.testing.assert_close(row.policy.logits[0], whole.policy.logits[t])
    torch.testing.assert_close(state, end_state)


def test_an_lstm_forgets_at_a_first_row_and_only_there():
    space = spaces.Box(-1, 1, (4,))
    agent, step = stock(space, use_lstm=True), random_step(space)
    fresh, _ = agent(step, agent.initial_state(2))
    primed, _ = agent(step, tuple(leaf + 1 for leaf in agent.initial_state(2)))
    assert (fresh.value == primed.value).tolist() == [[False, False], [True, False], [True, False]]


def layers(agent):
    return [(name, list(p.shape)) for name, p in agent.state_dict().items() if "bias" not in name]


@pytest.mark.parametrize("use_lstm", [False, True])
def test_the_resnet_has_the_2019_parameters_in_order(use_lstm):
    stages = list(enumerate([(4, 16), (16, 32), (32, 32)]))
    expected = [(f"feat_convs.{i}.0.weight", [c, before, 3, 3]) for i, (before, c) in stages]
    expected += [
        (f"{block}.{i}.{conv}.weight", [c, c, 3, 3])
        for block in ("resnet1", "resnet2")
        for i, (_, c) in stages
        for conv in (1, 3)
    ]
    expected += [("fc.weight", [256, 3872])]
    expected += [("core.weight_ih_l0", [1024, 257]), ("core.weight_hh_l0", [1024, 256])] * use_lstm
    width = 256 if use_lstm else 257
    expected += [("policy.weight", [ACTIONS, width]), ("baseline.weight", [1, width])]
    assert layers(stock(ATARI, network="resnet", use_lstm=use_lstm)) == expected


@pytest.mark.parametrize("use_lstm", [False, True])
def test_the_nature_cnn_has_the_2019_parameters_in_order(use_lstm):
    width = 513 + ACTIONS
    core = [(f"core.weight_{k}_l{n}", [4 * width, width]) for n in (0, 1) for k in ("ih", "hh")]
    assert layers(stock(ATARI, use_lstm=use_lstm)) == [
        ("conv1.weight", [32, 4, 8, 8]),
        ("conv2.weight", [64, 32, 4, 4]),
        ("conv3.weight", [64, 64, 3, 3]),
        ("fc.weight", [512, 3136]),
        *core * use_lstm,
        ("policy.weight", [ACTIONS, width]),
        ("baseline.weight", [1, width]),
    ]


@pytest.mark.parametrize("network", ["nature", "resnet"])
def test_the_2019_networks_compute_what_their_checkpoints_mean(network):
    agent, step = stock(ATARI, network=network), random_step(ATARI)
    weights = agent.state_dict()

    def layer(function, name, x, **options):
        return function(x, weights[f"{name}.weight"], weights[f"{name}.bias"], **options)

    x = step.observation.flatten(0, 1).float() / 255
    appended = [step.reward.clamp(-1, 1).reshape(-1, 1)]
    if network == "nature":
        for name, stride in (("conv1", 4), ("conv2", 2), ("conv3", 1)):
            x = layer(functional.conv2d, name, x, stride=stride).relu()
        appended.append(torch.eye(ACTIONS)[step.last_action.flatten()])
    else:
        for i in range(3):
            x = layer(functional.conv2d, f"feat_convs.{i}.0", x, padding=1)
            x = functional.max_pool2d(x, 3, stride=2, padding=1)
            for block in (f"resnet1.{i}", f"resnet2.{i}"):
                inner = layer(functional.conv2d, f"{block}.1", x.relu(), padding=1)
                x = x + layer(functional.conv2d, f"{block}.3", inner.relu(), padding=1)
    x = torch.cat([layer(functional.linear, "fc", x.relu().flatten(1)).relu(), *appended], -1)

    output, _ = agent(step, ())
    expected = layer(functional.linear, "policy", x).log_softmax(-1)
    torch.testing.assert_close(output.policy.logits.flatten(0, 1), expected)
    torch.testing.assert_close(
        output.value.flatten(), layer(functional.linear, "baseline", x)[:, 0]
    )


@pytest.mark.parametrize(
    ("space", "settings", "words"),
    [
        (spaces.Box(0, 1, (10, 10, 4)), {"network": "nature"}, "sides of 36.*--network auto"),
        (spaces.Dict(a=spaces.Discrete(2)), {"network": "conv"}, "needs images"),
        (spaces.Discrete(2), {"agent_kwargs": {"depth": 2}}, "'depth'.*it takes hidden_sizes"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(space, settings, words):
    with pytest.raises(torchbeast.UsageError, match=words):
        stock(space, **settings)


@pytest.mark.parametrize("network", ["conv", "nature", "resnet", "normed", "normed_cnn"])
def test_images_are_convolved_in_parts_as_if_whole(network, monkeypatch):
    torch.manual_seed(0)
    space, zeros = spaces.Box(0, 255, (2, 36, 36), np.uint8), torch.zeros(3, 5)
    agent = torchbeast.ActorCritic(space, spaces.Discrete(3), torchbeast.Config(network=network))
    frames = torch.randint(256, (3, 5, *space.shape), dtype=torch.uint8)
    step, sizes, results = torchbeast.Step(frames, zeros.long(), zeros, zeros.bool(), {}), [], []
    first = next(layer for layer in agent.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    for limit in (frames.numel(), 1):
        monkeypatch.setattr(encoder, "_VALUES_IN_CACHE", limit)
        value = agent(step, ())[0].value
        results.append((value, torch.autograd.grad(value.square().sum(), first.weight)))
    assert sizes == [15] + [1] * 15
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
