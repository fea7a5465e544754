"""Every kind of observation and action, masks, and chosen info keys."""

import ast
import math

import gymnasium
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Uniform
from support.checks import read_log, take
from support.sampled import LEAVES, NEST, WITH_IMAGES, Echo, echo_of

import torchbeast
from torchbeast.agents.encoder import ImageInput
from torchbeast.envs.values import ActionFormat
from torchbeast.protocol.messages import space_from_wire, space_to_wire

SPACES = LEAVES | {"nest": NEST}


# A vector env turns a Box of no dimensions into a scalar, of which `contains` warns.
@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize("mode", ["single", "same_step"])
@pytest.mark.parametrize("name", SPACES)
def test_actions_reach_the_env_in_their_space_and_stay_as_sampled(make_learner, name, mode):
    """The env asserts that its action is in the space, and returns it as the observation."""
    space = SPACES[name]
    with make_learner(
        envs.in_mode(mode, Echo, space=space), preset="default", learning_rate=0
    ) as learner:
        rollout = torchbeast.Rollout.cat(take(learner, 10))
        assert math.isfinite(learner.update(rollout)["grad_norm"])
        output, _ = learner.agent(rollout.steps, rollout.state)
    seen = optree.tree_map(lambda x: x[1:][rollout.valid].numpy(), rollout.steps.observation)
    sampled = optree.tree_map(lambda x: x[rollout.valid].numpy(), rollout.action)
    optree.tree_map(np.testing.assert_array_equal, seen, echo_of(space, sampled))
    if name == "box":
        assert (sampled != seen).any()
    padded = optree.tree_map(lambda x: torch.cat([x, x[:1]]), rollout.action)
    torch.testing.assert_close(output.policy.log_prob(padded)[:-1], rollout.log_prob)


@pytest.mark.parametrize("use_lstm", [False, True])
@pytest.mark.parametrize("preset", ["recipe", "default"])
def test_every_leaf_of_a_nest_with_images_reaches_the_loss(make_learner, use_lstm, preset):
    env = envs.in_mode("single", Echo, space=NEST, observation_space=WITH_IMAGES)
    with make_learner(env, num_servers=1, use_lstm=use_lstm, preset=preset) as learner:
        (rollout,) = take(learner, 1)
        learner.update(rollout)
    assert rollout.steps.observation["image"].shape == (6, 3, 40, 38, 3)
    parts = learner.agent.leaves if preset == "recipe" else learner.agent.encoder
    assert sum(isinstance(part, torch.nn.Conv2d) for part in parts.modules()) == 4
    leaves, structure = optree.tree_flatten(rollout.steps.observation)

    def encode(observation):
        return learner.agent(rollout.steps._replace(observation=observation), rollout.state)[
            0
        ].value

    for at, leaf in enumerate(leaves):
        moved = structure.unflatten([*leaves[:at], leaf.roll(1, 0), *leaves[at + 1 :]])
        assert not encode(moved).equal(encode(rollout.steps.observation))


@pytest.mark.parametrize("network", ["conv", "nature", "resnet"])
def test_image_networks_take_any_action_space(make_learner, network):
    env = envs.in_mode("single", Echo, space=NEST, observation_space=WITH_IMAGES["image"])
    with make_learner(env, network=network) as learner:
        assert learner.update(take(learner, 1)[0])["grad_norm"] > 0


def test_a_policy_agrees_with_torchs_distributions():
    torch.manual_seed(0)
    space = spaces.Tuple(
        [spaces.MultiDiscrete([2, 3]), spaces.Box(1, 5, (2,)), spaces.MultiBinary(2)]
    )
    head, features = torchbeast.PolicyHead(4, space), 100 * torch.randn(1, 1, 4)
    head.log_std.data = torch.tensor([-1.0, 0.5])
    first, second, mean, bits = (features @ head.weight.T + head.bias).split([2, 3, 2, 2], -1)
    parts = [
        *(
            torch.distributions.Categorical(logits=logits[..., None, :])
            for logits in (first, second)
        ),
        torch.distributions.Normal(3 + 2 * mean, 2 * head.log_std.exp()),
        torch.distributions.Bernoulli(logits=bits),
    ]
    policy = head(features.expand(1, 20_000, 4))
    choices, real, binary = action = policy.sample()
    values = [*choices.split(1, -1), real, binary]
    expected = sum(part.log_prob(x).sum(-1) for part, x in zip(parts, values, strict=True))
    torch.testing.assert_close(policy.log_prob(action), expected)
    torch.testing.assert_close(policy.entropy()[0, 0], sum(part.entropy().sum() for part in parts))
    # Only if samples come from this distribution is their mean surprise its entropy.
    assert -expected.mean().item() == pytest.approx(policy.entropy()[0, 0].item(), abs=0.05)
    torch.testing.assert_close(policy.mode[1][:, :1], parts[2].mode)


