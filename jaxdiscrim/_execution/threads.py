"""Running calls concurrently. One call of many small kernels cannot saturate a CPU's cores."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._execution.platforms import is_gpu, target

_MAX_THREADS = 8
_THREAD_LOCAL_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_device,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
    target,
)


def count_cores() -> int:
    """Count the CPU cores that this process may use. Python 3.12 can only count them all."""
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


def count_threads() -> int:
    """Return the number of calls to run concurrently."""
    return min(count_cores(), _MAX_THREADS) if is_eager() and not is_gpu() else 1


@contextlib.contextmanager
def create_parallel_map(
    function: Callable[[Any], Any],
) -> Iterator[Callable[[Sequence[Any]], list[Any]]]:
    """Yield a `map` of `function` with one thread per item; the first uses the calling thread."""
    values = [setting.value for setting in _THREAD_LOCAL_SETTINGS]

    def call_with_settings(item: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_THREAD_LOCAL_SETTINGS, values, strict=True):
                stack.enter_context(setting(value))
            return function(item)

    def map_items(items: Sequence[Any]) -> list[Any]:
        other_results = executor.map(call_with_settings, items[1:])
        return [function(items[0]), *other_results]

    with ThreadPoolExecutor(_MAX_THREADS) as executor:
        yield map_items
