"""The second moments of groups that partition the rows, each about its own origin."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.kernels.gather import take_clipped
from jaxdiscrim._numerics.kernels.segment_sums import GroupedRows, sum_scatters

type Scatters = tuple[Float[Array, " k"], Float[Array, "k p"], Float[Array, "k p p"]]

_CHUNK_ROWS = 32
_MIN_TILE_ROWS, _MAX_TILE_ROWS = 8, 64
_MIN_TILED_ROWS = 512
_MIN_TILED_PRODUCTS = 300  # Per row. With fewer, sorting the rows costs more than it saves.


def sum_group_scatters(rows: GroupedRows, k: int, has_binary_weights: bool) -> Scatters:
    """The total weight of each of `k` groups, and the first and second moments of its offsets."""
    n, p = rows.x.shape
    return choose_scatter_strategy(n, p, k)(rows, k, has_binary_weights)


def choose_scatter_strategy(n: int, p: int, k: int) -> Callable[[GroupedRows, int, bool], Scatters]:
    """The fastest strategy. A GPU is better at one large product than at gathering rows."""
    is_large = n >= _MIN_TILED_ROWS and (k - 1) * p**2 >= _MIN_TILED_PRODUCTS
    return sum_by_tiles if is_large and not is_gpu() else sum_by_masks


def sum_by_masks(rows: GroupedRows, k: int, has_binary_weights: bool) -> Scatters:
    """One product in which every row meets every group, with zero weight in all but its own."""
    members = jax.nn.one_hot(rows.labels, k, dtype=rows.x.dtype, axis=0) * rows.weights
    return sum_scatters(rows.offsets.T, members, jnp.zeros((k, rows.x.shape[1]), rows.x.dtype))


def sum_by_tiles(rows: GroupedRows, k: int, has_binary_weights: bool) -> Scatters:
    """A product per tile of rows from one group, so that the cost hardly grows with `k`."""
    sources, tile_labels = _arrange_tiles(rows.labels, k)
    weights = jnp.where(sources < len(rows.x), take_clipped(rows.weights, sources), 0)
    offsets = take_clipped(rows.x, sources)
    if rows.origins is not None:
        offsets -= rows.origins[tile_labels][:, None]
    extended = jnp.pad(offsets, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    weighted = extended * weights[..., None]
    # Weights of 0 and 1 equal their squares, and the product then stores a single operand.
    products = weighted.mT @ (weighted if has_binary_weights else extended)
    sums = jax.ops.segment_sum(products, tile_labels, k)
    return sums[:, -1, -1], sums[:, :-1, -1], sums[:, :-1, :-1]


def _arrange_tiles(labels: Int[Array, " n"], k: int) -> tuple[Int[Array, "t m"], Int[Array, " t"]]:
    """A counting sort: the rows of each tile, padded with the index n, and the tile's group."""
    n = len(labels)
    tile_rows = int(np.clip(n // k // 8 * 8, _MIN_TILE_ROWS, _MAX_TILE_ROWS))
    chunks = jnp.pad(labels, (0, -n % _CHUNK_ROWS), constant_values=-1).reshape(-1, _CHUNK_ROWS)
    # The rank of a row among those of its group in its chunk. A product is faster than `cumsum`.
    members = jax.nn.one_hot(chunks, k, dtype=np.float32, axis=0)
    ranks = members @ np.tri(_CHUNK_ROWS, dtype=np.float32).T
    counts = ranks[:, :, -1].astype(np.int32)
    ends = jnp.cumsum(counts, axis=1, dtype=np.int32)
    tile_counts = -(-ends[:, -1] // tile_rows)
    tile_ends = jnp.cumsum(tile_counts, dtype=np.int32)
    starts = ends - counts + tile_rows * (tile_ends - tile_counts)[:, None]

    indices = jnp.arange(n, dtype=np.int32)
    slots = take_clipped(starts.ravel(), labels * len(chunks) + indices // _CHUNK_ROWS)
    slots += take_clipped(ranks.ravel(), labels * chunks.size + indices).astype(np.int32) - 1
    tile_count = n // tile_rows + min(k, n)
    sources = jnp.full(tile_count * tile_rows, n, np.int32)
    sources = sources.at[slots].set(indices, mode="drop", wrap_negative_indices=False)
    tile_labels = (tile_ends[:-1] <= np.arange(tile_count)[:, None]).sum(axis=1, dtype=np.int32)
    return sources.reshape(tile_count, tile_rows), tile_labels
