"""Text formatting: result tables, and array indices for error messages."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_MAX_ROWS = 30
_MAX_COLUMNS = 10


def format_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    """Format aligned columns, the first left-aligned. A long or wide table is truncated."""
    cells = [_truncate_items([_format_cell(cell) for cell in row]) for row in (header, *rows)]
    if len(cells) > _MAX_ROWS + 1:
        cells = [*cells[:_MAX_ROWS], ["..."] * len(cells[0])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


def find_first_index(mask: Any) -> tuple[tuple[int, ...], str]:
    """Return the index of the first True in `mask`, and " at index ..." ("" for a scalar)."""
    index = tuple(np.argwhere(np.asarray(mask))[0].tolist())
    return index, f" at index {index[0] if len(index) == 1 else index}" if index else ""


def _truncate_items(row: list[str]) -> list[str]:
    return row if len(row) <= _MAX_COLUMNS else [*row[: _MAX_COLUMNS - 1], "..."]


def _format_cell(cell: Any) -> str:
    is_float = isinstance(cell, float) or getattr(cell, "dtype", np.dtype(int)).kind == "f"
    return f"{float(cell):.6g}" if is_float else str(cell)
