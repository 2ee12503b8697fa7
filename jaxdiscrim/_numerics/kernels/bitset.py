"""Iteration over a sparse set of rows, in time proportional to the size of the set."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._numerics.kernels.gather import count_at_most

_BITS_PER_WORD = np.arange(32, dtype=np.uint32)


class RowBitset(Pytree):
    """A bit for each row. `jnp.nonzero` would run over all the rows, and slowly.

    Attributes:
        words: The bits of 32 rows each.
        ends: The number of set bits up to the end of each word.
    """

    words: UInt32[Array, " w"]
    ends: Int[Array, " w"]

    @classmethod
    def from_mask(cls, mask: Bool[Array, " n"]) -> Self:
        bits = (
            jnp.pad(mask, (0, -len(mask) % 32)).reshape(-1, 32).astype(np.uint32) << _BITS_PER_WORD
        )
        words = lax.reduce(bits, np.uint32(0), lax.bitwise_or, (1,))
        return cls(words, jnp.cumsum(lax.population_count(words), dtype=np.int32))

    @property
    def count(self) -> Int[Array, ""]:
        return self.ends[-1]

    def clear_if(self, condition: Bool[Array, ""]) -> Self:
        """An empty bitset if `condition` is true, and otherwise this bitset."""
        return self.copy_with(ends=jnp.where(condition, 0, self.ends))

    def rows(self, ranks: Int[Array, " m"]) -> Int[Array, " m"]:
        """The row indices of the set bits with these zero-based `ranks`."""
        word_indices = count_at_most(self.ends, ranks)
        words, ends = (a.at[word_indices].get(mode="clip") for a in (self.words, self.ends))
        suffix_bit_counts = lax.population_count(words >> _BITS_PER_WORD[1:, None]).astype(np.int32)
        return 32 * word_indices + (suffix_bit_counts >= ends - ranks).sum(axis=0, dtype=np.int32)

    def fold[T](
        self, update: Callable[[T, Int[Array, " m"], Bool[Array, " m"]], T], initial: T, size: int
    ) -> T:
        """Apply `update(state, rows, is_counted)` to the rows in the set, `size` at a time.

        The last block is padded with repeats of its last row, for which `is_counted` is False.
        """

        def process_block(block: Array, state: T) -> T:
            ranks = size * block + lax.iota(np.int32, size)
            return update(state, self.rows(jnp.minimum(ranks, self.count - 1)), ranks < self.count)

        return lax.fori_loop(np.int32(0), -(-self.count // size), process_block, initial)

    def sum(self, function: Callable[[Int[Array, " m"], Bool[Array, " m"]], Any], size: int) -> Any:
        """The total of `function(rows, is_counted)` over the rows in the set, `size` at a time."""
        evaluate_block = jax.jit(function)
        shapes = evaluate_block.eval_shape(np.zeros(size, np.int32), np.zeros(size, bool))

        def add_block(total: Any, rows: Array, is_counted: Array) -> Any:
            return jax.tree.map(jnp.add, total, evaluate_block(rows, is_counted))

        return self.fold(add_block, jax.tree.map(jnp.zeros_like, shapes), size)
