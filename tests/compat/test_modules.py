"""torchbeast.core, and the names in the learners' modules."""

import argparse
import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
from support.checks import read_log

from compat import oracles
from compat.importing import load
from torchbeast.core import environment, file_writer, prof, vtrace


@pytest.fixture(params=["polybeast_learner", "monobeast"])
def learner(request):
    return load(request.param)


@pytest.mark.parametrize("clips", [(1.0, 1.0), (3.7, 2.2), (None, None)])
def test_vtrace_equals_its_definition_and_broadcasts(clips):
    torch.manual_seed(0)
    inputs = [
        torch.randn(6, 2, 1),
        torch.rand(6, 2, 1),
        *torch.randn(2, 6, 2, 3),
        torch.randn(2, 3),
    ]
    expected = oracles.vtrace_by_definition(*inputs, *clips)
    found = vtrace.from_importance_weights(*(x.requires_grad_() for x in inputs), *clips)
    torch.testing.assert_close((found.vs, found.pg_advantages), expected, atol=1e-4, rtol=1e-4)
    assert not found.vs.requires_grad
    with pytest.raises(RuntimeError, match="same number of dimensions: got 3 and 2"):
        vtrace.from_importance_weights(*inputs[:4], torch.zeros(2))


def test_from_logits_keeps_the_gradients_of_its_logs():
    behavior, target = torch.randn(2, 5, 2, 3, requires_grad=True)
    actions, rest = torch.randint(3, (5, 2)), [*torch.rand(3, 5, 2), torch.rand(2)]
    found = vtrace.from_logits(behavior, target, actions, *rest)
    logs = [torch.distributions.Categorical(logits=x).log_prob(actions) for x in (behavior, target)]
    expected = oracles.vtrace_by_definition((logs[1] - logs[0]).detach(), *rest, 1, 1)
    torch.testing.assert_close(tuple(found), (*expected, logs[1] - logs[0], *logs))
    assert [field.requires_grad for field in found] == [False, False, True, True, True]
    assert found._fields[2:] == ("log_rhos", "behavior_action_log_probs", "target_action_log_probs")


def test_the_losses_are_sums(learner):
    logits = torch.tensor([[[1.0, 3.0]], [[2.0, 2.0]]], dtype=torch.float64).log().requires_grad_()
    advantages = torch.tensor([[2.0], [-3.0]], requires_grad=True)
    assert learner.compute_baseline_loss(advantages) == 6.5
    entropy = learner.compute_entropy_loss(logits).item()
    assert entropy == pytest.approx(0.25 * np.log(0.25) + 0.75 * np.log(0.75) + np.log(0.5))
    loss = learner.compute_policy_gradient_loss(logits, torch.tensor([[1], [0]]), advantages)
    assert loss.item() == pytest.approx(-2 * np.log(0.75) + 3 * np.log(0.5))
    loss.backward()
    assert (advantages.grad, logits.grad[1, 0].tolist()) == (None, pytest.approx([1.5, -1.5]))


