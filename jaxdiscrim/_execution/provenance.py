"""Which code this process runs, so that an executable is stored only under its own source.

The package imports this module first, so the files are recorded before Python reads the others.
"""

import functools
import hashlib
import importlib.util
import inspect
import operator
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "jaxdiscrim"
# The libraries that a trace runs, each with the file that holds its version.
_VERSION_FILES = {
    "jax": "version.py",
    "jaxlib": "version.py",
    "numpy": "version.py",
    "scipy": "version.py",
    "optax": "__init__.py",
}

type _FileState = tuple[int, int, int]


def _read_file_state(path: str) -> _FileState:
    status = os.stat(path)
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def _read_file_states() -> dict[str, _FileState]:
    """The state of every source file, or none if some cannot be read, as in a zip archive."""
    paths = [__file__]
    for directory, _, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        paths += [os.path.join(directory, name) for name in names if name.endswith(".py")]
    for library, name in _VERSION_FILES.items():
        if (spec := importlib.util.find_spec(library)) and spec.origin:
            paths.append(os.path.join(os.path.dirname(spec.origin), name))
    try:
        return {path: _read_file_state(path) for path in sorted(paths)}
    except OSError:
        return {}


_FILE_STATES = _read_file_states()
# By name, each module or class of the package: its live namespace, and a copy from import time.
_NAMESPACES: dict[str, tuple[Mapping[str, Any], dict[str, Any]]] = {}
# Never cleared: JAX keeps the traces that were made under a patch after it is undone.
_patch_detected = threading.Event()


def record_namespaces() -> None:
    """Record what every name in the package is bound to. Called once, as its import ends."""
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] != _PACKAGE:
            continue
        _NAMESPACES[module_name] = vars(module), dict(vars(module))
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__.partition(".")[0] == _PACKAGE:
                name = f"{value.__module__}.{value.__qualname__}"
                _NAMESPACES[name] = vars(value), dict(vars(value))


def detect_patch() -> bool:
    """Whether a function, method or constant of the package has been replaced or reloaded."""
    if not _patch_detected.is_set() and any(_is_patched(*pair) for pair in _NAMESPACES.values()):
        _patch_detected.set()
    return _patch_detected.is_set()


def get_source_digest() -> str | None:
    """A hash of the source that this process runs, or None if the files no longer describe it."""
    if not _FILE_STATES or not _NAMESPACES or detect_patch():
        return None
    try:
        digest = _hash_files()
        is_current = all(_read_file_state(path) == state for path, state in _FILE_STATES.items())
    except OSError:
        return None
    return digest if is_current else None


def get_library_name(value: Any) -> str | None:
    """The name of a function or class that the package bound at import. None for a user's."""
    return _index_callables().get(id(value)) if _NAMESPACES else None


def _is_patched(live: Mapping[str, Any], recorded: dict[str, Any]) -> bool:
    current = dict(live)
    if len(current) == len(recorded) and all(
        map(operator.is_, current.values(), recorded.values())
    ):
        return False
    # Python 3.15 binds the docstring of a dataclass when it is first read.
    names = recorded.keys() - {"__doc__"}
    return any(
        name not in current or current[name] is not recorded[name] for name in names
    ) or not all(_is_added_by_python(name, current[name]) for name in current.keys() - recorded)


def _is_added_by_python(name: str, value: Any) -> bool:
    """Whether this is a submodule, or a cache such as `__slotnames__` or `__warningregistry__`."""
    return isinstance(value, ModuleType) or (name.startswith("__") and not callable(value))


@functools.cache
def _hash_files() -> str:
    digest = hashlib.sha256()
    for path, (modification_time, _, size) in _FILE_STATES.items():
        # Python runs old bytecode after an edit that keeps the size and the second. The time
        # separates such a process from those that follow the next save.
        digest.update(f"{os.path.basename(path)} {modification_time} {size}".encode())
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()


@functools.cache
def _index_callables() -> dict[int, str]:
    """Names by object identity, since a user's object can carry any `__module__` and name."""
    return {
        id(function): f"{namespace}.{name}/{depth}"
        for namespace, (_, recorded) in sorted(_NAMESPACES.items())
        for name, value in recorded.items()
        for depth, function in enumerate(_unwrap_callable(value))
    }


def _unwrap_callable(value: Any) -> Iterator[Any]:
    while callable(value):
        yield value
        is_wrapper = inspect.isfunction(value) or isinstance(value, staticmethod)
        value = getattr(value, "__wrapped__", None) if is_wrapper else None
