"""Reading arrays and data frames into a matrix of floats, and separate column names."""

import decimal
import numbers
import re
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.memory import allocate_aligned, copy_aligned
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.factors import get_source_column
from jaxdiscrim._data.frames import (
    Names,
    extract_series,
    find_names,
    find_positions,
    get_categories,
    get_column_names,
    is_frame,
    is_record,
    order_by_name,
    restore_mask,
)
from jaxdiscrim._execution.buckets import view_on_host
from jaxdiscrim._execution.compilation import jit

_ROWS_PER_COPY = 4096
_FACTOR_REMEDY = (
    "drop the column or convert it to numbers. Only a supervised fit to a frame encodes factors."
)
MISSING_REMEDY = (
    'give the procedure missing="drop", or missing="marginalize" for LDA, QDA and TrimmedKMeans.'
)


def read_table(
    table: Any, name: str = "x", *, allow_nan: bool = False
) -> tuple[Float[Array, "n p"], Names | None]:
    """The checked matrix and column names of an array, nested list, or pandas or polars frame.

    Args:
        table: The data. One dimension means one column.
        name: The argument name for error messages.
        allow_nan: Whether missing entries are returned as NaN, rather than raising.
    """
    matrix, names = read_numbers(table, name)
    require_finite(matrix, names, name, allow_nan)
    return matrix, names


def read_numbers(
    table: Any, name: str = "x", columns: Names | None = None
) -> tuple[Float[Array, "n p"], Names | None]:
    """`read_table` with no check of the values. Of a frame it takes these `columns`, in order."""
    names = None
    if is_frame(table):
        present = get_column_names(table, name)
        find_positions(present, names := columns or present, name)
        pairs = zip(extract_series(table, names), names, strict=True)
        matrix = stack_columns([read_series(*pair, name) for pair in pairs], len(table), name)
    elif isinstance(table, list | tuple) and table and is_record(table[0]):
        if row_names := find_names(table):
            names = columns or row_names
        matrix = _read_array([order_by_name(row, names, name) for row in table], name)
    elif not is_concrete(table):
        matrix = _convert_to_matrix(jnp.asarray(table), name)
    else:
        _require_series_name(table, columns, name)
        if get_categories(table) is not None:
            raise ValueError(f"{name} is categorical, and so a factor; {_FACTOR_REMEDY}")
        matrix = _read_array(restore_mask(table), name)
    if not jnp.issubdtype(matrix.dtype, jnp.floating) or _is_unsupported_float(matrix.dtype):
        matrix = (
            copy_aligned(np.asarray(matrix), float) if is_concrete(matrix) else matrix.astype(float)
        )
    return matrix, names


def require_finite(
    matrix: Any, names: Names | None, name: str = "x", allow_nan: bool = False
) -> None:
    """Raise at the first NaN or infinity of a concrete matrix, with its row and column."""
    if not is_concrete(matrix) or is_finite_matrix(matrix):
        return
    if not getattr(matrix, "is_fully_addressable", True):
        raise ValueError(f"{name} holds NaN or infinity on some process; drop those rows.")
    matrix = np.asarray(matrix)
    if (is_invalid := np.isinf(matrix) if allow_nan else ~np.isfinite(matrix)).any():
        row, column = np.argwhere(is_invalid)[0].tolist()
        is_infinite = np.isinf(matrix[row, column])
        description = "an infinite value" if is_infinite else "a missing value (NaN)"
        label = get_source_column(names[column]) if names else column
        options = "." if is_infinite or name != "x" else f", or {MISSING_REMEDY}"
        raise ValueError(
            f"{name} has {description} in row {row}, column {label!r} (rows count from 0); drop "
            f"or impute it{options}"
        )


def is_finite_matrix(matrix: Any) -> bool:
    """Whether a concrete matrix has neither NaN nor infinity."""
    if isinstance(matrix := view_on_host(matrix), jax.Array):
        with jax.core.eval_context(), jax.enable_x64(matrix.dtype.itemsize == 8):
            return bool(is_all_finite(matrix))
    # The fastest single pass in NumPy, with no temporary as large as the data. It can overflow.
    is_sum_finite = matrix.dtype.kind == "f" and np.isfinite(np.einsum("ij->", matrix))
    return bool(is_sum_finite or np.isfinite(matrix).all())


@jit
def is_all_finite(values: Array) -> Bool[Array, ""]:
    """Compare the maximum bit pattern of each sign: XLA reduces two integer maxima in one pass."""
    signed, unsigned = (np.dtype(f"{kind}{values.dtype.itemsize}") for kind in "iu")
    positive, negative = jax.lax.reduce(
        (values.view(signed), values.view(unsigned)),
        (signed.type(0), unsigned.type(0)),
        lambda a, b: (jax.lax.max(a[0], b[0]), jax.lax.max(a[1], b[1])),
        range(values.ndim),
    )
    infinity = np.array(np.inf, values.dtype)
    return (positive < infinity.view(signed)) & (negative < np.array(-infinity).view(unsigned))


