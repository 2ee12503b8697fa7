"""A scalar statistic refitted without some rows, and the predicted effect of removing others."""

import dataclasses
import functools
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._analysis.influence.row_effects import compute_row_effects, prepare_arguments
from jaxdiscrim._analysis.influence.statistic_gradients import (
    Gradients,
    differentiate_statistic,
    is_rule_statistic,
    require_derivative,
)
from jaxdiscrim._analysis.resampling.cluster_alignment import (
    match_clusters_by_rows,
    reorder_clusters,
)
from jaxdiscrim._analysis.resampling.replicates import try_fit
from jaxdiscrim._analysis.statistics import Statistic
from jaxdiscrim._core.status import Status, raise_if_failed
from jaxdiscrim._data.factors import decode_factors
from jaxdiscrim._data.validation import KeyLike
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.posterior_fit import compute_posteriors
from jaxdiscrim._fitting.procedure import Procedure, pad_sample
from jaxdiscrim._rules.base import Rule

# The ranking reuses a Jacobian until this share of the rows has been removed since it was computed.
_MAX_STALE_SHARE = 0.01
# A Jacobian takes one pass over the rows per parameter. The ranking needs only a rough one.
_JACOBIAN_ROW_PASSES = 2**21
_MIN_JACOBIAN_ROWS = 4096
_MIN_SUBSAMPLE_STRIDE = 4
_MAX_EAGER_GRADIENTS = 8


@runtime_checkable
class HasLogLoss(Protocol):
    """A fit that maximizes the likelihood of the labels given the rows."""

    @property
    def log_loss(self) -> Float[Array, ""]: ...


class _StatisticGradient:
    """The gradient of `of` in the fields of a fit. It is compiled once that begins to pay."""

    def __init__(self, of: Statistic) -> None:
        self._of = of
        self._differentiate = lambda fit, scale: differentiate_statistic(fit, of, scale)[0]
        self._compiled = with_working_dtype(jax.jit(self._differentiate))
        self._call_count = 0

    def __call__(self, refit: "Refit") -> Gradients:
        self._call_count += 1
        arguments = refit.fit, refit.sample.weight_scale
        if self._call_count > _MAX_EAGER_GRADIENTS and not is_rule_statistic(refit.fit, self._of):
            try:
                return self._compiled(*arguments)
            except jax.errors.JAXTypeError:  # `of` branches on a value.
                self._compiled = self._differentiate
        return self._differentiate(*arguments)


@dataclasses.dataclass
class Refit:
    """The fit without some rows.

    Attributes:
        rows: The positions of the removed rows, in the order of their removal.
        value: The statistic.
        parent: The refit whose ranking chose the last rows.
        changes: The predicted change in `value` from removing each row, once it is computed.
        inverse: The inverse Jacobian of this refit or an ancestor, once it is computed.
        inverse_row_count: The number of rows that were removed when `inverse` was computed.
    """

    rows: tuple[int, ...]
    sample: Sample
    fit: Fit
    value: float
    parent: "Refit | None"
    changes: Float[np.ndarray, " n"] | None = None
    inverse: Any = None
    inverse_row_count: int = 0


