"""Heuchenne's (1981) bounds on the error of the largest-score rule, for any distribution."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, publish_in, static
from jaxdiscrim._core.status import Status, mask_failed_result
from jaxdiscrim._core.tracing import get_array_module, is_concrete, is_eager
from jaxdiscrim._data.factors import find_factors
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.labels import require_unambiguous_order
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._numerics.kernels.segment_sums import GroupedRows, sum_groups, sum_outer_products

Bracket = Float[Array, "2"]


@publish_in("jaxdiscrim.results")
class TwoClassBrackets(NamedTuple):
    """The sharp (lowest, highest) error probabilities of the least-squares rule with two classes.

    Attributes:
        first: Of being in the first class and assigned to the second.
        second: Of the reverse.
        error: Of either.
        midpoint: The midpoint of `error`, the paper's q. It is not an estimate.
    """

    first: Bracket
    second: Bracket
    error: Bracket
    midpoint: Float[Array, ""]


class Bounds(Pytree):
    """Upper bounds for the rule that selects the largest of some scores f, under any tie rule.

    They follow from the residuals e_j = 1(class j) - f_j, and hold on the rows or the population
    that `basis` names. In-sample bounds do not apply to new rows.

    Attributes:
        shares: The probability of each class.
        mean: E[e].
        products: E[e e'].
        confusion: The observed probability of being in class k (row) and assigned to class i
            (column). None for a population.
        basis: "in-sample" or "population" for least-squares scores; "leave-one-out"; or
            "given rows".
        classes: The labels.
    """

    shares: Float[Array, " c"]
    mean: Float[Array, " c"]
    products: Float[Array, "c c"]
    confusion: Float[Array, "c c"] | None
    basis: str = static(default="given rows")
    classes: Names | None = static(default=None)

    @property
    def residual_variance(self) -> Float[Array, ""]:
        """v = E|e|^2."""
        return self._xp.maximum(self.products.trace(0, -2, -1), 0)

    @property
    def error(self) -> Float[Array, ""]:
        """The bound min(1, 2v) on the probability of any error."""
        return self._xp.minimum(2 * self.residual_variance, 1)

    @property
    def pair(self) -> Float[Array, "c c"]:
        """The bound u_ki = E(e_k - e_i)^2 on being in k and assigned to i, or the reverse."""
        return self._xp.minimum(self._squared_gaps, 1)

    @property
    def one_way(self) -> Float[Array, "c c"]:
        """The bound on being in k (row) and assigned to i: u / (1 + u) for zero-mean residuals."""
        xp, mean = self._xp, self.mean[..., :, None] - self.mean[..., None, :]
        variance = xp.maximum(self._squared_gaps - mean**2, 0)
        return xp.where(mean >= 1, 1, variance / xp.where(mean >= 1, 1, variance + (1 - mean) ** 2))

    @property
    def within_class(self) -> Float[Array, "c c"]:
        """The bound on P(assigned to i | class k). The other bounds are on joint events."""
        xp, shares = self._xp, self.shares[..., None]
        return xp.minimum(self.one_way, shares) / xp.where(shares > 0, shares, 1)

    @property
    def two_class(self) -> TwoClassBrackets | None:
        """The sharper brackets of a least-squares rule for two classes; otherwise None."""
        if self.shares.shape[-1] != 2 or self.basis not in ("in-sample", "population"):
            return None
        return _compute_two_class_brackets(self.shares, self.residual_variance)

    @property
    def observed_error(self) -> Float[Array, ""] | None:
        """The error that was counted on the same rows. None for a population."""
        if self.confusion is None:
            return None
        return (self.confusion * ~np.eye(self.shares.shape[-1], dtype=bool)).sum(axis=(-2, -1))

    @property
    def labels(self) -> Names:
        return self.classes or tuple(range(self.shares.shape[-1]))

    def headline(self) -> str:
        """One line with v, its bound, and the error observed."""
        if np.isnan(float(self.residual_variance)):
            return f"{self.basis}: undefined, as some row alone determines a coefficient"
        line = f"{self.basis}: v = {self.residual_variance:.4g}, error at most {self.error:.4g}"
        line += " (which says nothing)" * bool(self.error >= 1)
        return line if self.confusion is None else f"{line}, observed {self.observed_error:.4g}"

    def __repr__(self) -> str:
        if not is_concrete(self) or self.shares.ndim > 1:
            return super().__repr__()
        lines = [f"Bounds, {self.headline()}"]
        if (brackets := self.two_class) is not None:
            lines.append("With two classes, from {:.4g} to {:.4g}".format(*brackets.error))
        rows = ([label, *row] for label, row in zip(self.labels, self.one_way, strict=True))
        lines.append("Most probability of being in a class (row) and sent to another (column):")
        return "\n".join([*lines, format_table(["class", *self.labels], rows)])

    @property
    def _xp(self) -> Any:
        return get_array_module(self)

    @property
    def _squared_gaps(self) -> Float[Array, "c c"]:
        diagonal = self.products.diagonal(0, -2, -1)
        return self._xp.maximum(
            diagonal[..., :, None] + diagonal[..., None, :] - 2 * self.products, 0
        )


def score_bounds(
    scores: TableLike,
    y: LabelsLike,
    *,
    weights: NumbersLike | None = None,
    classes: LabelsLike | None = None,
) -> Bounds:
    """Bounds on the error, on these rows, of selecting the largest of any scores.

    The rows may be training or held-out data. The bounds are tight when the scores are near the
    0/1 class indicators, as probabilities are.

    Args:
        scores: One row per observation and one column per class.
        y: The true labels.
        weights: Row frequencies.
        classes: The label of each column. By default a frame's column names if they cover the
            labels, and otherwise the sorted labels.

    Returns:
        The bounds, and the confusion matrix observed on these rows.

    Example:
        >>> import jaxdiscrim as jd
        >>> jd.score_bounds([[0.75, 0.25], [0.0, 1.0]], ["a", "b"]).error.item()
        0.125
    """
    sample = Sample(scores, y, weights=weights, classes=classes)
    for factor in find_factors(sample.columns):
        raise ValueError(f"Column {factor.name!r} of scores is not numeric; drop or convert it.")
    if sample.y is None:
        raise ValueError("score_bounds needs the true labels; pass them as `y`.")
    if classes is None and set(sample.classes or ()) <= set(sample.columns or ()):
        sample = Sample(scores, y, weights=weights, classes=sample.columns)
    require_unambiguous_order(sample.declared_order, "scores", "name its columns with `classes=`")
    if sample.n_features != sample.n_classes:
        raise ValueError(
            f"scores has {sample.n_features} columns, but the classes are {sample.classes}; give "
            "one column per class, and name them with `classes=`."
        )
    return _compute_score_bounds(sample.pad_rows(), is_eager()).copy_with(classes=sample.classes)


def sum_bound_terms(
    scores: Float[Array, "n c"], codes: Int[Array, " n"], weights: Float[Array, " n"]
) -> Bounds:
    """The weighted sums over rows whose averages make up `Bounds`."""
    c = scores.shape[1]
    cells = c * codes + jax.lax.argmax(scores, 1, jnp.int32)
    confusion = sum_groups(GroupedRows(scores[:, :0], cells, weights), c * c)[0].reshape(c, c)
    residuals = jax.nn.one_hot(codes, c, dtype=scores.dtype) - scores
    # A column of ones yields the sums of the residuals from the same product.
    extended = jnp.pad(residuals, ((0, 0), (0, 1)), constant_values=1)
    sums = sum_outer_products(residuals.T * weights, extended)
    return Bounds(confusion.sum(axis=1), sums[:, -1], sums[:, :-1], confusion)


@with_working_dtype
@functools.partial(jit, static_argnums=1)
def _compute_score_bounds(sample: Sample, rows_checked: bool) -> Bounds:
    status = sample.status(rows_checked=rows_checked)
    return mask_failed_result(sample.average(sum_bound_terms), status == Status.OK)


def _compute_two_class_brackets(shares: Float[Array, "2"], v: Float[Array, ""]) -> TwoClassBrackets:
    """Cantelli's inequality for the first score, with t = 1 - rho^2."""
    xp = get_array_module(shares, v)
    first, second = shares[..., 0], shares[..., 1]
    eps, min_share = np.finfo(shares.dtype).eps, xp.minimum(first, second)
    t = xp.clip(v / xp.maximum(2 * first * second, eps), 0, 1)
    denominator = (first - second) ** 2 / 4 + first * second * (1 - t * t)
    # With equal classes and no signal the formula is 0/0, and its limit is the smaller share.
    a = xp.where(
        denominator <= eps, min_share, first * second * (1 - t) * t / xp.maximum(denominator, eps)
    )
    a = xp.minimum(a, min_share)

    def compute_bracket(class_share: Array, other_share: Array) -> Bracket:
        low = xp.where(2 * other_share * t > 1, class_share - a, 0 * a)
        return xp.stack([low, low + a], axis=-1)

    brackets = compute_bracket(first, second), compute_bracket(second, first)
    total = brackets[0] + brackets[1]
    balanced = xp.stack([0 * v, 2 * v], axis=-1)
    error = xp.where((2 * xp.maximum(first, second) * t <= 1)[..., None], balanced, total)
    return TwoClassBrackets(*brackets, error, error.mean(axis=-1))
