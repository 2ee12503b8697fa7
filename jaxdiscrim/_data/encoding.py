"""Reading a frame with factors into a numeric matrix, for a fit and for its predictions."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.factors import (
    Factor,
    find_factors,
    get_source_column,
    get_source_columns,
    recode_levels,
    require_binary_dummies,
    require_no_identifier,
)
from jaxdiscrim._data.frames import (
    Names,
    extract_series,
    find_positions,
    get_categories,
    get_column_names,
    is_frame,
    is_record,
)
from jaxdiscrim._data.label_validation import require_plausible_classes, sort_labels, strip_label
from jaxdiscrim._data.tables import is_missing, read_numbers, read_series, stack_columns

_MAX_DUMMY_ENTRIES = 2**29

type Codes = Int[np.ndarray, " n"]


def encode_table(table: Any) -> tuple[Float[Array, "n p"], Names | None]:
    """`read_numbers`, with each categorical or text column of a frame replaced by its dummies.

    The levels are those that occur. A missing level gives NaN in all the dummies of its factor.
    """
    if _is_series(table) and _find_factor(extract_series(table.to_frame())[0], table.name or 0):
        table = table.to_frame()
    if not is_frame(table):
        return read_numbers(table)
    names: list[Hashable] = []
    blocks, sources = [], get_column_names(table, "x")
    for name, series in zip(sources, extract_series(table, sources), strict=True):
        coded = _find_factor(series, name)
        names += [name] if coded is None else coded[0].make_dummies()
        blocks.append(read_series(series, name, "x") if coded is None else _expand_codes(*coded))
    if len(texts := set(map(str, names))) < len(names) and find_factors(tuple(names)):
        duplicate = next(text for text in texts if list(map(str, names)).count(text) > 1)
        raise ValueError(f"Encoding x gives several columns named {duplicate!r}; rename one.")
    return stack_columns(blocks, len(table), "x"), tuple(names)


def encode_like(
    table: Any, columns: Names | None, unused_indices: Sequence[int] = ()
) -> tuple[Float[Array, "n p"], Names | None]:
    """`read_numbers` for new rows, encoded into the `columns` of a fit.

    Args:
        table: The new rows. An array without names must be encoded already.
        columns: The encoded columns of the fit, or None if they have no names.
        unused_indices: The columns that a frame may lack. They are filled with zeros.
    """
    factors = {factor.name: factor for factor in find_factors(columns)}
    if not columns or not (factors or unused_indices):
        return read_numbers(table, columns=columns)
    sources = get_source_columns(columns)
    if factors and len(sources) == 1 and _is_series(table):
        is_unnamed = not isinstance(table.name, str) or not table.name
        table = table.to_frame(sources[0]) if is_unnamed else table.to_frame()
    if not is_frame(table) and not (
        isinstance(table, list | tuple) and table and is_record(table[0])
    ):
        matrix, names = read_numbers(table, columns=columns)
        if is_concrete(matrix) and matrix.shape[1] == len(columns):
            require_binary_dummies(matrix, columns)
        return matrix, names
    used = get_source_columns(tuple(np.delete(np.fromiter(columns, object), list(unused_indices))))
    present = get_column_names(table, "x") if is_frame(table) else None
    if present is not None:
        if not set(used) <= set(present) and set(columns) <= set(present):
            return read_numbers(table, columns=columns)
        find_positions(present, used, "x")
    values = extract_series(table, used) if present is not None else _transpose_records(table, used)
    blocks = {
        name: _encode_column(column, name, factors.get(name))
        for name, column in zip(used, values, strict=True)
    }
    widths = dict.fromkeys(sources, 0)
    for column in columns:
        widths[get_source_column(column)] += 1
    ordered = [
        blocks.get(name, np.broadcast_to(False, (len(table), widths[name]))) for name in sources
    ]
    return stack_columns(ordered, len(table), "x"), columns


def _is_series(value: Any) -> bool:
    return hasattr(value, "to_frame") and hasattr(value, "dtype") and not is_frame(value)


def _transpose_records(records: Sequence[Any], names: Names) -> list[np.ndarray]:
    for record in records:
        find_positions(tuple(record.keys()), names, "x", "entries")
    return [np.fromiter((record[name] for record in records), object) for name in names]


def _encode_column(column: Any, name: Hashable, factor: Factor | None) -> np.ndarray:
    if factor is None:
        return read_series(column, name, "x")
    values, codes = _factorize_column(column)
    levels, codes = _merge_spellings(values, codes, set(factor.levels))
    return _expand_codes(factor, recode_levels(levels, codes, factor, "x"))


def _find_factor(series: Any, name: Hashable) -> tuple[Factor, Codes] | None:
    """The factor of a categorical or text column, and each row's code; None for other columns."""
    import narwhals

    dtype = series.dtype
    is_categorical = isinstance(dtype, narwhals.Categorical | narwhals.Enum)
    is_object = isinstance(dtype, narwhals.Object) and series.implementation.is_pandas_like()
    if not (is_categorical or is_object or isinstance(dtype, narwhals.String)):
        return None
    try:
        values, codes = _factorize_column(series)
    except TypeError:  # `read_series` reports the unhashable entry.
        return None
    declared = get_categories(series.to_native()) if is_categorical else None
    categories, is_ordered = declared or (None, False)
    if categories is None:
        is_text = [isinstance(value, str) for value in values]
        if not any(is_text) or not all(isinstance(v, str | numbers.Real) for v in values):
            return None
        values, codes = _merge_spellings(values, codes, set())
        _require_mostly_text(values, codes, name)
    if not values:
        raise ValueError(f"Column {name!r} of x has only missing values; drop it.")
    levels = tuple(filter(set(values).__contains__, categories or ())) if is_ordered else None
    factor = Factor(name, levels or sort_labels(values))
    if len(values) * len(codes) > _MAX_DUMMY_ENTRIES:
        require_no_identifier(factor, len(codes))
        raise ValueError(
            f"The {len(values)} levels of column {name!r} of x need {len(values) * len(codes)} "
            f"dummy entries, and the limit is {_MAX_DUMMY_ENTRIES}; merge its rare levels."
        )
    if categories is None and len(values) <= len(codes) / 2:
        require_plausible_classes(factor.levels, (), f"Column {name!r} of x", "level")
    return factor, recode_levels(values, codes, factor, "x")


