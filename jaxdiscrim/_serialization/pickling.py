"""Loading pickles of format version 0, which name the private modules of release 0.1.0."""

import importlib
import os
import pickle
from typing import Any

from jaxdiscrim._core.pytree import LIBRARY_TYPES

_RENAMED_TYPES = {"Balls": "TrimmedKMeansParams", "Normals": "TClustParams"}


class _MigratingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("jaxdiscrim.sklearn._"):
            return super().find_class("jaxdiscrim.sklearn", name)
        if not module.startswith("jaxdiscrim._"):
            return super().find_class(module, name)
        name = _RENAMED_TYPES.get(name, name)
        if name in LIBRARY_TYPES:
            return LIBRARY_TYPES[name]
        is_exported = name in importlib.import_module("jaxdiscrim").__all__
        return super().find_class("jaxdiscrim" if is_exported else "jaxdiscrim.results", name)


def load_pickle(path: str | os.PathLike[str]) -> Any:
    """Load a pickle written by any release, 0.1.0 included.

    Later pickles carry a format version, and plain `pickle.load` loads them too. As with any
    pickle, loading a file can run code, so load only files that you trust.

    Args:
        path: A file written by `pickle.dump`. It may contain procedures, models, fits, estimators
            and results, alone or inside other objects.

    Returns:
        The stored object. Fields that are newer than the file have their defaults.
    """
    with open(path, "rb") as file:
        return _MigratingUnpickler(file).load()
