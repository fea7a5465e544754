"""Each faster way to compute against the plain one."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.checks import take
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import torchbeast
from torchbeast.agents import encoder, networks, tanh_layers
from torchbeast.agents.tuning import tuned
from torchbeast.learning import optimizers
from torchbeast.learning.wide_layers import on_onednn

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def derivatives(function, x, layer):
    """The result, its gradients, and the gradients of theirs."""
    leaves = [leaf for leaf in (x, *layer.parameters()) if leaf.requires_grad]
    y = function(x)
    first = torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
    again = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    return y, first, torch.autograd.grad(sum(part.square().sum() for part in again), leaves)


def assert_near(ours, plain):
    ours, plain = (torch.utils._pytree.tree_leaves(nest) for nest in (ours, plain))
    for a, b in zip(ours, plain, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=1e-4 * b.abs().max().item())


@pytest.mark.parametrize("rows", [(1, 1), (1, 11), (3, 7), (33, 64)])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 64), (5, 128), (64, 64), (128, 64)])
@pytest.mark.usefixtures("each_instruction_set")
def test_the_dense_kernel(rows, inputs, outputs, monkeypatch):
    monkeypatch.setattr(tanh_layers, "HAS_WIDE_VECTORS", True)
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs)
    exact = copy.deepcopy(layer).double()
    x = torch.randn(inputs, *rows).permute(1, 2, 0).requires_grad_(inputs >= 64)
    ours = derivatives(lambda x: tanh_layers.tanh_layer(layer, x), x, layer)
    assert "DenseTanh" in ours[0].grad_fn.name()
    assert_near(ours, derivatives(lambda x: exact(x.double()).tanh(), x, exact))
    with torch.inference_mode():
        assert tanh_layers.tanh_layer(layer, x).equal(ours[0])


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _layer, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda layer, hook: mock.patch.object(layer, "forward", lambda x: hook() or x),
    ],
)
def test_a_hooked_layer_is_still_called(register, monkeypatch):
    monkeypatch.setattr(tanh_layers, "HAS_WIDE_VECTORS", True)
    layer, hook = nn.Linear(64, 64), mock.Mock(return_value=None)
    with register(layer, hook):
        tanh_layers.tanh_layer(layer, torch.ones(2, 64, requires_grad=True)).sum().backward()
    hook.assert_called_once()


def test_what_a_replaced_layer_returns_is_left_alone():
    x = torch.full((2, 64), 5.0)
    assert_near(tanh_layers.tanh_layer(nn.Identity(), x), torch.full((2, 64), 5.0).tanh())
    assert (x == 5).all()


def test_a_dense_layer_has_a_forward_derivative(monkeypatch):
    monkeypatch.setattr(tanh_layers, "HAS_WIDE_VECTORS", True)
    layer = nn.Linear(64, 64)
    with torch.no_grad(), forward_ad.dual_level():
        x = forward_ad.make_dual(*torch.randn(2, 3, 64))
        results = tanh_layers.tanh_layer(layer, x), layer(x).tanh()
        assert_near(*(forward_ad.unpack_dual(y).tangent for y in results))


def test_the_dense_kernel_has_a_vectorised_jacobian(monkeypatch):
    monkeypatch.setattr(tanh_layers, "HAS_WIDE_VECTORS", True)
    layer, x = nn.Linear(64, 64), torch.randn(2, 64)
    ours, plain = (
        torch.autograd.functional.jacobian(function, x, vectorize=True)
        for function in (lambda x: tanh_layers.tanh_layer(layer, x), lambda x: layer(x).tanh())
    )
    assert_near(ours, plain)


def test_a_wrong_width_is_named(monkeypatch):
    monkeypatch.setattr(tanh_layers, "HAS_WIDE_VECTORS", True)
    with pytest.raises(RuntimeError, match="2x5 and 4x64"):
        tanh_layers.tanh_layer(nn.Linear(4, 64), torch.ones(2, 5))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_layer_on_onednn(bias):
    torch.manual_seed(0)
    layer = nn.Linear(300, 200, bias)
    if bias:
        layer.bias = nn.Parameter(torch.randn(400)[::2])
    x = torch.randn(9, 300, 5).transpose(1, 2).requires_grad_()
    with on_onednn(layer):
        assert "_Linear" in layer(x).grad_fn.name()
        ours = derivatives(lambda x: layer(x).mul_(2), x, layer)
        assert_near(layer(x.flatten(0, 1).to_sparse()), layer(x.flatten(0, 1)))
    assert type(layer) is nn.Linear
    assert_near(ours, derivatives(lambda x: layer(x) * 2, x, layer))


@pytest.mark.parametrize("shape", [(1, 9, 9), (3, 10, 21), (4, 84, 84), (9, 9, 1), (9, 9, 4)])
@pytest.mark.parametrize(("high", "divisor"), [(255, 255), (1, 1)])
@pytest.mark.usefixtures("each_instruction_set")
def test_frames_become_the_floats_that_torch_makes(shape, high, divisor, monkeypatch):
    monkeypatch.setattr(encoder, "_MAX_KERNEL_THREADS", torch.get_num_threads())
    reader = encoder.ImageInput(spaces.Box(0, high, shape, np.uint8))
    frames = torch.randint(high + 1, (2, 4, *shape), dtype=torch.uint8)
    for part in (frames, frames[:1, :1], frames[:, :0], frames[:1, ::2]):
        ours = reader.through(lambda images: images, part)
        assert ours.is_contiguous(memory_format=torch.channels_last)
        plain = reader.channels_first(part.flatten(0, 1)).float() / divisor
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    mapped = torch.vmap(lambda part: reader.through(torch.neg, part))(frames[:, None])
    assert mapped.flatten(0, 1).equal(reader.through(torch.neg, frames))


def test_a_trace_of_operators_sees_every_step_of_an_encoder():
    encoder = torchbeast.Encoder(spaces.Box(0, 255, (4, 10, 10), np.uint8))
    traced_on, other = torch.randint(256, (2, 1, 3, 4, 10, 10), dtype=torch.uint8)
    with torch.no_grad():
        assert_near(make_fx(encoder)(traced_on)(other), encoder(other))


def test_frames_follow_the_default_dtype(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    encoder = torchbeast.Encoder(spaces.Box(0, 255, (4, 10, 10), np.uint8))
    assert encoder(torch.ones(1, 3, 4, 10, 10, dtype=torch.uint8)).dtype is torch.float64


@pytest.mark.parametrize(
    "network", [networks.SmallConv, networks.NatureCnn, networks.ImpalaResNet, networks.Mlp]
)
def test_images_are_convolved_in_parts_as_if_whole(network, monkeypatch):
    torch.manual_seed(0)
    space, zeros = spaces.Box(0, 255, (2, 36, 36), np.uint8), torch.zeros(3, 5)
    agent = network(space, spaces.Discrete(3), torchbeast.Config())
    frames = torch.randint(256, (3, 5, *space.shape), dtype=torch.uint8)
    step, sizes, results = torchbeast.Step(frames, zeros.long(), zeros, zeros.bool(), {}), [], []
    first = next(layer for layer in agent.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    for limit in (frames.numel(), 1):
        monkeypatch.setattr(encoder, "_VALUES_IN_CACHE", limit)
        value = agent(step, ())[0].value
        results.append((value, torch.autograd.grad(value.square().sum(), first.weight)))
    assert sizes == [15] + [1] * 15
    assert_near(*results)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"fused": True, "betas": (0.5, 0.8), "eps": 0.1}),
        ("Adam", {"fused": True, "weight_decay": 0.1}),
        ("RMSprop", {}),
    ],
)
def test_our_optimisers_are_torchs(name, options):
    states = []
    for home in (optimizers, torch.optim):
        weight = nn.Parameter(torch.arange(5.0))
        optimizer = getattr(home, name)([weight], 0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
        states.append((weight, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("RMSprop", {}), ("RMSprop", {"momentum": 0.9}), ("Adam", {"fused": True})],
)
def test_an_optimiser_steps_or_skips_as_a_tensor_says(name, options):
    weights = [nn.Parameter(torch.arange(5.0)) for _ in range(2)]
    ours, plain = (
        getattr(home, name)([weight], 0.1, **options)
        for home, weight in zip((optimizers, torch.optim), weights, strict=True)
    )
    for is_bad in (True, False, False, True, False):
        for weight in weights:
            weight.grad = weight.detach().cos() * (torch.nan if is_bad else 1)
        ours.found_inf = torch.tensor(float(is_bad))
        ours.step()
        if not is_bad:
            plain.step()
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(ours.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.slow
def test_a_stock_run_never_imports_torchs_compiler():
    script = """import sys, torchbeast
