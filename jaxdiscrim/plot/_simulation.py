"""Plots of simulated errors, row influence and breakdown points."""

from collections.abc import Hashable, Mapping

import numpy as np
from jaxtyping import Array
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from jaxdiscrim._analysis.influence.influential_rows import InfluentialRows
from jaxdiscrim._analysis.resampling.simulation_result import Simulation
from jaxdiscrim.plot import _style


def simulated_errors(
    simulations: Simulation | Mapping[Hashable, Simulation],
    *,
    bayes_error: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean error of each procedure, and the range of the middle 90% of its replicates.

    Args:
        simulations: A result of `simulate`, or several by name, such as clean and contaminated.
        bayes_error: The minimum possible error, to mark by a line.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    ax = _style.get_axes(ax)
    series = simulations if isinstance(simulations, Mapping) else {"mean, middle 90%": simulations}
    names = {simulation.names for simulation in series.values()}
    if len(names) != 1:
        raise ValueError(f"simulations must compare the same procedures, got {names}.")
    (procedures,) = names
    positions = np.arange(len(procedures))
    handles, labels = [], [_style.escape_text(label) for label in series]
    for index, simulation in enumerate(series.values()):
        style = _style.get_point_style(index)
        shifted_positions = positions + (index - (len(series) - 1) / 2) * 0.5 / len(series)
        low, high = np.nanquantile(simulation.errors, [0.05, 0.95], axis=-1)
        ax.vlines(shifted_positions, low, high, style["color"])
        handles += ax.plot(
            shifted_positions, np.atleast_1d(simulation.mean), linestyle="none", **style
        )
    if bayes_error is not None:
        handles.append(ax.axhline(bayes_error, color=_style.GREY, linestyle=":"))
        labels.append("Bayes error")
    ax.set_xticks(positions, [_style.escape_text(name) for name in procedures])
    ax.set(xlim=(-0.5, len(positions) - 0.5), ylabel="Error rate")
    ax.legend(handles, labels, frameon=False)
    return ax


def row_influence(
    influence: np.ndarray | Array, *, n_labelled: int = 5, ax: Axes | None = None
) -> Axes:
    """The magnitude of each row's `empirical_influence`, with the largest labelled by row index.

    Several quantities are each divided by their standard deviation, and their norm is drawn.

    Args:
        influence: An array from `empirical_influence`, whose first axis indexes the rows.
        n_labelled: The number of most influential rows to label.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    ax = _style.get_axes(ax)
    table = np.reshape(influence, (len(influence), -1))
    if table.shape[1] == 1:
        magnitudes, label = table[:, 0], "Influence"
    else:
        deviations = table.std(axis=0)
        magnitudes = np.linalg.norm(table / np.where(deviations > 0, deviations, 1), axis=1)
        label = "Standardised influence"
    ax.vlines(np.arange(len(magnitudes)), 0, magnitudes, _style.COLORS[0], linewidth=0.8)
    for row in np.argsort(-abs(magnitudes))[:n_labelled]:
        ax.annotate(
            str(row),
            (row, magnitudes[row]),
            ha="center",
            va="bottom" if magnitudes[row] > 0 else "top",
        )
    ax.set(xlabel="Row", ylabel=label)
    return ax


def removal_path(result: InfluentialRows, *, n_labelled: int = 10, ax: Axes | None = None) -> Axes:
    """The refitted statistic as rows are removed, beside its linear prediction and the target.

    Args:
        result: A result of `find_influential_rows`.
        n_labelled: The number of rows to label by their index, of those removed one at a time.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    if not isinstance(result, InfluentialRows):
        raise TypeError(
            f"result must be a result of `find_influential_rows`, got {type(result).__name__}."
        )
    ax = _style.get_axes(ax)
    ax.plot(result.counts, result.values, label="refitted", **_style.get_point_style(0))
    ax.plot(result.counts, result.predicted, label="linear prediction", **_style.get_line_style(1))
    ax.axhline(result.target, color=_style.GREY, linestyle=":", label="target")
    for step in np.flatnonzero(np.diff(result.counts) == 1)[:n_labelled] + 1:
        count = result.counts[step]
        ax.annotate(
            _style.escape_text(result.labels[count - 1]),
            (count, result.values[step]),
            xytext=(0, 7),
            textcoords="offset points",
            ha="center",
        )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Rows removed", ylabel="Statistic")
    ax.legend(frameon=False)
    return ax


def breakdown_curves(
    alphas: ArrayLike, curves: Mapping[Hashable, ArrayLike], *, ax: Axes | None = None
) -> Axes:
    """Values of `breakdown_point` against the trimming level, one curve per named data set.

    Args:
        alphas: The trimming levels.
        curves: By name of data set, its breakdown point at each of `alphas`.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    ax = _style.get_axes(ax)
    handles = ax.plot(alphas, alphas, color=_style.GREY, linestyle=":")
    for index, points in enumerate(curves.values()):
        handles += ax.plot(
            alphas, points, **_style.get_line_style(index) | _style.get_point_style(index)
        )
    ax.set(xlabel="Share trimmed", ylabel="Breakdown point")
    ax.legend(handles, ["share trimmed", *map(_style.escape_text, curves)], frameon=False)
    return ax