@pytest.mark.parametrize("use_lstm", [False, True])
def test_the_networks_equal_their_description(learner, use_lstm):
    is_mono = hasattr(learner, "AtariNet")
    weights = oracles.random_weights("monobeast" if is_mono else "polybeast", 5, use_lstm)
    net = learner.Net(*[(4, 84, 84)] * is_mono, num_actions=5, use_lstm=use_lstm)
    assert [name for name, _ in net.named_parameters()] == list(weights)
    net.eval().load_state_dict(weights)
    inputs = oracles.random_inputs(5)
    loose = inputs | {"frame": inputs["frame"].float(), "done": inputs["done"].byte()}
    outputs, state = net(loose, net.initial_state(1))
    action, *found = (
        map(outputs.get, ("action", "policy_logits", "baseline")) if is_mono else outputs
    )
    expected = oracles.logits_and_baseline(weights, **inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(action, found[0].argmax(-1))
    shape = (2, 2, 518) if is_mono else (1, 2, 256)
    assert [leaf.shape for leaf in (*state, *net.initial_state(2))] == [shape] * 4 * use_lstm
    sampled = net.train()(oracles.random_inputs(5, 1, 99), net.initial_state(1))[0]
    assert len((sampled["action"] if is_mono else sampled[0]).unique()) > 1


def test_inference_answers_each_batch_once_without_gradients():
    module, batch, inputs = load("polybeast_learner"), mock.Mock(), oracles.random_inputs(3, 1, 4)
    net = module.Net(3, use_lstm=True)
    batch.get_inputs.return_value = (*inputs.values(), None), net.initial_state()
    module.inference(argparse.Namespace(actor_device="cpu"), [batch], net)
    (((action, logits, _), state),), _ = batch.set_outputs.call_args
    assert (action.shape, logits.shape, state[0].shape) == ((1, 4), (1, 4, 3), (1, 4, 256))
    assert (batch.get_inputs.call_count, logits.requires_grad) == (1, False)


def test_learn_takes_one_update_for_each_item():
    module, inputs = load("polybeast_learner"), oracles.random_inputs(3, 4, 2)
    model, actor = module.Net(3), module.Net(3)
    before = copy.deepcopy(model.state_dict())
    flags = argparse.Namespace(learner_device="cpu", reward_clipping="abs_one", discounting=0.9)
    vars(flags).update(baseline_cost=0.3, entropy_cost=0.1, grad_norm_clipping=0.01)
    vars(flags).update(unroll_length=3, batch_size=2)
    counts = torch.arange(8).view(4, 2)
    frame, reward, done, action = inputs.values()
    acted = action, torch.randn(4, 2, 3), torch.zeros(4, 2)
    items = [
        (((frame, reward, d.byte(), counts, counts / 2), acted), ()) for d in (done, done & False)
    ]
    queue = type("Queue", (list,), {"size": lambda _: 5})(items)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    scheduler, stats, rows = mock.Mock(), {}, []
    writer = argparse.Namespace(log=lambda row: rows.append(dict(row)))
    module.learn(flags, queue, model, actor, optimizer, scheduler, stats, writer)

    logits, values = oracles.logits_and_baseline(before, **inputs)
    ours, theirs = (torch.distributions.Categorical(logits=x) for x in (logits[:-1], acted[1][1:]))
    log_rhos = ours.log_prob(action[1:]) - theirs.log_prob(action[1:])
    targets, advantages = oracles.vtrace_by_definition(
        log_rhos, 0.9 * ~done[1:], reward[1:].clamp(-1, 1), values[:-1], values[-1], 1, 1
    )
    terms = {
        "pg_loss": -(ours.log_prob(action[1:]) * advantages).sum().item(),
        "baseline_loss": 0.15 * (targets - values[:-1]).square().sum().item(),
        "entropy_loss": -0.1 * ours.entropy().sum().item(),
    }
    assert rows[0].pop("episode_returns") == (1, 2.5)
    means = {"mean_episode_return": 1.75, "mean_episode_step": 4.5, "learner_queue_size": 5}
    assert rows[0] == pytest.approx(
        {"step": 6, "total_loss": sum(terms.values()), **means, **terms}, abs=1e-4
    )
    assert np.isnan(rows[1]["mean_episode_return"])
    assert (stats["mean_episode_return"], stats["step"], scheduler.step.call_count) == (None, 12, 2)
    torch.testing.assert_close(actor.state_dict(), model.state_dict())
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert norm.item() == pytest.approx(0.01, rel=1e-3)
    assert all(p.grad is None for p in actor.parameters())
    assert (module.Batch._fields, module.EnvOutput._fields[1]) == (("env", "agent"), "rewards")


def test_an_environment_resets_itself():
    gym_env = mock.Mock(reset=lambda: np.zeros(2))
    gym_env.step.side_effect = [(np.ones(2), 1.5, done, {}) for done in (False, True, False)]
    env = environment.Environment(gym_env)
    assert env.initial()["done"].dtype == torch.uint8
    rows = [
        {k: v.tolist()[0][0] for k, v in env.step(torch.tensor([[2]])).items()} for _ in range(3)
    ]
    assert rows[1] == {
        **{"frame": [0, 0], "reward": 1.5, "done": True},
        **{"episode_return": 3, "episode_step": 2, "last_action": 2},
    }
    assert (rows[2]["episode_step"], env.episode_return.item()) == (1, 1.5)
    assert type(gym_env.step.call_args[0][0]) is int
    env.close()
    gym_env.close.assert_called_once()


def test_a_file_writer_grows_its_columns_and_goes_on_from_its_last_tick(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    writer = file_writer.FileWriter("run", {"a": 1}, tmp_path)
    writer.log(row := {"z": 0.5}), writer.log({"b": "x,y"}, verbose=True)
    assert (row["_tick"], writer.fieldnames) == (0, ["_tick", "_time", "z", "b"])
    with pytest.raises(NotImplementedError):
        writer.log({}, tick=1)
    again = file_writer.FileWriter("run", {"a": 2}, tmp_path)
    again.log({"z": 2})
    folder = (tmp_path / "latest").resolve()
    assert [(r["_tick"], r["z"], r["b"]) for r in read_log(folder)] == [
        ("0", "0.5", None),
        ("1", "", "x,y"),
        ("2", "2", ""),
    ]
    assert (folder / "logs.csv").read_bytes().startswith(b"# _tick,_time,z\n0,")
    assert "LOG | _tick: 1, _time: " in (folder / "out.log").read_text()
    assert json.loads((folder / "meta.json").read_text())["args"] == {"a": 1}
    writer.close(), again.close(successful=False)
    meta = json.loads((folder / "meta.json").read_text())
    assert (meta["args"], meta["successful"], bool(meta["date_end"])) == ({"a": 2}, False, True)
    assert set(meta) - set(file_writer.gather_metadata()) == {"args", "xpid"}
    assert "KEY" not in meta["env"]
    assert (again.basepath, sorted(again.paths)) == (str(folder), ["fields", "logs", "meta", "msg"])


def test_timings(monkeypatch):
    monkeypatch.setattr("timeit.default_timer", iter([0, 1, 10, 13, 19]).__next__)
    timings = prof.Timings()
    timings.time("a"), timings.reset(), timings.time("a"), timings.time("b")
    assert (timings.means(), timings.vars(), timings.stds()["a"]) == (
        {"a": 2, "b": 6},
        {"a": 1, "b": 0},
        1,
    )
    assert [line.strip() for line in timings.summary("Hi").splitlines()] == [
        "Hi",
        "b: 6000.000000ms +- 0.000000ms (75.00%)",
        "a: 2000.000000ms +- 1000.000000ms (25.00%)",
        "Total: 8000.000000ms",
    ]


def test_a_file_writer_ends_the_half_row_of_a_killed_run(tmp_path):
    writer = file_writer.FileWriter("run", rootdir=tmp_path)
    writer.log({"z": 1}), writer.close()
    with (logs := tmp_path / "run" / "logs.csv").open("a") as file:
        file.write("1,17")
    again = file_writer.FileWriter("run", rootdir=tmp_path)
    again.log({"z": 2}), again.close()
    assert [line.count(",") for line in logs.read_text().splitlines()] == [2, 2, 1, 2]