class Masked(envs.Counter):
    """Allows one or two random choices of each part, and none on a final observation."""

    def __init__(self, env_index, space, where):
        super().__init__(env_index, length=3)
        self.action_space, self.where = space, where
        self.counts = np.ravel(space.nvec if hasattr(space, "nvec") else space.n)
        if where == "observation":
            mask_space = spaces.MultiBinary(int(self.counts.sum()))
            self.observation_space = spaces.Dict(x=self.observation_space, action_mask=mask_space)

    def observe(self, action):
        return super().observe(0)

    def with_mask(self, x, is_final):
        self.masks = [np.isin(range(n), self.np_random.integers(n, size=2)) for n in self.counts]
        mask = np.concatenate(self.masks) & (not is_final)
        if self.where == "observation":
            return {"x": x, "action_mask": mask}, {}
        return x, {"action_mask": mask}

    def reset(self, **arguments):
        return self.with_mask(super().reset(**arguments)[0], False)

    def step(self, action):
        assert all(mask[choice] for mask, choice in zip(self.masks, np.ravel(action), strict=True))
        x, *results, _ = super().step(action)
        observation, info = self.with_mask(x, any(results[1:]))
        return observation, *results, info


@pytest.mark.parametrize("loss", ["impala", "appo"])
@pytest.mark.parametrize("space", [spaces.Discrete(5), spaces.MultiDiscrete([2, 5])], ids=str)
@pytest.mark.parametrize(
    ("where", "mode"), [("observation", "single"), *(("info", mode) for mode in envs.MODES)]
)
def test_a_masked_action_is_never_taken(make_learner, where, mode, space, loss):
    env = envs.in_mode(mode, Masked, space=space, where=where)
    keys = ["action_mask"] * (where == "info")
    with make_learner(env, info_keys=keys, loss=loss, entropy_cost=10) as learner:
        for rollout in take(learner, 15):
            assert all(map(math.isfinite, learner.update(rollout).values()))


def test_a_mask_of_the_wrong_size_is_named():
    with pytest.raises(torchbeast.UsageError, match=r"has 2 values, but .* 3 choices"):
        torchbeast.PolicyHead(1, spaces.Discrete(3))(torch.ones(1, 1, 1), torch.ones(1, 1, 2))


class Succeeding(envs.Counter):
    def step(self, action):
        *results, info = super().step(action)
        info |= {"t": self.t, "rare": math.nan, "text": "a"}
        if any(results[2:]):
            info["success"] = np.bool_(self.episode % 2)
        return *results, info


@pytest.mark.parametrize("mode", envs.MODES)
def test_an_info_key_is_averaged_over_the_steps_that_have_it(make_learner, mode):
    # One rollout is two whole episodes of each env.
    settings = {"batch_size": 4, "unroll_length": 8, "info_keys": "t,success,rare,never"}
    with make_learner(envs.in_mode(mode, Succeeding, length=3), Uniform, **settings) as learner:
        rollout = torchbeast.Rollout.cat(take(learner, 5))
    info, t = rollout.steps.info, rollout.steps.observation[..., 2]
    assert info["t"].equal(t)
    assert info["_success"].equal(t == 3)
    assert not any(info[key].any() for key in ("_rare", "rare", "_never"))
    for row in read_log(learner.run_dir):
        assert [row[f"info/{key}"] for key in ("success", "t", "never")] == ["0.5", "2.0", "nan"]


def test_an_info_key_that_is_no_number_is_named(make_learner):
    with (
        make_learner(Succeeding, info_keys="text") as learner,
        pytest.raises(torchbeast.UsageError, match=r"info\['text'\] is no number"),
    ):
        take(learner, 1)