@dataclasses.dataclass(frozen=True)
class RemovalProblem:
    """A procedure, its fit to a whole sample, and the statistic to measure on each refit."""

    procedure: Procedure
    sample: Sample
    fit: Fit
    of: Statistic
    z_value: str | None
    key: KeyLike

    def measure_original(self) -> Refit:
        """Measure the fit to all the rows, and raise if its statistic cannot be searched."""
        value = self.of(self.fit)
        if len(leaves := jax.tree.leaves(value)) != 1 or np.size(leaves[0]) != 1:
            raise ValueError(
                f"`of` must return one number, got shape {jax.tree.map(np.shape, value)}; select "
                "one entry, as in `lambda fit: fit.rule.coef[0, 1]`."
            )
        if self.z_value == "model" and not isinstance(self.fit, HasLogLoss):
            raise ValueError(
                "z_value='model' needs a likelihood of the labels, as Logistic has, got "
                f"{type(self.procedure).__name__}; pass z_value='sandwich'."
            )
        original = self._measure((), self.sample, self.fit, None)
        require_derivative(self._differentiate(original))
        if original.changes is None:
            raise_if_failed(self._linearize(original), "The influence of the rows")
        if not np.isfinite(original.value):
            raise ValueError(f"The statistic of the full fit must be finite, got {original.value}.")
        return original

    def refit_without(self, parent: Refit, rows: tuple[int, ...]) -> Refit | None:
        """Remove further rows. Return None if a class or level is emptied, or the fit fails."""
        weights = np.array(_get_given_weights(parent.sample), float)
        weights[list(rows)] = 0
        codes = np.zeros(len(weights), int) if self.sample.y is None else np.asarray(self.sample.y)
        for column in (codes, *decode_factors(self.sample.x, self.sample.columns).values()):
            if not np.bincount(column + 1, weights)[column[list(rows)] + 1].all():
                return None
        sample = self.sample.reweighted(weights)
        fit = try_fit(self.procedure, sample, self.key)
        if fit is None or (self.fit.has_converged() and not fit.has_converged()):
            return None
        refit = self._measure(parent.rows + rows, sample, self._align(fit), parent)
        return refit if np.isfinite(refit.value) else None

    def predict_changes(self, refit: Refit) -> Float[np.ndarray, " n"]:
        """The linear prediction for each row; NaN for a row that is already absent."""
        if refit.changes is None:
            self._linearize(refit)
        return np.asarray(refit.changes)

    def _measure(
        self, rows: tuple[int, ...], sample: Sample, fit: Fit, parent: Refit | None
    ) -> Refit:
        (value,) = jax.tree.leaves(self.of(fit))
        refit = Refit(rows, sample, fit, float(np.asarray(value).item()), parent)
        if self.z_value is not None:
            self._linearize(refit)
        return refit

    def _align(self, fit: Fit) -> Fit:
        """Give a refit the signs and the cluster order of the original fit."""
        fit = self.fit.make_sign_aligner()(fit)
        if not fit.rule.clustering:
            return fit
        sample = pad_sample(self.procedure, self.sample)
        order: Any = np.asarray(_match_clusters(fit.rule, self.fit.rule, sample))
        batch = jax.tree.map(lambda leaf: np.asarray(leaf)[None], fit)
        return jax.tree.map(lambda leaf: leaf[0], reorder_clusters(batch, self.fit, order[None]))

    @functools.cached_property
    def _differentiate(self) -> _StatisticGradient:
        return _StatisticGradient(self.of)

    def _linearize(self, refit: Refit) -> int:
        """Store the predicted changes, convert the value to a z value if asked; return a status."""
        sample, parent = refit.sample, refit.parent
        if parent is not None and self.z_value is None:
            stale_count = len(refit.rows) - parent.inverse_row_count
            if stale_count <= _MAX_STALE_SHARE * sample.n_rows:
                refit.inverse, refit.inverse_row_count = parent.inverse, parent.inverse_row_count
        if refit.inverse is None:
            refit.inverse_row_count = len(refit.rows)
        arguments = prepare_arguments(self.procedure, sample, refit.fit, self._differentiate(refit))
        if refit.inverse is None and self.z_value is None:
            refit.inverse = _invert_subsample_jacobian(*arguments, sample.n_rows)
        table, status, inverse = _compute_row_effects(*arguments, True, refit.inverse)
        refit.inverse = inverse if status == Status.OK else None
        weights = sample.host_weights
        influence, size = np.asarray(table, float)[: sample.n_rows, 0], weights.sum()
        changes = -weights * influence / np.maximum(size - weights, 1e-300)
        if self.z_value is not None:
            if self.z_value == "sandwich":
                squares = weights @ np.where(weights > 0, influence, 0) ** 2
                standard_error = np.sqrt(squares / size / (size - 1))
            else:
                rule = refit.fit.get_scoring_rule().anonymous()
                standard_error = float(_compute_model_standard_error(*arguments, inverse, rule))
            is_valid = status == Status.OK and standard_error > 0
            standard_error = standard_error if is_valid else np.nan
            refit.value, changes = refit.value / standard_error, changes / standard_error
        # Without a regular Jacobian there is no ranking, but the remaining rows can still be tried.
        refit.changes = np.where(weights > 0, np.nan_to_num(changes), np.nan)
        return int(status)


def _get_given_weights(sample: Sample) -> Any:
    return sample.host_weights if sample.given_weights is None else sample.given_weights


def _invert_subsample_jacobian(
    procedure: Procedure, sample: Sample, params: Any, gradients: Gradients, given_count: int
) -> Any:
    """The inverse from random rows of a large sample. None if that saves little, or is singular.

    The rows of `sample` after the first `given_count` are padding.
    """
    parameter_count = sum(map(np.size, jax.tree.leaves(params)))
    row_count = max(_JACOBIAN_ROW_PASSES // parameter_count, _MIN_JACOBIAN_ROWS)
    if given_count < _MIN_SUBSAMPLE_STRIDE * row_count:
        return None
    rows = np.random.default_rng(0).choice(given_count, row_count, replace=False)
    subsample = jax.tree.map(lambda leaf: leaf[rows], sample)
    _, status, inverse = _compute_row_effects(procedure, subsample, params, gradients, True, None)
    return inverse if status == Status.OK else None


_match_clusters = with_working_dtype(jit(match_clusters_by_rows))
_compute_row_effects = with_working_dtype(compute_row_effects)


@with_working_dtype
@functools.partial(jit, serial_if_small=True)
def _compute_model_standard_error(
    procedure: Procedure,
    sample: Sample,
    params: Any,
    gradients: Gradients,
    inverse: Array,
    rule: Rule,
) -> Float[Array, ""]:
    """The sandwich with labels distributed as the fit predicts, which is the inverse information.

    The Jacobian of the score equations does not depend on the labels, so `inverse` still holds.
    """
    class_count, size = sample.n_classes, sample.size
    probabilities = compute_posteriors(rule, sample.x)
    expected_sample = sample.copy_with(
        x=jnp.tile(sample.x, (class_count, 1)),
        y=jnp.repeat(jnp.arange(class_count, dtype=jnp.int32), sample.n_rows),
        weights=(probabilities.T * sample.row_weights).ravel(),
    )
    standard_errors, _, _ = compute_row_effects(
        procedure, expected_sample, params, gradients, False, inverse
    )
    return standard_errors[0] * jnp.sqrt((size - 1) / size)
