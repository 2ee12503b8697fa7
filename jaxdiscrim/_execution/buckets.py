"""Padding row counts to a few bucket sizes, so that a new count reuses a compiled program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiscrim._core.memory import allocate_aligned
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._execution.platforms import get_platform

MIN_BUCKET_SIZE = 64
MAX_BUCKET_SIZE = 2**17


def choose_bucket_size(row_count: int) -> int:
    """Round `row_count` up to a bucket size, unless it exceeds the largest. It is idempotent.

    The buckets are closer where a row costs more than the overhead of a call: one per doubling up
    to 256 rows, two up to 2,048, and then four.
    """
    if not MIN_BUCKET_SIZE < row_count <= MAX_BUCKET_SIZE:
        return max(row_count, MIN_BUCKET_SIZE)
    step = 2 ** (row_count - 1).bit_length() // (
        2 if row_count <= 256 else 4 if row_count <= 2048 else 8
    )
    return -(-row_count // step) * step


def can_pad(array: Any) -> bool:
    """Whether the call is eager, and `array` has few enough rows and is on one device."""
    if not is_eager() or not 0 < len(array) <= MAX_BUCKET_SIZE:
        return False
    return isinstance(array, np.ndarray) or len(array.sharding.device_set) == 1


def view_on_host(array: Any) -> Any:
    """A NumPy view of a CPU array that `can_pad`, so that checking it compiles nothing."""
    is_viewed = isinstance(array, jax.Array) and can_pad(array) and not _is_on_accelerator(array)
    return np.asarray(array) if is_viewed else array


def pad_to_bucket(array: Any, fill: Any = None, axis: int = 0) -> Any:
    """Extend `axis` to its bucket size with `fill`, by default with copies of the last entry."""
    count, index = array.shape[axis], (slice(None),) * (axis % array.ndim)
    size = choose_bucket_size(count)
    if size == count:
        return array
    if _is_on_accelerator(array):
        widths = [(0, (size - count) * (each == len(index))) for each in range(array.ndim)]
        if fill is None:
            return jnp.pad(array, widths, "edge")
        return jnp.pad(array, widths, constant_values=fill)
    source, shape = np.asarray(array), list(array.shape)
    shape[axis] = size
    padded = allocate_aligned(shape, source.dtype)
    padded[*index, :count] = source
    padded[*index, count:] = source[*index, -1:] if fill is None else fill
    return _place_like(padded, array)


def remove_padding(array: Any, count: int) -> Any:
    """Keep the first `count` rows."""
    if len(array) == count:
        return array
    if _is_on_accelerator(array):
        return array[:count]
    return _place_like(np.asarray(array)[:count], array)


def _is_on_accelerator(array: Any) -> bool:
    """NumPy compiles nothing, but would transfer such an array twice."""
    return isinstance(array, jax.Array) and get_platform(*array.devices()) != "cpu"


def _place_like(values: np.ndarray, original: Any) -> Any:
    if isinstance(original, np.ndarray):
        return values
    # The scope only keeps a float64 array from being narrowed.
    with jax.enable_x64(True), jax.default_device(*original.devices()):
        return jax.device_put(values, original.sharding if original.committed else None)
