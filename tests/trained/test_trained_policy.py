"""`torchbeast.load` and `torchbeast export`, against the trained agent's own forward."""

import numpy as np
import optree
import pytest
import torch
from compat import oracles
from compat.test_files import write_old_run
from support import envs
from support.agents import Uniform
from support.commands import run
from support.trained import Mixed

import torchbeast
from torchbeast.__main__ import main
from torchbeast.envs.spaces import padded
from torchbeast.envs.values import ActionFormat

SMALL = {"num_servers": 0, "num_actors": 4, "batch_size": 3, "unroll_length": 5, "seed": 0}


class Mindful(torchbeast.Agent):
    """Its actions depend on every field of a step, and on a state that does not start at zero."""

    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.encoder = torchbeast.Encoder(observation_space, [8])
        self.core = torch.nn.GRUCell(8 + 8 + 3, 8)
        self.policy = torchbeast.PolicyHead(8, action_space)

    def initial_state(self, batch_size):
        hidden = torch.full((batch_size, 8), 0.5)
        return {"hidden": hidden, "count": torch.full((batch_size,), 2**40)}

    def forward(self, step, state):
        def core(row, state):
            hidden = self.core(row + state["count"][:, None] % 2, state["hidden"])
            return hidden, {"hidden": hidden, "count": state["count"] + 1}

        rest = optree.tree_leaves((step.last_action, step.reward, step.info))
        rows = [self.encoder(step.observation), *(x[..., None].flatten(2).float() for x in rest)]
        inputs = torch.cat(rows, -1), step.first, state, self.initial_state(1)
        hidden, state = torchbeast.unroll(core, *inputs)
        policy = self.policy(hidden, step.observation["action_mask"])
        return torchbeast.Output(policy, hidden.sum(-1)), state


