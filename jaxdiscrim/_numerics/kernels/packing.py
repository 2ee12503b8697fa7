"""Several small arrays as one. XLA takes over 10 ms to compile the kernel of each array."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jaxtyping import Array


def stack_scalars(scalars: Sequence[Array]) -> Array:
    """`jnp.stack`, in a form whose kernel computes common subexpressions once."""
    stacked = lax.broadcast(scalars[0], (len(scalars),))
    for scalar, is_own in zip(scalars[1:], np.eye(len(scalars), dtype=bool)[1:], strict=True):
        stacked = lax.select(is_own, lax.broadcast(scalar, stacked.shape), stacked)
    return stacked


def create_packers[T](
    batch: T, dtype: np.dtype
) -> tuple[Callable[[T], Array], Callable[[Array], T]]:
    """Functions from a tree to one vector and back. Its integers must be exact in `dtype`.

    The trees are like the entries of `batch`, and both functions accept any batch axes.
    """
    leaves, structure = jax.tree.flatten(batch)
    shapes, dtypes = [leaf.shape[1:] for leaf in leaves], [leaf.dtype for leaf in leaves]
    sizes = [math.prod(shape) for shape in shapes]

    def pack_tree(tree: T) -> Array:
        leaves = jax.tree.leaves(tree)
        batch_shape = leaves[0].shape[: leaves[0].ndim - len(shapes[0])]
        parts = [
            lax.reshape(lax.convert_element_type(leaf, dtype), (*batch_shape, size))
            for leaf, size in zip(leaves, sizes, strict=True)
        ]
        return lax.concatenate(parts, len(batch_shape))

    def unpack_tree(packed: Array) -> T:
        parts = zip(lax.split(packed, sizes, packed.ndim - 1), shapes, dtypes, strict=True)
        return jax.tree.unflatten(
            structure,
            [
                lax.convert_element_type(lax.reshape(part, packed.shape[:-1] + shape), leaf_dtype)
                for part, shape, leaf_dtype in parts
            ],
        )

    return pack_tree, unpack_tree
