"""The types of the arguments that public calls accept."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

from jaxtyping import ArrayLike


class SupportsArray(Protocol):
    """Anything that NumPy can convert, such as a pandas or polars frame or series."""

    def __array__(self) -> Any: ...


type ScalarLike = ArrayLike
"""One number, which may be traced."""

type NumbersLike = ArrayLike | SupportsArray | Sequence[NumbersLike] | Mapping[Any, ScalarLike]
"""Numbers of any shape: an array, a nested list, a frame, a series or a mapping by name."""

type TableLike = ArrayLike | SupportsArray | Sequence[NumbersLike]
"""One row per observation: an array, a nested list or a frame. One dimension is one column."""

type LabelsLike = SupportsArray | Sequence[Hashable]
"""Labels of any hashable kind: an array, a list or a series."""
