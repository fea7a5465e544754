"""Turns what the user gave as the env into env objects."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from torchbeast.envs import atari
from torchbeast.envs.atari_screen import DrawnAtari
from torchbeast.envs.from_old_api import FromOldApi, Mock, has_old_api
from torchbeast.envs.registry import find_spec
from torchbeast.envs.tasks import Tasks
from torchbeast.errors import UsageError
from torchbeast.importing import (
    check_arguments,
    import_callable,
    import_module,
    missing_package,
    name_of,
    signature_of,
)

AnyEnv = gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]
OneSource = str | Callable[..., Any]
EnvSource = OneSource | Sequence[OneSource]

# Arguments that gymnasium.make keeps for itself.
_MAKE_ARGUMENTS = ("max_episode_steps", "disable_env_checker")


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """A Gymnasium id, `module:id`, `module:callable` or a callable, with its arguments.

    Several tasks are a list of those, or a string with commas. `split` before you `make`.
    """

    source: OneSource | EnvSpec | Sequence[OneSource | EnvSpec]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    use_vector_env: bool = True
    atari_threads: int = 0  # For each vector env. ale-py takes 0 for one a core.

    @property
    def name(self) -> str:
        if isinstance(self.source, EnvSpec):
            return self.source.id
        if callable(self.source):
            return name_of(self.source)
        tasks = self.split()
        return ",".join(
            task.source if isinstance(task.source, str) else task.name for task in tasks
        )

    def split(self) -> list["EnvFactory"]:
        """One for each task."""
        if isinstance(self.source, EnvSpec) or callable(self.source):
            return [self]
        sources = Tasks.names_in(self.source) if isinstance(self.source, str) else self.source
        return [dataclasses.replace(self, source=source) for source in sources]

    def for_other_process(self) -> "EnvFactory":
        """A factory that needs neither this process's registry nor its `__main__`."""
        return dataclasses.replace(self, source=[task._portable_source() for task in self.split()])

    def _portable_source(self) -> Any:
        source: Any = self.source
        if isinstance(source, str) and source.startswith("__main__:"):
            source = self._resolve()
        elif isinstance(source, str):
            source = gymnasium.registry.get(source, source)
        if isinstance(source, EnvSpec):
            entry_points: dict[str, Any] = {
                key: load_env_creator(path)
                for key in ("entry_point", "vector_entry_point")
                if isinstance(path := getattr(source, key), str) and path.startswith("__main__:")
            }
            source = dataclasses.replace(source, **entry_points)
        return source

    def check(self) -> None:
        """Refuses a name that leads nowhere, without building an env."""
        for task in self.split():
            task._resolve()

    def make(self, env_index: int, seed: int, num_envs: int) -> AnyEnv:
        """Builds one env, or one vector env of up to `num_envs` that starts at `env_index`."""
        offers = {
            "env_index": env_index,
            "seed": seed,
            "num_envs": num_envs if self.use_vector_env else 1,
        }
        try:
            target = self._resolve()
            if isinstance(target, EnvSpec):
                env = self._make_from_spec(target, offers)
            else:
                env = target(**self._arguments(target, offers))
        except ModuleNotFoundError as error:
            raise missing_package(error, f"--env {self.name}") from None
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"--env {self.name}: {' '.join(str(error).split())}") from None
        if has_old_api(env):
            return FromOldApi(env, seed)
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise UsageError(
                f"--env {self.name} returned a {type(env).__name__}. "
                "It must return a gymnasium.Env or a gymnasium.vector.VectorEnv."
            )
        return env

    def _resolve(self) -> Callable[..., Any] | EnvSpec:
        if not isinstance(self.source, str):
            assert not isinstance(self.source, Sequence)
            return self.source
        if self.source == "Mock":
            return Mock
        module, colon, name = self.source.partition(":")
        if not colon:
            return find_spec(self.source)
        import_module(module, f"--env {self.source}")
        if name in gymnasium.registry or not name.isidentifier():
            return find_spec(name)
        return import_callable(self.source, "--env")

    def _make_from_spec(self, spec: EnvSpec, offers: Mapping[str, int]) -> AnyEnv:
        if atari.is_atari(spec) and self.kwargs.get("render_mode"):
            return DrawnAtari(spec, **self.kwargs)
        if atari.is_atari(spec):
            vector_env = load_env_creator("ale_py.vector_env:AtariVectorEnv")
            defaults = atari.vector_env_arguments(spec) | {"num_threads": self.atari_threads}
            return vector_env(**self._arguments(vector_env, offers, defaults))
        if spec.vector_entry_point and (self.use_vector_env or not spec.entry_point):
            make: Any = functools.partial(gymnasium.make_vec, spec, num_envs=offers["num_envs"])
            entry_point: Any = spec.vector_entry_point
        else:
            # A group checks every result itself, so Gymnasium's checker would only cost time.
            make = functools.partial(gymnasium.make, spec, disable_env_checker=True)
            entry_point = spec.entry_point
        creator = entry_point if callable(entry_point) else load_env_creator(entry_point)
        return make(**self._arguments(creator, offers, spec.kwargs, unchecked=_MAKE_ARGUMENTS))

    def _arguments(
        self,
        creator: Callable[..., Any],
        offers: Mapping[str, int],
        defaults: Mapping[str, Any] | None = None,
        unchecked: tuple[str, ...] = (),
    ) -> dict[str, Any]:
        """The offers that `creator` names, then `defaults`, then the user's; later wins."""
        named = signature_of(creator).parameters
        arguments = {key: value for key, value in offers.items() if key in named}
        arguments |= {**(defaults or {}), **self.kwargs}
        checked = {k: v for k, v in arguments.items() if k in named or k not in unchecked}
        check_arguments(creator, 0, checked, "--env_kwargs")
        return arguments
