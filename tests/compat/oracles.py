"""The two 2019 networks as shapes and arithmetic, with nothing of torchbeast."""

import numpy as np
import torch
from torch.nn import functional as F


def random_weights(trainer, actions, use_lstm):
    """In the order that the optimiser numbered them."""
    if trainer == "polybeast":
        widths = (16, 32, 32)
        layers = {f"feat_convs.{i}.0": (c, (4, 16, 32)[i], 3, 3) for i, c in enumerate(widths)}
        for block in ("resnet1", "resnet2"):
            layers |= {
                f"{block}.{i}.{j}": (c, c, 3, 3) for i, c in enumerate(widths) for j in (1, 3)
            }
        layers["fc"], inputs, hidden, depth = (256, 3872), 257, 256, 1
    else:
        layers = {"conv1": (32, 4, 8, 8), "conv2": (64, 32, 4, 4), "conv3": (64, 64, 3, 3)}
        layers["fc"], inputs, hidden, depth = (512, 3136), 513 + actions, 513 + actions, 2

    def with_biases(layers):
        pairs = (((f"{n}.weight", s), (f"{n}.bias", s[:1])) for n, s in layers.items())
        return dict(item for pair in pairs for item in pair)

    shapes = with_biases(layers)
    for layer in range(depth * use_lstm):
        shapes[f"core.weight_ih_l{layer}"] = 4 * hidden, hidden if layer else inputs
        shapes[f"core.weight_hh_l{layer}"] = 4 * hidden, hidden
        shapes |= {f"core.bias_{part}_l{layer}": (4 * hidden,) for part in ("ih", "hh")}
    width = hidden if use_lstm else inputs
    shapes |= with_biases({"policy": (actions, width), "baseline": (1, width)})
    return {name: torch.randn(s) / max(10, np.prod(s[1:])) ** 0.5 for name, s in shapes.items()}


def logits_and_baseline(weights, frame, reward, done, last_action):
    """The inputs are [T, B, ...], and the state starts as zeros."""

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    x, extra = frame.flatten(0, 1) / 255, [reward.clamp(-1, 1)[..., None]]
    if "conv1.weight" in weights:
        for name, stride in (("conv1", 4), ("conv2", 2), ("conv3", 1)):
            x = F.conv2d(x, *layer(name), stride).relu()
        extra.append(F.one_hot(last_action, len(weights["policy.bias"])))
    else:
        for i in range(3):
            x = F.max_pool2d(F.conv2d(x, *layer(f"feat_convs.{i}.0"), padding=1), 3, 2, 1)
            for block in ("resnet1", "resnet2"):
                inner = F.conv2d(x.relu(), *layer(f"{block}.{i}.1"), padding=1)
                x = x + F.conv2d(inner.relu(), *layer(f"{block}.{i}.3"), padding=1)
    x = F.linear(x.relu().flatten(1), *layer("fc")).relu().unflatten(0, reward.shape)
    x = torch.cat([x, *extra], -1)
    for depth in range(sum(name.startswith("core.weight_ih") for name in weights)):
        w_i, w_h, b_i, b_h = (
            value for name, value in weights.items() if name.endswith(f"_l{depth}")
        )
        h = c = torch.zeros(x.shape[1], w_h.shape[1])
        rows = []
        for row, ends in zip(x, done, strict=True):
            h, c = h * ~ends[:, None], c * ~ends[:, None]
            i, f, g, o = (F.linear(row, w_i, b_i) + F.linear(h, w_h, b_h)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            rows.append(h := o.sigmoid() * c.tanh())
        x = torch.stack(rows)
    return F.linear(x, *layer("policy")), F.linear(x, *layer("baseline"))[..., 0]


def random_inputs(actions, length=3, width=2):
    return {
        "frame": torch.randint(256, (length, width, 4, 84, 84), dtype=torch.uint8),
        "reward": 2 * torch.randn(length, width),
        "done": torch.arange(length * width).view(length, width) % 3 == 2,
        "last_action": torch.randint(actions, (length, width)),
    }


def vtrace_by_definition(log_rhos, discounts, rewards, values, bootstrap, rho_bar, pg_rho_bar):
    rhos, values = log_rhos.exp(), torch.cat([values, bootstrap[None]])
    deltas = rhos.clamp(max=rho_bar or np.inf) * (rewards + discounts * values[1:] - values[:-1])
    targets = values.clone()
    for s in range(len(rewards)):
        for t in range(s, len(rewards)):
            targets[s] += (discounts[s:t] * rhos[s:t].clamp(max=1)).prod(0) * deltas[t]
    errors = rewards + discounts * targets[1:] - values[:-1]
    return targets[:-1], rhos.clamp(max=pg_rho_bar or np.inf) * errors
