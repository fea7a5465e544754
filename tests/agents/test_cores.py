import math

import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import envs
from support.checks import take

import torchbeast

CORES = ["lstm", "gru", "transformer"]


def core_and_inputs(name, seed, layers, length=12):
    torch.manual_seed(seed)
    core = torchbeast.make_core(name, 5, 8, layers=layers, **{"window": 3} if "ns" in name else {})
    return core.double(), torch.randn(length, 3, 5).double(), torch.rand(length, 3) < 0.2


@pytest.mark.parametrize("name", CORES)
@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 2), st.sets(st.integers(1, 11)))
def test_rows_give_the_same_in_any_pieces(name, seed, layers, cuts):
    core, inputs, first = core_and_inputs(name, seed, layers)
    whole, _ = core(inputs, first, state := core.initial_state(3))
    for part in torch.arange(12).tensor_split(sorted(cuts)):
        outputs, state = core(inputs[part], first[part], state)
        torch.testing.assert_close(outputs, whole[part])


@pytest.mark.parametrize("name", CORES)
def test_a_row_depends_only_on_its_own_episode_so_far(name):
    core, inputs, first = core_and_inputs(name, 0, 1)
    _, state = core(inputs, first, core.initial_state(3))
    state = optree.tree_map(torch.Tensor.detach, state)
    jacobian = torch.autograd.functional.jacobian(
        lambda x: core(x, first, state)[0][..., 0], inputs
    )
    episode, reach = first.cumsum(0), getattr(core, "window", math.inf)
    for (t, b, s, c), size in zip(
        torch.ones(12, 3, 12, 3).nonzero(), jacobian.abs().sum(-1).flatten(), strict=True
    ):
        assert bool(size) == (b == c and 0 <= t - s <= reach and episode[t, b] == episode[s, b])
    fresh = core(inputs, first, core.initial_state(3))[0]
    assert torch.equal((fresh == core(inputs, first, state)[0]).all(-1)[:3], episode[:3] > 0)


def test_attention_is_that_of_a_loop_over_the_window():
    core, inputs, _ = core_and_inputs("transformer", 0, 1)
    [block], hidden = core.blocks, core.input(inputs[:, 0])
    query, key, value = block.project(hidden).view(12, 3, 2, 32).unbind(1)
    rows = []
    for t in range(12):
        seen = range(max(0, t - 3), t + 1)
        scores = [(query[t] * (key[s] + block.distances[..., t - s])).sum(-1) for s in seen]
        weights = (torch.stack(scores) / 32**0.5).softmax(0)
        row = hidden[t] + block.join((weights[..., None] * value[seen]).sum(0).flatten())
        rows.append(core.norm(row + block.dense(row)))
    found, _ = core(inputs[:, :1], torch.zeros(12, 1, dtype=torch.bool), core.initial_state(1))
    torch.testing.assert_close(found[:, 0], torch.stack(rows))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CORES)
def test_acting_equals_learning(make_learner, name, precision):
    sizes = {"env_kwargs": {"length": 0}, "core": name, "precision": precision}
    with make_learner(envs.Counter, normalize_observations=False, **sizes) as learner:
        learner.agent.policy.weight.data.normal_(0, 0.1)
        for rollout in take(learner, 6):
            output, _ = learner.agent(rollout.steps, rollout.state)
            log_prob = output.policy.logits[:-1].gather(-1, rollout.action[..., None])[..., 0]
            allowed = 1e-5 if precision == "float32" else 0.02
            torch.testing.assert_close(log_prob, rollout.log_prob, rtol=0, atol=allowed)
        assert rollout.log_prob.std() > 0.03
        assert learner.update(rollout)["grad_norm"] > 0


def test_use_lstm_is_core_lstm_and_a_resume_keeps_the_core(small):
    assert torchbeast.Config(use_lstm=True) == torchbeast.Config(core="LSTM")
    plain = torchbeast.Config()
    assert plain.model_copy(update={"use_lstm": True}).core == "lstm"
    assert torchbeast.Config(**plain.model_dump() | {"use_lstm": True}).core == "lstm"
    run = {"env": envs.Counter, "xpid": "run", **small}
    torchbeast.train(core="gru", total_steps=20, agent_kwargs={"core_kwargs": {"size": 7}}, **run)
    assert torchbeast.train(total_steps=60, **run).agent.core.cells[0].hidden_size == 7
    for changes, words in [
        ({"use_lstm": True}, "--core cannot change from gru to lstm"),
        ({"use_lstm": True, "core": "gru"}, "--use_lstm contradicts --core gru"),
        ({"agent_kwargs": {"core_kwargs": {"window": 7}}}, "it takes layers"),
    ]:
        with pytest.raises(torchbeast.UsageError, match=words):
            torchbeast.train(total_steps=100, **run | changes)
