"""The effect of added or replaced rows: sensitivity curves and the breakdown point."""

from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._analysis.resampling.refits import Variants, refit_variants
from jaxdiscrim._analysis.resampling.replicates import require_procedure, try_fit
from jaxdiscrim._analysis.statistics import Statistic, get_float_leaves, read_statistic
from jaxdiscrim._core.tracing import get_array_module
from jaxdiscrim._data.frames import require_aligned
from jaxdiscrim._data.labels import encode_labels
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import (
    KeyLike,
    read_count,
    read_key,
    require_eager,
)
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.procedure import Procedure, pad_sample, read_sample

# Distances of the outliers, in units of n times the extent of the data.
_NEAR_DISTANCE, _FAR_DISTANCE = 1e2, 1e5
# Between the two distances, an unbounded parameter grows by a factor of 1000 or more.
_BREAKDOWN_GROWTH = 30


class _Additions(Variants):
    """A sample with copies of a point, which overwrite the `is_added` rows of `extended`."""

    extended: Sample
    is_added: Bool[np.ndarray, " n"]

    @classmethod
    def from_sample(cls, sample: Sample, key: PRNGKeyArray, copy_count: int) -> Self:
        def extend_rows(rows: Any, **options: Any) -> Any:
            widths = [(0, copy_count)] + [(0, 0)] * (np.ndim(rows) - 1)
            return None if rows is None else get_array_module(rows).pad(rows, widths, **options)

        extended = sample.copy_with(
            x=extend_rows(sample.x),
            y=extend_rows(sample.y),
            weights=extend_rows(sample.weights, constant_values=1),
        )
        return cls(sample, key, extended, np.arange(extended.n_rows) >= sample.n_rows)

    def vary(self, item: tuple[Float[Array, " p"], Int[Array, ""]]) -> tuple[Sample, PRNGKeyArray]:
        (point, code), sample = item, self.extended
        x = jnp.where(self.is_added[:, None], point.astype(sample.x.dtype), sample.x)
        y = None if sample.y is None else jnp.where(self.is_added, code, sample.y)
        return sample.copy_with(x=x, y=y), self.key

    def template(self) -> Sample:
        return self.extended

    def anonymize(self, procedure: Procedure) -> Self:
        extended = pad_sample(procedure, self.extended)
        is_added = np.pad(self.is_added, (0, extended.n_rows - len(self.is_added)), "edge")
        return super().anonymize(procedure).copy_with(extended=extended, is_added=is_added)


