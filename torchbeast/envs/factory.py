"""Turns what the user gave as the env into env objects, and says which task each env runs."""

import collections
import contextlib
import dataclasses
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from torchbeast.envs import atari
from torchbeast.envs.atari import DrawnAtari
from torchbeast.envs.games import Game, as_game
from torchbeast.envs.old_gym import FromOldApi, Mock, has_old_api
from torchbeast.envs.registry import PackedRegistry, find_spec, portable
from torchbeast.errors import UsageError
from torchbeast.importing import (
    check_arguments,
    import_callable,
    import_module,
    missing_package,
    name_of,
    signature_of,
)

MAX_TASKS = 1024
# The tasks take turns this often over the indices, so that each server and learner has them all.
_TURNS = 8

AnyEnv = gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any] | Game
OneSource = str | Callable[..., Any]
EnvSource = OneSource | Sequence[OneSource]

# Arguments that gymnasium.make keeps for itself.
_MAKE_ARGUMENTS = ("max_episode_steps", "disable_env_checker")


class Tasks(NamedTuple):
    """Which of the several envs in --env each index runs."""

    names: list[str]  # As the log shows them.
    first_env: int
    run_length: int  # Of neighbours that share a task, and so can share a vector env.

    @staticmethod
    def names_in(env: str) -> list[str]:
        names = [name.strip() for name in env.split(",") if name.strip()]
        if not 1 <= len(names) <= MAX_TASKS:
            raise UsageError(f"--env takes 1 to {MAX_TASKS} envs, with commas between them.")
        return names

    @staticmethod
    def of_run(env: str, env_ids: range, vector_size: int = 1) -> "Tasks":
        names, seen = [], collections.Counter[str]()
        for name in Tasks.names_in(env):
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        each, rest = divmod(len(env_ids), len(names))
        if not each:
            raise UsageError(f"--num_actors must be at least {len(names)}, one for each task.")
        if vector_size > 1:
            return Tasks(names, env_ids.start, vector_size)
        lengths = range(1, 1 if rest else each // _TURNS + 1)
        return Tasks(names, env_ids.start, max((n for n in lengths if each % n == 0), default=1))

    def of(self, env_id: int) -> int:
        return (env_id - self.first_env) // self.run_length % len(self.names)


def is_same_env(one: str, other: str) -> bool:
    """An id is the same with or without the module that registers it."""

    def short(env: str) -> list[str]:
        return [re.sub(r"^[\w.]+:(?=.*[-/])", "", name.strip()) for name in env.split(",")]

    return short(one) == short(other)


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """A Gymnasium id, `module:id`, `module:callable` or a callable, with its arguments.

    Several tasks are a list of those, or a string with commas. `split` before you `make`.
    """

    source: OneSource | EnvSpec | Sequence[OneSource | EnvSpec]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    use_vector_env: bool = True
    atari_threads: int = 1  # For each vector env. ale-py's own default ignores the affinity.
    registry: PackedRegistry | None = None  # Of the process that it came from.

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

    @property
    def takes_num_envs(self) -> bool:
        """Whether a vector env of it has the size that `make` asks for."""
        target = self._resolve()
        if isinstance(target, EnvSpec):
            is_named = atari.is_atari(target) or bool(target.vector_entry_point)
        else:
            is_named = "num_envs" in signature_of(target).parameters
        return is_named and self.use_vector_env and "num_envs" not in self.kwargs

    def for_other_process(self) -> "EnvFactory":
        """A factory that needs neither this process's registry nor its `__main__`."""
        sources = [task._portable_source() for task in self.split()]
        return dataclasses.replace(self, source=sources, registry=PackedRegistry())

    def pack(self) -> "PackedFactory":
        try:
            return PackedFactory(self.name, cloudpickle.dumps(self.for_other_process()))
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"The env {self.name} cannot be sent to a server process ({error}). "
                "Create that object inside the factory, or set num_servers=0."
            ) from None

    def _portable_source(self) -> Any:
        source: Any = self.source
        if isinstance(source, str) and source.startswith("__main__:"):
            source = self._resolve()
        elif isinstance(source, str):
            source = gymnasium.registry.get(source, source)
        return portable(source) if isinstance(source, EnvSpec) else source

    def import_code(self, tasks: Iterable[int]) -> None:
        """Runs the modules of these tasks, and builds nothing."""
        wanted = set(tasks)
        for target in (it._resolve() for task, it in enumerate(self.split()) if task in wanted):
            if isinstance(target, EnvSpec) and isinstance(target.entry_point, str):
                # `make` words what is missing.
                with contextlib.suppress(ImportError, gymnasium.error.DependencyNotInstalled):
                    load_env_creator(target.entry_point)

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
        with self._naming_what_is_missing():
            target = self._resolve()
            if isinstance(target, EnvSpec):
                env = self._make_from_spec(target, offers)
            else:
                env = target(**self._arguments(target, offers))
        if game := as_game(env):
            return game
        if not isinstance(env, VectorEnv) and attribute_of(env, "is_vector_env"):
            raise UsageError(
                f"--env {self.name} is a batch of envs, but no gymnasium.vector.VectorEnv. If it "
                "steps torch tensors, give polybeast --vector_env tensor."
            )
        if has_old_api(env):
            return FromOldApi(env, seed)
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise UsageError(
                f"--env {self.name} returned a {type(env).__name__}. "
                "It must return a gymnasium.Env, a gymnasium.vector.VectorEnv or a PettingZoo env."
            )
        return env

    def make_batch(self, **offers: Any) -> Any:
        """For --vector_env tensor: whatever it returns, given those of `offers` that it names."""
        with self._naming_what_is_missing():
            target, defaults = self._resolve(), None
            if isinstance(spec := target, EnvSpec):
                target = _creator_of(spec.vector_entry_point or spec.entry_point)
                defaults = {name: it for name, it in spec.kwargs.items() if name not in offers}
                if spec.additional_wrappers:
                    raise UsageError(f"--env {spec.id} has wrappers, which a batch cannot take.")
                # As `gymnasium.make_vec` passes it. A creator that takes none is refused below.
                if spec.max_episode_steps:
                    defaults["max_episode_steps"] = spec.max_episode_steps
            assert callable(target)
            return target(**self._arguments(target, offers, defaults))

    @contextlib.contextmanager
    def _naming_what_is_missing(self) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError as error:
            raise missing_package(error, f"--env {self.name}") from None
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"--env {self.name}: {' '.join(str(error).split())}") from None

    def _resolve(self) -> Callable[..., Any] | EnvSpec:
        if self.registry:
            self.registry.restore()
        (source,) = (task.source for task in self.split())  # A lone task may come in a list.
        if not isinstance(source, str):
            assert not isinstance(source, Sequence)
            return source
        if source == "Mock":
            return Mock
        module, colon, name = source.partition(":")
        if not colon:
            return find_spec(source)
        import_module(module, f"--env {source}")
        if name in gymnasium.registry or not all(map(str.isidentifier, name.split("."))):
            return find_spec(name)
        return import_callable(source, "--env")

    def _make_from_spec(self, spec: EnvSpec, offers: Mapping[str, int]) -> AnyEnv:
        if atari.is_atari(spec) and self.kwargs.get("render_mode"):
            return DrawnAtari(spec, **self.kwargs)
        if atari.is_atari(spec):
            vector_env = load_env_creator("ale_py.vector_env:AtariVectorEnv")
            defaults = atari.vector_env_arguments(spec) | {"num_threads": self.atari_threads}
            return vector_env(**self._arguments(vector_env, offers, defaults))
        if spec.vector_entry_point and (not spec.entry_point or self._suits_vector_env(spec)):
            arguments = self._arguments(_creator_of(spec.vector_entry_point), offers, spec.kwargs)
            return gymnasium.make_vec(spec, **{"num_envs": offers["num_envs"], **arguments})
        creator = _creator_of(spec.entry_point)
        arguments = self._arguments(creator, offers, spec.kwargs, unchecked=_MAKE_ARGUMENTS)
        return _make_with(spec, creator, offers["seed"], arguments)

    def _suits_vector_env(self, spec: EnvSpec) -> bool:
        """Whether that can be all that the id and the user's arguments ask for."""
        if not self.use_vector_env or spec.additional_wrappers:
            return False
        names = [*spec.kwargs, *self.kwargs, *["max_episode_steps"] * bool(spec.max_episode_steps)]
        try:
            signature_of(_creator_of(spec.vector_entry_point)).bind_partial(**dict.fromkeys(names))
        except TypeError:
            return False
        return True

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


