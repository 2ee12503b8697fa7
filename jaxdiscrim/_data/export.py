"""Results as data frames."""

import importlib.util
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.frames import get_index

type Columns = Mapping[Any, Any] | Iterable[tuple[Hashable, Any]]


class RowIndex(Pytree):
    """A pandas index that can be a static field: it is hashable, and compares by value."""

    values: Any = static()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowIndex) and self.values.identical(other.values)

    def __hash__(self) -> int:
        return len(self.values)


def find_row_index(table: Any) -> RowIndex | None:
    """The index of a pandas frame or series; None if it has none, or the default one."""
    index = get_index(table)
    bounds = [getattr(index, name, None) for name in ("start", "step", "name")]
    return None if index is None or bounds == [0, 1, None] else RowIndex(index)


def make_frame(
    columns: Columns,
    index: RowIndex | Iterable[Hashable] | None = None,
    index_name: Hashable = None,
) -> Any:
    """Build a pandas frame or, if pandas is not installed, a polars frame.

    Args:
        columns: The values of each column, by name. In pandas, names may repeat.
        index: The row labels. In polars they are the first column.
        index_name: The name of the row labels, unless they are a `RowIndex`.
    """
    items = columns.items() if isinstance(columns, Mapping) else columns
    # Plain text names keep the frame independent of this library.
    pairs = [
        (
            str(name) if isinstance(name, str) else name,
            values if isinstance(values, list) else np.asarray(values),
        )
        for name, values in items
    ]
    labels: Any = index
    if index is not None and not isinstance(index, RowIndex):
        labels = [str(label) if isinstance(label, str) else label for label in index]
    if importlib.util.find_spec("pandas") is not None:
        import pandas as pd  # type: ignore[import-untyped,unused-ignore]

        frame = pd.DataFrame(dict(enumerate(values for _, values in pairs)))
        frame.columns = [name for name, _ in pairs]
        if labels is not None:
            frame.index = (
                labels.values if isinstance(labels, RowIndex) else pd.Index(labels, name=index_name)
            )
        return frame
    if importlib.util.find_spec("polars") is None:
        raise ImportError("to_frame needs pandas or polars; run `pip install pandas`.")
    import polars as pl

    pairs = pairs if labels is None else [(index_name or "index", labels), *pairs]
    return pl.DataFrame([pl.Series(str(name), values, strict=False) for name, values in pairs])