def sensitivity_curve(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    at: TableLike,
    label: LabelsLike | Hashable | None = None,
    copies: int = 1,
    of: Statistic | None = None,
    weights: NumbersLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> Any:
    """(n + m) / m times the change in `of(fit)` when m copies of a point are added to the data.

    Each point costs a whole refit. For a clustering with m = 1 this is no estimate of the influence
    function, however large n is: one point moves a boundary past only a few rows. Use about
    sqrt(n) copies, or `empirical_influence`.

    Args:
        procedure: Any procedure. A fraction `alpha` applies to the n + m rows.
        x: An array, nested list or frame; or a `Sample`.
        y: The labels, for a supervised procedure.
        at: The points to add, one per row, each in a separate refit.
        label: For a supervised procedure, the label of all the points, or of each.
        copies: The number m.
        of: A function of a fit, with the default of `empirical_influence`.
        weights: Row frequencies.
        key: A JAX key or an integer, for random starts.
        classes: The possible labels. Needed only when `y` is traced.

    Returns:
        What `of` returns, with a leading axis for the points.

    Example:
        >>> import jaxdiscrim as jd
        >>> x, y, mean = [0, 2, 6, 8], list("aabb"), lambda fit: fit.means[0, 0]
        >>> jd.sensitivity_curve(jd.LDA(), x, y, at=[4, 7], label="a", of=mean).round(6).tolist()
        [5.0, 10.0]
    """
    require_procedure(procedure)
    of, copies = read_statistic(of), read_count(copies, "copies")
    sample = read_sample(procedure, x, y, weights=weights, classes=classes).remove_dropped_rows()
    fit = procedure.fit(sample, key=key)
    require_aligned(at=at, label=label)
    points = fit.rule.copy_with(missing="marginalize" if sample.has_missing else "raise").read(at)
    items = points, _read_label(label, sample, len(points))
    estimate, refit_values, _ = refit_variants(
        procedure, fit, _Additions.from_sample(sample, read_key(key), copies), items, of, None
    )
    return jax.tree.map(
        lambda new, old: (sample.size / copies + 1) * (new - old), refit_values, estimate
    )


def breakdown_point(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> float:
    """The minimum fraction of rows that, moved to one distant point, makes a parameter diverge.

    The rows come from the smallest cluster or class first, in their order, and keep their labels.
    Other outliers might need fewer rows, so this is an upper bound. For trimmed k-means it is at
    most (n_trimmed + 1) / n, and less where dropping a cluster costs little. A failed fit counts
    as breakdown; a rule that degenerates while all parameters stay bounded does not.

    The search refits about 4 log2(rows moved) times, on the host, so it cannot be traced.

    Args:
        procedure: Any procedure.
        x: An array, nested list or frame; or an unweighted `Sample`.
        y: The labels, for a supervised procedure.
        key: A JAX key or an integer, for random starts.
        classes: The possible labels, in order.

    Returns:
        The fraction of replaced rows, in (0, 1].

    Example:
        >>> import jaxdiscrim as jd
        >>> jd.breakdown_point(jd.LDA(), [0, 1, 2, 6, 7, 8, 9, 10], [0, 0, 0, 1, 1, 1, 1, 1])
        0.125
    """
    require_procedure(procedure)
    require_eager("breakdown_point")
    sample = read_sample(procedure, x, y, classes=classes).remove_dropped_rows()
    if sample.weights is not None:
        raise ValueError(
            "breakdown_point replaces rows one by one; repeat them in x instead of weights."
        )
    rows = np.asarray(sample.x, float)
    rows = rows - np.nanmedian(rows, axis=0)
    sample, n = sample.copy_with(x=rows), len(rows)
    order, is_kept = _order_replacements(procedure.fit(sample, key=key), sample)
    extent = np.nan_to_num(abs(rows[is_kept])).max(axis=0)
    direction = n * np.where(extent > 0, extent, extent.max() or 1)

    def compute_parameter_norms(n_moved: int, distance: float) -> np.ndarray | None:
        contaminated_rows = rows.copy()
        contaminated_rows[order[:n_moved]] = distance * direction
        fit = try_fit(procedure, sample.copy_with(x=contaminated_rows), key)
        leaves = () if fit is None else get_float_leaves(fit.params).values()
        return None if fit is None else np.array([np.abs(leaf).max(initial=0) for leaf in leaves])

    def has_breakdown(n_moved: int) -> bool:
        near_norms, far_norms = (
            compute_parameter_norms(n_moved, _NEAR_DISTANCE),
            compute_parameter_norms(n_moved, _FAR_DISTANCE),
        )
        return (
            near_norms is None
            or far_norms is None
            or bool((far_norms > _BREAKDOWN_GROWTH * near_norms).any())
        )

    lower_count, upper_count = 0, 1
    while upper_count < n and not has_breakdown(upper_count):
        lower_count, upper_count = upper_count, min(2 * upper_count, n)
    while upper_count - lower_count > 1:
        middle = (lower_count + upper_count) // 2
        lower_count, upper_count = (
            (lower_count, middle) if has_breakdown(middle) else (middle, upper_count)
        )
    return upper_count / n


def _order_replacements(fit: Fit, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The rows by the size of their group, with trimmed ones last; and which are not trimmed."""
    labels = sample.y if sample.y is not None else fit.get_row_labels()
    groups = np.asarray(fit.rule.anonymous().predict(sample.x) if labels is None else labels)
    sizes = np.bincount(groups + 1)[groups + 1]
    return np.lexsort((groups, sizes, groups < 0)), groups >= 0


def _read_label(label: Any, sample: Sample, n_points: int) -> Any:
    if sample.y is None:
        return np.zeros(n_points, np.int32)
    if label is None:
        raise ValueError(f"The added points need a `label`, from {sample.classes}.")
    labels = label if np.ndim(label) else get_array_module(label).full(n_points, label)
    codes = encode_labels(labels, sample.classes, "label").codes
    if len(codes) != n_points:
        raise ValueError(f"label has {len(codes)} entries, but `at` has {n_points} rows.")
    return codes