def _factorize_column(column: Any) -> tuple[Names, Codes]:
    """The distinct values, and each row's index among them; -1 if the value is missing."""
    import narwhals

    if isinstance(column, np.ndarray):
        code_by_value: dict[Hashable, int] = {}
        codes = [
            -1 if is_missing(value) else code_by_value.setdefault(value, len(code_by_value))
            for value in column.tolist()
        ]
        return tuple(code_by_value), np.array(codes, np.int32)
    if column.implementation.is_pandas_like():
        native = column.to_native()
        # pandas hashes Python strings twice as fast when it is given their own array.
        is_python_text = getattr(native.dtype, "storage", None) == "python"
        native_codes, values = narwhals.get_native_namespace(column).factorize(
            np.asarray(native) if is_python_text else native
        )
        return tuple(values.tolist()), native_codes
    if column.dtype in (narwhals.Categorical, narwhals.Enum):
        column = column.cast(narwhals.String)
    if column.dtype != narwhals.String:
        return _factorize_column(column.to_numpy())
    values = column.drop_nulls().unique().to_list()
    indices = column.replace_strict(values, list(range(len(values))), return_dtype=narwhals.Int32)
    return tuple(values), indices.fill_null(-1).to_numpy()


def _merge_spellings(values: Names, codes: Codes, verbatim: set[Hashable]) -> tuple[Names, Codes]:
    """Strip the whitespace around each value that is not `verbatim`. A blank is missing."""
    stripped = tuple(value if value in verbatim else strip_label(value) for value in values)
    levels = tuple(dict.fromkeys(level for level in stripped if level != "" or "" in verbatim))
    if levels == values:
        return values, codes
    code_by_level = {level: code for code, level in enumerate(levels)}
    return levels, np.array([*(code_by_level.get(level, -1) for level in stripped), -1])[codes]


def _require_mostly_text(values: Names, codes: Codes, name: Hashable) -> None:
    """Raise for numbers that were parsed as text, usually because of one marker such as "?"."""
    is_number = np.array([*map(_is_number, values), False])
    if not is_number.any():
        return
    # A marker can fill most of the rows, and the distinct values are then still numbers.
    is_mostly_numbers = 2 * is_number[codes].sum() > (codes >= 0).sum()
    if not is_mostly_numbers and is_number.sum() < 0.9 * len(values):
        return
    description, remedy = "numbers as text", "Convert it to numbers"
    if (is_text := ~is_number[codes] & (codes >= 0)).any():
        text = values[codes[row := is_text.argmax()]]
        description = f"{text!r} in row {row}, but mostly numbers"
        remedy = (
            f"If that marks a missing value, parse it as one (`na_values=[{text!r}]` in pandas)"
        )
    raise ValueError(
        f"Column {name!r} of x holds {description}. {remedy}; or give the column a categorical "
        "dtype if it is a factor."
    )


def _is_number(value: Any) -> bool:
    """Whether a value is a number, perhaps with a decimal comma, a currency or a percent sign."""
    if not isinstance(value, str):
        return True
    try:
        return bool(np.isfinite(float(value.strip("$€£% ").replace(",", ""))))
    except ValueError:
        return False


def _expand_codes(factor: Factor, codes: Codes) -> np.ndarray:
    dummies = (codes == factor.dummy_codes[:, None]).T
    if not (is_missing_level := codes < 0).any():
        return dummies
    # `stack_columns` widens this dtype to that of the numeric columns.
    return np.where(is_missing_level[:, None], np.float16(np.nan), dummies)
