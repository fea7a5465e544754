"""Finds and calls the code that users name as `module:name`."""

import contextlib
import functools
import gc
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torchbeast.errors import UsageError, did_you_mean

# Packages whose name on PyPI is not the name that they are imported by.
_PYPI_NAMES = {"ale_py": "ale-py", "cv2": "opencv-python", "PIL": "pillow", "yaml": "pyyaml"}


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """For large imports, of whose time the collector would take a seventh, to find nothing."""
    # Only a caller that will turn it on again turns it off, so threads cannot leave it off.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    modules_before = len(sys.modules)
    try:
        yield
    finally:
        # This makes all objects old without a look at them. Young, they would get two or three.
        if len(sys.modules) > modules_before and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` that loads each name from its submodule, or is the submodule, on use.

    A home may be `submodule:name`, for another name.
    """

    @functools.cache
    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"this module of {package} has no attribute {name!r}")
        home, _, own_name = homes[name].partition(":")
        with without_gc():
            module = importlib.import_module(f"{package}.{home}")
        return module if hasattr(module, "__path__") else getattr(module, own_name or name)

    return load


def import_module(name: str, needed_by: str) -> ModuleType:
    """Imports an installed module, or one in the current folder."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UsageError(f"{needed_by}: {name} is not a module name. Write it as in `import`.")
    # Unlike `python -m`, a console script does not look in the current folder.
    top = name.partition(".")[0]
    if not (top in sys.modules or str(Path.cwd()) in sys.path or importlib.util.find_spec(top)):
        sys.path.append(str(Path.cwd()))
    return import_installed(name, needed_by)


def import_installed(name: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise missing_package(error, needed_by) from None


def missing_package(error: ModuleNotFoundError, needed_by: str) -> UsageError:
    module = error.name or str(error)
    package = module.partition(".")[0]
    return UsageError(
        f"{needed_by} needs the module {module}, which is neither installed nor in the current "
        f"folder. If it is on PyPI: pip install {_PYPI_NAMES.get(package, package)}"
    )


def import_callable(path: str, flag: str) -> Callable[..., Any]:
    module_name, _, name = path.partition(":")
    if not name:
        raise UsageError(f"{flag} {path}: write it as module:Name.")
    module = import_module(module_name, f"{flag} {path}")
    found = attribute_at(module, name)
    if not callable(found):
        raise UsageError(
            f"{flag} {path}: {module_name} has no class or function {name}."
            + did_you_mean(name, dir(module))
        )
    return found


def attribute_at(module: ModuleType, dotted_name: str) -> Any:
    """None if there is none."""
    found: Any = module
    for name in dotted_name.split("."):
        found = getattr(found, name, None)
    return found


def is_installed(origin: Path) -> bool:
    """Whether this resolved path is a part of Python, of an installed package, or of ours."""
    folders = [
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        *(entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")),
        str(Path(__file__).parent),  # We may be a checkout.
    ]
    return any(origin.is_relative_to(Path(folder).resolve()) for folder in folders)


def name_of(code: Callable[..., Any]) -> str:
    """The `module:name` under which a run records a class or function."""
    if isinstance(code, functools.partial):
        # Marked as a lambda is: the name alone would build it without its arguments.
        return f"{name_of(code.func)}.<partial>"
    return f"{code.__module__}:{getattr(code, '__qualname__', type(code).__qualname__)}"


def signature_of(code: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(code)
    except ValueError:  # Compiled code may not declare one.
        return inspect.signature(lambda *args, **kwargs: None)


def check_arguments(
    code: Callable[..., Any], positional: int, kwargs: Mapping[str, Any], flag: str
) -> None:
    """Refuses keyword arguments that `code` would not take, before it runs."""
    signature = signature_of(code)
    try:
        signature.bind(*[None] * positional, **kwargs)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[positional:]) or "nothing"
        raise UsageError(f"{name_of(code)}: {error}. Fix {flag}; it takes {takes}.") from None
