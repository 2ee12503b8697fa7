"""Reading and rescaling row weights."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.tables import read_table
from jaxdiscrim._data.validation import require_one_per_row, require_valid


def read_weights(
    weights: Any, x: Float[Array, "n p"], dropped: Bool[Array, " n"] | None
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """The weights as given, but zero in the dropped rows; and rescaled."""
    table, _ = read_table(weights, "weights")
    if table.shape[1] != 1:
        raise ValueError(f"weights must hold one number per row, got shape {table.shape}.")
    require_one_per_row(table, "weights", len(x))
    is_on_host = is_concrete(table, dropped) and getattr(table, "is_fully_addressable", True)
    xp = get_array_module(table) if is_on_host else jnp
    weights = xp.asarray(table)[:, 0]
    weights = weights if dropped is None else weights * ~dropped
    if is_on_host:
        require_valid(weights >= 0, weights, "weights", "zero or positive")
        if not weights.any():
            raise ValueError("The weights are all zero; give some rows a positive weight.")
    # Dividing by the largest first makes equal weights exactly 1.
    relative_weights, n_positive = (
        weights / abs(weights).max(),
        (weights > 0).sum().astype(weights.dtype),
    )
    rescaled = xp.where(
        weights.sum() < n_positive,
        relative_weights * (n_positive / abs(relative_weights).sum()),
        weights,
    )
    return weights, rescaled.astype(x.dtype) if is_on_host else rescaled
