"""Labelling the entries of a statistic with the columns and classes that they concern.

An axis is never labelled by its length, which may equal the number of columns by coincidence. It
takes the names of a field's axis if each of its entries depends on a different entry of that axis.
"""

import functools
import inspect
import itertools
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._analysis.influence.statistic_gradients import differentiate_statistic
from jaxdiscrim._analysis.statistics import Statistic, get_rule_parameters
from jaxdiscrim._data.frames import Names
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._rules.rules import LinearRule

# The header of an axis, such as "column" or "index", and the name of each entry.
type Axis = tuple[str, Names]


class Entries(NamedTuple):
    """The flattened values of a statistic, one name per header for each, and their print order."""

    values: Float[np.ndarray, " q"]
    names: list[Names]
    headers: tuple[str, ...]
    order: Int[np.ndarray, " q"]
    description: str


def name_entries(fit: Fit, of: Statistic, class_header: str) -> Entries:
    """Evaluate `of(fit)` and name its entries. `class_header` is "class" or "cluster"."""
    jacobian, tree = differentiate_statistic(fit, of)
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
    order = np.arange(len(values))
    if of is get_rule_parameters and isinstance(fit.get_scoring_rule(), LinearRule):
        first, *others = fit.classes.tolist()
        pairs = itertools.product(("(intercept)", *fit.columns), others)
        return Entries(
            values,
            [(label, column) for column, label in pairs],
            (class_header, "column"),
            order.reshape(-1, len(others)).T.ravel(),
            f"the score of each {class_header} minus that of {first!r}",
        )
    known_axes = _get_known_axes(fit, class_header)
    field_axes = dict(_find_field_axes(fit, known_axes))
    records: list[dict[str, Any]] = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        shape, rows = np.shape(leaf), slice(len(records), len(records) + np.size(leaf))
        blocks = {
            name: np.asarray(block)[rows].reshape(shape + block.shape[1:])
            for name, block in jacobian.items()
            if field_axes.get(name)
        }
        axes = _match_property(fit, leaf, known_axes) or [
            _match_axis(shape, axis, blocks, field_axes) for axis in range(len(shape))
        ]
        if path or not axes:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            axes.insert(0, ("statistic", (name or "value",)))
        records += _make_records(axes)
    headers = tuple(dict.fromkeys(itertools.chain.from_iterable(records)))
    names = [tuple(record.get(header, "") for header in headers) for record in records]
    is_centers = of is get_rule_parameters and headers == (class_header, "column")
    description = f"the centre of each {class_header}" if is_centers else "estimates"
    return Entries(values, names, headers, order, description)


def _make_records(axes: list[Axis]) -> list[dict[str, Any]]:
    """The names of each entry, by header. A repeated header is numbered, as "column_2"."""
    kinds = [kind for kind, _ in axes]
    headers = [
        kind if (count := kinds[:axis].count(kind)) == 0 else f"{kind}_{count + 1}"
        for axis, kind in enumerate(kinds)
    ]
    entries = itertools.product(*(names for _, names in axes))
    return [dict(zip(headers, entry, strict=True)) for entry in entries]


def _get_known_axes(fit: Fit, class_header: str) -> dict[str, Axis]:
    """The axes that the shape annotations of a fit denote by these symbols."""
    classes = class_header, tuple(fit.classes.tolist())
    return {"p": ("column", fit.columns), "c": classes, "k": classes}


def _find_field_axes(fit: Fit, known_axes: dict[str, Axis]) -> Iterator[tuple[str, list[Axis]]]:
    """The axes of each array in a fit, from the shape in its annotation."""
    for path, leaf in jax.tree.leaves_with_path(fit):
        if all(isinstance(key, jax.tree_util.GetAttrKey) for key in path):
            parent = functools.reduce(lambda node, key: getattr(node, key.name), path[:-1], fit)
            field = getattr(parent, "__dataclass_fields__", {}).get(path[-1].name)
            axes = _read_axes(field and field.type, np.shape(leaf), known_axes)
            yield jax.tree_util.keystr(path), axes


def _read_axes(annotation: Any, shape: tuple[int, ...], known_axes: dict[str, Axis]) -> list[Axis]:
    """The axes of a jaxtyping annotation, or none if it does not describe this shape."""
    annotation = next(iter(typing.get_args(annotation)), annotation)
    symbols = getattr(annotation, "dim_str", "").split()
    if len(symbols) != len(shape):
        return []
    return [
        axis if (axis := known_axes.get(symbol)) and len(axis[1]) == size else _make_index(size)
        for symbol, size in zip(symbols, shape, strict=True)
    ]


def _match_property(fit: Fit, value: Any, known_axes: dict[str, Axis]) -> list[Axis]:
    """The axes of the property, such as `scalings`, that equals `value`, if there is one."""
    for name, member in inspect.getmembers(type(fit), lambda item: isinstance(item, property)):
        axes = _read_axes(member.fget.__annotations__.get("return"), np.shape(value), known_axes)
        is_same_shape = axes and np.shape(getattr(fit, name)) == np.shape(value)
        if is_same_shape and np.allclose(getattr(fit, name), value, rtol=1e-6, atol=0):
            return axes
    return []


def _match_axis(
    shape: tuple[int, ...], axis: int, jacobian: dict[str, Any], field_axes: dict[str, list[Axis]]
) -> Axis:
    for path, block in jacobian.items():
        for field_axis, (kind, names) in enumerate(field_axes[path]):
            is_nonzero = np.moveaxis(block != 0, (axis, len(shape) + field_axis), (0, 1))
            is_linked = is_nonzero.any(axis=tuple(range(2, is_nonzero.ndim)))
            is_injective = (is_linked.sum(axis=1) == 1).all() and is_linked.sum(axis=0).max() == 1
            # One entry is linked to any axis that it depends on once, so it needs an equal length.
            if kind != "index" and is_injective and (shape[axis] > 1 or len(names) == 1):
                return kind, tuple(names[index] for index in is_linked.argmax(axis=1))
    return _make_index(shape[axis])


def _make_index(size: int) -> Axis:
    return "index", tuple(range(size))
