"""Class means and a linear rule from data with missing entries, when the covariance is known."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import is_concrete, is_eager
from jaxdiscrim._data.frames import Names, is_named, require_aligned
from jaxdiscrim._data.labels import encode_labels, require_unambiguous_order
from jaxdiscrim._data.tables import read_table
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, ScalarLike, TableLike
from jaxdiscrim._data.validation import require_one_per_row, require_valid
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import is_resolvable, with_working_dtype
from jaxdiscrim._numerics.linalg.covariances import invert_covariance, read_covariance
from jaxdiscrim._planning.designs.pooling import (
    RowPatterns,
    pool_means,
    read_estimator,
    read_flags,
    require_observed,
)
from jaxdiscrim._planning.study.validation import read_prior
from jaxdiscrim._rules.rules import LinearRule


class MeanEstimates(Pytree):
    """The result of `estimate_means`.

    Attributes:
        means: The estimated mean of each class, in the order of `rule.classes`.
        covariances: The covariance of each, which is the `lam` of a `Study` with sizes of 1.
        rule: The linear discriminant with these means.
    """

    means: Float[Array, "c k"]
    covariances: Float[Array, "c k k"]
    rule: LinearRule

    def __repr__(self) -> str:
        if not is_concrete(self) or self.means.ndim != 2:
            return super().__repr__()
        labels = self.rule.classes or range(len(self.means))
        header = "class", *(self.rule.columns or range(self.rule.n_features))
        rows = ((label, *mean) for label, mean in zip(labels, self.means, strict=True))
        return f"Estimated means\n{format_table(header, rows)}"


def estimate_means(
    x: TableLike,
    y: LabelsLike | None = None,
    *,
    sigma: NumbersLike,
    estimator: str = "gls",
    independent: NumbersLike | None = None,
    prior1: ScalarLike | None = None,
    classes: LabelsLike | None = None,
) -> MeanEstimates:
    """Estimate class means from rows with missing entries, and form their rule.

    Which entries are missing must not depend on their values.

    Args:
        x: An array or frame, with NaN for a missing entry.
        y: The labels. Without them the rows are one class.
        sigma: The known covariance within a class.
        estimator: "gls" for generalised least squares, or "mean" for column means.
        independent: For each row, whether its entries come from separate units, as do the extra
            rows of `supplement_design`.
        prior1: With two classes, the prior of the second. By default all priors are equal, since
            a design fixes the numbers of rows.
        classes: The possible labels, in order. Needed only when `y` is traced.

    Returns:
        A `MeanEstimates` with the class means, their covariances and the linear rule.

    Raises:
        ValueError: If a feature is never observed in some class. Traced, that gives NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> x = [[0, 0], [2, None], [5, 5], [None, 7]]
        >>> fit = jd.estimate_means(x, ["a", "a", "b", "b"], sigma=[[1, 0.5], [0.5, 1]])
        >>> fit.means.round(6).tolist(), fit.rule.predict([[1, 2]]).tolist()
        ([[1.0, 0.5], [5.5, 6.0]], ['a'])
    """
    require_aligned(x=x, y=y, independent=independent)
    table, columns = read_table(x, allow_nan=True)
    names = columns if is_named(columns) else None
    covariance = read_covariance(sigma, "sigma", table.shape[1], columns=names)
    if covariance.ndim != 2:
        raise ValueError(f"sigma must be one matrix, got shape {covariance.shape}; use `jax.vmap`.")
    codes, labels, order = encode_labels(np.zeros(len(table), int) if y is None else y, classes)
    if prior1 is not None:
        require_unambiguous_order(order, "prior1", "state the order with `classes=`")
    require_one_per_row(codes, "y", len(table))
    independent = np.zeros(len(table), bool) if independent is None else independent
    is_independent = read_flags(independent, "independent", (len(table),))
    options = len(labels), read_estimator(estimator), not is_eager()
    fit = _estimate_class_means(
        table, codes, is_independent, covariance, _read_prior(prior1, labels), *options
    )
    if is_concrete(fit) and np.isnan(np.asarray(fit.means)).any():
        _require_all_observed(np.asarray(table), np.asarray(codes), labels, columns)
    return fit.copy_with(rule=fit.rule.copy_with(classes=labels, columns=columns))


@with_working_dtype
@functools.partial(jit, static_argnums=(5, 6, 7))
def _estimate_class_means(
    x: Float[Array, "n k"],
    codes: Int[Array, " n"],
    independent: Bool[Array, " n"],
    sigma: Float[Array, "k k"],
    prior1: Float[Array, ""] | None,
    n_classes: int,
    is_gls: bool,
    may_be_narrowed: bool,
) -> MeanEstimates:
    observed = ~jnp.isnan(x)
    origin = jax.lax.stop_gradient(jnp.nanmean(x, axis=0))
    rows = RowPatterns.from_rows(
        observed, independent, codes, jnp.where(observed, x - origin, 0), n_classes
    )
    offsets, covariances = pool_means(rows, sigma, is_gls)
    coef = invert_covariance(sigma) @ offsets.T
    intercept = -(offsets.T * coef).sum(axis=0) / 2
    if prior1 is not None:
        intercept += jnp.log(jnp.stack([1 - prior1, prior1]))
    fit = MeanEstimates(origin + offsets, covariances, LinearRule(coef, intercept, origin))
    is_valid = (codes >= 0).all() & jnp.isfinite(intercept).all()
    if may_be_narrowed:
        is_valid &= is_resolvable(jnp.sqrt(sigma.diagonal()), origin).all()
    return mask_failed_result(fit, is_valid)


def _read_prior(prior1: Any, classes: Names) -> Float[Array, ""] | None:
    if prior1 is None:
        return None
    prior1 = read_prior(prior1)
    if len(classes) != 2 or prior1.ndim:
        raise ValueError(
            f"prior1 must be one number, for two classes; got shape {prior1.shape}, and y has the "
            f"classes {classes}."
        )
    require_valid((prior1 > 0) & (prior1 < 1), prior1, "prior1", "strictly between 0 and 1")
    return prior1


def _require_all_observed(
    x: np.ndarray, codes: np.ndarray, classes: Names, columns: Names | None
) -> None:
    observed = ~np.isnan(x)
    for code, label in enumerate(classes):
        location = f" in class {label!r}" if len(classes) > 1 else ""
        require_observed(observed[codes == code].sum(axis=0), columns, location)
