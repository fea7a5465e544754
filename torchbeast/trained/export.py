"""`torchbeast export`: one step of a policy, as a program for torch alone, or for ONNX."""

import copy
import functools
import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from torchbeast.acting.layout import made_up_step
from torchbeast.acting.probes import make_greedy
from torchbeast.agents.agent import Agent, last_env_id
from torchbeast.agents.critic_keys import CriticKeys
from torchbeast.agents.data import Nest, Step
from torchbeast.agents.env_actions import EnvActions, torch_dtype
from torchbeast.envs.spaces import Leaf, flatten_actions
from torchbeast.errors import UsageError
from torchbeast.files import replace_atomically
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.runs.checkpoints import load_checkpoint
from torchbeast.runs.directory import find_checkpoint
from torchbeast.runs.saved_agents import (
    choose_policy,
    env_spaces_of,
    restore_agent,
    settings_of_agent,
)
from torchbeast.settings.commands import ExportCommand
from torchbeast.settings.policies import listed
from torchbeast.trained.export_check import ROWS, Call, Inputs, by_name, check_agrees
from torchbeast.trained.export_onnx import to_onnx
from torchbeast.trained.outputs import check_output, require

# The tracer takes a size of 1 for a constant.
_TRACED_BATCH_SIZE = 7


@torch.no_grad()
def export_run(run: str, command: ExportCommand) -> str:
    """Returns words that say what was written, and how to call it."""
    path = find_checkpoint(run, command.savedir)
    # Each policy has a file of its own, and its name may be any text.
    own_name = re.sub(r"[^\w.-]", "_", f"-{command.policy}") if command.policy else ""
    usual = path.with_name(f"{path.stem}{own_name}.pt2")
    output = check_output(command.output or usual, "--output", [".pt2", ".onnx"])
    is_onnx = output.suffix.lower() == ".onnx"
    for package in ("onnx", "onnxscript", "onnxruntime") * is_onnx:
        require(package, "An export to ONNX")
    saved = choose_policy(load_checkpoint(path), command.policy)
    given = command.model_dump(exclude_unset=True, include={"agent", "agent_kwargs"})
    config = settings_of_agent(path, saved, given, "--agent module:name")
    env_spaces = env_spaces_of(saved)
    agent, players = restore_agent(path, saved, env_spaces, config), saved["players"]
    if command.greedy:
        make_greedy(agent, env_spaces, torch.device("cpu"))
    program = _Program(agent, env_spaces, players)
    inputs = _example_inputs(program, env_spaces, players)
    action, _ = program(**inputs)
    torch.manual_seed(0)
    trial = _random_inputs(inputs, program, players, ROWS)
    exported = _trace(program, inputs)
    numbers = listed([f"{number} for {env_spaces.players[number]}" for number in players])
    contents, call = (
        to_onnx(exported, inputs, action, program.initial_state[0])
        if is_onnx
        else _to_pt2(exported)
    )
    check_agrees(program, call, trial, command.greedy)
    with replace_atomically(output) as file:
        file.write(contents)
    usage = f"action, state = policy({', '.join(inputs).replace('player', 'player=player')})"
    described = inputs | {"action": action}
    if is_onnx:
        usage, described = (
            "Its inputs, and then its outputs:",
            described | {"next_state": inputs["state"]},
        )
    return "\n".join(
        [
            f"Wrote {output}, with {'greedy' if command.greedy else 'sampled'} actions",
            usage,
            *_describe(described),
            *[f"player is {numbers}"] * ("player" in inputs),
        ]
    )


class _Program(nn.Module):
    """The agent's state and its last action travel as one tensor, so callers need no nests."""

    initial_state: Tensor  # [1, S]

    def __init__(self, agent: Agent, env_spaces: EnvSpaces, players: Sequence[int]) -> None:
        super().__init__()
        self.keys = CriticKeys.of(agent, env_spaces.is_wrapped)
        self._players = players
        self.agent, self.env_actions = agent, EnvActions(env_spaces.action_space)
        leaves, structure = flatten_actions(env_spaces.action_space)
        memory = agent.initial_state(1), structure.unflatten([_zeros(leaf, 1) for leaf in leaves])
        tensors, self._structure = optree.tree_flatten(memory)
        self._layout = [(leaf.shape[1:], leaf.dtype) for leaf in tensors]
        # A choice is small enough to be exact in float32. The agent's own integers may not be.
        is_wide = any(
            leaf.dtype in (torch.float64, torch.int64, torch.int32)
            for leaf in optree.tree_leaves(memory[0])
        )
        self._dtype = torch.float64 if is_wide else torch.float32
        self.register_buffer("initial_state", self._pack(memory))

    def forward(
        self,
        observation: Nest,
        reward: Tensor,
        first: Tensor,
        state: Tensor,
        info: dict[str, Tensor] | None = None,
        player: Tensor | None = None,
    ) -> tuple[Nest, Tensor]:
        """Leaves are [B, ...]. Returns the action as the env takes it, and the next state."""
        if len(self._players) == 1:
            player = torch.full_like(first, self._players[0], dtype=torch.int64)
        agent_state, last_action = self._unpack(state)
        results = optree.tree_map(functools.partial(_zero_at, first), (last_action, reward))
        observation = self.keys.fill_in(observation, first)
        env_id = torch.full_like(first, last_env_id(self.agent), dtype=torch.int64)
        step = Step(observation, results[0], results[1], first, info or {}, player, env_id)
        (action, *_), agent_state = self.agent.act(
            optree.tree_map(lambda leaf: leaf[None], step), agent_state
        )
        action = optree.tree_map(lambda leaf: leaf[0], action)
        return self.env_actions(action), self._pack((agent_state, action))

    def _pack(self, memory: Nest) -> Tensor:
        leaves = self._structure.flatten_up_to(memory)
        return torch.cat([leaf[..., None].flatten(1).to(self._dtype) for leaf in leaves], 1)

    def _unpack(self, state: Tensor) -> Nest:
        parts = state.split([shape.numel() for shape, _ in self._layout], 1)
        # Copies, because an agent may write to its state.
        return self._structure.unflatten(
            part.reshape(state.shape[0], *shape).to(dtype, copy=True)
            for part, (shape, dtype) in zip(parts, self._layout, strict=True)
        )


