"""Metadata of data frames and series: names, indexes and categories."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

Names = tuple[Hashable, ...]


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def get_index(value: Any) -> Any:
    """The index of a pandas frame or series, or None."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


def get_column_names(frame: Any, name: str) -> Names:
    """The column names of a frame, which must be distinct."""
    names = tuple(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    if len(set(names)) < len(names):
        duplicate = next(column for column in names if names.count(column) > 1)
        raise ValueError(f"{name} has several columns named {duplicate!r}; rename them.")
    return names


def extract_series(frame: Any, names: Names | None = None) -> list[Any]:
    """The narwhals series of these columns, or of all."""
    import narwhals  # Deferred to keep `import jaxdiscrim` fast.

    table = narwhals.from_native(frame, eager_only=True)
    return [table.get_column(column) for column in (table.columns if names is None else names)]


def extract_columns(frame: Any, names: Names) -> list[np.ndarray]:
    """Extract each column separately: converting a whole frame can cast its dates to numbers."""
    return [series.to_numpy() for series in extract_series(frame, names)]


def get_categories(labels: Any) -> tuple[Names, bool] | None:
    """The categories that a categorical dtype declares, and whether it declares their order."""
    if hasattr(labels, "categories"):  # A bare `pandas.Categorical`, which is not a series.
        return tuple(labels.categories), True
    if isinstance(labels, np.ndarray | list | tuple) or not hasattr(labels, "to_numpy"):
        return None
    import narwhals

    series: Any = narwhals.from_native(
        labels, eager_only=True, allow_series=True, pass_through=True
    )
    if isinstance(series, narwhals.DataFrame):
        series = series[:, 0]
    if not isinstance(series, narwhals.Series):
        return None
    if isinstance(dtype := series.dtype, narwhals.Enum):
        return tuple(dtype.categories), True
    if dtype != narwhals.Categorical:
        return None
    if series.implementation.is_pandas_like():
        return tuple(series.to_native().cat.categories), True
    return tuple(series.drop_nulls().unique()), False


def require_aligned(**arguments: Any) -> None:
    """Raise if the pandas indexes of two arguments pair their rows otherwise than by position.

    An index of 0 to n - 1 may be just a default. It conflicts only with a permutation of itself.
    """
    indexes = {name: get_index(value) for name, value in arguments.items()}
    present = [pair for pair in indexes.items() if pair[1] is not None]
    for (name, index), (other_name, other) in itertools.combinations(present, 2):
        if len(index) != len(other) or index.equals(other):
            continue
        pairs = (index, other), (other, index)
        if not any(
            _is_range(a) and (_is_range(b) or not _is_range(b, in_any_order=True)) for a, b in pairs
        ):
            raise ValueError(
                f"{name} and {other_name} have different pandas indexes, starting "
                f"{list(index[:3])} and {list(other[:3])}, so their rows may not correspond. Pass "
                f"`{other_name}.loc[{name}.index]` to match by index, or "
                f"`{other_name}.to_numpy()` to match by position."
            )


def _is_range(values: Any, *, in_any_order: bool = False) -> bool:
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        return False
    return np.array_equal(np.sort(array) if in_any_order else array, np.arange(len(array)))


def is_record(value: Any) -> bool:
    """Whether a value is one row with named entries: a pandas series or a mapping."""
    return isinstance(value, Mapping) or (get_index(value) is not None and not is_frame(value))


def is_named(names: Names | None) -> bool:
    """Whether these are names, and not the positions 0, 1, ... that pandas gives by default."""
    return names is not None and names != tuple(range(len(names)))


def find_names(*values: Any) -> Names | None:
    """The names along the last axis of the first value that has any."""
    for value in values:
        names: Names | None = None
        if isinstance(value, list | tuple):
            names = find_names(*value[:1])
        elif is_frame(value):
            names = get_column_names(value, "A frame")
        elif is_record(value):
            names = tuple(value.keys())
        if is_named(names):
            return names
    return None


def find_positions(present: Names, expected: Names, name: str, kind: str = "columns") -> list[int]:
    """Return the index in `present` of each `expected` name. `name` is the argument's name."""
    positions = {label: position for position, label in enumerate(present)}
    if missing_names := [label for label in expected if label not in positions]:
        displayed_names = [*present[:8], ...] if len(present) > 8 else list(present)
        raise ValueError(f"{name} lacks the {kind} {missing_names}; it has {displayed_names}.")
    return [positions[label] for label in expected]


def order_by_name(
    value: Any, names: Sequence[Hashable] | None, name: str, *, is_square: bool = False
) -> Any:
    """A frame, a record or a list of them, with the last axis in the order of `names`.

    Args:
        value: If it has no names, it is returned unchanged.
        names: The target order. By default, the names of `value`.
        name: The argument name for error messages.
        is_square: Whether the rows of a frame are named like its columns.
    """
    actual_names = find_names(value)
    if actual_names is None:
        return list(value.values()) if isinstance(value, Mapping) else value
    expected = tuple(names or actual_names)
    if isinstance(value, list | tuple):
        return [order_by_name(item, expected, name, is_square=is_square) for item in value]
    positions = find_positions(
        actual_names, expected, name, "columns" if is_frame(value) else "entries"
    )
    if not is_frame(value):
        return [value[label] for label in expected]
    matrix = np.column_stack(extract_columns(value, expected))
    index = get_index(value)
    if not is_square or len(matrix) != len(actual_names):
        return matrix
    if index is not None and set(index) == set(actual_names):
        positions = find_positions(tuple(index), expected, name)
    return matrix[positions]


def restore_mask(value: Any) -> Any:
    """A list of masked rows or entries as a masked array. `np.asarray` would drop the mask."""
    if not isinstance(value, list | tuple):
        return value
    if not any(issubclass(item_type, np.ma.MaskedArray) for item_type in set(map(type, value))):
        return value
    fill_value = next((np.ma.getdata(item) for item in value if item is not np.ma.masked), 0)
    data = [fill_value if item is np.ma.masked else np.ma.getdata(item) for item in value]
    return np.ma.masked_array(data, [np.ma.getmaskarray(item) for item in value])
