"""The distance plot of a robust location and scatter."""

import numpy as np
from matplotlib.axes import Axes

from jaxdiscrim._data.frames import get_index
from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._procedures.covariance.scatter import ScatterFit
from jaxdiscrim.plot._style import GREY, escape_text, get_axes, get_point_style

_LABELLED_ROW_COUNT = 5


def distances(fit: ScatterFit, x: TableLike, *, ax: Axes | None = None) -> Axes:
    """Each row's robust distance against its classical one (Rousseeuw and Van Driessen, 1999).

    Rows above the horizontal line are outliers. Those left of the vertical line are hidden from
    the classical distance. The most distant rows are labelled by their index.

    Args:
        fit: A fit of `MCD` or `SEstimator`, or a fitted scikit-learn estimator of either.
        x: The rows to draw, whose mean and covariance give the classical distances.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    fit, ax = getattr(fit, "result_", fit), get_axes(ax)
    matrix = np.asarray(fit.rule.read(x), float)
    robust, offsets = np.asarray(fit.compute_distances(matrix)), matrix - matrix.mean(axis=0)
    offsets /= np.maximum(abs(offsets).max(axis=0), np.finfo(float).tiny)
    leverages = (offsets * np.linalg.pinv(offsets).T).sum(axis=1)
    classical = np.sqrt(np.maximum(leverages, 0) * (len(matrix) - 1))
    is_outlier = robust > fit.cutoff
    for index, (label, mask) in enumerate((("regular", ~is_outlier), ("outlier", is_outlier))):
        options = {"label": label, "rasterized": len(matrix) > 5000, **get_point_style(index)}
        ax.scatter(classical[mask], robust[mask], s=14, linewidths=0, alpha=0.75, **options)
    for draw_line in (ax.axhline, ax.axvline):
        draw_line(float(fit.cutoff), color=GREY, linestyle="--", linewidth=1)
    ax.axline((0, 0), slope=1, color=GREY, linestyle=":", linewidth=1)
    labels = range(len(matrix)) if get_index(x) is None else get_index(x)
    for row in np.argsort(-robust)[: min(_LABELLED_ROW_COUNT, is_outlier.sum())]:
        position = classical[row], robust[row]
        text = escape_text(labels[row])
        ax.annotate(text, position, (4, 2), textcoords="offset points", fontsize="small")
    ax.set(xlabel="Classical distance", ylabel="Robust distance")
    ax.legend()
    return ax
