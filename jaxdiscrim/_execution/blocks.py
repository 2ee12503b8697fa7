"""Processing rows a block at a time, so that temporaries stay in cache and memory is bounded.

The last block overlaps the one before it: one compiled body serves all, and nothing is padded.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxdiscrim._execution.platforms import is_gpu

_GPU_BLOCK_FACTOR = 128  # CPU blocks must fit in cache; GPU blocks must saturate the device.
_MIN_BLOCK_ROWS = 64


def choose_block_size(entries_each: int, entries: int = 2**20) -> int:
    """Return the items per block, such that a CPU block has about `entries` entries."""
    platform_factor = _GPU_BLOCK_FACTOR if is_gpu() else 1
    return max(entries * platform_factor // entries_each, 1)


def choose_block_rows(entries_per_row: int, entries: int = 2**19) -> int:
    """`choose_block_size` for rows, with a minimum that fills the vector registers."""
    return max(choose_block_size(entries_per_row, entries), _MIN_BLOCK_ROWS)


def materialize_array[T](arrays: T) -> T:
    """The values, computed once and kept in memory. They have no derivative.

    XLA may otherwise recompute them for each use, and round them differently each time.
    """
    return lax.optimization_barrier(lax.stop_gradient(arrays))


def map_blocks(
    function: Callable[[Any], Any], rows: Any, size: int, axis: int = 0, out_axis: int | None = None
) -> Any:
    """`function(rows)`, for a function that maps the rows along `axis` independently.

    Its results have their rows along `out_axis`, which is the same by default.
    """
    out_axis = axis if out_axis is None else out_axis
    n_rows = jax.tree.leaves(rows)[0].shape[axis]
    if n_rows <= size:
        return function(rows)
    size = _balance_block_size(n_rows, size)

    def allocate_output(block: jax.ShapeDtypeStruct) -> Array:
        shape = list(block.shape)
        shape[out_axis] = n_rows
        return jnp.zeros(shape, block.dtype)

    def process_block(results: Any, start: Array) -> tuple[Any, None]:
        def write_block(output: Array, block: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(output, block, start, out_axis % output.ndim)

        return jax.tree.map(write_block, results, compute_unfused(rows, start)), None

    def compute_unfused(rows: Any, start: Array) -> Any:
        if is_gpu():
            return compute_block(rows, start)
        # As a branch, the block is not fused with the write, which would stop it vectorising.
        return lax.cond(
            start >= 0, compute_block, lambda *_: jax.tree.map(jnp.zeros_like, shapes), rows, start
        )

    compute_block = jax.jit(lambda rows, start: function(_slice_block(rows, start, size, axis)))
    starts = jnp.minimum(jnp.arange(0, n_rows, size), n_rows - size)
    shapes = compute_block.eval_shape(rows, starts[0])
    return lax.scan(process_block, jax.tree.map(allocate_output, shapes), starts)[0]


def sum_blocks(
    function: Callable[[Any, Bool[Array, " size"]], Any], rows: Any, size: int, axis: int = 0
) -> Any:
    """Sum `function(block, is_counted)`, which must ignore the rows where the mask is False."""
    n_rows = jax.tree.leaves(rows)[0].shape[axis]
    if n_rows <= size:
        return function(rows, jnp.ones(n_rows, bool))
    size = _balance_block_size(n_rows, size)

    @jax.jit
    def compute_block(rows: Any, first_row: Array) -> Any:
        start = jnp.minimum(first_row, n_rows - size)
        return function(
            _slice_block(rows, start, size, axis), jnp.arange(size) >= first_row - start
        )

    def add_block(state: tuple[Any, Any], first_row: Array) -> tuple[tuple[Any, Any], None]:
        # Kahan's summation: a running float32 total would stall past 2^24.
        total, compensation = state
        term = jax.tree.map(jnp.subtract, compute_block(rows, first_row), compensation)
        new_total = jax.tree.map(jnp.add, total, term)
        return (new_total, jax.tree.map(lambda g, t, x: (g - t) - x, new_total, total, term)), None

    first_rows = jnp.arange(0, n_rows, size)
    zeros = jax.tree.map(jnp.zeros_like, compute_block.eval_shape(rows, first_rows[0]))
    return lax.scan(add_block, (zeros, zeros), first_rows)[0][0]


def _balance_block_size(n_rows: int, size: int) -> int:
    """Return the size that gives the same block count with minimal overlap."""
    return -(-n_rows // -(-n_rows // size))


def _slice_block(rows: Any, start: Array, size: int, axis: int) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, axis % a.ndim), rows)


def evaluate_check_if(is_needed: Bool[Array, ""], check: Callable[[], Array]) -> Bool[Array, ""]:
    """`check()` if `is_needed`, else True. Unlike `lax.cond`, it is skipped under `vmap` too."""
    initial = is_needed, jnp.bool_(True)
    return lax.while_loop(lambda state: state[0], lambda _: (jnp.bool_(False), check()), initial)[1]
