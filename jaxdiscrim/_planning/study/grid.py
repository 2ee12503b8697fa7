"""Mapping a function of one setting over a grid of broadcast arrays, a tile at a time.

Tiles are rectangular, and an array is batched only along the axes that it has. So nothing is ever
broadcast in memory, and work on a matrix that many settings share is done once per tile.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._execution.batching import map_batches


class Grid(Pytree):
    """Arrays whose leading axes broadcast, split into tiles.

    A tile spans one index on each axis before `axis`, `width` indices on it, and all later axes.

    Attributes:
        settings: A pytree of arrays.
        ranks: For each leaf, how many trailing axes belong to one setting.
        shape: The broadcast leading axes.
    """

    settings: Any
    ranks: tuple[int, ...] = static()
    shape: tuple[int, ...] = static()
    axis: int = static()
    width: int = static()

    @classmethod
    def cut(cls, settings: Any, ranks: tuple[int, ...], tile_size: int) -> Self:
        """A grid with at most `tile_size` settings in a tile."""
        shape = broadcast_batch_shape(jax.tree.leaves(settings), ranks)
        axes = shape or (1,)
        axis = next(i for i in range(len(axes)) if math.prod(axes[i + 1 :]) <= tile_size)
        n_parts = math.ceil(axes[axis] / (tile_size // math.prod(axes[axis + 1 :])))
        return cls(settings, ranks, shape, axis, math.ceil(axes[axis] / n_parts))

    @property
    def n_tiles(self) -> int:
        return math.prod(self._tiles_per_axis)

    @property
    def tile_size(self) -> int:
        return math.prod(self._tile_shape)

    def map_tile(self, function: Callable[[Any], Any], tile: Int[Array, ""]) -> Any:
        """`function` of each setting in a tile, along one leading axis."""
        leaves, structure = jax.tree.flatten(self.settings)
        leaves = [
            self._slice(leaf, rank, tile) for leaf, rank in zip(leaves, self.ranks, strict=True)
        ]

        def map_axis(axis: int, leaves: list[Array]) -> Any:
            if axis == len(self._tile_shape):
                return function(jax.tree.unflatten(structure, leaves))
            in_axes = [None if len(leaf) == 1 else 0 for leaf in leaves]
            inner = jax.vmap(
                lambda leaves: map_axis(axis + 1, leaves),
                (in_axes,),
                axis_size=self._tile_shape[axis],
            )
            return inner([leaf[0] if len(leaf) == 1 else leaf for leaf in leaves])

        n_axes = len(self._tile_shape)
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, n_axes), map_axis(0, leaves))

    def join(self, results: Any) -> Any:
        """Reshape results with leading axes (tile, index in the tile) to the grid's shape."""
        outer, (length, *inner) = self._axes[: self.axis], self._axes[self.axis :]

        def reshape_leaf(leaf: Array) -> Array:
            padded = leaf.reshape(math.prod(outer), -1, *inner, *leaf.shape[2:])
            return padded[:, :length].reshape(self.shape + leaf.shape[2:])[()]

        return jax.tree.map(reshape_leaf, results)

    @property
    def _axes(self) -> tuple[int, ...]:
        return self.shape or (1,)

    @property
    def _tile_shape(self) -> tuple[int, ...]:
        return (self.width, *self._axes[self.axis + 1 :])

    @property
    def _tiles_per_axis(self) -> tuple[int, ...]:
        return (*self._axes[: self.axis], math.ceil(self._axes[self.axis] / self.width))

    def _slice(self, leaf: Array, rank: int, tile: Int[Array, ""]) -> Array:
        leaf = jnp.expand_dims(leaf, tuple(range(len(self._axes) + rank - leaf.ndim)))
        if self.n_tiles == 1:
            return leaf[(0,) * self.axis]
        *outer, part = jnp.unravel_index(tile, self._tiles_per_axis)
        rows = part * self.width + np.arange(min(self.width, leaf.shape[self.axis]))
        # Clipping broadcasts the axes of length 1, and pads the last tile with its last setting.
        return leaf.at[(*outer, rows)].get(mode="clip")


def map_grid(
    function: Callable[[Any], Any], settings: Any, ranks: tuple[int, ...], tile_size: int
) -> Any:
    """A module-level `function` of one setting, at every setting of a grid."""
    grid = Grid.cut(settings, ranks, tile_size)
    job = jax.tree_util.Partial(function), grid
    tiles = np.arange(grid.n_tiles, dtype=np.int32)
    return grid.join(map_batches(_map_tile, job, tiles, batch_size=1, unit="tile"))


def broadcast_batch_shape(arrays: list[Any], ranks: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of the axes that come before each array's last `rank`."""
    pairs = zip(arrays, ranks, strict=True)
    return np.broadcast_shapes(*(np.shape(array)[: np.ndim(array) - rank] for array, rank in pairs))


def _map_tile(job: tuple[Callable[[Any], Any], Grid], tiles: Int[Array, " 1"]) -> Any:
    function, grid = job
    return jax.tree.map(lambda leaf: leaf[None], grid.map_tile(function, tiles[0]))