class ThreeLives(envs.Counter):
    """Each life takes two steps and pays 5. Every second game is cut in its second life."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"lives": 3}

    def step(self, action):
        self.t += 1
        is_cut, info = self.episode % 2 == 1 and self.t == 3, {"lives": 3 - self.t // 2}
        return self.observe(0), 5.0 * (self.t % 2), self.t == 6, is_cut, info


@pytest.mark.parametrize("mode", envs.MODES)
@pytest.mark.plain
def test_lives_and_clipping_reach_the_loss_but_not_the_score(make_learner, mode):
    settings = {"episodic_life": True, "reward_clipping": "abs_one", "unroll_length": 22}
    with make_learner(envs.in_mode(mode, ThreeLives), num_actors=3, **settings) as learner:
        (rollout,) = take(learner, 1)
    first_game = slice(0, 6), 0
    assert learner.agent.reward(rollout)[first_game].tolist() == [1, 0] * 3
    assert rollout.terminated[first_game].tolist() == [False, True] * 3
    assert rollout.valid[first_game].all()
    assert rollout.steps.first[:7, 0].tolist() == [True, False] * 3 + [False]
    assert ast.literal_eval(read_log(learner.run_dir)[0]["episode_returns"]) == (15, 10) * 6


def test_breakout_is_played_to_its_last_life(make_learner):
    settings = {"num_actors": 1, "batch_size": 1, "unroll_length": 1000, "info_keys": "lives"}
    with make_learner("ALE/Breakout-v5", Uniform, **settings) as learner:
        (rollout,) = take(learner, 1)
    lives = rollout.steps.info["lives"][1:][rollout.terminated].tolist()
    assert lives[:5] == [4, 3, 2, 1, 0]
    assert learner.metrics["total_episodes"] == lives.count(0)


def test_episodic_life_says_when_the_env_has_no_lives(make_learner):
    with make_learner(envs.Counter, episodic_life=True) as learner:
        assert "--episodic_life has no effect" in (learner.run_dir / "out.log").read_text()


def test_values_of_another_dtype_than_declared_train(small):
    def in_float64():
        return gymnasium.wrappers.TransformObservation(envs.Counter(), np.float64, None)

    for env in (in_float64, "MinAtar/Breakout-v0"):
        result = torchbeast.train(env, total_steps=200, **small)
        assert result.metrics["grad_norm"] > 0


def nested(depth):
    return spaces.Dict(a=nested(depth - 1)) if depth else spaces.Discrete(2)


def test_a_nest_may_be_as_deep_as_the_limit(make_learner):
    with make_learner(envs.in_mode("single", Echo, space=nested(30)), num_servers=1) as learner:
        assert learner.update(take(learner, 1)[0])["grad_norm"] > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            {"space": spaces.Discrete(2), "observation_space": spaces.Dict(say=spaces.Text(5))},
            r"observation\['say'\] is a Text space, which has no fixed size.*TransformObservation",
        ),
        (
            {"space": spaces.Tuple([spaces.Sequence(NEST)]), "observation_space": NEST},
            r"action\[0\] is a Sequence.*TransformAction",
        ),
        ({"space": nested(31)}, "nested over 30 deep"),
        ({"space": spaces.Dict()}, "space is empty"),
    ],
)
def test_a_space_that_cannot_be_served_names_the_leaf_and_the_way_out(
    make_learner, arguments, words
):
    with pytest.raises(torchbeast.UsageError, match=words):
        make_learner(envs.in_mode("single", Echo, **arguments))


@pytest.mark.parametrize(
    "mask", [[1, 0, 0, 0, 1], {"move": [1, 0, 0], "fire": [0, 1]}], ids=["flat", "mirrored"]
)
def test_a_mask_follows_the_order_that_a_dict_declares(mask):
    declared = spaces.Dict([("move", spaces.Discrete(3)), ("fire", spaces.Discrete(2))])
    head = torchbeast.PolicyHead(1, space_from_wire(space_to_wire(declared)))
    masks = optree.tree_map(
        lambda row: torch.tensor(row).expand(1, 50, -1), mask, is_leaf=lambda x: type(x) is list
    )
    action = head(torch.ones(1, 50, 1), masks).sample()
    assert (action["move"].unique().item(), action["fire"].unique().item()) == (0, 1)


def test_an_unbounded_integer_action_starts_small_and_never_wraps_round():
    space = spaces.Box(0, np.inf, (1,), np.int64)
    assert torchbeast.PolicyHead(1, space)(torch.ones(1, 9, 1)).sample().abs().max() < 10
    (action,) = ActionFormat(space, 2).read(np.float32([1e19, -1e19]).tobytes())
    assert all(map(space.contains, action))


@pytest.mark.parametrize(
    ("shape", "channels"),
    [((10, 10, 10), -1), ((8, 8, 119), -1), ((4, 84, 84), 0), ((9, 7, 3), -1)],
)
def test_the_channels_of_an_image_are_found(shape, channels):
    image = torch.rand(shape)
    found = ImageInput(spaces.Box(0, 1, shape))(lambda x: x, image[None, None])[0]
    assert found.equal(image.movedim(channels, 0))