@pytest.fixture(scope="module", params=[None, Mindful], ids=["stock", "custom"])
def trained(request, tmp_path_factory):
    """As if on a GPU. Its weights are large, so that actions vary and must be clipped."""
    settings = {"savedir": tmp_path_factory.mktemp("runs"), "disable_cuda": True, "use_lstm": True}
    config = torchbeast.Config(normalize_observations=True, info_keys="wind", **SMALL | settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        with torchbeast.Learner(Mixed, request.param, config) as learner:
            learner.update(next(learner.rollouts()))
            random = torch.Generator().manual_seed(0)  # Acting draws from the global one meanwhile.
            for parameter in learner.agent.parameters():
                parameter.data.normal_(0, 0.6, generator=random)
    assert b"cuda:3" in (learner.run_dir / "model.tar").read_bytes()
    return learner


def episode(seed):
    """The observation, reward and info of each row that gets an answer."""
    env = Mixed()
    observation, info = env.reset(seed=seed)
    rows, action = (
        [(observation, 0.0, info)],
        optree.tree_map(np.asarray, env.action_space.sample()),
    )
    for _ in range(11):
        observation, reward, *_, info = env.step(action)
        rows.append((observation, reward, info))
    return rows


def as_tensors(*episodes):
    """The observation, reward, first and info, [T, B, ...]."""

    def row(t, observation, reward, info):
        info = {"wind": np.float32(info.get("wind", 0)), "_wind": "wind" in info}
        return observation, np.float32(reward), t == 0, info

    def stack(nests, axis):
        return optree.tree_map(lambda *leaves: np.stack(leaves, axis), *nests)

    columns = [stack([row(t, *r) for t, r in enumerate(rows)], 0) for rows in episodes]
    return optree.tree_map(torch.from_numpy, stack(columns, 1))


@torch.no_grad()
def expected_actions(agent, rows):
    """From `forward` over the whole episode, as a server would hand them to the env."""
    observation, reward, first, info = as_tensors(rows)
    sample = agent.action_space.sample()
    last = {key: torch.zeros(len(rows), 1, *np.shape(sample[key])) for key in sample}
    # Each pass gets the last action of one more row right.
    for _ in rows:
        step = torchbeast.Step(observation, last, reward, first, info)
        mode = agent(step, agent.initial_state(1))[0].policy.mode
        last = optree.tree_map(lambda x: torch.cat([0 * x[:1], x[:-1]]), mode)
    server = ActionFormat(agent.action_space, len(rows))
    leaves = [leaf.numpy().tobytes() for leaf in optree.tree_leaves(mode)]
    sent = b"".join(leaf.ljust(padded(len(leaf)), b"\0") for leaf in leaves)
    return list(server.for_each_env(server.read(sent)))


def assert_same(ours, theirs):
    assert optree.tree_structure(ours) == optree.tree_structure(theirs)
    for pair in zip(optree.tree_leaves(ours), optree.tree_leaves(theirs), strict=True):
        # Large recurrent weights magnify the rounding.
        np.testing.assert_allclose(*map(np.asarray, pair), atol=2e-3, strict=True)


def export(run_dir, *flags):
    main(["export", str(run_dir), *flags])
    return torch.export.load(run_dir / "model.pt2").module()


@pytest.fixture(scope="module")
def program(trained):
    return export(trained.run_dir, "--greedy")


def test_a_loaded_policy_acts_as_the_agent_did(trained):
    before = torch.get_rng_state()
    policy, pushes = torchbeast.load(trained.run_dir, greedy=True), []
    assert torch.equal(torch.get_rng_state(), before)
    for rows in map(episode, (1, 2)):
        actions = [policy(*row) for row in rows]
        assert_same(actions, expected_actions(trained.agent, rows))
        assert all(map(Mixed.action_space.contains, actions))
        pushes += [value for action in actions for value in action["push"]]
        policy.reset()
    assert 0 < sum(value in (-1, 2) for value in pushes) < len(pushes)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_an_exported_program_acts_as_the_agent_did(trained, program, batch_size):
    state = program.initial_state.repeat(batch_size, 1)
    # The second episodes inherit the state, and a reward, of the first.
    for start in (0, 10):
        episodes = [episode(start + column) for column in range(batch_size)]
        expected = [expected_actions(trained.agent, rows) for rows in episodes]
        inputs = as_tensors(*episodes)
        inputs[1][0] = 5
        for t, answers in enumerate(zip(*expected, strict=True)):
            observation, reward, first, info = optree.tree_map(lambda x, t=t: x[t], inputs)
            action, state = program(observation, reward, first, state, info)
            assert_same(dict(action), optree.tree_map(lambda *x: np.stack(x), *answers))


WITHOUT_US = """
import sys
sys.modules.update(dict.fromkeys(["torchbeast", "gymnasium", "support", "test_trained_policy"]))
import torch
policy = torch.export.load("model.pt2").module()
*inputs, info = torch.load("inputs.pt")
torch.save(policy(*inputs, policy.initial_state, info), "outputs.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("trained", [None], indirect=True)
def test_an_exported_program_needs_only_torch(trained, program):
    *inputs, info = optree.tree_map(lambda x: x[0], as_tensors(episode(0)))
    torch.save([*inputs, info], trained.run_dir / "inputs.pt")
    result = run("python", "-c", WITHOUT_US, cwd=trained.run_dir)
    assert result.returncode == 0, result.stderr
    expected = program(*inputs, program.initial_state, info)
    torch.testing.assert_close(torch.load(trained.run_dir / "outputs.pt"), expected)


def test_sampled_actions_follow_the_policy(make_learner):
    with make_learner(envs.Nested, Uniform) as learner:
        next(learner.rollouts())
        learner.agent.logits.data = torch.tensor([0.2, 0.0, 0.8]).log()
    torch.manual_seed(0)
    policy, program = torchbeast.load(learner.run_dir), export(learner.run_dir)
    observation, _ = envs.Nested().reset()
    batch = optree.tree_map(lambda x: torch.tensor(np.stack([x] * 500)), observation)
    first, state = torch.ones(500, dtype=torch.bool), program.initial_state.repeat(500, 1)
    exported, _ = program(batch, torch.zeros(500), first, state)
    for actions in (exported.tolist(), [policy(observation) for _ in range(500)]):
        assert set(actions) == {-1, 1}
        assert actions.count(1) / 500 == pytest.approx(0.8, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["polybeast", "monobeast"])
def test_a_2019_run_loads_and_exports(tmp_path, trainer):
    weights = write_old_run(tmp_path / "old", trainer, use_lstm=True)
    policy, program = (
        torchbeast.load(tmp_path / "old", greedy=True),
        export(tmp_path / "old", "--greedy"),
    )
    torch.manual_seed(0)
    frame, reward = torch.randint(256, (5, 1, 4, 84, 84), dtype=torch.uint8), torch.randn(5, 1)
    first = torch.arange(5)[:, None] == 0
    reward[0], state, actions = 0, program.initial_state, [0]
    for t in range(5):
        action, state = program(frame[t], reward[t], first[t], state)
        actions.append(policy(frame[t, 0].numpy(), reward[t].item()))
        assert actions[-1] == action.item()
    last = torch.tensor(actions[:-1])[:, None]
    logits, _ = oracles.logits_and_baseline(
        weights, frame=frame, last_action=last, reward=reward, done=first
    )
    assert logits.argmax(-1).flatten().tolist() == actions[1:]


@pytest.mark.parametrize("trained", [None], indirect=True)
def test_a_wrong_call_is_refused(trained):
    policy, (observation, *_) = torchbeast.load(trained.run_dir), episode(0)[0]
    for arguments, words in [
        ((observation,), r"--info_keys wind. Call policy\(observation, reward, info\)"),
        (((observation, {}), 0, {}), "Give one observation of Dict"),
        ((observation | {"position": np.zeros((1, 3))}, 0, {}), r"is of shape \(1, 3\)"),
        ((observation | {"position": np.full(3, np.nan)}, 0, {}), "NaN or infinite"),
    ]:
        with pytest.raises(torchbeast.UsageError, match=words):
            policy(*arguments)


class Branching(Uniform):
    def forward(self, step, state):
        return super().forward(step, state if step.first.any() else ())


def test_an_agent_of_a_script_must_be_given_and_an_untraceable_one_is_named(small, capsys):
    class Local(Uniform):
        pass

    run_dir = torchbeast.train(envs.Counter, Local, total_steps=10, **small).run_dir
    with pytest.raises(torchbeast.UsageError, match=r"give load\(run, agent=Class\)"):
        torchbeast.load(run_dir)
    assert type(torchbeast.load(run_dir, agent=Local).agent) is Local
    assert type(torchbeast.load(run_dir, agent="support.agents:Uniform").agent) is Uniform
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(run_dir), "--agent", f"{__name__}:Branching"])
    assert "torch.export cannot follow Branching" in capsys.readouterr().err
    assert not (run_dir / "model.pt2").exists()
