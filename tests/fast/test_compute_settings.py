"""--precision, --compile and --acting_device, against the plain agent."""

import subprocess
import sys

import pytest
import torch
from gymnasium import spaces
from support import envs
from support.checks import take

import torchbeast
from torchbeast.agents.precision import in_bfloat16

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.slow
def test_a_stock_run_never_imports_torchs_compiler():
    script = """import sys, torchbeast
for steps in (2000, 4000): torchbeast.train("CartPole-v1", total_steps=steps, xpid="run")
sys.exit("torch._dynamo" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"precision": "bfloat16"}, 0.03),
        ({"acting_device": "CPU", "cuda_graphs": "on"}, 1e-5),
        *(
            pytest.param(
                settings | {"disable_cuda": False, "cuda_graphs": "on"}, 0.03, marks=needs_gpu
            )
            for settings in (
                {"acting_device": "cpu"},
                {"precision": "bfloat16"},
                {"precision": "bfloat16", "compile": True},
            )
        ),
    ],
    ids=str,
)
@pytest.mark.plain
def test_acting_and_learning_agree_with_the_plain_agent(make_learner, settings, tolerance):
    with make_learner(envs.Counter, use_lstm=True, learning_rate=0, **settings) as learner:
        rollout = take(learner, 3)[-1].to(learner.agent.policy.weight.device)
        # The fourth is the first that a CUDA graph replays.
        loss = [learner.update(rollout) for _ in range(5)][-1]["total_loss"]
    output, _ = learner.agent(rollout.steps, rollout.state)
    plain = output.policy.logits[:-1].gather(-1, rollout.action[..., None])[..., 0]
    torch.testing.assert_close(rollout.log_prob, plain, atol=tolerance, rtol=0)
    assert loss == pytest.approx(learner.agent.loss(rollout)[0].item(), rel=tolerance)


@pytest.mark.plain
def test_bfloat16_spares_the_heads_and_ends_with_the_run(make_learner):
    with make_learner(envs.Counter, precision="bfloat16") as learner:
        agent, rollout, seen = learner.agent, take(learner, 1)[0], []
        for layer in (agent.encoder.layers[0], agent.baseline):
            layer.register_forward_hook(lambda _layer, _x, y: seen.append(y.dtype))
        learner.update(rollout)
    agent.loss(rollout)
    assert seen == [torch.bfloat16, torch.float32, torch.float32, torch.float32]


def test_bfloat16_lets_a_head_be_called_with_keywords():
    config = torchbeast.Config(precision="bfloat16")
    agent = torchbeast.ActorCritic(spaces.Discrete(2), spaces.Discrete(3), config)
    features = torch.randn(1, 2, 64).bfloat16()
    with in_bfloat16(agent), torch.autocast("cpu", torch.bfloat16):
        logits = agent.policy(mask=None, features=features).logits
    assert logits.equal(agent.policy(features.float()).logits)


def test_an_absent_acting_device_is_named(make_learner):
    with pytest.raises(torchbeast.UsageError, match="--acting_device cuda:99 is not on this host"):
        make_learner(envs.Counter, acting_device="cuda:99")


@pytest.mark.slow
def test_a_compiled_run_resumes_without_the_compiler(make_learner):
    with make_learner(envs.Counter, compile=True, xpid="run") as compiled:
        for rollout in take(compiled, 3):
            compiled.update(rollout)
        output, _ = compiled.agent(rollout.steps, rollout.state)
        assert "Compiled" in str(output.value.grad_fn) + str(output.value.grad_fn.next_functions)
    with make_learner(envs.Counter, compile=False, xpid="run") as plain:
        torch.testing.assert_close(plain.agent.state_dict(), compiled.agent.state_dict())
        logits = plain.agent(rollout.steps, rollout.state)[0].policy.logits
    torch.testing.assert_close(logits, output.policy.logits)