def _zero_at(first: Tensor, leaf: Tensor) -> Tensor:
    return leaf.masked_fill(first.view(-1, *[1] * (leaf.dim() - 1)), 0)


def _zeros(leaf: Leaf, batch_size: int) -> Tensor:
    return torch.zeros(batch_size, *leaf.shape, dtype=torch_dtype(leaf.dtype))


def _example_inputs(
    program: _Program, env_spaces: EnvSpaces, players: Sequence[int]
) -> dict[str, Nest]:
    step = optree.tree_map(lambda leaf: leaf[0], made_up_step(env_spaces, _TRACED_BATCH_SIZE))
    return {
        "observation": program.keys.hide(step.observation),
        "reward": step.reward,
        "first": step.first,
        "state": program.initial_state.repeat(_TRACED_BATCH_SIZE, 1),
        **({"info": step.info} if step.info else {}),
        **({"player": step.player + players[0]} if len(players) > 1 else {}),
    }


def _random_inputs(like: Inputs, program: _Program, players: Sequence[int], count: int) -> Inputs:
    """For `count` envs, a few steps into their episodes. Some have just begun a new one."""
    (space := copy.deepcopy(program.keys.visible)).seed(count)
    structure = optree.tree_structure(like["observation"])
    state = program.initial_state.repeat(count, 1)
    for age in range(3):
        samples = zip(*(structure.flatten_up_to(space.sample()) for _ in range(count)), strict=True)
        observation = structure.unflatten(torch.tensor(np.array(it)) for it in samples)
        inputs = optree.tree_map(
            lambda leaf: torch.ones_like(leaf[:1]).repeat_interleave(count, 0), like
        )
        inputs["observation"] = optree.tree_map(_tamed, like["observation"], observation)
        inputs |= {"reward": torch.randn(count), "state": state}
        inputs["first"] = torch.arange(count) % (3 if age else 1) == 2 * bool(age)
        if "player" in inputs:
            inputs["player"] = torch.tensor(players).repeat(count)[:count]
        state = program(**optree.tree_map(torch.clone, inputs))[1]
    return inputs


def _tamed(like: Tensor, values: Tensor) -> Tensor:
    """A Box's bounds may be as large as a float, and no real observation is."""
    values = values.to(like.dtype)
    return (
        values.where(values.abs() < 1e6, torch.randn_like(values))
        if values.is_floating_point()
        else values
    )


def _as_arguments(inputs: Inputs) -> tuple[tuple[Nest, ...], Inputs]:
    by_place = tuple(it for name, it in inputs.items() if name != "player")
    return by_place, {name: it for name, it in inputs.items() if name == "player"}


def _trace(program: _Program, inputs: dict[str, Nest]) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    shapes = {name: optree.tree_map(lambda _: {0: batch}, it) for name, it in inputs.items()}
    # The file cannot hold buffers that are different parts of one array.
    for buffer in program.buffers():
        buffer.data = buffer.clone(memory_format=torch.contiguous_format)
    try:
        with warnings.catch_warnings():
            # torch warns of what its own LSTM does.
            warnings.filterwarnings("ignore", ".*_flat_weights")
            return torch.export.export(
                program, *_as_arguments(inputs), dynamic_shapes=shapes, strict=False
            )
    except Exception as error:  # The same call has just run, so the cause is the tracing.
        cause = " ".join(str(error).strip().splitlines()[:2])
        raise UsageError(
            f"torch.export cannot follow {type(program.agent).__name__} ({cause}). Keep NumPy, "
            "len(tensor) and branches on tensors out of its forward, or use torchbeast.load."
        ) from error


def _to_pt2(exported: torch.export.ExportedProgram) -> tuple[bytes, Call]:
    """The file's contents, and a call of what they hold."""
    torch.export.save(exported, file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()

    def call(inputs: Inputs) -> Nest:
        by_place, named = _as_arguments(inputs)
        return module(*by_place, **named)

    return file.getvalue(), call


def _describe(nests: dict[str, Any]) -> list[str]:
    lines = []
    for place, leaf in by_name(nests).items():
        shape = ", ".join(["B", *map(str, leaf.shape[1:])])
        lines.append(f"  {place}: {str(leaf.dtype).removeprefix('torch.')} [{shape}]")
    return lines