for steps in (2000, 4000): torchbeast.train("CartPole-v1", total_steps=steps, xpid="run")
sys.exit("torch._dynamo" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"precision": "bfloat16"}, 0.03),
        ({"acting_device": "CPU", "cuda_graphs": "on"}, 1e-5),
        *(
            pytest.param(
                settings | {"disable_cuda": False, "cuda_graphs": "on"}, 0.03, marks=needs_gpu
            )
            for settings in (
                {"acting_device": "cpu"},
                {"precision": "bfloat16"},
                {"precision": "bfloat16", "compile": True},
            )
        ),
    ],
    ids=str,
)
@pytest.mark.plain
def test_acting_and_learning_agree_with_the_plain_agent(make_learner, settings, tolerance):
    with make_learner(envs.Counter, use_lstm=True, learning_rate=0, **settings) as learner:
        rollout = take(learner, 3)[-1].to(learner.agent.policy.weight.device)
        # The fourth is the first that a CUDA graph replays.
        loss = [learner.update(rollout) for _ in range(5)][-1]["total_loss"]
    output, _ = learner.agent(rollout.steps, rollout.state)
    plain = output.policy.logits[:-1].gather(-1, rollout.action[..., None])[..., 0]
    torch.testing.assert_close(rollout.log_prob, plain, atol=tolerance, rtol=0)
    assert loss == pytest.approx(learner.agent.loss(rollout)[0].item(), rel=tolerance)


