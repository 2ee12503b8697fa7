"""Factors: categorical columns, and the 0/1 dummy columns that represent them."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.frames import Names, find_positions

_MAX_LEVELS_OF_FEW_ROWS = 20
_MIN_IDENTIFIER_ROWS = 4
_MAX_DISPLAYED_LEVELS = 8


class Factor(Pytree):
    """A categorical column. Its first level is the reference, which has no dummy column."""

    name: Hashable = static()
    levels: Names = static()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Factor) and vars(self) == vars(other))

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def dummy_codes(self) -> Int[np.ndarray, " d"]:
        """The level code of each dummy. A factor with one level has one constant dummy."""
        return np.arange(min(1, len(self.levels) - 1), len(self.levels), dtype=np.int32)

    def make_dummy(self, code: int) -> "DummyColumn":
        """Name the dummy column of one level. Pickles call this, so it keeps its signature."""
        column = DummyColumn(f"{self.name}[{self.levels[code]}]")
        column.factor, column.code = self, code
        return column

    def make_dummies(self) -> Names:
        return tuple(map(self.make_dummy, self.dummy_codes.tolist()))

    def raise_unseen_level(self, level: Hashable, row: int, name: str) -> None:
        shown = [*self.levels[:_MAX_DISPLAYED_LEVELS]]
        shown += ["..."] * (len(self.levels) > _MAX_DISPLAYED_LEVELS)
        raise ValueError(
            f"Column {self.name!r} of {name} has the unseen level {level!r} in row {row}; the fit "
            f"knows the levels {shown}. Recode or drop those rows, or fit to rows with that level."
        )


class DummyColumn(str):
    """The name of a dummy column, such as "color[red]".

    It refers to its factor, so whatever stores column names can also encode new frames.
    """

    factor: Factor
    code: int

    def __eq__(self, other: object) -> bool:
        is_same_factor = not isinstance(other, DummyColumn) or self.factor == other.factor
        return is_same_factor and str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.factor.make_dummy, (self.code,)


def get_source_column(column: Hashable) -> Hashable:
    """The name of the frame's column that an encoded column comes from."""
    return column.factor.name if isinstance(column, DummyColumn) else column


def get_source_columns(columns: Names) -> Names:
    """The frame's own column names, with each factor once."""
    return tuple(dict.fromkeys(map(get_source_column, columns)))


def find_factors(columns: Names | None) -> dict[Factor, list[int]]:
    """The indices in `columns` of the dummies of each factor."""
    indices: dict[Factor, list[int]] = {}
    for index, column in enumerate(columns or ()):
        if isinstance(column, DummyColumn):
            indices.setdefault(column.factor, []).append(index)
    return indices


def decode_factors(matrix: Any, columns: Names | None) -> dict[Factor, Int[np.ndarray, " n"]]:
    """The level code of each row in each factor of a concrete matrix; -1 where it is missing."""
    return {
        factor: np.nan_to_num(np.asarray(matrix)[:, indices] @ factor.dummy_codes, nan=-1).astype(
            np.int32
        )
        for factor, indices in find_factors(columns).items()
    }


def select_columns(matrix: Any, present: Names, expected: Names, name: str) -> Float[Any, "n p"]:
    """The `expected` columns of a matrix, with its factors recoded to the expected levels."""
    if set(present).issuperset(column for column in expected if isinstance(column, DummyColumn)):
        return matrix[:, np.array(find_positions(present, expected, name))]
    matrix, columns = np.asarray(matrix), {column: k for k, column in enumerate(present)}
    coded = {
        factor.name: (factor.levels, codes)
        for factor, codes in decode_factors(matrix, present).items()
    }
    find_positions(get_source_columns(present), get_source_columns(expected), name)
    numeric = tuple(column for column in expected if not isinstance(column, DummyColumn))
    find_positions(present, numeric, name, "numeric columns")
    recoded = {}
    for factor in find_factors(expected):
        if factor.name not in coded:  # Integer levels in a numeric column.
            values, codes = np.unique(matrix[:, columns[factor.name]], return_inverse=True)
            coded[factor.name] = (
                tuple(values.tolist()),
                np.where(np.isnan(values)[codes], -1, codes),
            )
        recoded[factor] = recode_levels(*coded[factor.name], factor, name)

    def compute_column(column: Hashable) -> np.ndarray:
        if not isinstance(column, DummyColumn):
            return matrix[:, columns[column]]
        return np.where(recoded[column.factor] < 0, np.nan, recoded[column.factor] == column.code)

    return np.column_stack([compute_column(column) for column in expected]).astype(matrix.dtype)


