"""Which axes of an image are its channels."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import envs

import torchbeast
from torchbeast.agents.encoder import ImageInput
from torchbeast.envs.images import layout_of, mark_images

# A shape, and its axes: the height, the width, and c for channels.
USUAL = {
    **dict.fromkeys([(17, 9, 9), (119, 8, 8), (4, 3, 3), (4, 84, 84), (1, 40, 60)], "chw"),
    **dict.fromkeys([(2, 6, 7), (17, 10, 9), (3, 210, 160)], "chw"),
    **dict.fromkeys(
        [(8, 8, 119), (3, 3, 4), (10, 10, 7), (210, 160, 3), (6, 7, 17), (20, 10, 7)], "hwc"
    ),
    (40, 50): "hw",
    (4, 40, 50, 3): "chwc",
    (4, 3, 40, 50): "cchw",
}


@pytest.mark.parametrize(("shape", "axes"), USUAL.items())
def test_a_usual_layout_is_read_rightly(shape, axes):
    space = spaces.Box(0, 255, shape, np.uint8)
    image = torch.from_numpy(space.sample())
    planes = ImageInput(space).channels_first(image[None])[0]
    assert planes.shape[1:] == (shape[axes.index("h")], shape[axes.index("w")])
    pixel = image[tuple({"h": 1, "w": 2}.get(axis, slice(None)) for axis in axes)]
    assert torch.equal(planes[:, 1, 2], pixel.flatten())


def test_a_table_of_features_is_no_image():
    assert (
        layout_of(spaces.Box(0, 1, (50, 40))) is layout_of(spaces.Box(0, 1, (4, 5, 6, 3))) is None
    )


@pytest.mark.parametrize("shape", [(17, 9, 9), (40, 50), (2, 36, 40, 3)])
@pytest.mark.parametrize("network", ["auto", "normed"])
def test_each_trains_and_loads(small, shape, network):
    settings = small | {"total_steps": 20, "env_kwargs": {"shape": shape}, "network": network}
    result = torchbeast.train(envs.Frames, **settings)
    words = f"observation is {layout_of(result.agent.observation_space)}"
    assert words in (result.run_dir / "out.log").read_text().splitlines()[0]
    assert torchbeast.load(result.run_dir)(np.zeros(shape)) in (0, 1)


@pytest.mark.parametrize(("channels", "axis"), [("auto", 0), ("first", 1), ("last", 0)])
def test_a_flag_settles_a_tie_for_the_encoder_too(small, channels, axis):
    settings = small | {"total_steps": 20, "env_kwargs": {"shape": (5, 5, 5)}}
    run_dir = torchbeast.train(envs.Frames, channels=channels, **settings).run_dir
    assert layout_of(torchbeast.load(run_dir).agent.observation_space).height_axis == axis
    assert ("--channels first" in (run_dir / "out.log").read_text()) == (channels == "auto")


def test_the_old_rule_is_kept_for_old_runs():
    mark_images(space := spaces.Dict({"board": spaces.Box(0, 1, (17, 9, 9))}), "legacy")
    assert torchbeast.Encoder(space["board"]).leaves[0].convs[0].in_channels == 9
    assert torchbeast.Encoder(spaces.Box(0, 1, (17, 9, 9))).leaves[0].convs[0].in_channels == 17
