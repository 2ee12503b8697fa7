"""Reordering of the clusters of refits to match the original fit."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.tracing import get_array_module
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._numerics.solvers.assignment import solve_assignment
from jaxdiscrim._rules.base import Rule


def match_clusters_by_rows(rule: Rule, original: Rule, sample: Sample) -> Int[Array, " k"]:
    """For each cluster of `original`, the cluster of `rule` that shares most rows with it."""
    expected, actual = (
        jax.nn.one_hot(current_rule.choose(sample.x), original.n_classes, axis=0)
        for current_rule in (original, rule)
    )
    return solve_assignment(-(expected * sample.row_weights) @ actual.T)


def reorder_clusters[T](refits: T, original: T, orders: Int[Array, "r k"]) -> T:
    """Apply each refit's order along the cluster axes of every array.

    The library's own results declare those axes. In a user's result, an axis of length k is
    ambiguous, so the axes are those whose reordering minimizes the distance to `original`.
    """

    def reorder_node(node: Any, reference: Any) -> Any:
        if not isinstance(node, Pytree):
            return _reorder_undeclared(node, reference, orders)
        fields = {}
        for field in dataclasses.fields(node):  # type: ignore[arg-type]
            value, axis = getattr(node, field.name), field.metadata.get("cluster_axis")
            if axis is not None:
                fields[field.name] = _reorder_axes(value, (axis,), orders)
            elif value is not None and not field.metadata.get("static"):
                fields[field.name] = reorder_clusters(value, getattr(reference, field.name), orders)
        return node.copy_with(**fields)

    return jax.tree.map(
        reorder_node, refits, original, is_leaf=lambda node: isinstance(node, Pytree)
    )


def _reorder_undeclared(values: Array, original: Array, orders: Int[Array, "r k"]) -> Array:
    axes = [axis for axis, length in enumerate(np.shape(original)) if length == orders.shape[1]]
    if not axes:
        return values
    subsets = (
        combination
        for size in range(len(axes) + 1)
        for combination in itertools.combinations(axes, size)
    )
    xp = get_array_module(values, original, orders)
    candidates = xp.stack([_reorder_axes(values, subset, orders) for subset in subsets])
    with np.errstate(invalid="ignore"):  # Failed refits are NaN, and are ignored.
        distances = abs(candidates * 1.0 - original).reshape(len(candidates), -1)
    return candidates[xp.where(xp.isfinite(distances), distances, 0).sum(axis=1).argmin()]


def _reorder_axes(values: Array, axes: tuple[int, ...], orders: Int[Array, "r k"]) -> Array:
    xp = get_array_module(values, orders)
    for axis in axes:
        other_axes = tuple(other for other in range(1, values.ndim) if other != axis + 1)
        values = xp.take_along_axis(values, xp.expand_dims(orders, other_axes), axis + 1)
    return values
