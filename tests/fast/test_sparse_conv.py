"""The convolution that skips zeros, against torch's in float64."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

import torchbeast
from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.agents.conv_layers import conv_and_dense
from torchbeast.agents.networks import SmallConv
from torchbeast.agents.tuning import tuned
from torchbeast.learning import compute, sparse_conv
from torchbeast.learning.sparse_conv import skipping_zeros


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(sparse_conv, "HAS_WIDE_VECTORS", True)
    torch.manual_seed(0)
    with compute.threads(1):
        yield


def images_of(*shape, density=0.1, dtype=torch.float32):
    values = torch.randn(shape) if dtype.is_floating_point else torch.randint(1, 256, shape)
    return (values * (torch.rand(shape) < density)).to(dtype)


def derivatives(y, module):
    """The result, its gradients, and the gradients of theirs."""
    leaves = list(module.parameters())
    first = torch.autograd.grad(y.sin().sum(), leaves, retain_graph=True)
    again = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(part.square().sum() for part in again), leaves)


def assert_near(ours, exact):
    for a, b in zip(ours, exact, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=1e-4 * b.abs().max().item())


def skips_zeros(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
    return any("SparseConv" in node.name() for node in nodes)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("activation", ["RELU", "NORMALIZED_RELU"])
@pytest.mark.parametrize(
    ("shape", "dtype", "density", "filters", "side", "padding"),
    [
        ((70, 4, 10, 10), torch.bool, 0.1, 16, 3, 0),
        ((3, 3, 6, 7), torch.uint8, 1, 32, 3, 1),
        ((2, 1, 9, 5), torch.float32, 0.5, 16, 4, 3),
        ((1, 5, 1, 1), torch.float32, 1, 64, 1, 0),
    ],
)
@pytest.mark.usefixtures("each_instruction_set")
def test_the_kernels(shape, dtype, density, filters, side, padding, activation, order):
    images = images_of(*shape, density=density, dtype=dtype).contiguous(memory_format=order)
    conv, divisor = nn.Conv2d(shape[1], filters, side, padding=padding), 1 + (dtype is torch.uint8)
    layers = nn.ModuleList([conv, nn.Linear(conv(images.float())[0].numel(), 128)])
    exact = copy.deepcopy(layers).double()
    ours = sparse_conv.sparse_conv(conv, images.float())
    assert_near(derivatives(ours, conv), derivatives(exact[0](images.double()), exact[0]))

    ours = conv_and_dense(*layers, images, divisor, getattr(Activation, activation))
    rows = exact[0](images.double() / divisor).permute(0, 2, 3, 1).flatten(1)
    if activation == "NORMALIZED_RELU":
        rows = functional.layer_norm(rows, rows.shape[1:])
    assert_near(derivatives(ours, layers), derivatives(exact[1](rows.relu()), exact))


@pytest.mark.parametrize("activation", [Activation.RELU, Activation.NORMALIZED_RELU])
@pytest.mark.usefixtures("each_instruction_set")
def test_a_nan_is_not_lost(activation):
    images = torch.zeros(2, 2, 4, 4)
    images[1, 0, 0, 0] = torch.nan
    hidden = conv_and_dense(nn.Conv2d(2, 16, 3), nn.Linear(64, 64), images, 1, activation)
    assert hidden.isnan().sum(1).tolist() == [0, 64]


def dense_of(outputs, inputs):
    return np.zeros((outputs, inputs), np.float32), np.zeros(outputs, np.float32)


def kernel_of(filters=16, padding=0, height=5):
    weight, bias = np.zeros((filters, 2, 3, 3), np.float32), np.zeros(filters, np.float32)
    return _core.SparseConv(weight, bias, padding, height, 5, True, 1, Activation.RELU)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: kernel_of(filters=8),
        lambda: kernel_of(padding=3),
        lambda: kernel_of(height=2),
        lambda: _core.ConvDense(kernel_of(), *dense_of(64, 144)),
        lambda: _core.ConvDense(kernel_of(height=6), *dense_of(32, 192)),
        lambda: _core.ConvDense(kernel_of(height=6), *dense_of(64, 64)),
        lambda: kernel_of().apply(np.zeros((1, 49), bool)),
        lambda: kernel_of().apply(np.zeros((1, 50))),
        lambda: kernel_of().apply(np.zeros((1, 100), bool)[:, ::2]),
        lambda: kernel_of().gradients(np.zeros((2, 50), bool), np.zeros(144, np.float32)),
    ],
)
def test_what_does_not_fit_the_kernel_is_refused(misuse):
    with pytest.raises(ValueError, match="kernel"):
        misuse()


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_any_networks_first_convolution_skips_zeros_meanwhile(order):
    network = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.ReLU(True), nn.Conv2d(32, 16, 3))
    images = images_of(9, 4, 6, 7).contiguous(memory_format=order)
    with skipping_zeros(network):
        ours, strides = derivatives(network(images), network), network[0](images).stride()
        assert skips_zeros(ours[0])
    assert type(network[0]) is nn.Conv2d
    assert strides == network[0](images).stride()
    assert_near(ours, derivatives(network(images), network))


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"stride": 2}, None),
        ({"dilation": 2}, None),
        ({"groups": 2}, None),
        ({"bias": False}, None),
        ({"padding": "same"}, None),
        ({"padding": (0, 1)}, None),
        ({"padding": 1, "padding_mode": "circular"}, None),
        ({"kernel_size": (3, 2)}, None),
        ({"out_channels": 8}, None),
        ({}, torch.ones_like),
        ({}, torch.Tensor.requires_grad_),
        ({}, lambda images: images[0]),
        ({}, lambda images: images[:0]),
        ({}, lambda images: images[:, :, ::2]),
    ],
)
def test_any_other_convolution_is_torchs(options, change):
    layer = nn.Conv2d(**{"in_channels": 4, "out_channels": 16, "kernel_size": 3} | options)
    images = (change or torch.clone)(images_of(5, 4, 8, 8))
    with skipping_zeros(layer):
        maps = layer(images)
    assert not skips_zeros(maps)
    assert maps.equal(layer(images))


def test_tracers_and_a_vectorised_jacobian_see_the_same_layer():
    layer, images, other = nn.Conv2d(2, 16, 3), images_of(2, 2, 4, 4), torch.randn(2, 2, 4, 4)

    def results():
        def maps_of(weight):
            return torch.func.functional_call(layer, {"weight": weight}, images)

        jacobian = torch.autograd.functional.jacobian(maps_of, layer.weight, vectorize=True)
        exported = torch.export.export(layer, (images,)).module()
        return jacobian, torch.func.jacrev(maps_of)(layer.weight), exported(other)

    with skipping_zeros(layer):
        ours = results()
    assert_near(ours, results())


@pytest.mark.parametrize(("layer_norm", "hooked"), [(False, "conv"), (True, "fc")])
@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (spaces.Box(0, 1, (10, 10, 6), bool), torch.bool),
        (spaces.Box(0, 255, (3, 6, 9), np.uint8), torch.uint8),
    ],
)
def test_the_stock_network_skips_zeros_unless_it_is_hooked(space, dtype, layer_norm, hooked):
    agent = SmallConv(space, spaces.Discrete(3), torchbeast.Config(), layer_norm)
    zeros, calls = torch.zeros(3, 5), []
    observation = images_of(3, 5, *space.shape, dtype=dtype)
    step = torchbeast.Step(observation, zeros.long(), zeros, zeros.bool(), {})
    torso = nn.ModuleList([agent.conv, agent.fc])
    ours = agent.features(step)
    assert skips_zeros(ours)
    getattr(agent, hooked).register_forward_hook(lambda *_: calls.append(True))
    assert_near(derivatives(ours, torso), derivatives(agent.features(step), torso))
    assert calls


def test_any_true_byte_is_one():
    conv, images = nn.Conv2d(4, 16, 3), images_of(2, 4, 6, 6, dtype=torch.uint8)
    ours = sparse_conv.sparse_conv(conv, images.view(torch.bool))
    assert_near([ours], [conv((images != 0).float())])


def test_saved_images_may_come_back_in_another_order():
    conv = nn.Conv2d(4, 16, 3)
    images = images_of(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        ours = sparse_conv.sparse_conv(conv, images)
    assert_near(*(torch.autograd.grad(y.sin().sum(), conv.weight) for y in (ours, conv(images))))


def test_a_zero_does_not_hide_a_weight_that_is_nan():
    conv, images = nn.Conv2d(4, 16, 3), torch.zeros(2, 4, 6, 6)
    conv.weight.data[5, 1, 0, 0] = torch.nan
    torch.testing.assert_close(sparse_conv.sparse_conv(conv, images), conv(images), equal_nan=True)


def test_a_run_tunes_the_first_convolution_of_any_agent():
    network, images = nn.Sequential(nn.Conv2d(4, 16, 3)), images_of(2, 4, 6, 6)
    with tuned(network, torchbeast.Config()):
        assert skips_zeros(network(images))
    assert not skips_zeros(network(images))
