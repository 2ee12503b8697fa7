"""The minimum of several costs at each row and its index, packed into a single integer."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.kernels.reductions import reduce_fused


class PackedArgmin(Pytree):
    """Each row's minimum non-negative cost and its index. A tie gives the first index.

    The index is stored in the lowest bits of the cost, so one integer minimum finds both. That
    vectorises where `argmin` does not, and rounds the cost down by at most 2k units in the last
    place. It has no derivative.
    """

    packed: Int[Array, " n"]
    n_options: int = static()

    @classmethod
    def from_costs(cls, costs: Float[Array, "k n"]) -> Self:
        indices = lax.broadcasted_iota(_get_integer_dtype(costs), costs.shape, 0)
        return cls(cls.pack(costs, indices, len(costs)).packed.min(axis=0), len(costs))

    @classmethod
    def find_best_two(cls, costs: Float[Array, "n k"]) -> tuple[Self, Self]:
        """The two smallest costs of each row. A negative cost counts as zero."""
        integer_dtype, k = _get_integer_dtype(costs), costs.shape[1]
        bits = jnp.maximum(lax.bitcast_convert_type(costs, integer_dtype), 0)
        packed = (bits & ~_make_index_mask(k)) | lax.broadcasted_iota(integer_dtype, costs.shape, 1)
        sentinel = np.array(np.inf, costs.dtype).view(integer_dtype)[()]
        best, second = (_find_two_in_one_pass if is_gpu() else _find_two_in_two_passes)(
            packed, sentinel
        )
        return cls(best, k), cls(second, k)

    @classmethod
    def pack(cls, costs: Float[Array, "..."], labels: Int[Array, "..."], n_options: int) -> Self:
        bits = encode_ordered_bits(lax.stop_gradient(costs))
        return cls((bits & ~_make_index_mask(n_options)) | labels.astype(bits.dtype), n_options)

    @property
    def costs(self) -> Float[Array, " n"]:
        dtype = np.dtype(f"float{8 * self.packed.dtype.itemsize}")
        return lax.bitcast_convert_type(self.packed & ~_make_index_mask(self.n_options), dtype)

    @property
    def labels(self) -> Int[Array, " n"]:
        return (self.packed & _make_index_mask(self.n_options)).astype(jnp.int32)


def find_first_minimum(costs: Float[Array, "k n"]) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    """The minimum non-negative cost at each row and its first index. NaN sorts last."""
    keys = lax.bitcast_convert_type(lax.abs(costs), _get_integer_dtype(costs))
    indices = lax.broadcasted_iota(np.int32, costs.shape, 0)

    def select_first_minimum(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        is_less = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.min(a[0], b[0]), lax.select(is_less, a[1], b[1])

    if is_gpu():
        sentinel = keys.dtype.type(np.iinfo(keys.dtype).max), np.int32(0)
        minima, labels = lax.reduce((keys, indices), sentinel, select_first_minimum, (0,))
    else:  # Only plain minima of stored values vectorise.
        keys = materialize_array(keys)
        minima = keys.min(axis=0)
        labels = jnp.where(keys == minima, indices, len(keys)).min(axis=0)
    return lax.bitcast_convert_type(minima, costs.dtype), labels


def encode_ordered_bits(costs: Float[Array, "..."]) -> Int[Array, "..."]:
    """Integers that sort as these non-negative floats do, with NaN counted as infinity."""
    bits = lax.bitcast_convert_type(lax.abs(costs), _get_integer_dtype(costs))
    return lax.min(bits, np.array(np.inf, costs.dtype).view(bits.dtype))


def _find_two_in_one_pass(keys: Int[Array, "n k"], sentinel: np.integer) -> tuple[Array, Array]:
    def merge_minima(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.min(a[0], b[0]), lax.min(lax.max(a[0], b[0]), lax.min(a[1], b[1]))

    return lax.reduce(
        (keys, jnp.full_like(keys, sentinel)), (sentinel, sentinel), merge_minima, (1,)
    )


def _find_two_in_two_passes(keys: Int[Array, "n k"], sentinel: np.integer) -> tuple[Array, Array]:
    """A CPU vectorises only plain minima."""
    best = reduce_fused(keys, sentinel, lax.min)
    return best, reduce_fused(jnp.where(keys > best[:, None], keys, sentinel), sentinel, lax.min)


def _get_integer_dtype(floats: Array) -> np.dtype:
    return np.dtype(f"int{8 * floats.dtype.itemsize}")


def _make_index_mask(n_options: int) -> int:
    return 2 ** (n_options - 1).bit_length() - 1
