"""Matching rows to columns at minimum total cost."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_MAX_ENUMERATED_SIZE = 5  # Up to this column count, enumeration compiles and runs faster.


def solve_assignment(costs: Float[Array, "c k"]) -> Int[Array, " c"]:
    """A distinct column for each row, at minimum total cost. Requires c <= k."""
    costs = jax.lax.stop_gradient(costs)
    n_rows, n_columns = costs.shape
    if n_columns <= _MAX_ENUMERATED_SIZE:
        permutations = np.array(list(itertools.permutations(range(n_columns), n_rows)), np.int32)
        return jnp.asarray(permutations)[
            costs[np.arange(n_rows), permutations].sum(axis=1).argmin()
        ]
    from optax.assignment import hungarian_algorithm  # Deferred to keep the package import fast.

    rows, columns = hungarian_algorithm(jnp.nan_to_num(costs))
    return jnp.zeros(n_rows, jnp.int32).at[rows].set(columns.astype(jnp.int32))
