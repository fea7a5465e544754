"""Muon, against torch's Muon and Adam, and against the SVD."""

import copy
import math

import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchbeast
from torchbeast.learning.optimizers import Muon, orthogonalized


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 40), st.integers(-6, 6))
def test_singular_vectors_stay_and_values_go_to_about_one(seed, rows, columns, exponent):
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    values = 10.0**exponent * (0.03 + torch.rand(len(right)))
    inner = left.T @ orthogonalized(left * values @ right) @ right.T
    assert 0.65 < inner.diag().min() <= inner.diag().max() < 1.25
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)


def layer_and_optimizer():
    torch.manual_seed(0)
    layer = nn.Linear(12, 40)
    return layer, Muon(layer.parameters(), [layer.weight], 0.01, 1e-5)


def step(layer, optimizers, seed, scale=1.0):
    torch.manual_seed(seed)
    layer.weight.grad, layer.bias.grad = scale * torch.randn(40, 12), scale * torch.randn(40)
    for optimizer in optimizers:
        optimizer.step()


def test_its_steps_are_those_of_torchs_muon_and_adam():
    ours, optimizer = layer_and_optimizer()
    theirs, start = copy.deepcopy(ours), ours.weight.clone()
    options = {"weight_decay": 0, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    pair = (
        torch.optim.Muon([theirs.weight], 0.01, **options),
        torch.optim.Adam([theirs.bias], 0.01, eps=1e-5),
    )
    for seed in range(5):
        step(ours, [optimizer], seed)
        step(theirs, pair, seed)
    torch.testing.assert_close(ours.bias, theirs.bias)
    # torch's works in bfloat16.
    assert (ours.weight - theirs.weight).norm() < 0.03 * (ours.weight - start).norm()


def test_found_inf_skips_a_step_whole():
    (ours, optimizer), (plain, plain_optimizer) = layer_and_optimizer(), layer_and_optimizer()
    for seed in range(3):
        for found_inf, scale in ((1.0, math.nan), (0.0, 1.0)):
            optimizer.found_inf = torch.tensor(found_inf)
            step(ours, [optimizer], seed, scale)
        step(plain, [plain_optimizer], seed)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    torch.testing.assert_close(
        optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"]
    )


@pytest.mark.parametrize(("inputs", "first"), [(4, []), (20, ["layers.0.weight"])])
def test_heads_and_narrow_inputs_are_left_to_adam(inputs, first):
    config = torchbeast.Config(optimizer="muon", network="normed", use_lstm=True)
    agent = torchbeast.ActorCritic(spaces.Box(0, 1, (inputs,)), spaces.Discrete(50), config)
    matrices = agent.make_optimizer()._matrices
    names = [name for name, weight in agent.named_parameters() if weight in matrices]
    assert names == [*first, "core.weight_ih_l0", "core.weight_hh_l0"]
