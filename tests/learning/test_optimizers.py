"""Our Adam and RMSprop against torch's."""

import pytest
import torch
from torch import nn

from torchbeast.learning import optimizers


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