def recode_levels(
    levels: Names, codes: Int[np.ndarray, " n"], factor: Factor, name: str
) -> Int[np.ndarray, " n"]:
    """Translate codes of `levels` to codes of `factor`, and raise for a level that it lacks."""
    code_by_level = {level: code for code, level in enumerate(factor.levels)}
    recoded = np.array([*(code_by_level.get(level, -2) for level in levels), -1], np.int32)[codes]
    if (is_unseen := recoded == -2).any():
        row = int(is_unseen.argmax())
        factor.raise_unseen_level(levels[codes[row]], row, name)
    return recoded


def remove_unused_levels(matrix: Any, columns: Names | None) -> tuple[Any, Names | None]:
    """Re-encode the factors of a concrete matrix with only the levels that occur in it."""
    reduced: dict[Hashable, Names] = {
        factor.name: factor.copy_with(
            levels=tuple(factor.levels[code] for code in np.unique(codes[codes >= 0]))
        ).make_dummies()
        for factor, codes in decode_factors(matrix, columns).items()
    }
    if not columns or not reduced:
        return matrix, columns
    expected = tuple(
        column for source in get_source_columns(columns) for column in reduced.get(source, [source])
    )
    return (
        matrix if expected == columns else select_columns(matrix, columns, expected, "x")
    ), expected


def find_unlearned_levels(
    matrix: Any, columns: Names | None, fold_of: Int[np.ndarray, " n"]
) -> tuple[tuple[Hashable, Hashable], ...]:
    """The (factor, level) pairs whose rows all lie in one fold. Rows in fold -1 are ignored."""
    return tuple(
        (factor.name, factor.levels[code])
        for factor, codes in decode_factors(matrix, columns).items()
        for code in np.flatnonzero(is_in_one_fold(codes, fold_of, len(factor.levels)))
    )


def is_in_one_fold(
    codes: Int[np.ndarray, " n"], fold_of: Int[np.ndarray, " n"], code_count: int
) -> Bool[np.ndarray, " code_count"]:
    """Whether the rows with each code lie in one fold. Codes and folds of -1 are ignored."""
    is_used = (codes >= 0) & (fold_of >= 0)
    codes, folds = codes[is_used], fold_of[is_used]
    reference_fold = np.full(code_count, -1)
    reference_fold[codes] = folds
    return (reference_fold >= 0) & (
        np.bincount(codes, folds != reference_fold[codes], code_count) == 0
    )


def require_no_identifier(factor: Factor, row_count: float) -> None:
    """Raise if a factor has so few rows per level that it probably identifies the rows."""
    level_count = len(factor.levels)
    is_distinct = level_count >= row_count >= _MIN_IDENTIFIER_ROWS
    if is_distinct or level_count > max(row_count / 2, _MAX_LEVELS_OF_FEW_ROWS):
        raise ValueError(
            f"Column {factor.name!r} of x looks like an identifier: it has {level_count} distinct "
            f"values in {row_count:g} rows, such as {factor.levels[0]!r}. Drop it, make it the "
            "index, or merge its levels."
        )


def require_binary_dummies(matrix: Any, columns: Names | None) -> None:
    """Raise unless an array without names holds 0, 1 or NaN in the columns of each factor."""
    for factor, indices in find_factors(columns).items():
        dummies = np.asarray(matrix)[:, indices]
        if ((dummies != 0) & (dummies != 1) & ~np.isnan(dummies)).any():
            raise ValueError(
                f"x is an array whose columns {indices} are not 0/1 dummies of the factor "
                f"{factor.name!r}; pass a frame with the columns of the fit."
            )
