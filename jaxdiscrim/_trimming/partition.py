"""The assignment of rows to clusters, and its changes between two steps."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.kernels.bitset import RowBitset
from jaxdiscrim._numerics.kernels.gather import take_rows
from jaxdiscrim._numerics.kernels.selection import TrimmingThreshold, find_threshold
from jaxdiscrim._trimming.rows import Rows

_CHANGES_PER_BLOCK = 1024
_ROWS_PER_CHANGE = 128


class Partition(Pytree):
    """One packed integer per row, and the trimming threshold. All else is derived on demand."""

    argmin: PackedArgmin
    cut: TrimmingThreshold

    @classmethod
    def from_costs(
        cls,
        rows: Rows,
        assignments: PackedArgmin,
        guess: ArrayLike = 1.0,
        *,
        is_repeated: bool = False,
    ) -> Self:
        assignments = assignments.copy_with(packed=materialize_array(assignments.packed))
        threshold = find_threshold(
            assignments.costs,
            rows.sample.weights,
            rows.n_trimmed,
            rows.shards,
            guess,
            is_repeated=is_repeated,
        )
        return cls(assignments, threshold)

    @classmethod
    def make_placeholder(cls, rows: Rows, n_clusters: int) -> Self:
        """A placeholder of the right shapes."""
        zeros = jnp.zeros(rows.local_count, rows.origin.dtype)
        row_index = rows.shards.get_first_row_index(rows.local_count)
        return cls(
            PackedArgmin.pack(zeros, row_index, n_clusters),
            TrimmingThreshold(zeros[0], row_index, zeros[0]),
        )

    def members(
        self, rows: Rows, indices: Int[Array, " m"] | None = None
    ) -> tuple[Int[Array, " m"], Float[Array, " m"]]:
        """The label and kept weight of every row, or of the rows at `indices`."""
        row_indices = rows.shards.get_row_indices(rows.local_count)
        per_row = self.argmin, rows.sample.weights, row_indices
        assignments, weights, row_indices = (
            per_row if indices is None else take_rows(per_row, indices, Shards())
        )
        return assignments.labels, self.cut.kept(assignments.costs, weights, row_indices)


class Changes(Pytree):
    """The rows that differ in their cluster or in their kept weight between two partitions."""

    marks: RowBitset
    before: Partition
    after: Partition

    @classmethod
    def from_partitions(cls, rows: Rows, before: Partition, after: Partition) -> Self:
        (old_labels, old_weights), (new_labels, new_weights) = (
            before.members(rows),
            after.members(rows),
        )
        return cls(
            RowBitset.from_mask(
                (new_weights != old_weights) | ((new_labels != old_labels) & (new_weights > 0))
            ),
            before,
            after,
        )

    def difference(self, rows: Rows, compute_sums: Callable[[Array, Array, Array], Any]) -> Any:
        """This shard's change in `compute_sums(centred x, labels, weights)`, linear in weights."""

        def sum_block(indices: Array, is_counted: Array) -> Any:
            (old_labels, old_weights), (new_labels, new_weights) = (
                p.members(rows, indices) for p in (self.before, self.after)
            )
            weights = jnp.concatenate([-old_weights * is_counted, new_weights * is_counted])
            return compute_sums(
                jnp.tile(take_rows(rows.sample.x, indices, Shards()) - rows.origin, (2, 1)),
                jnp.append(old_labels, new_labels),
                weights,
            )

        # A GPU synchronises with the host after each block, so a late step should need only one.
        block_size = max(_CHANGES_PER_BLOCK, is_gpu() * rows.local_count // _ROWS_PER_CHANGE)
        return self.marks.sum(sum_block, block_size)
