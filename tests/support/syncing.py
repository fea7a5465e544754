"""Updates on fixed rollouts: by real learners, and by plain PyTorch on the joined batch."""

import math
import os

import torch
from torch import nn

import torchbeast
from support import envs

LENGTH, COLUMNS, UPDATES = 5, 7, 4


class Branching(torchbeast.ActorCritic):
    """Has a layer that only column 0 uses, one that nobody uses, and one that is frozen."""

    def __init__(self, *arguments):
        super().__init__(*arguments, hidden_sizes=[16, 16])
        self.rare, self.unused, self.frozen = (nn.Linear(4, 1) for _ in range(3))
        self.frozen.requires_grad_(False)

    def loss(self, rollout):
        loss, terms = super().loss(rollout)
        if (chosen := rollout.steps.observation[:, rollout.env_id == 0]).numel():
            loss = loss + (self.rare(chosen) - self.frozen(chosen)).square().sum()
        return loss, terms

    def make_optimizer(self):
        self.gradients = []
        # With decay, a gradient of zero is not the same as none.
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=0.01, weight_decay=0.1)
        optimizer.register_step_pre_hook(self.note_gradients)
        return optimizer

    def note_gradients(self, optimizer, *_):
        gradients = [parameter.grad for parameter in optimizer.param_groups[0]["params"]]
        self.gradients.append([None if g is None else whole(g) for g in gradients])


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu().clone()


def weights_of(agent):
    return {name: tensor.cpu().clone() for name, tensor in agent.state_dict().items()}


def fixed_rollout(index, agent, poisoned):
    random = torch.Generator().manual_seed(index)

    def draw(*shape):
        return torch.randn(*shape, generator=random)

    rows, steps = (LENGTH + 1, COLUMNS), (LENGTH, COLUMNS)
    action, first = draw(*rows, 3).argmax(-1), draw(*rows) > 1
    log_prob = -draw(*steps).abs()
    if index == poisoned:
        log_prob[0, -1] = math.nan
    return torchbeast.Rollout(
        torchbeast.Step(draw(*rows, 4), action, draw(*rows), first, {}),
        extras=(),
        action=action[1:],
        log_prob=log_prob,
        terminated=draw(*steps) > 1,
        valid=~first[1:] | log_prob.isnan(),
        policy_version=torch.zeros(steps, dtype=torch.int64),
        state=agent.initial_state(COLUMNS),
        env_id=torch.arange(COLUMNS),
    )


def columns_of(rollout, rank, size):
    return rollout.columns(torch.arange(COLUMNS).tensor_split(size)[rank])


def update_as_a_learner(settings, agent=Branching, poisoned=None, hosts=1):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["GROUP_RANK"] = str(rank % hosts)
    with torchbeast.Learner(envs.Counter, agent, torchbeast.Config(**settings)) as learner:
        start, device = weights_of(learner.agent), learner.agent.policy.weight.device
        metrics, weights = [], []
        for index in range(UPDATES):
            rollout = fixed_rollout(index, learner.agent, poisoned).to(device)
            metrics.append(learner.update(columns_of(rollout, rank, size)))
            weights.append(weights_of(learner.agent))
    return {
        "config": learner.config,
        "start": start,
        "weights": weights,
        "gradients": getattr(learner.agent, "gradients", None),
        "norms": [values["grad_norm"] for values in metrics],
        "row": learner.metrics,
    }


def update_by_the_recipe(settings, rank=0, size=1):
    """With all of its running statistics. A random split into minibatches would differ by rank."""
    settings = settings | {"preset": "recipe", "minibatches": 1, "learning_rate": 0.003}
    with torchbeast.Learner(envs.Counter, config=torchbeast.Config(**settings)) as learner:
        device, norms = learner.agent.policy.weight.device, []
        for index in range(UPDATES):
            rollout = columns_of(fixed_rollout(index, learner.agent, None).to(device), rank, size)
            learner._run.policies.observe(rollout)
            norms.append(learner.update(rollout)["grad_norm"])
        return weights_of(learner.agent), norms


class Plain:
    """The oracle: one model, with no code of the learner's."""

    def __init__(self, result, agent=Branching):
        self.agent = agent(
            envs.Counter.observation_space, envs.Counter.action_space, result["config"]
        )
        self.agent.load_state_dict(result["start"])
        self.optimizer = self.agent.make_optimizer()
        self.norms, self.losses = [], []

    def update(self, rollout, scale=1):
        self.optimizer.zero_grad()
        loss = self.agent.loss(rollout)[0]
        (scale * loss).backward()
        limit = self.agent.config.grad_norm_clipping
        self.norms.append(nn.utils.clip_grad_norm_(self.agent.parameters(), limit).item())
        self.losses.append(loss.item())
        if math.isfinite(self.norms[-1]):
            self.optimizer.step()
