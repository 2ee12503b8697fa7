"""Influence curves and surfaces, efficiency curves, and the maximum-error curve."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxdiscrim._analysis.influence.worst_case import WorstContamination
from jaxdiscrim.plot._style import (
    DIVERGING,
    GREY,
    SEQUENTIAL,
    escape_text,
    get_axes,
    get_line_style,
)

_JUMP_THRESHOLD = 8  # A step this many times those on both sides of it is drawn as a gap.


def influence_curve(
    x: ArrayLike,
    values: ArrayLike | Mapping[Any, ArrayLike],
    *,
    xlabel: str = "Position of the added point",
    ylabel: str = "Influence",
    ax: Axes | None = None,
) -> Axes:
    """Influence along a line, with gaps where it jumps.

    Args:
        x: The position of each point.
        values: The result of `influence` at those points, or a mapping from names to several.
        xlabel: The label of the horizontal axis.
        ylabel: The label of the vertical axis.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    curves = {
        name: _insert_gaps(*_read_curve(x, curve))
        for name, curve in _read_named_curves(values).items()
    }
    ax = _draw_curves(curves, xlabel, ylabel, ax)
    ax.axhline(0, color=GREY, linewidth=0.6, zorder=0)
    return ax


def influence_surface(
    x0: ArrayLike,
    x1: ArrayLike,
    values: ArrayLike,
    *,
    names: tuple[Hashable, Hashable] = ("Feature 0", "Feature 1"),
    label: str = "Influence",
    ax: Axes | None = None,
) -> Axes:
    """Influence over a grid in the plane, in colours that centre on zero if it takes both signs.

    Args:
        x0: The grid's coordinates along the horizontal axis.
        x1: Its coordinates along the vertical axis.
        values: The influence at the points of `np.meshgrid(x0, x1)`, in that shape or flat.
        names: The labels of the two axes.
        label: The label of the colour bar.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    x0_grid, x1_grid, surface = (np.asarray(array, float) for array in (x0, x1, values))
    shape = (x1_grid.size, x0_grid.size)
    if (
        x0_grid.ndim != 1
        or x1_grid.ndim != 1
        or surface.shape not in (shape, (x0_grid.size * x1_grid.size,))
    ):
        raise ValueError(
            f"values must hold one number for each point of np.meshgrid(x0, x1), shape {shape}, "
            f"got {surface.shape}; x0 and x1 must be 1-D."
        )
    ax, max_magnitude = get_axes(ax), np.nanmax(abs(surface))
    colors: dict[str, Any] = {"cmap": SEQUENTIAL}
    if min(np.nanmax(surface), -np.nanmin(surface)) > 1e-6 * max_magnitude:
        colors = {"cmap": DIVERGING, "vmin": -max_magnitude, "vmax": max_magnitude}
    mesh = ax.pcolormesh(x0_grid, x1_grid, surface.reshape(shape), rasterized=True, **colors)
    ax.figure.colorbar(mesh, ax=ax, label=escape_text(label))
    ax.set(xlabel=escape_text(names[0]), ylabel=escape_text(names[1]))
    return ax


def efficiency_curves(
    x: ArrayLike,
    values: ArrayLike | Mapping[Any, ArrayLike],
    *,
    xlabel: str = "Distance between the classes",
    ylabel: str = "Efficiency",
    ax: Axes | None = None,
) -> Axes:
    """Efficiency against a setting, with a line at 1, the efficiency of the reference.

    Args:
        x: The values of the setting.
        values: The result of `efficiency` at each, or a mapping from names to several curves.
        xlabel: The name of the setting.
        ylabel: The label of the vertical axis.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    curves = {name: _read_curve(x, curve) for name, curve in _read_named_curves(values).items()}
    ax = _draw_curves(curves, xlabel, ylabel, ax)
    ax.axhline(1, color=GREY, linewidth=0.6, zorder=0)
    ax.set_ylim(bottom=0)
    return ax


def maximum_error(
    worst: WorstContamination | Mapping[Any, WorstContamination], *, ax: Axes | None = None
) -> Axes:
    """The largest error rate against the fraction of outliers.

    Args:
        worst: The result of `worst_contamination` over several fractions, or a mapping from names
            to several such results.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    curves = {}
    for name, result in _read_named_curves(worst).items():
        if not isinstance(result, WorstContamination):
            raise TypeError(f"worst must come from `worst_contamination`, got {result!r}.")
        curves[name] = _read_curve(np.ravel(result.epsilon), np.ravel(result.error))
    return _draw_curves(curves, "Share of outliers", "Largest error rate", ax, marker=".")


def _read_named_curves(values: Any) -> Mapping[Any, Any]:
    return values if isinstance(values, Mapping) else {None: values}


def _read_curve(x: Any, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` and `values` as vectors, sorted by `x`."""
    x, values = np.asarray(x, float), np.asarray(values, float)
    if not (x.ndim and values.ndim and x.size == len(x) == values.size == len(values)):
        raise ValueError(
            f"A curve needs one position and one value per point, got shapes {x.shape} and "
            f"{values.shape}; pass several curves as a mapping from names."
        )
    order = np.argsort(x.ravel())
    return x.ravel()[order], values.ravel()[order]


def _insert_gaps(x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = abs(np.diff(values))
    is_jump = steps[1:-1] > _JUMP_THRESHOLD * np.maximum(steps[:-2], steps[2:]) + 1e-6 * steps.max(
        initial=0
    )
    gap_indices = np.flatnonzero(is_jump) + 2
    return np.insert(x, gap_indices, np.nan), np.insert(values, gap_indices, np.nan)


def _draw_curves(
    curves: Mapping[Any, Any], xlabel: str, ylabel: str, ax: Axes | None, **style: Any
) -> Axes:
    ax = get_axes(ax)
    lines = [ax.plot(*xy, **get_line_style(i), **style)[0] for i, xy in enumerate(curves.values())]
    if curves and None not in curves:
        # Passed explicitly, a name that starts with an underscore is still shown.
        ax.legend(lines, [escape_text(name) for name in curves], frameon=False)
    ax.set(xlabel=escape_text(xlabel), ylabel=escape_text(ylabel))
    return ax
