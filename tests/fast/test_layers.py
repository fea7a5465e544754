"""Each layer that runs on a kernel, against torch's in float64."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support.kernels import assert_near, count_kernels, derivatives
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import torchbeast
from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.agents.encoder import ImageInput
from torchbeast.fast import guards, kernels, layers, muon
from torchbeast.fast.layers import on_kernels
from torchbeast.learning import optimizers

pytestmark = pytest.mark.usefixtures("on_any_processor")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_chain():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh())


def assert_chain_is_exact(network, x):
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    exact = copy.deepcopy(network).double()
    with on_kernels(network) as kinds:
        ours = derivatives(network(x), x, *network.parameters())
        with torch.inference_mode():
            assert network(x).equal(ours[0])
    assert (kinds, count_kernels(ours[0]), type(network)) == (["dense layers"], 1, nn.Sequential)
    assert_near(ours, derivatives(exact(x.double()), x, *exact.parameters()))


@pytest.mark.parametrize("rows", [(1, 1), (3, 7), (33, 5)])
@pytest.mark.usefixtures("each_instruction_set")
def test_a_chain_of_every_kind_of_layer(rows):
    network = nn.Sequential(
        *(nn.Linear(70, 100), nn.LayerNorm(100), nn.ReLU(inplace=True), nn.Identity()),
        *(nn.Linear(100, 64, bias=False), nn.Tanh(), nn.Linear(64, 5)),
        *(nn.LayerNorm(5, 0.1, elementwise_affine=False), nn.Linear(5, 3), nn.Tanh()),
    )
    assert_chain_is_exact(network, torch.randn(70, *rows).permute(1, 2, 0).requires_grad_())


@given(st.lists(st.integers(3, 125), min_size=2, max_size=4), st.integers(1, 140), st.booleans())
def test_chains_of_any_widths(widths, rows, has_norms):
    torch.manual_seed(rows)
    network = nn.Sequential()
    for linear in map(nn.Linear, widths, widths[1:]):
        network.extend([linear, *[nn.LayerNorm(linear.out_features, 0.01)] * has_norms, nn.Tanh()])
    assert_chain_is_exact(network, torch.randn(rows, widths[0], requires_grad=True))


def test_layers_that_no_kernel_knows_run_between_the_chains():
    network = nn.Sequential(*small_chain(), nn.GELU(), nn.Linear(64, 2000), *[nn.Tanh()] * 2)
    x = torch.randn(9, 64)
    with on_kernels(network):
        ours = derivatives(network(x), *network.parameters())
    assert count_kernels(ours[0]) == 3
    assert_near(ours, derivatives(network(x), *network.parameters()))


def test_an_encoder_runs_on_the_kernel():
    encoder, x = torchbeast.Encoder(spaces.Box(0, 1, (5,)), [100, 7]), torch.randn(2, 3, 5)
    with on_kernels(encoder):
        ours = derivatives(encoder(x), *encoder.parameters())
    assert count_kernels(ours[0]) == 1
    assert_near(ours, derivatives(encoder(x), *encoder.parameters()))


@pytest.mark.usefixtures("each_instruction_set")
def test_tanh_agrees_with_torch():
    x = torch.cat([torch.linspace(-20, 20, 100_001), torch.tensor([math.inf, -math.inf, math.nan])])
    ours = kernels.run_kernel(kernels.DenseKernel([kernels.Dense(activation=Activation.TANH)]), x)
    torch.testing.assert_close(ours.double(), x.double().tanh(), atol=3e-7, rtol=0, equal_nan=True)


@pytest.mark.usefixtures("each_instruction_set")
def test_tanh_keeps_its_digits_near_zero():
    x = torch.cat([sign * torch.logspace(-30, 0, 10_000) for sign in (1, -1)])
    ours = kernels.run_kernel(kernels.DenseKernel([kernels.Dense(activation=Activation.TANH)]), x)
    torch.testing.assert_close(ours.double(), x.double().tanh(), atol=0, rtol=5e-5)


def test_a_layer_whose_check_raises_is_left_to_torch():
    grey = nn.Conv2d(3, 16, 3)
    grey.weight = nn.Parameter(grey.weight.detach().sum(1, keepdim=True))
    with on_kernels(nn.ModuleList([grey, torchbeast.GRUCore(6, 16).double()])) as kinds:
        assert kinds == []
        assert grey(torch.zeros(2, 1, 5, 5)).shape == (2, 16, 3, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Tanh(), nn.Linear(200, 200), nn.Tanh()),
        lambda: nn.Sequential(nn.Linear(200, 9), nn.ReLU(), nn.Linear(9, 200)).requires_grad_(
            False
        ),
        lambda: nn.Linear(200, 200).requires_grad_(False),
    ],
)
def test_a_skip_connection_may_add_in_place_where_torch_allows_it(make, monkeypatch):
    monkeypatch.setattr(layers, "_is_onednn_faster", torch.backends.mkldnn.is_available)
    block, x = make(), torch.randn(70, 200, requires_grad=True)

    def results():
        hidden = 2 * x
        hidden += block(hidden)
        return derivatives(hidden, x)

    with on_kernels(block):
        ours = results()
    assert_near(ours, results())


def test_a_change_to_a_chains_result_leaves_its_gradient_right():
    network, x = small_chain(), torch.randn(9, 64, requires_grad=True)
    with on_kernels(network):
        ours = derivatives(network(x).add_(x), x)
    assert_near(ours, derivatives(network(x) + x, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_layers_can_be_scripted(monkeypatch):
    monkeypatch.setattr(layers, "_is_onednn_faster", torch.backends.mkldnn.is_available)
    network = nn.Sequential(nn.Conv2d(4, 16, 3), nn.Flatten(), nn.Linear(256, 128), nn.Tanh())
    images = images_of(9, 4, 6, 6)
    with on_kernels(network):
        assert_near(network(images), torch.jit.script(network)(images))


def test_a_kernel_that_disagrees_with_torch_is_not_used(monkeypatch):
    monkeypatch.setitem(layers._ACTIVATIONS, nn.Tanh, Activation.RELU)
    with on_kernels(network := small_chain()) as kinds:
        assert (kinds, count_kernels(network(torch.ones(2, 64)))) == ([], 0)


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
def test_a_hooked_layer_is_still_called(register):
    network, hook = small_chain(), mock.Mock(return_value=None)
    with on_kernels(network), register(network[0], hook):
        network.forward(torch.ones(2, 64, requires_grad=True)).sum().backward()
    assert hook.called


def test_torchs_transforms_see_the_same_chain():
    network, x = small_chain(), torch.randn(2, 64)

    def results():
        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(network(forward_ad.make_dual(x, x + 1))).tangent
        jacobian = torch.autograd.functional.jacobian(network, x, vectorize=True)
        return tangent, jacobian, torch.vmap(network)(x), make_fx(network)(x)(x + 1)

    with on_kernels(network):
        ours = results()
    assert_near(ours, results())


def test_a_wrong_width_is_named():
    with on_kernels(network := small_chain()), pytest.raises(RuntimeError, match="2x5 and 64x64"):
        network(torch.ones(2, 5))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_layer_on_onednn(bias, monkeypatch):
    monkeypatch.setattr(layers, "_is_onednn_faster", lambda: True)
    layer = nn.Linear(300, 200, bias)
    if bias:
        layer.bias = nn.Parameter(torch.randn(400)[::2])
    x = torch.randn(9, 300, 5).transpose(1, 2).requires_grad_()
    with on_kernels(layer):
        assert "Onednn" in layer(x).grad_fn.name()
        ours = derivatives(layer(x).mul_(2), x, *layer.parameters())
        assert_near(layer(x.flatten(0, 1).to_sparse()), layer(x.flatten(0, 1)))
    assert type(layer) is nn.Linear
    assert_near(ours, derivatives(layer(x) * 2, x, *layer.parameters()))


@pytest.mark.parametrize("shape", [(1, 9, 9), (3, 10, 21), (4, 84, 84), (9, 9, 1), (9, 9, 4)])
@pytest.mark.parametrize(("high", "divisor"), [(255, 255), (1, 1)])
@pytest.mark.usefixtures("each_instruction_set")
def test_frames_become_the_floats_that_torch_makes(shape, high, divisor):
    reader = ImageInput(spaces.Box(0, high, shape, np.uint8))
    frames = torch.randint(high + 1, (2, 4, *shape), dtype=torch.uint8)
    with on_kernels(reader) as kinds:
        assert kinds == ["frames"]
        for part in (frames, frames[:1, :1], frames[:, :0], frames[:1, ::2]):
            ours = reader(lambda images: images, part)
            assert ours.is_contiguous(memory_format=torch.channels_last)
            plain = reader.channels_first(part.flatten(0, 1)).float() / divisor
            torch.testing.assert_close(ours, plain, rtol=0, atol=0)
        mapped = torch.vmap(lambda part: reader(torch.neg, part))(frames[:, None])
        assert mapped.flatten(0, 1).equal(reader(torch.neg, frames))


def test_frames_follow_the_default_dtype(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    with on_kernels(encoder := torchbeast.Encoder(spaces.Box(0, 255, (4, 10, 10), np.uint8))):
        assert encoder(torch.ones(1, 3, 4, 10, 10, dtype=torch.uint8)).dtype is torch.float64


def images_of(*shape, density=0.1):
    return torch.randn(shape) * (torch.rand(shape) < density)


def by_kernel(conv, images):
    kernel = kernels.ConvKernel(conv.padding[0])
    return kernels.run_kernel(kernel, images, conv.weight, conv.bias).permute(0, 3, 1, 2)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "density", "filters", "side", "padding"),
    [
        ((70, 4, 10, 10), 0.1, 16, 3, 0),
        ((3, 3, 6, 7), 1, 32, 3, 1),
        ((2, 1, 9, 5), 0.5, 16, 4, 3),
        ((1, 5, 1, 1), 1, 64, 1, 0),
    ],
)
@pytest.mark.usefixtures("each_instruction_set")
def test_the_convolution(shape, density, filters, side, padding, order):
    images = images_of(*shape, density=density).contiguous(memory_format=order)
    conv = nn.Conv2d(shape[1], filters, side, padding=padding)
    exact = copy.deepcopy(conv).double()
    ours = derivatives(by_kernel(conv, images), *conv.parameters())
    assert_near(ours, derivatives(exact(images.double()), *exact.parameters()))


def dense_of(outputs, inputs):
    return np.zeros((outputs, inputs), np.float32), np.zeros(outputs, np.float32)


def layer_of(source, outputs, inputs):
    return source, [*dense_of(outputs, inputs), None, None], None, Activation.TANH


def kernel_of(filters=16, padding=0, height=5):
    weight, bias = np.zeros((filters, 2, 3, 3), np.float32), np.zeros(filters, np.float32)
    return _core.SparseConv(weight, bias, padding, height, 5, True, 1, Activation.RELU)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: _core.DenseNetwork(3, [layer_of(0, 64, 4)]),
        lambda: _core.DenseNetwork(3, [layer_of(0, 64, 3), layer_of(1, 2, 128)]),
        lambda: _core.DenseNetwork(3, [layer_of(1, 64, 3)]),
        lambda: _core.DenseNetwork(3, [layer_of(0, 64, 3)]).apply(dense_of(2, 4)[0], False),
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
    with on_kernels(network):
        ours, strides = (
            derivatives(network(images), *network.parameters()),
            network[0](images).stride(),
        )
        assert count_kernels(ours[0]) == 1
    assert type(network[0]) is nn.Conv2d
    assert strides == network[0](images).stride()
    assert_near(ours, derivatives(network(images), *network.parameters()))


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
    with on_kernels(layer):
        maps = layer(images)
    assert not count_kernels(maps)
    assert maps.equal(layer(images))


def test_tracers_and_a_vectorised_jacobian_see_the_same_layer():
    layer, images, other = nn.Conv2d(2, 16, 3), images_of(2, 2, 4, 4), torch.randn(2, 2, 4, 4)

    def results():
        def maps_of(weight):
            return torch.func.functional_call(layer, {"weight": weight}, images)

        jacobian = torch.autograd.functional.jacobian(maps_of, layer.weight, vectorize=True)
        exported = torch.export.export(layer, (images,)).module()
        return jacobian, torch.func.jacrev(maps_of)(layer.weight), exported(other)

    with on_kernels(layer):
        ours = results()
    assert_near(ours, results())


def test_saved_images_may_come_back_in_another_order():
    conv = nn.Conv2d(4, 16, 3)
    images = images_of(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        ours = by_kernel(conv, images)
    assert_near(*(torch.autograd.grad(y.sin().sum(), conv.weight) for y in (ours, conv(images))))


def test_a_zero_does_not_hide_a_weight_that_is_nan():
    conv, images = nn.Conv2d(4, 16, 3), torch.zeros(2, 4, 6, 6)
    conv.weight.data[5, 1, 0, 0] = torch.nan
    torch.testing.assert_close(by_kernel(conv, images), conv(images), equal_nan=True)


def test_any_true_byte_is_one():
    conv, bytes_ = (
        nn.Conv2d(4, 16, 3),
        np.random.default_rng(0).integers(3, size=(2, 144), dtype="B"),
    )
    kernel = kernels.sparse_conv(conv.weight, conv.bias, kernels.ConvShape(0, 6, 6, False))
    assert (kernel.apply(bytes_.view(bool)) == kernel.apply(bytes_ != 0)).all()


@pytest.mark.skipif(not guards.HAS_WIDE_VECTORS, reason="no AVX2")
def test_another_instruction_set_sums_in_another_order(request):
    request.addfinalizer(lambda: _core.use_instruction_set(_core.WIDEST_INSTRUCTION_SET))
    network, x, sums = nn.Sequential(*small_chain(), nn.Linear(64, 3)), torch.randn(50, 64), []
    for chosen in (_core.InstructionSet.PORTABLE, _core.InstructionSet.AVX2):
        _core.use_instruction_set(chosen)
        with on_kernels(network):
            sums.append(network(x))
    assert 0 < abs(sums[0] - sums[1]).max() < 1e-4


@pytest.mark.skipif(_core.WIDEST_INSTRUCTION_SET.name == "AVX512", reason="it has them all")
def test_an_absent_instruction_set_is_refused():
    with pytest.raises(ValueError, match="lacks"):
        _core.use_instruction_set(_core.InstructionSet.AVX512)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("shape", [(1, 1), (64, 17), (33, 200), (130, 130)])
@pytest.mark.parametrize("scale", [0, 1e-8, 1e8])
def test_muons_kernel_orthogonalises_as_torch_does(shape, scale):
    matrix = scale * torch.randn(shape)
    with mock.patch.object(_core, "orthogonalized", wraps=_core.orthogonalized) as kernel:
        assert_near(muon.orthogonalized(matrix), optimizers.orthogonalized(matrix.double()))
    kernel.assert_called_once()
