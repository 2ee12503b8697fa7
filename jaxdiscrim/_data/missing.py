"""Reading rows and labels under a `missing` policy, and masking the results of dropped rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.encoding import encode_table
from jaxdiscrim._data.factors import get_source_column, remove_unused_levels
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.labels import Labels, encode_labels, find_missing_labels
from jaxdiscrim._data.tables import is_finite_matrix, read_numbers, require_finite
from jaxdiscrim._data.validation import require_one_per_row
from jaxdiscrim._execution.placement import is_on_same_accelerator

MISSING_POLICIES = ("raise", "drop", "marginalize")


class Observations(NamedTuple):
    """Checked rows with their labels.

    Attributes:
        dropped: Which rows must get weight zero, or None. They are copies of the first kept row.
        has_missing: Whether `matrix` may hold NaN.
    """

    matrix: Float[Array, "n p"]
    columns: Names | None
    labels: Labels | None
    dropped: Bool[Array, " n"] | None
    has_missing: bool


def read_observations(x: Any, y: Any, classes: Names | None, missing: str) -> Observations:
    """Read `x` and `y`. Only a labelled table may have factors.

    "drop" drops a row with a missing cell or label. "marginalize" drops only an unlabelled row
    with no observed cell, which carries no information.
    """
    matrix, columns = read_numbers(x) if y is None else encode_table(x)
    may_hold_nan = check_missing_cells(matrix, columns, missing)
    dropped = None
    if may_hold_nan and (missing == "drop" or y is None):
        is_nan = _get_module(matrix).isnan(matrix)
        dropped = is_nan.any(axis=1) if missing == "drop" else is_nan.all(axis=1)
    is_unlabelled = find_missing_labels(y) if missing == "drop" and y is not None else None
    if is_unlabelled is not None:
        require_one_per_row(is_unlabelled, "y", len(matrix))
        dropped = is_unlabelled if dropped is None else dropped | is_unlabelled
    if dropped is not None and _is_on_host(dropped):
        dropped = np.asarray(dropped) if dropped.any() else None
    has_missing = may_hold_nan and missing == "marginalize"
    if dropped is None:
        is_on_device = y is not None and is_on_same_accelerator(matrix, y)
        labels = None if y is None else encode_labels(y, classes, keep_on_device=is_on_device)
        return Observations(matrix, columns, labels, None, has_missing)

    if _is_on_host(dropped) and dropped.all():
        raise ValueError(_describe_empty_table(matrix, columns, missing))
    xp = _get_module(matrix, dropped)
    rows = xp.where(dropped, dropped.argmin(), xp.arange(len(matrix)))
    matrix, labels = xp.asarray(matrix)[rows], None
    if y is not None:
        # A class or a level that occurs only in dropped rows is not part of the fit.
        is_skipped = dropped if _is_on_host(dropped) else is_unlabelled
        labels = _encode_kept_labels(y, classes, is_skipped)
        if _is_on_host(matrix):
            matrix, columns = remove_unused_levels(matrix, columns)
    return Observations(matrix, columns, labels, dropped, has_missing)


def check_missing_cells(matrix: Any, columns: Names | None, missing: str) -> bool:
    """Raise for infinity, and for NaN under "raise". Return whether `matrix` may hold NaN."""
    if missing == "raise":
        require_finite(matrix, columns)
        return False
    if is_concrete(matrix) and is_finite_matrix(matrix):
        return False
    if _is_on_host(matrix):
        require_finite(matrix, columns, allow_nan=True)
    return True


def fill_incomplete_rows(matrix: Any) -> tuple[Float[Array, "n p"], Bool[Array, " n"]]:
    """Replace the rows that hold NaN by zeros. Also return which rows those are."""
    xp = _get_module(matrix)
    is_incomplete = xp.isnan(matrix).any(axis=1)
    return xp.where(is_incomplete[:, None], 0, matrix), is_incomplete


def mask_rows[T](results: T, is_masked: Bool[Array, " n"]) -> T:
    """Set these entries of the first axis to NaN, -1 or False, by the dtype of each leaf."""

    def mask_leaf(leaf: Any) -> Any:
        fill_value = {"f": np.nan, "b": False}.get(leaf.dtype.kind, -1)
        mask = is_masked.reshape(-1, *[1] * (leaf.ndim - 1))
        return _get_module(leaf, mask).where(mask, fill_value, leaf)

    return jax.tree.map(mask_leaf, results)


def _encode_kept_labels(y: Any, classes: Names | None, is_skipped: Any) -> Labels:
    """Encode the labels of the other rows. A skipped row gets the code of the first of them."""
    if not _is_on_host(y):
        labels = encode_labels(y, classes)
        return labels._replace(codes=jnp.where(is_skipped, 0, labels.codes))
    labels = encode_labels(y, classes, rows=~is_skipped)
    return labels._replace(codes=labels.codes[(np.cumsum(~is_skipped) - 1) * ~is_skipped])


def _describe_empty_table(matrix: Any, columns: Names | None, missing: str) -> str:
    counts = _get_module(matrix).isnan(matrix).sum(axis=0)
    index = int(counts.argmax())
    return (
        f"missing={missing!r} drops all {len(matrix)} rows. The most incomplete column, "
        f"{get_source_column(columns[index]) if columns else index!r}, lacks {counts[index]} "
        "values; drop such columns, and check the labels."
    )


def _is_on_host(value: Any) -> bool:
    return is_concrete(value) and getattr(value, "is_fully_addressable", True)


def _get_module(*arrays: Any) -> Any:
    return np if all(map(_is_on_host, arrays)) else jnp
