"""Storing compiled programs for later processes. Any failure only means compiling again."""

import copyreg
import dataclasses
import logging
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import config as private_config  # The thread-local settings have no public names.
from jax.stages import Compiled

from jaxdiscrim._execution.cache_directory import prepare_directory, read_entry, write_entry
from jaxdiscrim._execution.cache_key import describe_static

logger = logging.getLogger("jaxdiscrim.cache")


@dataclasses.dataclass(frozen=True)
class Entry:
    """The file of one executable for one device. The kernel's `name` is only for the log."""

    directory: Path
    key: str
    name: str

    def load_executable(self) -> Compiled | None:
        """The stored executable, or None if it cannot be loaded."""
        try:
            content = read_entry(self.directory, self.key)
            executable = _deserialize_executable(content)
        except FileNotFoundError:
            return None
        except Exception as error:
            logger.info("Did not load %s: %s", self.name, error)
            return None
        logger.info("Loaded %s", self.name)
        return executable

    def compile_and_store(self, jitted: Any, leaves: Sequence[Any]) -> Compiled | None:
        """Compile `jitted` for `leaves`, or return None if the directory cannot be written."""
        try:
            prepare_directory(self.directory)
        except OSError as error:
            logger.info("Did not cache %s: %s", self.name, error)
            return None
        with private_config.traceback_in_locations_limit(0):  # They slow lowering by a quarter.
            lowered = jitted.lower(*leaves)
        # An executable from JAX's persistent cache serialises without its machine code, and the
        # copy then fails when it runs. This bypasses that cache in this thread alone.
        with private_config.enable_compilation_cache(False):
            executable = lowered.compile()
        try:
            write_entry(self.directory, self.key, _serialize_executable(executable))
        except Exception as error:
            logger.info("Did not store %s: %s", self.name, error)
        else:
            logger.info("Stored %s", self.name)
        return executable


def _serialize_executable(executable: Any) -> bytes:
    from jax.experimental.serialize_executable import serialize

    describe_static(executable.out_tree)  # Raises for values that a pickle may not preserve.
    _register_layout_singleton()
    output_types = list(executable._executable.out_avals)
    if pickle.loads(pickle.dumps(output_types)) != output_types:
        raise pickle.PicklingError(f"a pickle does not preserve the output types {output_types}")
    (device,) = executable.runtime_executable().local_devices()
    return pickle.dumps((device.platform, device.id, serialize(executable)))


def _deserialize_executable(content: bytes) -> Compiled:
    from jax.experimental.serialize_executable import deserialize_and_load

    platform, device_id, (payload, in_tree, out_tree) = pickle.loads(content)
    (device,) = (each for each in jax.local_devices(backend=platform) if each.id == device_id)
    _initialize_lapack()
    return deserialize_and_load(payload, in_tree, out_tree, device.client, [device])


def _register_layout_singleton() -> None:
    """Pickle the default layout by name, as jax 0.12 compares it by identity but pickles a copy.

    Otherwise the outputs of a loaded executable have types that `grad` and `scan` reject.
    """
    layout = getattr(jax.typeof(0), "layout", None)
    if repr(layout) == "AutoLayout":
        copyreg.pickle(type(layout), repr)


def _initialize_lapack() -> None:
    """JAX may bind LAPACK only while it lowers a call to it, which loading skips."""
    from jaxlib.lapack import prepare_lapack_call

    prepare_lapack_call("potrf_ffi", np.float32)
