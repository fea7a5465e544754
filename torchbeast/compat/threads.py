"""What the 2019 inference and learner threads ran."""

import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchbeast.compat import nest, nets
from torchbeast.core import vtrace

_inference_lock, _learning_lock = threading.Lock(), threading.Lock()


class EnvOutput(NamedTuple):
    frame: Tensor
    rewards: Tensor
    done: Tensor
    episode_step: Tensor
    episode_return: Tensor


class AgentOutput(NamedTuple):
    action: Tensor
    policy_logits: Tensor
    baseline: Tensor


class Batch(NamedTuple):
    env: Any
    agent: Any


@torch.no_grad()
def inference(
    flags: Any, inference_batcher: Any, model: nn.Module, lock: Any = _inference_lock
) -> None:
    for batch in inference_batcher:
        (frame, reward, done, *_), state = batch.get_inputs()
        inputs = {"frame": frame, "reward": reward, "done": done}, state
        inputs = nest.map(lambda leaf: leaf.to(flags.actor_device, non_blocking=True), inputs)
        with lock:
            outputs = model(*inputs)
        batch.set_outputs(nest.map(Tensor.cpu, outputs))


def learn(
    flags: Any,
    learner_queue: Any,
    model: nn.Module,
    actor_model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: Any,
    stats: dict[str, Any],
    plogger: Any,
    lock: Any = _learning_lock,
) -> None:
    for item in learner_queue:
        (env, acted), state = nest.map(lambda leaf: leaf.to(flags.learner_device), item)
        with lock:
            inputs = dict(zip(("frame", "reward", "done"), env, strict=False))
            answered = AgentOutput._make(model(inputs, state)[0])
            # Row t + 1 holds the action that answered row t, beside its result.
            results, actions = nest.map(lambda leaf: leaf[1:], (env, acted))
            results = EnvOutput._make(results)
            terms = _terms(flags, results, AgentOutput._make(actions), answered)
            optimizer.zero_grad()
            (total := sum(terms.values(), torch.zeros(()))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), flags.grad_norm_clipping)
            optimizer.step()
            scheduler.step()
            actor_model.load_state_dict(model.state_dict())

            returns = results.episode_return[results.done.bool()]
            stats["step"] = stats.get("step", 0) + flags.unroll_length * flags.batch_size
            stats["episode_returns"] = tuple(returns.tolist())
            stats["mean_episode_return"] = returns.float().mean().item()
            stats["mean_episode_step"] = results.episode_step.float().mean().item()
            stats |= {name: term.item() for name, term in {"total_loss": total, **terms}.items()}
            stats["learner_queue_size"] = learner_queue.size()
            plogger.log(stats)
            if math.isnan(stats["mean_episode_return"]):
                stats["mean_episode_return"] = None


def _terms(
    flags: Any, results: EnvOutput, acted: AgentOutput, model: AgentOutput
) -> dict[str, Tensor]:
    """`results` and `acted` are [T, B, ...], and `model` is [T + 1, B, ...]."""
    logits, values = model.policy_logits[:-1], model.baseline[:-1]
    rewards = (
        results.rewards.clamp(-1, 1) if flags.reward_clipping == "abs_one" else results.rewards
    )
    discounts = results.done.logical_not() * flags.discounting
    targets = vtrace.from_logits(
        acted.policy_logits, logits, acted.action, discounts, rewards, values, model.baseline[-1]
    )
    return {
        "pg_loss": nets.compute_policy_gradient_loss(logits, acted.action, targets.pg_advantages),
        "baseline_loss": flags.baseline_cost * nets.compute_baseline_loss(targets.vs - values),
        "entropy_loss": flags.entropy_cost * nets.compute_entropy_loss(logits),
    }
