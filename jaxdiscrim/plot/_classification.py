"""Plots of a stepwise search, and of a confusion matrix with its bounds."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from jaxdiscrim._analysis.resampling.cross_validation_result import CrossValidation
from jaxdiscrim._metrics.score_bounds import Bounds
from jaxdiscrim._procedures.discriminant.indicator import IndicatorFit
from jaxdiscrim._procedures.stepwise.fit import StepwiseFit
from jaxdiscrim.plot._style import COLORS, GREY, SEQUENTIAL, escape_text, get_axes, get_point_style

_MAX_ANNOTATED = 12
_BOUND_LABEL = "in-sample bound on the error, $2v$"


def stepwise_path(fit: StepwiseFit, *, ax: Axes | None = None) -> Axes:
    """The in-sample bound 2v after each move of a search, and the target.

    Args:
        fit: A result of `Stepwise.fit`.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    ax = get_axes(ax)
    bounds = 2 * np.array([fit.initial_variance, *(step.residual_variance for step in fit.steps)])
    moves = np.array(["start", *(step.move for step in fit.steps)])
    ax.plot(bounds, color=GREY, marker=".", zorder=1)
    for index, (move, label) in enumerate({"add": "column added", "merge": "merge"}.items()):
        if len(steps := np.flatnonzero(moves == move)):
            ax.scatter(steps, bounds[steps], label=label, **get_point_style(index))
    labels = ["start", *map(escape_text, fit.steps)]
    ax.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
    ax.set(xlabel="step", ylabel=_BOUND_LABEL, ylim=(0, None))
    _draw_targets(ax, [fit])
    ax.legend()
    return ax


def stepwise_tree(fits: Iterable[StepwiseFit], *, ax: Axes | None = None) -> Axes:
    """Several searches on the same data, as a tree that branches where their moves differ.

    A node's height is its bound 2v. Where a search ends, its training error follows in brackets.

    Args:
        fits: One or more results of `Stepwise.fit` on the same data.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    ax, fits = get_axes(ax), list(fits)
    if not fits:
        raise ValueError("fits is empty; pass one or more results of `Stepwise.fit`.")
    heights: dict[tuple[str, ...], float] = {(): 2 * fits[0].initial_variance}
    suffixes = {}
    for fit in fits:
        path: tuple[str, ...] = ()
        for step in fit.steps:
            path = (*path, str(step))
            heights[path] = 2 * step.residual_variance
        if fit.bounds is not None:
            suffixes[path] = f" ({fit.bounds.observed_error:.2g})"
    positions = _compute_tree_layout(list(heights))
    for path, height in heights.items():
        if path:
            endpoints = [positions[path[:-1]], positions[path]], [heights[path[:-1]], height]
            ax.plot(*endpoints, color=GREY, linewidth=1, zorder=1)
        ax.scatter(positions[path], height, color=COLORS[0])
        text = f"{escape_text(path[-1]) if path else 'start'}\n{height:.3f}{suffixes.get(path, '')}"
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
        point = positions[path], height
        ax.annotate(text, point, (7, 0), textcoords="offset points", va="center", size=8, bbox=box)
    _draw_targets(ax, fits)
    ax.set(xlabel="paths (training error in brackets)", ylabel=_BOUND_LABEL, xticks=[])
    ax.set(xlim=(-0.3, max(positions.values()) + 0.8), ylim=(0, None))
    return ax


def confusion(
    result: IndicatorFit | StepwiseFit | Bounds | CrossValidation, *, ax: Axes | None = None
) -> Axes:
    """The fraction of all rows in each true and predicted class, with the bound on each error.

    Args:
        result: An indicator or stepwise fit, `Bounds`, or a `CrossValidation`, which has no bounds.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    if isinstance(result, CrossValidation):
        fractions, upper_bounds = result.confusion / result.confusion.sum(), None
        labels, basis = result.classes, "cross-validated"
    else:
        bounds = getattr(result, "bounds", result)
        if not isinstance(bounds, Bounds) or bounds.confusion is None:
            raise ValueError(
                "result must hold a confusion counted on rows: an indicator rule's fit to data, "
                f"its bounds, or the result of `cross_validate`. Got {type(result).__name__}."
            )
        fractions, upper_bounds = np.asarray(bounds.confusion), np.asarray(bounds.one_way)
        labels, basis = bounds.labels, bounds.basis
    ax = get_axes(ax)
    image = ax.imshow(fractions, cmap=SEQUENTIAL, vmin=0)
    ax.figure.colorbar(image, ax=ax, label=f"share of all rows, {basis}")
    for (k, i), fraction in np.ndenumerate(fractions) if len(fractions) <= _MAX_ANNOTATED else ():
        text = f"{fraction:.3f}" + (
            "" if upper_bounds is None or k == i else f"\n≤ {upper_bounds[k, i]:.3f}"
        )
        color = "black" if fraction > fractions.max() / 2 else "white"
        ax.text(i, k, text, ha="center", va="center", color=color, size=min(9, 54 / len(fractions)))
    ax.set_xticks(range(len(labels)), map(escape_text, labels), rotation=30, ha="right")
    ax.set_yticks(range(len(labels)), map(escape_text, labels))
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax


def _draw_targets(ax: Axes, fits: list[StepwiseFit]) -> None:
    for target in sorted({2 * fit.target for fit in fits if 0 < fit.target <= 0.5}):
        ax.axhline(target, color=GREY, linestyle=":", label="target", zorder=0)


def _compute_tree_layout(paths: list[tuple[str, ...]]) -> dict[tuple[str, ...], float]:
    """Position the leaves in sorted order, and each internal node at the mean of its leaves."""
    leaves = sorted(set(paths) - {path[:-1] for path in paths if path})
    return {
        path: float(np.mean([i for i, leaf in enumerate(leaves) if leaf[: len(path)] == path]))
        for path in paths
    }
