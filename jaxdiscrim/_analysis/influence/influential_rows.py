"""The fewest rows whose removal overturns a result (Broderick, Giordano and Meager)."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._analysis.influence.empirical import check_parameter_count, require_equations
from jaxdiscrim._analysis.influence.removal_search import RemovalSearch
from jaxdiscrim._analysis.influence.row_removal import Refit, RemovalProblem
from jaxdiscrim._analysis.influence.statistic_gradients import ColumnSlope
from jaxdiscrim._analysis.statistics import Statistic, read_statistic
from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import warn_user
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, ScalarLike, TableLike
from jaxdiscrim._data.validation import (
    KeyLike,
    read_choice,
    read_scalar,
    require_eager,
    require_valid,
)
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.procedure import Procedure, read_sample
from jaxdiscrim._rules.rules import LinearRule

_DEFAULT_MAX_SHARE = 0.1
_DEFAULT_MAX_COUNT = 10


class InfluentialRows(Pytree):
    """The result of `find_influential_rows`.

    Attributes:
        rows: The positions of the rows, in the order of their removal. If the target was not
            reached, they are the set that came closest.
        value: The statistic of the fit without `rows`.
        target: The value to pass.
        reached: Whether `value` is at or past `target`.
        counts: The row counts, from 0, at which the first of `rows` were removed and refitted.
        values: The statistic of each of those refits.
        predicted: The linear prediction of `values` from the influence in the full fit.
        fit: The fit without `rows`, which have weight zero in it.
        n_rows: The number of rows of the data that have a positive weight.
        max_count: The maximum number of rows that the search could remove.
        labels: The index label of each of `rows`; its position if the data have no index.
    """

    rows: Int[np.ndarray, " m"]
    value: float
    target: float
    reached: bool
    counts: Int[np.ndarray, " s"]
    values: Float[np.ndarray, " s"]
    predicted: Float[np.ndarray, " s"]
    fit: Fit = dataclasses.field(repr=False)
    n_rows: int
    max_count: int
    labels: Names = static()

    @property
    def original_value(self) -> float:
        """The statistic of the fit to all the rows."""
        return float(self.values[0])

    @property
    def share(self) -> float:
        """The share of the data that `rows` make up."""
        return len(self.rows) / self.n_rows

    def summary(self) -> str:
        """One sentence that states whether the target was reached, and with how many rows."""
        change = (
            f"{len(self.rows)} of {self.n_rows} rows ({100 * self.share:.3g}%) moves the statistic "
            f"from {self.original_value:.6g} to {self.value:.6g}"
        )
        if self.reached:
            return f"Removing {change}, which reaches the target {self.target:.6g}"
        return (
            f"No set of at most {self.max_count} rows ({100 * self.max_count / self.n_rows:.3g}%) "
            f"was found that reaches the target {self.target:.6g}; at best, removing {change}"
        )

    def to_frame(self) -> Any:
        """Export the rows to a pandas frame, or to a polars frame if pandas is not installed.

        Returns:
            By index label, each row's `position`, and the `value` without it and those before it.
            That is NaN inside a block of rows that were removed at once.
        """
        return make_frame({"position": self.rows, "value": self._list_values()}, self.labels, "row")

    def _list_values(self) -> Float[np.ndarray, " m"]:
        values = np.full(len(self.rows), np.nan)
        values[self.counts[1:] - 1] = self.values[1:]
        return values

    def __repr__(self) -> str:
        if not len(self.rows):
            return self.summary()
        values = ("" if np.isnan(value) else value for value in self._list_values())
        table = format_table(["row", "refitted value"], zip(self.labels, values, strict=True))
        return f"{self.summary()}\n{table}"


def find_influential_rows(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    of: Statistic | Hashable,
    target: ScalarLike = 0.0,
    z_value: str | None = None,
    max_share: ScalarLike | None = None,
    weights: NumbersLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> InfluentialRows:
    """Search for the fewest rows whose removal moves a statistic of the fit past a target.

    Rows are ranked by their influence, the best candidates are removed and refitted, and the rest
    are ranked again. Every reported value comes from a refit. The search is a heuristic: a set that
    it finds does reach the target, but a smaller one may exist.

    Args:
        procedure: A procedure that has estimating equations.
        x: An array, nested list or frame; or a `Sample`.
        y: The labels, for a supervised procedure.
        of: A differentiable function of the fit that returns one number, such as
            `lambda fit: error_rate(fit, test)`. For a linear rule with two classes, the name or
            position of a column stands for its slope, in the second class against the first.
        target: The value to reach, from above or from below. The default overturns a sign.
        z_value: To divide `of` by its standard error in each refit: "sandwich" for that of
            `standard_errors`, or "model" for the inverse information of `Logistic`, as R's `glm`.
        max_share: The largest share of the rows to remove. By default 0.1; or up to 10 rows, but
            not over half, where that is more.
        weights: Row frequencies. A row is removed with all its weight.
        key: A JAX key or an integer, for random starts.
        classes: The possible labels, in order.

    Returns:
        The rows, the refitted value and the path to it. If no set within `max_share` reaches the
        target, `reached` is False and a `FitWarning` says so. So does one for any caveat of the
        last refit, such as separated classes.

    Raises:
        TypeError: Under a JAX transformation.
        ValueError: If `of` is not one differentiable number, or the influence does not exist.

    Example:
        >>> import jaxdiscrim as jd
        >>> x, y = [1, 2, 3, 4, 0, 1, 2, 20], list("aaaabbbb")
        >>> print(jd.find_influential_rows(jd.LDA(), x, y, of=0).rows)
        [7]
    """
    require_eager("find_influential_rows")
    require_equations(procedure)
    target_value = float(read_scalar(target, "target"))
    require_valid(np.isfinite(target_value), target_value, "target", "finite")
    z_value = z_value if z_value is None else read_choice(z_value, "z_value", ("model", "sandwich"))
    sample = read_sample(procedure, x, y, weights=weights, classes=classes)
    sample = sample.fetch_unless_on_one_device()
    if sample.weights is None:  # The full fit then shares the kernels of the refits.
        sample = sample.reweighted(sample.host_weights)
    row_count = int(np.count_nonzero(sample.host_weights))
    max_count = _read_max_count(max_share, row_count)
    fit = procedure.fit(sample, key=key)
    check_parameter_count(fit)
    problem = RemovalProblem(procedure, sample, fit, _read_scalar_statistic(of, fit), z_value, key)
    original = problem.measure_original()
    search = RemovalSearch(problem, target_value, np.sign(original.value - target_value), max_count)
    result = _summarize_search(search, search.run(original), row_count)
    if not result.reached:
        warn_user(f"{result.summary()}. Increase `max_share` to search further.")
    for caveat in result.fit.caveats():
        if caveat not in fit.caveats():
            warn_user(f"In the fit without the {len(result.rows)} rows: {caveat}")
    return result


def _read_max_count(max_share: Any, row_count: int) -> int:
    if max_share is None:
        return max(int(_DEFAULT_MAX_SHARE * row_count), min(_DEFAULT_MAX_COUNT, row_count // 2))
    share = float(read_scalar(max_share, "max_share"))
    max_count = math.floor(round(share * row_count, 9)) if 0 < share < 1 else 0
    requirement = f"less than 1, and at least 1/{row_count} to allow one row"
    require_valid(max_count > 0, share, "max_share", requirement)
    return max_count


def _read_scalar_statistic(of: Any, fit: Fit) -> Statistic:
    if callable(of):
        return read_statistic(of)
    rule = fit.get_scoring_rule()
    if not isinstance(rule, LinearRule) or rule.n_classes != 2:
        raise ValueError(
            f"of={of!r} names a column, which needs a linear rule with two classes, got a "
            f"{type(rule).__name__} with {rule.n_classes}; pass a function of the fit."
        )
    if not isinstance(of, Hashable) or of not in fit.columns:
        raise ValueError(
            f"of must be a function of the fit or one of the columns {fit.columns}, got {of!r}."
        )
    return ColumnSlope(fit.columns.index(of))


def _summarize_search(search: RemovalSearch, last: Refit, row_count: int) -> InfluentialRows:
    path = [last]
    while path[0].parent is not None:
        path.insert(0, path[0].parent)
    rows, counts = np.array(last.rows, int), np.array([len(refit.rows) for refit in path])
    predicted_changes = np.cumsum(np.r_[0, search.problem.predict_changes(path[0])[rows]])
    index = search.problem.sample.index
    return InfluentialRows(
        rows=rows,
        value=last.value,
        target=search.target,
        reached=bool(search.compute_gap(last) <= 0),
        counts=counts,
        values=np.array([refit.value for refit in path]),
        predicted=path[0].value + predicted_changes[counts],
        fit=last.fit,
        n_rows=row_count,
        max_count=search.max_count,
        labels=tuple((rows if index is None else index.values[rows]).tolist()),
    )