def is_missing(value: Any) -> bool:
    """Whether an entry of an object array is None, NaN, NaT or `pandas.NA`."""
    return value is None or ((value != value) is not False and (value != value) is not np.False_)


def _is_unsupported_float(dtype: np.dtype) -> bool:
    """Whether JAX cannot hold these floats: long doubles, or the other byte order."""
    return dtype.itemsize > 8 or not dtype.isnative


def _require_series_name(series: Any, columns: Names | None, name: str) -> None:
    """A series is one column, which must be the one that the fit was given."""
    label = getattr(series, "name", None)
    if columns and len(columns) == 1 and isinstance(label, str) and label:
        is_row = find_names(series) == columns
        find_positions(columns if is_row else (label,), columns, name)


def read_series(series: Any, label: Hashable, name: str) -> np.ndarray:
    """The numbers of a narwhals series or a NumPy vector, which is column `label` of `name`."""
    if isinstance(series, np.ndarray):
        return _read_column(series, label, name)
    if series.dtype.base_type().__name__ in ("Categorical", "Enum"):
        raise ValueError(
            f"Column {label!r} of {name} is categorical, and so a factor; {_FACTOR_REMEDY}"
        )
    return _read_column(series.to_numpy(), label, name)


def stack_columns(blocks: list[np.ndarray], row_count: int, name: str) -> Any:
    """Join columns, and matrices of dummies, into an aligned matrix of floats."""
    dtype = np.result_type(bool, *{block.dtype for block in blocks if block.ndim == 1})
    blocks = [block[:, None] if block.ndim == 1 else block for block in blocks]
    shape = row_count, sum(block.shape[1] for block in blocks)
    matrix = allocate_aligned(shape, dtype if dtype.kind == "f" and dtype.itemsize <= 8 else float)
    matrix = _convert_to_matrix(matrix, name)
    for start in range(0, row_count, _ROWS_PER_COPY):  # A block of rows stays in cache.
        rows = slice(start, start + _ROWS_PER_COPY)
        np.concatenate([block[rows] for block in blocks], axis=1, out=matrix[rows])
    return matrix


def _read_array(table: Any, name: str) -> Any:
    if isinstance(table, jax.Array):
        return _convert_to_matrix(table, name)
    if hasattr(table, "toarray"):
        raise TypeError(f"{name} is sparse; pass {name}.toarray().")
    try:
        matrix = np.asarray(table)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in length; expected equal lengths.") from None
    if matrix.dtype.kind in "US":  # One text entry in a list turns all the others to text.
        matrix = np.asarray(table, object)
    matrix = _convert_to_matrix(matrix, name)
    if matrix.dtype.kind not in "fiub":
        matrix = np.array([_read_column(entries, j, name) for j, entries in enumerate(matrix.T)]).T
    if np.ma.is_masked(table):
        matrix = np.where(np.ma.getmaskarray(table).reshape(matrix.shape), np.nan, matrix)
    return matrix


def _read_column(entries: np.ndarray, label: Hashable, name: str) -> np.ndarray:
    if entries.dtype.kind in "fiub":
        return entries

    def convert_entry(entry: Any) -> float:
        is_number = isinstance(entry, numbers.Real | decimal.Decimal | np.bool_)
        if entries.dtype == object and (is_number or is_missing(entry)):
            return float(entry) if is_number else np.nan
        if isinstance(entry, str):  # One non-numeric cell makes a parsed column text.
            entry = str(next(filter(_is_non_numeric_text, entries), entry))
        raise ValueError(
            f"Column {label!r} of {name} holds {entry!r}, which is not a real number; "
            + (
                _FACTOR_REMEDY
                if isinstance(entry, str)
                else "drop the column or convert it to numbers."
            )
        )

    return np.fromiter(map(convert_entry, entries), float, len(entries))


def _is_non_numeric_text(entry: Any) -> bool:
    return isinstance(entry, str) and not re.fullmatch(r"-?[0-9]*\.?[0-9]+", entry)


def _convert_to_matrix(array: Any, name: str) -> Any:
    if array.ndim not in (1, 2) or array.size == 0:
        problem = "has no rows or no columns" if array.size == 0 else "is not a table"
        raise ValueError(
            f"{name} {problem}: its shape is {array.shape}. Pass one row per observation and one "
            "column per feature."
        )
    return array[:, None] if array.ndim == 1 else array
