"""The key of a stored executable: a hash of everything that tracing and compiling it read."""

import enum
import functools
import hashlib
import itertools
import os
import platform
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax._src.config import trace_context  # The settings in `jit`'s own key have no public name.
from jax.tree_util import Partial, PyTreeDef

from jaxdiscrim._execution.platforms import target
from jaxdiscrim._execution.provenance import get_library_name, get_source_digest
from jaxdiscrim._execution.threads import count_cores

_LITERAL_TYPES = (type(None), bool, int, float, str, bytes)
_CONTAINER_TYPES = (type(None), tuple, list, dict, Partial)
# Every other setting of JAX is in the key, including those that later versions add.
_IGNORED_SETTINGS = re.compile(r"jax_(log_|logging_|explain_|(persistent|compilation)_cache_)")
_CPU_FIELDS = ("vendor_id", "model", "flags", "features", "isa", "cpu part", "cpu implementer")


class UncacheableError(Exception):
    """The program depends on something that a key cannot describe."""


def get_call_signature(leaves: Sequence[Any]) -> list[Any]:
    """What selects an executable within a process, besides structure, shapes and static values."""
    signature = [trace_context(), jax.debug_nans.value or jax.debug_infs.value]
    for leaf in leaves:
        kind = type(leaf)
        if kind is np.ndarray:
            signature.append((kind, leaf.dtype))
        elif isinstance(leaf, jax.Array):
            array = getattr(leaf, "_base_array", leaf)  # A key computes its own sharding slowly.
            signature.append((kind, leaf.dtype, array.weak_type, array.sharding, array.committed))
        else:
            signature.append((kind, getattr(leaf, "dtype", None), getattr(leaf, "weak_type", None)))
    return signature


def compute_cache_key(program: tuple[Any, ...], leaves: Sequence[Any]) -> str:
    """Hash a program, the types of its arguments, and the environment.

    Args:
        program: The kernel, its static arguments, its options and the structure of its arguments.
        leaves: The array arguments.

    Raises:
        UncacheableError: If the program may hold a user's code, or spans several devices.
    """
    if (source_digest := get_source_digest()) is None:
        raise UncacheableError("the package was edited or patched after its import")
    if jax.process_count() > 1 or not jax.sharding.get_abstract_mesh().empty:
        raise UncacheableError("it runs on a mesh")
    if jax.config.values["jax_disable_jit"] or jax.debug_nans.value or jax.debug_infs.value:
        raise UncacheableError("a debugging setting of JAX needs `jit` itself")
    if jax.__version_info__ < (0, 12, 2) and jax.config.values["jax_compilation_cache_dir"]:
        raise UncacheableError("this version of JAX cannot bypass its own cache for one program")
    description = (
        source_digest,
        describe_static(program),
        [_describe_leaf(leaf) for leaf in leaves],
        _describe_settings(),
        _describe_device(_get_default_device()),
        _describe_host(),
    )
    return hashlib.sha256(repr(description).encode()).hexdigest()


def describe_static(value: Any) -> Any:
    """Describe a static value in literals. Types must match exactly, as a subclass is user code."""
    kind = type(value)
    if kind in _LITERAL_TYPES:
        return value
    if kind is tuple:
        return tuple(map(describe_static, value))
    if kind is PyTreeDef:
        return _describe_structure(value)
    if isinstance(value, np.dtype) and value.kind in "biuf":
        return ["dtype", value.str]
    if kind.__module__ == "numpy" and isinstance(value, np.number | np.bool_):
        return ["scalar", value.dtype.str, value.tobytes()]
    if name := get_library_name(value):
        return ["callable", name]
    if isinstance(value, enum.Enum) and (name := get_library_name(kind)):
        return ["member", name, value.name]
    if isinstance(value, tuple) and (name := get_library_name(kind)):
        return ["record", name, describe_static(tuple(value))]
    name = getattr(value, "__qualname__", f"a {kind.__qualname__}")
    raise UncacheableError(f"it depends on {name}, which the package does not define")


def _describe_structure(structure: PyTreeDef) -> list[Any]:
    if (node := structure.node_data()) is None:
        return ["leaf"]
    kind, static_data = node
    return [
        "node",
        kind.__name__ if kind in _CONTAINER_TYPES else describe_static(kind),
        describe_static(tuple(static_data) if kind is dict else static_data),
        *map(_describe_structure, structure.children()),
    ]


def _describe_leaf(leaf: Any) -> tuple[Any, ...]:
    placement = None
    if isinstance(leaf, jax.Array):
        if isinstance(leaf.sharding, jax.NamedSharding) or leaf.sharding.num_devices > 1:
            raise UncacheableError("an argument is on a mesh")
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            implementation = jax.random.key_impl(leaf)
            if not isinstance(implementation, str) or implementation != "threefry2x32":
                raise UncacheableError(f"a key has the generator {implementation!r}")
        if leaf.committed:
            placement = _describe_device(*leaf.devices()), leaf.sharding.memory_kind
    elif not isinstance(leaf, np.ndarray | np.generic | int | float):
        raise UncacheableError(f"an argument is a {type(leaf).__qualname__}")
    abstract_value = jax.typeof(leaf)
    return abstract_value.shape, str(abstract_value.dtype), abstract_value.weak_type, placement


def _describe_settings() -> tuple[Any, ...]:
    settings = {
        name: value
        for name, value in sorted(jax.config.values.items())
        if not _IGNORED_SETTINGS.match(name)
    }
    return (
        settings,
        re.sub(r" at 0x\w+", "", repr(trace_context())),
        target.value,
        # XLA reads its flags once, so these can differ from the environment's.
        jax.extend.backend.get_compile_options(1, 1).SerializeAsString(),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        jax.default_backend(),
        count_cores(),
    )


def _get_default_device() -> Any:
    device = jax.default_device.value
    is_platform = device is None or isinstance(device, str)
    return jax.local_devices(backend=device)[0] if is_platform else device


def _describe_device(device: Any) -> tuple[Any, ...]:
    capability = getattr(device, "compute_capability", None)
    client = device.client
    return device.id, device.device_kind, capability, client.platform, client.platform_version


@functools.cache
def _describe_host() -> tuple[Any, ...]:
    """The interpreter and the instruction set. Different machines may share a home directory."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            first_core = list(itertools.takewhile(str.strip, file))
    except OSError:
        first_core = []
    features = [line for line in first_core if line.lower().startswith(_CPU_FIELDS)]
    return sys.version, sys.flags.optimize, platform.machine(), features or platform.node()