class PackedFactory(NamedTuple):
    """For a process that passes it on to workers, and so need not import the env's code."""

    name: str
    data: bytes


class _IsVectorEnv(Exception):
    """Carries one past `gymnasium.make`, which would refuse it."""


def attribute_of(env: Any, name: str) -> Any:
    """None if it has none. Gymnasium's wrappers do not pass attributes on."""
    return getattr(env, name, getattr(getattr(env, "unwrapped", None), name, None))


def _creator_of(entry_point: Any) -> Callable[..., Any]:
    return entry_point if callable(entry_point) else load_env_creator(entry_point)


def _make_with(
    spec: EnvSpec, creator: Callable[..., Any], seed: int, arguments: dict[str, Any]
) -> AnyEnv:
    """`gymnasium.make`, for any entry point that would work as a factory."""

    def create(**kwargs: Any) -> Any:
        if isinstance(env := creator(**kwargs), VectorEnv):
            raise _IsVectorEnv(env)
        return FromOldApi(env, seed) if has_old_api(env) else env

    if hasattr(creator, "metadata"):
        create.metadata = creator.metadata  # type: ignore[attr-defined]
    # A group checks every result itself, so Gymnasium's checker would only cost time.
    arguments = {"disable_env_checker": True, **arguments}
    try:
        env = gymnasium.make(dataclasses.replace(spec, entry_point=create), **arguments)
    except _IsVectorEnv as found:
        if spec.additional_wrappers or arguments.get("max_episode_steps", spec.max_episode_steps):
            raise UsageError(
                f"--env {spec.id} builds a vector env, which can take neither the id's wrappers "
                "nor its max_episode_steps. Put those inside it."
            ) from None
        return found.args[0]
    if env.unwrapped.spec:
        env.unwrapped.spec.entry_point = spec.entry_point
    return env
