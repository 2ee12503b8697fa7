"""Plots of a trimmed clustering, and of the choice of k and alpha."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._data.validation import read_choice
from jaxdiscrim._model_selection.cluster_choice import ClusterChoice
from jaxdiscrim._procedures.clustering.fit import ClusterFit
from jaxdiscrim.plot._style import GREY, escape_text, get_axes, get_line_style, get_point_style

_GRID_SIZE = 250
_MAX_LEGEND_ENTRIES = 8


def clusters(fit: ClusterFit, x: TableLike, *, ax: Axes | None = None) -> Axes:
    """The rows by cluster, the trimmed rows, the centres and the boundaries.

    With more than two columns the rows are projected on the plane in which the centres differ
    most, and the boundaries are drawn where they cross it. One column is drawn against row number.

    Args:
        fit: A fit of `TrimmedKMeans` or `TClust`, or a fitted scikit-learn estimator of either.
        x: The rows to draw.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    fit, ax = getattr(fit, "result_", fit), get_axes(ax)
    matrix, centers = np.asarray(fit.rule.read(x)), np.asarray(fit.centers)
    labels = np.asarray(fit.predict(matrix))
    if fit.labels is not None and len(fit.labels) == len(matrix):
        # On the training rows, only `fit.labels` records which ties at the threshold were trimmed.
        is_training = ((fit.labels == labels) | (fit.labels < 0)).all()
        labels = np.asarray(fit.labels) if is_training else labels
    origin, basis, names = _choose_view_plane(fit, matrix[labels >= 0])
    points, center_points = (matrix - origin) @ basis, (centers - origin) @ basis
    if matrix.shape[1] == 1:
        points[:, 1], center_points[:, 1] = np.arange(len(matrix)), (len(matrix) - 1) / 2

    horizontal, vertical = points.T
    point_style: dict[str, Any] = {
        "s": 14,
        "linewidths": 0,
        "alpha": 0.75,
        "rasterized": len(matrix) > 5000,
    }
    for j in range(len(centers)):
        label = f"cluster {j}" if len(centers) <= _MAX_LEGEND_ENTRIES else None
        ax.scatter(
            horizontal[labels == j],
            vertical[labels == j],
            label=label,
            **point_style,
            **get_point_style(j),
        )
    if (labels < 0).any():
        trimmed_style: dict[str, Any] = point_style | {
            "linewidths": 0.8,
            "marker": "x",
            "color": GREY,
        }
        ax.scatter(horizontal[labels < 0], vertical[labels < 0], label="trimmed", **trimmed_style)
    ax.scatter(
        center_points[:, 0],
        center_points[:, 1],
        s=90,
        marker="X",
        color="black",
        edgecolors="white",
        label="centres",
    )

    _draw_boundaries(ax, fit, origin, basis)
    ax.set(xlabel=escape_text(names[0]), ylabel=escape_text(names[1]))
    ax.legend(fontsize="small")
    return ax


def cluster_choice(
    choice: ClusterChoice, show: str = "objective", *, ax: Axes | None = None
) -> Axes:
    """A curve over alpha for each k, with the recommendation circled.

    Args:
        choice: The result of `choose_clusters`.
        show: "objective" or "bic".
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    values = getattr(choice, read_choice(show, "show", ("objective", "bic")))
    ax = get_axes(ax)
    for index, k in enumerate(choice.ks):
        style = get_line_style(index) | get_point_style(index)
        ax.plot(choice.alphas, values[index], markersize=3, label=f"k = {k}", **style)
    chosen = values[choice.ks == choice.n_clusters][0, choice.alphas == choice.alpha]
    ax.scatter(choice.alpha, chosen, s=150, facecolors="none", edgecolors="k", label="recommended")
    ax.set(xlabel="share trimmed, alpha", ylabel="BIC" if show == "bic" else choice.objective_name)
    ax.legend(fontsize="small")
    return ax


def _choose_view_plane(
    fit: ClusterFit, untrimmed_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, tuple[Any, ...]]:
    """The origin, the two directions and the axis names of the view."""
    centers = np.asarray(fit.centers)
    p = centers.shape[1]
    if p <= 2:
        names = fit.rule.columns or ("column 0", "column 1")[:p]
        return np.zeros(p), np.eye(p, 2), (*names, "row")
    origin = centers.mean(axis=0)
    # The rows have a small weight, so they only fix directions that the centres do not span.
    scaled_rows = 1e-3 * (untrimmed_rows - origin) / np.sqrt(max(len(untrimmed_rows), 1))
    offsets = np.vstack([centers - origin, scaled_rows])
    directions = np.linalg.eigh(offsets.T @ offsets)[1][:, :-3:-1]
    return origin, directions, ("first direction between clusters", "second direction")


def _draw_boundaries(ax: Axes, fit: ClusterFit, origin: np.ndarray, basis: np.ndarray) -> None:
    horizontal, vertical = np.meshgrid(
        np.linspace(*ax.get_xlim(), _GRID_SIZE), np.linspace(*ax.get_ylim(), _GRID_SIZE)
    )
    grid = origin + np.column_stack([horizontal.ravel(), vertical.ravel()]) @ basis.T
    scores = np.asarray(fit.rule.scores(grid))
    for j in np.unique(scores.argmax(axis=1))[:-1]:
        margin = (scores[:, j] - np.delete(scores, j, axis=1).max(axis=1)).reshape(horizontal.shape)
        ax.contour(horizontal, vertical, margin, [0], colors="black", linewidths=0.7)
    is_kept = np.reshape(fit.predict(grid) >= 0, horizontal.shape)
    if is_kept.any() and not is_kept.all():
        ax.contour(
            horizontal, vertical, is_kept, [0.5], colors=GREY, linewidths=0.7, linestyles="--"
        )
