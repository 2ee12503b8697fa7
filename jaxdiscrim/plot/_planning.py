"""Figures for planning a study: error against sample size, and sampling designs compared."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from jaxdiscrim._analysis.resampling.learning_curve_result import LearningCurve
from jaxdiscrim._data.validation import read_choice
from jaxdiscrim._planning.expected_error.exact import exact_error
from jaxdiscrim._planning.expected_error.expansion import expansion_terms
from jaxdiscrim._planning.expected_error.monte_carlo import monte_carlo_error
from jaxdiscrim._planning.study.study import Study, require_study
from jaxdiscrim._planning.study.validation import read_positive
from jaxdiscrim.plot._style import (
    COLORS,
    GREY,
    escape_text,
    get_axes,
    get_line_style,
    get_point_style,
)

_METHODS = ("exact", "expansion", "monte_carlo")
_HATCHES = ("", "//", "..", "\\\\", "xx", "--", "oo")
_MAX_MARKERS = 12
_EXTRAPOLATION_FACTOR = 8


def learning_curve(
    study: Study | LearningCurve,
    sizes: ArrayLike | None = None,
    *,
    methods: Sequence[str] | None = None,
    n_draws: int = 10_000,
    ax: Axes | None = None,
) -> Axes:
    """The expected error against the sample size, above the Bayes error.

    The expansion is drawn faint where it is outside its range of validity. A curve estimated from
    data is drawn with its 95% band, and continued by its extrapolation in 1/n.

    Args:
        study: One setting, whose sizes fix the ratio of the classes; or a result of
            `estimate_learning_curve`, which takes no `methods`.
        sizes: The values of n0. By default from a quarter of the study's own to 16 times it. For an
            estimated curve, the rows in all, by default up to 8 times its largest size.
        methods: Any of "exact", "expansion" and "monte_carlo". By default all that apply.
        n_draws: The number of Monte Carlo draws. The error bars span two standard errors each way.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    if isinstance(study, LearningCurve):
        if methods is not None:
            raise ValueError(f"methods applies only to a Study, got {methods!r} with a curve.")
        return _draw_estimated_curve(study, sizes, get_axes(ax))
    require_study(study)
    if study.shape != ():
        raise ValueError(f"study must be one setting, got a grid of shape {study.shape}.")
    methods = [methods] if isinstance(methods, str) else methods
    methods = methods or (_METHODS if study.known_covariance else _METHODS[1:])
    methods = [read_choice(method, "Each method", _METHODS) for method in methods]
    n0 = np.sort(
        np.ravel(_choose_default_sizes(study) if sizes is None else read_positive(sizes, "sizes"))
    )
    curve = study.replace(n0=n0, n1=n0 * study.n1 / study.n0)
    ax = get_axes(ax)
    if "exact" in methods:
        ax.plot(n0, exact_error(curve), label="exact", **get_line_style(0))
    if "monte_carlo" in methods:
        marker_slice = slice(None, None, -(-len(n0) // _MAX_MARKERS))
        result = monte_carlo_error(curve, n_draws)
        points = (
            n0[marker_slice],
            result.mean[marker_slice],
            2 * result.standard_error[marker_slice],
        )
        ax.errorbar(
            *points, linestyle="none", markersize=4, label="Monte Carlo", **get_point_style(2)
        )
    if "expansion" in methods:
        terms = expansion_terms(curve)
        ax.plot(
            n0, np.where(terms.valid, terms.error, np.nan), label="expansion", **get_line_style(1)
        )
        if not terms.valid.all():
            ax.plot(
                n0, terms.error, alpha=0.3, label="expansion, out of range", **get_line_style(1)
            )
    ax.axhline(float(study.bayes_error), color=GREY, linewidth=1, label="Bayes error")
    ax.set_ylim(top=min(ax.get_ylim()[1], 1))
    unit = "rows per class" if study.n0 == study.n1 else "rows of class 0"
    ax.set(xscale="log", xlabel=unit, ylabel="expected error")
    ax.legend()
    return ax


def design_curves(
    values: ArrayLike,
    errors: Mapping[Any, ArrayLike],
    *,
    xlabel: str = "setting",
    ax: Axes | None = None,
) -> Axes:
    """The expected error of each design against one setting.

    Args:
        values: The values of the setting.
        errors: By name of design, its errors at those values, or one error for all.
        xlabel: The name of the setting.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    curves = _stack_errors(errors, np.shape(values))
    ax = get_axes(ax)
    lines = [ax.plot(values, curve, **get_line_style(j))[0] for j, curve in enumerate(curves)]
    ax.set(xlabel=escape_text(xlabel), ylabel="expected error")
    ax.legend(lines, map(escape_text, errors))
    return ax


def design_map(
    x: ArrayLike,
    y: ArrayLike,
    errors: Mapping[Any, ArrayLike],
    *,
    xlabel: str = "x",
    ylabel: str = "y",
    ax: Axes | None = None,
) -> Axes:
    """Where each design has the least error, over a plane of two settings.

    Args:
        x: The values of the horizontal setting.
        y: The values of the vertical one.
        errors: By name of design, its errors in shape (len(y), len(x)). A tie goes to the first.
        xlabel: The name of the horizontal setting.
        ylabel: The name of the vertical one.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    x_values, y_values = np.ravel(x), np.ravel(y)
    surfaces = _stack_errors(errors, (len(y_values), len(x_values)))
    if not 2 <= len(surfaces) <= len(COLORS):
        raise ValueError(f"errors must hold 2 to {len(COLORS)} designs, got {len(surfaces)}.")
    ax, handles = get_axes(ax), []
    for j, name in enumerate(errors):
        # Contours of a design's margin over the others are smooth; an argmin map is jagged.
        earlier_min, later_min = (
            part.min(axis=0, initial=np.inf) for part in (surfaces[:j], surfaces[j + 1 :])
        )
        tie_tolerance = 1e-9 * abs(surfaces[j])
        margin = np.minimum(earlier_min - tie_tolerance, later_min + tie_tolerance) - surfaces[j]
        if (is_best := margin >= 0).any():
            ax.contourf(
                x_values,
                y_values,
                margin,
                [0, np.inf],
                colors=COLORS[j],
                hatches=[_HATCHES[j]],
                alpha=0.7,
            )
        label = escape_text(name) + ("" if is_best.any() else " (nowhere)")
        handles.append(Patch(facecolor=COLORS[j], hatch=_HATCHES[j], alpha=0.7, label=label))
    ax.set(xlabel=escape_text(xlabel), ylabel=escape_text(ylabel))
    ax.legend(handles=handles, title="least error", loc="upper left", framealpha=1)
    return ax


def _draw_estimated_curve(curve: LearningCurve, sizes: ArrayLike | None, ax: Axes) -> Axes:
    low, high = curve.interval
    if len(curve.sizes) == 1:
        ax.vlines(curve.sizes, low, high, COLORS[0], label="95% interval")
    else:
        last = curve.sizes[-1]
        if sizes is None:
            sizes = np.r_[curve.sizes, np.geomspace(last, _EXTRAPOLATION_FACTOR * last, 24)]
        grid = np.unique(read_positive(sizes, "sizes"))
        band = curve.predict_interval(grid)
        ax.fill_between(grid, *band, color=COLORS[0], alpha=0.2, linewidth=0, label="95% interval")
        beyond = np.union1d(last, grid[grid > last])
        ax.plot(beyond, curve.predict(beyond), label="extrapolated in 1/n", **get_line_style(1))
    ax.plot(curve.sizes, curve.errors, label="held out", markersize=4, **get_point_style(0))
    ylabel = "expected error" if curve.max_error == 1 else "expected cost"
    ax.set(xscale="log", xlabel="training rows", ylabel=ylabel)
    ax.legend()
    return ax


def _choose_default_sizes(study: Study) -> np.ndarray:
    n0, class_fraction = float(study.n0), float(study.n0 / (study.n0 + study.n1))
    min_size = min(n0, 1) if study.known_covariance else (study.n_features + 3) * class_fraction
    return np.geomspace(max(n0 / 4, min_size), 16 * n0, 48)


def _stack_errors(errors: Mapping[Any, Any], shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(errors, Mapping):
        raise TypeError(f"errors must map each design's name to its errors, got {type(errors)}.")
    try:
        return np.array([np.broadcast_to(values, shape) for values in errors.values()], float)
    except ValueError:
        shapes = {name: np.shape(values) for name, values in errors.items()}
        raise ValueError(f"errors must be numbers in shape {shape}, got {shapes}.") from None
