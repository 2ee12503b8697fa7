"""Compiling kernels, with the XLA options that suit them, or loading them from the disk cache."""

import functools
import gc
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import jax.extend.backend
import jaxlib.version
from jax.tree_util import PyTreeDef, default_registry

from jaxdiscrim._core.memory import align_buffer
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._execution.cache_directory import get_cache_directory
from jaxdiscrim._execution.cache_key import compute_cache_key, get_call_signature
from jaxdiscrim._execution.executables import Entry, logger
from jaxdiscrim._execution.platforms import trace_per_platform
from jaxdiscrim._execution.progress import show_compilation_progress
from jaxdiscrim._execution.provenance import detect_patch

# XLA rejects unknown options, so each is passed only to the versions it was benchmarked on.
_JAXLIB_VERSION = jaxlib.version.__version_info__[:2]
_WIDE_VECTOR_OPTIONS = {"xla_cpu_prefer_vector_width": 512} if _JAXLIB_VERSION == (0, 12) else {}
_SERIAL_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_MAX_CACHED_SHAPES = 32
_MAX_PROGRAMS_PER_SHAPE = 256
# Below this entry count, dispatching a kernel to another thread costs more than it saves.
_MAX_SERIAL_ENTRIES = 2**13
# A program holds up to a few thousand memory maps, and Linux allows a process 65,530 by default.
_MAX_MEMORY_MAPS = 50_000
_MEMORY_MAPS = Path("/proc/self/maps")

_program_caches: weakref.WeakSet[Any] = weakref.WeakSet()


def jit[**P, R](
    function: Callable[P, R],
    *,
    serial_if_small: bool = False,
    serial: bool = False,
    static_argnums: int | tuple[int, ...] = (),
    **settings: Any,
) -> Callable[P, R]:
    """`jax.jit`, with compiler options and a disk cache, which only an outermost call can use.

    A kernel is stored if it, its static arguments and the types of its pytrees are all defined
    at the top level of the package's modules or classes. A later process does not trace it, so
    it must have no side effects and read no state but its arguments and JAX's settings.

    Args:
        function: The kernel.
        serial_if_small: Use one core if the arguments are small. That suits searches, which
            are many small kernels.
        serial: Use one core, since other calls will be running on the other cores.
        static_argnums: The indices of the static arguments, in increasing order.
        settings: Keyword arguments for `jax.jit` that do not refer to arguments.
    """
    static_indices = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    @functools.wraps(function)
    def trace_kernel(*args: Any) -> Any:
        detect_patch()  # JAX may reuse this trace in a program that is stored later.
        return cast(Callable[..., R], function)(*args)

    nested_kernel = jax.jit(
        trace_per_platform(trace_kernel), static_argnums=static_indices, **settings
    )

    # JAX would keep the code of every shape for the life of the process.
    @functools.lru_cache(maxsize=_MAX_CACHED_SHAPES)
    def get_programs(shapes: tuple[tuple[int, ...], ...]) -> Callable[..., _Program]:
        is_small = sum(map(math.prod, shapes)) <= _MAX_SERIAL_ENTRIES
        options: dict[str, Any] = dict(_WIDE_VECTOR_OPTIONS)
        options |= _SERIAL_OPTIONS if serial or (serial_if_small and is_small) else {}

        @functools.lru_cache(maxsize=_MAX_PROGRAMS_PER_SHAPE, typed=True)
        def get_program(structure: PyTreeDef, *static_values: Any) -> _Program:
            statics = tuple(zip(static_indices, static_values, strict=True))
            return _Program(function, structure, statics, options, settings, is_small)

        return get_program

    jax.extend.backend.register_backend_cache(get_programs, "jaxdiscrim")  # For `clear_caches`.
    _program_caches.add(get_programs)

    @functools.wraps(function)
    def call_kernel(*args: Any) -> Any:
        if not is_eager():
            return nested_kernel(*args)
        dynamic_args, static_values = list(args), []
        for index in static_indices:
            static_values.append(args[index])
            dynamic_args[index] = None
        leaves, structure = default_registry.flatten(dynamic_args)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        return get_programs(shapes)(structure, *static_values).run(leaves)

    return cast(Callable[P, R], call_kernel)


class _Program:
    """A kernel with fixed static arguments, structure and shapes, as a function of its leaves.

    Passing leaves spares JAX a second flattening, which pays for selecting the executable here.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        structure: PyTreeDef,
        statics: tuple[tuple[int, Any], ...],
        options: dict[str, Any],
        settings: dict[str, Any],
        is_small: bool,
    ) -> None:
        def call_with_leaves(*leaves: Any) -> Any:
            args = jax.tree.unflatten(structure, leaves)
            for index, value in statics:
                args[index] = value
            return function(*args)

        def create_jitted() -> Any:
            # JAX's caches go by function, and do not see every setting that is in our key.
            fresh_function = functools.partial(call_with_leaves)
            return jax.jit(fresh_function, compiler_options=options, **settings)

        self._name = call_with_leaves.__name__ = getattr(function, "__name__", "kernel")
        self._description = function, structure, statics, (*options.items(), *settings.items())
        self._is_small = is_small
        self._create_jitted = create_jitted
        self._jitted = create_jitted()
        # There are few signatures, and comparing them is faster than hashing them.
        self._by_signature: list[tuple[list[Any], Callable[..., Any]]] = []
        self._by_key: dict[str, Callable[..., Any]] = {}  # NumPy and JAX arrays share a key.
        self._lock = threading.RLock()  # Threads that need one executable compile it once.

    def run(self, leaves: Sequence[Any]) -> Any:
        if not self._is_small:
            leaves = list(map(align_buffer, leaves))
        signature = get_call_signature(leaves)
        for known_signature, executable in self._by_signature:  # noqa: B007
            if known_signature == signature:
                break
        else:
            with self._lock, show_compilation_progress():
                executable = self._load_or_compile(leaves)
                self._by_signature.append((signature, executable))
                if executable is self._jitted:
                    return executable(*leaves)  # It compiles in its first call.
        try:
            return executable(*leaves)
        except ValueError:
            if executable is self._jitted:
                raise
            return self._jitted(*leaves)  # An array's memory layout is not in the signature.

    def _load_or_compile(self, leaves: Sequence[Any]) -> Callable[..., Any]:
        _release_programs_if_needed()
        detect_patch()
        if (directory := get_cache_directory()) is None:
            return self._jitted
        try:
            key = compute_cache_key(self._description, leaves)
        except Exception as error:  # Mostly `UncacheableError`, but no call may fail for a key.
            logger.info("Did not cache %s: %s", self._name, error)
            return self._jitted
        if key not in self._by_key:
            entry = Entry(directory, key, self._name)
            self._by_key[key] = (
                entry.load_executable()
                or entry.compile_and_store(self._create_jitted(), leaves)
                or self._jitted
            )
        return self._by_key[key]


def count_memory_maps() -> int:
    """Count the memory maps of this process, or return 0 where the system does not list them."""
    return _MEMORY_MAPS.read_bytes().count(b"\n") if _MEMORY_MAPS.exists() else 0


def _release_programs_if_needed() -> None:
    """Drop the package's programs before the process runs out of memory maps."""
    if count_memory_maps() > _MAX_MEMORY_MAPS:
        for cache in list(_program_caches):
            cache.cache_clear()
        gc.collect()