@pytest.mark.plain
def test_bfloat16_spares_the_heads_and_ends_with_the_run(make_learner):
    with make_learner(envs.Counter, precision="bfloat16") as learner:
        agent, rollout, seen = learner.agent, take(learner, 1)[0], []
        for layer in (agent.encoder.layers[0], agent.baseline):
            layer.register_forward_hook(lambda _layer, _x, y: seen.append(y.dtype))
        learner.update(rollout)
    agent.loss(rollout)
    assert seen == [torch.bfloat16, torch.float32, torch.float32, torch.float32]


def test_bfloat16_lets_a_head_be_called_with_keywords():
    config = torchbeast.Config(precision="bfloat16")
    agent = networks.Mlp(spaces.Discrete(2), spaces.Discrete(3), config)
    features = torch.randn(1, 2, 64).bfloat16()
    with tuned(agent, config), torch.autocast("cpu", torch.bfloat16):
        logits = agent.policy(mask=None, features=features).logits
    assert logits.equal(agent.policy(features.float()).logits)


def test_an_absent_acting_device_is_named(make_learner):
    with pytest.raises(torchbeast.UsageError, match="--acting_device cuda:99 is not on this host"):
        make_learner(envs.Counter, acting_device="cuda:99")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_compiled_run_resumes_without_the_compiler(make_learner):
    with make_learner(envs.Counter, compile=True, xpid="run") as compiled:
        for rollout in take(compiled, 3):
            compiled.update(rollout)
        output, _ = compiled.agent(rollout.steps, rollout.state)
        assert "Compiled" in str(output.value.grad_fn) + str(output.value.grad_fn.next_functions)
    with make_learner(envs.Counter, compile=False, xpid="run") as plain:
        torch.testing.assert_close(plain.agent.state_dict(), compiled.agent.state_dict())
        logits = plain.agent(rollout.steps, rollout.state)[0].policy.logits
    torch.testing.assert_close(logits, output.policy.logits)
