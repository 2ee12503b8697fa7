"""Applying a row-wise function to new data, on the host, a device or a mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdiscrim._core.memory import ALIGNMENT
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.tables import is_all_finite, require_finite
from jaxdiscrim._execution.blocks import map_blocks
from jaxdiscrim._execution.buckets import can_pad, pad_to_bucket, remove_padding
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.precision import with_dtype_and_cost
from jaxdiscrim._execution.sharding import get_row_sharding
from jaxdiscrim._execution.threads import count_threads, create_parallel_map

RowFunction = Callable[..., Any]

_BLOCK_BYTES = 2**18  # To stay in cache.
_BLOCKS_PER_CHUNK = 12  # To amortise the call overhead.
_SECONDS_PER_PRODUCT = 4e-11


def map_rows(
    function: RowFunction,
    parameters: tuple[Any, ...],
    x: Any,
    names: Names | None,
    allow_nan: bool = False,
) -> Any:
    """A module-level `function(*parameters, x)`, once `x`, with these column names, is checked.

    With `allow_nan`, the caller has checked `x`.
    """
    if (
        isinstance(x, np.ndarray)
        and len(x) > 2 * _choose_chunk_rows(x)
        and is_eager()
        and not allow_nan
    ):
        result, is_finite = _map_in_chunks(function, parameters, x)
        if is_finite:
            return result
    if not allow_nan:
        require_finite(x, names)
    if not can_pad(x):
        return _map_all_rows(function, parameters, x)
    results = _map_all_rows(function, parameters, pad_to_bucket(x))
    return jax.tree.map(lambda leaf: remove_padding(leaf, len(x)), results)


def _estimate_seconds(_: RowFunction, parameters: tuple[Any, ...], x: Any) -> float:
    """Assume about one multiplication per row and parameter."""
    return len(x) * sum(map(np.size, jax.tree.leaves(parameters))) * _SECONDS_PER_PRODUCT


@with_dtype_and_cost(_estimate_seconds)
def _map_all_rows(
    function: RowFunction, parameters: tuple[Any, ...], x: Float[Array, "n p"]
) -> Any:
    return _map_sharded_rows(function, get_row_sharding(x), parameters, x)


@functools.partial(jit, static_argnums=(0, 1))
def _map_sharded_rows(
    function: RowFunction, sharding: NamedSharding | None, parameters: tuple[Any, ...], x: Array
) -> Any:
    if sharding is not None:
        specs = *[PartitionSpec()] * len(parameters), sharding.spec
        function = jax.shard_map(
            function, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False
        )
    return function(*parameters, x)


@with_dtype_and_cost(_estimate_seconds)
def _map_in_chunks(function: RowFunction, parameters: tuple[Any, ...], x: Any) -> tuple[Any, bool]:
    """Read the caller's memory once and without a copy, which would cost more than `function`."""
    if is_gpu():  # The rows must be copied in any case.
        x = jax.device_put(x)
        return _map_sharded_rows(function, None, parameters, x), bool(is_all_finite(x))
    (n, p), size, flat = x.shape, _choose_chunk_rows(x), x.reshape(-1)
    parameters, length = jax.device_put(parameters), size * p + ALIGNMENT // x.itemsize

    def compute_chunk(row: int) -> tuple[Any, Any]:
        misalignment = (flat.ctypes.data + row * p * x.itemsize) % ALIGNMENT // x.itemsize
        start = min(max(row * p - misalignment, 0), n * p - length)
        window, offset = flat[start : start + length], np.int32(row * p - start)
        return _map_window(function, (size, p), parameters, window, offset)

    def store_chunk(row: int, chunk: Any, is_finite: Any) -> bool:
        for output, chunk_leaf in zip(jax.tree.leaves(result), jax.tree.leaves(chunk), strict=True):
            output[row : row + size] = chunk_leaf
        return bool(is_finite)

    first_chunk = compute_chunk(0)
    result = jax.tree.map(
        lambda chunk_leaf: np.empty((n, *chunk_leaf.shape[1:]), chunk_leaf.dtype), first_chunk[0]
    )
    row_groups = np.array_split(np.arange(size, n, size).clip(max=n - size), count_threads())
    with create_parallel_map(
        lambda rows: all(store_chunk(row, *compute_chunk(row)) for row in rows.tolist())
    ) as map_groups:
        return result, store_chunk(0, *first_chunk) and all(map_groups(row_groups))


@functools.partial(jit, serial=True, static_argnums=(0, 1))
def _map_window(
    function: RowFunction,
    shape: tuple[int, int],
    parameters: tuple[Any, ...],
    window: Float[Array, " length"],
    offset: ArrayLike,
) -> tuple[Any, Bool[Array, ""]]:
    n_rows, p = shape[0] // _BLOCKS_PER_CHUNK, shape[1]

    def compute_block(starts: Array) -> tuple[Any, Array]:
        block = jax.lax.dynamic_slice_in_dim(window, starts[0], n_rows * p)
        results = function(*parameters, block.reshape(n_rows, p)), is_all_finite(block)
        return jax.tree.map(lambda leaf: leaf[None], results)

    starts = offset + n_rows * p * np.arange(_BLOCKS_PER_CHUNK, dtype=np.int32)
    results, are_finite = map_blocks(compute_block, starts, 1)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), results), are_finite.all()


def _choose_chunk_rows(x: np.ndarray) -> int:
    return _BLOCKS_PER_CHUNK * max(_BLOCK_BYTES // (x.shape[1] * x.itemsize), 8)
