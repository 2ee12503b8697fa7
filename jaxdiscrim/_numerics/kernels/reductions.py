"""Reductions in the forms that XLA fuses with their inputs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxdiscrim._execution.platforms import is_gpu

_MAX_QUADRATIC_LENGTH = 256


def reduce_fused(array: Array, initial: Any, combine: Callable[[Array, Array], Array]) -> Array:
    """Reduce the last axis in one vectorised loop with the producer of `array`. No derivative.

    On a CPU, XLA gives a plain reduction to a library, which first stores the whole input and is
    5 to 20 times slower. It fuses a variadic one, so this adds a second operand of zeros.
    """
    results = lax.reduce(
        (lax.stop_gradient(array), jnp.zeros(array.shape, np.int32)),
        (array.dtype.type(initial), np.int32(0)),
        lambda a, b: (combine(a[0], b[0]), a[1] + b[1]),
        (array.ndim - 1,),
    )
    return lax.optimization_barrier(results)[0]


def accumulate_values(values: Array) -> Array:
    """`cumsum` of a vector. A short one takes a single kernel, where XLA would compile five."""
    if len(values) > _MAX_QUADRATIC_LENGTH or is_gpu():
        return jnp.cumsum(values, dtype=values.dtype)
    indices = lax.iota(np.int32, len(values))
    return sum_fused(jnp.where(indices <= indices[:, None], values, 0))


@jax.custom_jvp
def sum_fused(array: Array) -> Array:
    """The sum over the last axis, by `reduce_fused`."""
    return reduce_fused(array, 0, lax.add)


@sum_fused.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return sum_fused(*primals), tangents[0].sum(axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sum_together(arrays: tuple[Array, ...], axis: int) -> tuple[Array, ...]:
    """The sums of same-shape arrays in one variadic reduction, which reads shared inputs once."""
    zeros = tuple(array.dtype.type(0) for array in arrays)
    return lax.reduce(arrays, zeros, lambda a, b: tuple(map(lax.add, a, b)), (axis,))


@sum_together.defjvp
def _(axis: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    return sum_together(primals[0], axis), tuple(tangent.sum(axis) for tangent in tangents[0])
