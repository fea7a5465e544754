"""`torchbeast export` to ONNX, run by onnxruntime in a process that has no torch."""

import itertools
import pickle

import gymnasium
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Uniform
from support.commands import run
from support.trained import Mixed

import torchbeast
from torchbeast.__main__ import main

pytestmark = pytest.mark.slow

WITHOUT_TORCH = """
import json, pickle, sys
sys.modules.update(dict.fromkeys(["torch", "torchbeast", "gymnasium", "onnx"]))
import numpy, onnxruntime
session = onnxruntime.InferenceSession("policy.onnx")
names = [output.name for output in session.get_outputs()]
first_state = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
answers = []
for rows in pickle.load(open("inputs.pickle", "rb")):
    state = numpy.tile(numpy.float32(first_state), (len(rows[0]["first"]), 1))
    for inputs in rows:
        answers.append(dict(zip(names, session.run(names, inputs | {"state": state}))))
        state = answers[-1].pop("next_state")
pickle.dump(answers, open("outputs.pickle", "wb"))
"""


class Seeing(Mixed):
    """Its observation is one image."""

    def __init__(self, side):
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)

    def observe(self):
        image = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return image, super().observe()[1]


def named(name, nest):
    paths, leaves, _ = optree.tree_flatten_with_path(nest)
    return {
        name + "".join(f"[{key!r}]" for key in at): it for at, it in zip(paths, leaves, strict=True)
    }


def play(policy, env, seed):
    """The inputs of two episodes, and the policy's actions, both by their names."""
    for _ in range(2):
        (observation, info), reward = env.reset(seed=seed), 0.0
        policy.reset()
        for t in range(6):
            wind = {"wind": np.float32(info.get("wind", 0)), "_wind": "wind" in info}
            inputs = named("observation", observation) | named("info", wind)
            action = policy(observation, reward, info)
            yield inputs | {"reward": np.float32(reward), "first": t == 0}, named("action", action)
            observation, reward, _, _, info = env.step(action)


# Each network and each core comes once or more. A network and a core meet only at their features.
@pytest.mark.parametrize(
    ("make_env", "settings"),
    [
        (Mixed, {"network": "normed", "core": "transformer"}),
        (Mixed, {"network": "mlp", "core": "lstm"}),
        (lambda: Seeing(6), {"network": "conv", "core": "gru"}),
        (lambda: Seeing(36), {"network": "nature", "core": "lstm"}),
        (lambda: Seeing(36), {"network": "normed_cnn"}),
        (lambda: Seeing(9), {"network": "resnet"}),
        (lambda: gymnasium.make("Pendulum-v1"), {"agent": "sac"}),
        (envs.Counter, {"agent": "r2d2", "core": "gru"}),
    ],
    ids=["normed", "mlp", "conv", "nature", "normed_cnn", "resnet", "sac", "r2d2"],
)
def test_it_gives_the_same_greedy_actions(make_learner, make_env, settings):
    with make_learner(make_env, info_keys="wind", **settings) as learner:
        learner.update(next(learner.rollouts()))
        for layer in learner.agent.modules():
            if isinstance(layer, torchbeast.PolicyHead):
                layer.weight.data.normal_(0, 0.3)
    folder = learner.run_dir
    main(["export", str(folder), "--greedy", "--output", str(folder / "policy.onnx")])
    assert str(folder.parent).encode() not in (folder / "policy.onnx").read_bytes()

    policy, batches = torchbeast.load(folder, greedy=True), []
    for seeds in ([0], [1, 2, 3]):
        columns = [list(play(policy, make_env(), seed)) for seed in seeds]
        batches.append(optree.tree_map(lambda *it: np.stack(it), *columns))
    inputs = [[row for row, _ in rows] for rows in batches]
    (folder / "inputs.pickle").write_bytes(pickle.dumps(inputs))
    result = run("python", "-c", WITHOUT_TORCH, cwd=folder)
    assert result.returncode == 0, result.stderr
    found = pickle.loads((folder / "outputs.pickle").read_bytes())
    expected = [actions for _, actions in itertools.chain(*batches)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_sampled_actions_are_exported_and_differ(make_learner, capsys):
    import onnxruntime

    with make_learner(Mixed) as learner:
        learner.update(next(learner.rollouts()))
    main(["export", str(learner.run_dir), "--output", str(path := learner.run_dir / "policy.onnx")])
    session = onnxruntime.InferenceSession(path)
    lines = capsys.readouterr().out.splitlines()
    names = [it.name for it in (*session.get_inputs(), *session.get_outputs())]
    assert sorted(line.split(":")[0].strip() for line in lines[2:]) == sorted(names)
    inputs = {
        it.name: np.ones((200, *it.shape[1:]), it.type[7:-1].replace("float", "float32"))
        for it in session.get_inputs()
    }
    assert set(session.run(["action['turn']"], inputs)[0]) == {-1, 0, 1}


class Moody(Uniform):
    """A tracer takes its count for a constant."""

    calls = 0

    def forward(self, step, state):
        Moody.calls += 1
        logits = 9.0 * (torch.arange(3) == Moody.calls % 3).expand(*step.first.shape, 3)
        return torchbeast.Output(torchbeast.Categorical(logits), step.reward), state


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_an_export_that_disagrees_is_not_written(make_learner, capsys, name):
    with make_learner(envs.Counter, Moody) as learner:
        next(learner.rollouts())
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(learner.run_dir), "--output", str(learner.run_dir / name)])
    assert "does not give the policy's action" in capsys.readouterr().err
    assert not (learner.run_dir / name).exists()
