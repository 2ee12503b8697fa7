"""Parsing of the user's blocks and moves, and their resolution to indices."""

import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from jaxdiscrim._data.factors import get_source_column
from jaxdiscrim._data.frames import Names


def read_blocks(blocks: Any) -> tuple[tuple[Hashable, Names], ...]:
    if blocks is None:
        return ()
    if not isinstance(blocks, Mapping) or not all(map(_is_collection, blocks.values())):
        raise ValueError(f"blocks must map each name to a list of columns, got {blocks!r}.")
    return tuple((name, tuple(columns)) for name, columns in blocks.items())


def read_moves(moves: Any, name: str) -> tuple[Hashable, ...]:
    if not _is_collection(moves) or isinstance(moves, set | frozenset):
        raise ValueError(f"{name} must be a list of moves, got {moves!r}; write [{moves!r}].")
    return tuple(frozenset(move) if isinstance(move, set | list) else move for move in moves)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _find_index(column: Hashable, columns: Names, name: str) -> int:
    if column in columns:
        return columns.index(column)
    if isinstance(column, numbers.Integral) and 0 <= int(column) < len(columns):
        return int(column)
    raise ValueError(f"{name} names {column!r}, which is not a column of x.")


def index_blocks(
    named_blocks: tuple[tuple[Hashable, Names], ...], columns: Names
) -> dict[Hashable, tuple[int, ...]]:
    """The indices of each candidate's columns. A column in no block is a block by itself."""
    blocks = {
        name: tuple(_find_index(c, columns, "blocks") for c in block)
        for name, block in named_blocks
    }
    used_indices = [index for block in blocks.values() for index in block]
    singleton_blocks = {columns[k]: (k,) for k in set(range(len(columns))).difference(used_indices)}
    if (
        len(set(used_indices)) < len(used_indices)
        or not all(blocks.values())
        or blocks.keys() & singleton_blocks
    ):
        raise ValueError(
            "blocks must not be empty, share a column, or take the name of a column outside "
            f"them, got {dict(named_blocks)}."
        )
    return dict(sorted((blocks | singleton_blocks).items(), key=lambda item: min(item[1])))


def expand_blocks(
    blocks: Mapping[Hashable, tuple[int, ...]], columns: Names
) -> dict[Hashable, tuple[int, ...]]:
    """Translate indices of a frame's columns to indices of its encoded `columns`."""
    indices: dict[Hashable, list[int]] = {}
    for index, column in enumerate(columns):
        indices.setdefault(get_source_column(column), []).append(index)
    members = list(indices.values())
    return {name: tuple(k for j in block for k in members[j]) for name, block in blocks.items()}


def resolve_move(
    move: Hashable, name: str, blocks: Mapping[Hashable, Any], columns: Names, classes: Names
) -> Hashable:
    """The name of the block that a move adds, or the codes of the classes that it merges."""
    if move in blocks:
        return move
    if not isinstance(move, frozenset | tuple) or move in columns:
        index = _find_index(move, columns, name)
        return next(block for block, members in blocks.items() if index in members)
    if len(set(move)) < 2 or not set(move) <= set(classes):
        raise ValueError(f"A merge in {name} must name two or more of {classes}, got {set(move)}.")
    return frozenset(map(classes.index, move))
