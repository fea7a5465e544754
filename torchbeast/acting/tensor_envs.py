"""--vector_env tensor: one batch of envs that takes and returns torch tensors, in the learner."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import optree
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from torchbeast.agents.data import Nest
from torchbeast.agents.env_actions import EnvActions, torch_dtype
from torchbeast.envs.factory import EnvFactory, attribute_of
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised
from torchbeast.envs.old_gym import convert_space
from torchbeast.envs.seeds import env_seed
from torchbeast.envs.spaces import Leaf, flatten_space
from torchbeast.envs.values import info_leaves, part_of
from torchbeast.errors import UsageError
from torchbeast.fleet.events import EventLog
from torchbeast.fleet.handshake import EnvSpaces, encode_options
from torchbeast.settings.config import Config
from torchbeast.settings.sizes import Share

# Gymnasium's name, and ManiSkill's.
_FINAL_KEYS = "final_obs", "final_observation"


class Seen(NamedTuple):
    """What N envs show, [N, ...], in tensors that the env will not write to."""

    observation: Nest
    info: dict[str, Tensor]


class Stepped(NamedTuple):
    """The result of one step of N envs."""

    seen: Seen
    reward: Tensor  # [N], as are the next two.
    terminated: Tensor
    truncated: Tensor
    final: Seen | None  # Of the envs that were reset in this step, if they give that.


class TensorEnvs:
    """Builds and resets the batch, and checks what it returns. It stands in for a `Fleet`."""

    def __init__(
        self, config: Config, share: Share, factory: EnvFactory, resumes: int, device: torch.device
    ) -> None:
        self.env_ids, self._device = share.env_ids, device
        self.description = f"envs {len(self.env_ids)}, as tensors in the learner"
        self.event_log, self._name = EventLog(), factory.name
        self.vector_size = 1
        self.options = json.loads(encode_options(config.env_options) or b"{}")
        seed, count = env_seed(config.seed, self.env_ids[0], resumes, 0), len(self.env_ids)
        with self._calling("its constructor"):
            self._env = factory.make_batch(
                num_envs=count, device=device, env_index=self.env_ids[0], seed=seed
            )
        try:
            self._inspect(factory.takes_num_envs)
            with self._calling("reset"):
                observation, info = self._env.reset(seed=seed, **self._reset_arguments())
            shapes = {key: getattr(info.get(key), "shape", ()) for key in config.info_keys}
            self._info_shapes = [(key, tuple(shape[1:])) for key, shape in shapes.items()]
            self.first_seen = self._read(observation, info)
            self._env_device = part_of(observation, self._paths[0], self._leaves[0]).device
        except BaseException:
            self.close()
            raise
        self._env_actions = EnvActions(self._action_space).to(device)

    def env_spaces(self) -> EnvSpaces:
        return EnvSpaces(self._observation_space, self._action_space, self._info_shapes, False)

    def last_fault(self) -> str:
        """None is survived: an env of a batch cannot be built anew."""
        return ""

    def step(self, action: Nest) -> Stepped:
        """Takes actions as an agent samples them, [N, ...]."""
        with self._calling("step"):
            result = self._env.step(
                optree.tree_map(lambda it: it.to(self._env_device), self._env_actions(action))
            )
            observation, *scalars, info = result
            reward, terminated, truncated = (
                value.reshape(len(self.env_ids)).to(self._device, dtype, copy=True)
                for value, dtype in zip(
                    scalars, (torch.float32, torch.bool, torch.bool), strict=True
                )
            )
        final = None
        if key := next((key for key in _FINAL_KEYS if key in info), None):
            if self.mode is AutoresetMode.NEXT_STEP:
                raise UsageError(
                    'The env resets on the same step, but metadata["autoreset_mode"] does not say '
                    "so. Set it to AutoresetMode.SAME_STEP."
                )
            final = self._read(info[key], info.get("final_info", info))
        return Stepped(self._read(observation, info), reward, terminated, truncated, final)

    def reset(self, mask: Tensor | None = None) -> Seen:
        """Resets all envs, or those of `mask` [N]."""
        arguments = self._reset_arguments()
        if mask is not None:
            mask = mask.to(self._env_device, copy=True)
            arguments["options"] = {**arguments.get("options", {}), "reset_mask": mask}
        with self._calling("reset"):
            observation, info = self._env.reset(**arguments)
        return self._read(observation, info)

    def close(self) -> None:
        if close := getattr(self._env, "close", None):
            close()

    def _inspect(self, takes_num_envs: bool) -> None:
        env, wanted = self._env, len(self.env_ids)
        names = "num_envs", "single_observation_space", "single_action_space"
        found = {name: attribute_of(env, name) for name in names}
        if missing := [name for name in names if found[name] is None]:
            raise UsageError(
                f"--vector_env tensor needs Gymnasium's vector API, but the {type(env).__name__} "
                f"from {self._name} has no {missing[0]}."
            )
        if (count := found["num_envs"]) != wanted:
            raise UsageError(
                f"--env {self._name} makes {count} envs, but this learner needs {wanted}. Give the "
                f"factory a num_envs argument, or set --num_actors to {count} for each learner."
            )
        self.vector_size = 1 if takes_num_envs else count
        self._observation_space, self._action_space = (convert_space(found[it]) for it in names[1:])
        self._leaves, self._structure = flatten_space(self._observation_space, "observation")
        self._paths = self._structure.paths()
        # Isaac Lab and mjlab say only that they are vector envs. They reset on the same step.
        usual = AutoresetMode.SAME_STEP if attribute_of(env, "is_vector_env") else None
        if not (mode := (getattr(env, "metadata", None) or {}).get("autoreset_mode", usual)):
            raise UsageError(
                f"--env {self._name} does not say when its envs reset. Set its "
                'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode. For ManiSkill, '
                "wrap the env in ManiSkillVectorEnv."
            )
        # ManiSkill's names the same mode either way.
        if getattr(env, "auto_reset", True) is False:
            raise UsageError(f"--env {self._name} never resets its envs. Give it auto_reset=True.")
        self.mode = AutoresetMode(mode)

    def _reset_arguments(self) -> dict[str, Any]:
        return {"options": copy.deepcopy(self.options)} if self.options else {}

    def _read(self, observation: Any, info: Mapping[str, Any]) -> Seen:
        try:
            parts = zip(self._paths, self._leaves, strict=True)
            leaves = [self._fitted(leaf, part_of(observation, at, leaf)) for at, leaf in parts]
        except ValueError as error:
            raise UsageError(f"--env {self._name}: {error}.") from None
        return Seen(self._structure.unflatten(leaves), self._read_info(info))

    def _fitted(self, leaf: Leaf, value: Any) -> Tensor:
        shape, dtype = (len(self.env_ids), *leaf.shape), torch_dtype(leaf.dtype)
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise ValueError(f"{leaf.name} is a {kind}, not a tensor. Drop --vector_env tensor")
        if value.shape != shape:
            raise ValueError(
                f"{leaf.name} is {list(value.shape)}, but its space says {list(shape)}"
            )
        # A check of each value would wait for the GPU.
        if not dtype.is_floating_point and torch.promote_types(value.dtype, dtype) != dtype:
            raise ValueError(f"{leaf.name} is {value.dtype}, which its {leaf.dtype} may not hold")
        return value.detach().to(self._device, dtype, copy=True)

    def _read_info(self, info: Mapping[str, Any]) -> dict[str, Tensor]:
        read, count = {}, len(self.env_ids)
        for leaf in info_leaves(self._info_shapes)[::2]:
            key, shape = leaf.name, (count, *leaf.shape)
            try:
                value = torch.as_tensor(info.get(key, 0.0)).detach().to(self._device, torch.float32)
                value = value.reshape(shape) if value.dim() else value.expand(shape)
            except (TypeError, ValueError, RuntimeError):
                raise UsageError(
                    f"info[{key!r}] must be a tensor {list(shape)}, as at the first reset. Fix it, "
                    "or drop it from --info_keys."
                ) from None
            is_there = torch.as_tensor(info.get(f"_{key}", key in info), device=self._device)
            is_there = is_there & value[..., None].flatten(1).isfinite().all(1)
            read[key], read[f"_{key}"] = where(is_there, value, 0.0), is_there
        return read

    @contextlib.contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except ENV_EXCEPTIONS as error:
            raise env_raised(error, self.env_ids, method) from error


def where(mask: Tensor, ones: Tensor, others: Tensor | float) -> Tensor:
    """`torch.where` for `mask` [N] and values [N, ...]."""
    return ones.where(mask.view(-1, *[1] * (ones.dim() - 1)), others)
