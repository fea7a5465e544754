"""The kernel of the GRU and LSTM cores, against torch's loop in float64."""

import copy

import pytest
import torch
from support.kernels import assert_near, count_kernels, derivatives

import torchbeast
from torchbeast.fast.layers import on_kernels

pytestmark = pytest.mark.usefixtures("on_any_processor")

each_core = pytest.mark.parametrize("kind", [torchbeast.GRUCore, torchbeast.LSTMCore])


def random_call(core, inputs, length, width):
    torch.manual_seed(0)
    state, initial = (tuple(map(torch.randn_like, core.initial_state(n))) for n in (width, 1))
    return torch.randn(length, width, inputs), torch.rand(length, width) < 0.2, state, initial


def results(core, inputs, first, state, initial):
    like = next(core.parameters())
    inputs, *state = (leaf.to(like).requires_grad_() for leaf in (inputs, *state))
    outputs, after = core(inputs, first, tuple(state), tuple(leaf.to(like) for leaf in initial))
    joined = torch.cat([leaf.flatten() for leaf in (outputs, *after)])
    return count_kernels(joined), after, derivatives(joined, inputs, *state, *core.parameters())


@each_core
@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(
    ("inputs", "size", "layers", "length", "width"),
    [(3, 100, 1, 5, 7), (70, 64, 2, 4, 67), (128, 5, 3, 1, 130), (1, 1, 1, 40, 1)],
)
def test_results_and_two_derivatives_are_torchs(kind, inputs, size, layers, length, width):
    core = kind(inputs, size, layers)
    exact, call = copy.deepcopy(core).double(), random_call(core, inputs, length, width)
    with on_kernels(core) as kinds:
        count, *ours = results(core, *call)
    assert (kinds, count) == (["recurrent layers"], layers)
    assert_near(ours, results(exact, *call)[1:])


@each_core
def test_a_learned_initial_state_gets_its_gradient(kind):
    core = kind(4, 16)
    inputs, first, state, initial = random_call(core, 4, 6, 8)
    initial = tuple(leaf.requires_grad_() for leaf in initial)

    def gradients():
        return torch.autograd.grad(core(inputs, first, state, initial)[0].sum(), initial)

    expected = gradients()
    with on_kernels(core):
        assert_near(gradients(), expected)


def test_a_hook_on_a_cell_sees_every_row():
    core, calls = torchbeast.GRUCore(4, 16), []
    with on_kernels(core):
        core.cells[0].register_forward_hook(lambda *_: calls.append(None))
        core(*random_call(core, 4, 6, 8))
    assert len(calls) == 6


@each_core
def test_a_nan_stays_in_its_own_episode(kind):
    core = kind(4, 16)
    inputs, first, state, initial = random_call(core, 4, 6, 8)
    inputs[1, 2, 0], first[:, 2] = torch.nan, torch.arange(6) == 4
    with on_kernels(core):
        outputs, _ = core(inputs, first, state, initial)
    assert outputs.isnan().any(-1).nonzero().tolist() == [[1, 2], [2, 2], [3, 2]]
