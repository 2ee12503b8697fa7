"""Influence and standard errors from a sample alone, by its estimating equations."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdiscrim._analysis.influence.row_effects import compute_row_effects, prepare_arguments
from jaxdiscrim._analysis.influence.statistic_gradients import (
    Gradients,
    differentiate_statistic,
    require_derivative,
)
from jaxdiscrim._analysis.resampling.replicates import require_procedure
from jaxdiscrim._analysis.statistics import Statistic, read_statistic
from jaxdiscrim._core.status import Status, mask_failed_result, raise_if_failed
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.factors import decode_factors
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import KeyLike
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.buckets import remove_padding
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.procedure import Procedure, read_sample
from jaxdiscrim._trimming.multistart.rival import SupportsRival

_MAX_PARAMETERS = 5000
_MAX_ENTRIES = 2**30
_MIN_LEVEL_ROWS = 5


def empirical_influence(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    of: Statistic | None = None,
    weights: NumbersLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> Any:
    """The influence of each row on `of(fit)`: an estimate of the influence function there.

    It is -J^-1 psi(x_i), for the procedure's estimating equations psi and their Jacobian J.
    Cluster boundaries move with the centres, so J needs the density on them, which a normal kernel
    of bandwidth s n^(-1/5) / 2 estimates; s is the spread within the clusters. Leaving out row i
    changes the statistic by about -influence[i] / n.

    Args:
        procedure: A procedure that has estimating equations.
        x: An array, nested list or frame; or a `Sample`.
        y: The labels, for a supervised procedure.
        of: A differentiable function of the fit, such as `lambda fit: error_rate(fit, test)`. By
            default the centres; or for a linear rule, with shape (1 + p, c - 1), the intercept
            and slopes of each later class against the first.
        weights: Row frequencies.
        key: A JAX key or an integer, for random starts.
        classes: The possible labels. Needed only when `y` is traced.

    Returns:
        What `of` returns, with a leading axis for the rows.

    Raises:
        ValueError: If J is singular. Under a transformation the result is NaN instead.

    Example:
        >>> import jaxdiscrim as jd
        >>> x, y = [0, 2, 6, 8], [0, 0, 1, 1]
        >>> jd.empirical_influence(jd.LDA(), x, y, of=lambda fit: fit.means[0, 0]).round(6) + 0
        array([-2.,  2.,  0.,  0.])
    """
    statistic = read_statistic(of)
    require_equations(procedure)
    sample = read_sample(procedure, x, y, weights=weights, classes=classes)
    fit = procedure.fit(sample, key=key)
    return _compute_influence(procedure, sample, fit, statistic, per_row=True)


def standard_errors(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    of: Statistic | None = None,
    weights: NumbersLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> Any:
    """The standard error of `of(fit)`: the standard deviation of the influence, over sqrt(n).

    Rows count as independent draws, labels included. For an error rate it covers the variance due
    to training, not that of a test sample; near the Bayes rule that variation is of order 1/n, and
    needs `bootstrap`.

    Args:
        procedure: A procedure that has estimating equations.
        x: An array, nested list or frame; or a `Sample`.
        y: The labels, for a supervised procedure.
        of: A differentiable function of the fit, with the default of `empirical_influence`.
        weights: Row frequencies.
        key: A JAX key or an integer, for random starts.
        classes: The possible labels. Needed only when `y` is traced.

    Returns:
        The standard errors, with the structure and shape of `of(fit)`.

    Raises:
        ValueError: As `empirical_influence` does, and if the fit has a competing optimum, or a
            level of a factor has fewer than 5 rows.

    Example:
        >>> import jaxdiscrim as jd
        >>> x, y = [0, 2, 6, 8], [0, 0, 1, 1]
        >>> jd.standard_errors(jd.LDA(), x, y, of=lambda fit: fit.means[:, 0]).round(3)
        array([0.816, 0.816])
    """
    statistic = read_statistic(of)
    require_equations(procedure)
    sample = read_sample(procedure, x, y, weights=weights, classes=classes)
    return compute_standard_errors(procedure, sample, procedure.fit(sample, key=key), statistic)


def compute_standard_errors(procedure: Procedure, sample: Sample, fit: Fit, of: Statistic) -> Any:
    """`standard_errors` of a fit to `sample`."""
    if is_concrete(sample):
        _require_level_rows(sample)
    rival = fit.rival if isinstance(fit, SupportsRival) else None
    if rival is not None:
        raise_if_failed(int(Status.COMPETING_OPTIMUM) * rival.exists, "standard_errors")
    errors = _compute_influence(procedure, sample, fit, of, per_row=False)
    if rival is None or is_concrete(rival):
        return errors
    return mask_failed_result(errors, ~rival.exists)


def _compute_influence(
    procedure: Procedure, sample: Sample, fit: Fit, of: Statistic, per_row: bool
) -> Any:
    check_parameter_count(fit)
    gradients, value = differentiate_statistic(fit, of, sample.weight_scale)
    require_derivative(gradients)
    leaves, structure = jax.tree.flatten(value)
    if per_row and (entry_count := sample.n_rows * sum(map(np.size, leaves))) > _MAX_ENTRIES:
        raise ValueError(
            f"The result would contain {entry_count} numbers, and the limit is {_MAX_ENTRIES}; "
            "return fewer values from `of`."
        )
    parts, status = _propagate_to_statistic(
        *prepare_arguments(procedure, sample, fit, gradients), per_row, tuple(map(np.shape, leaves))
    )
    raise_if_failed(status, "The influence of the rows")
    if per_row:
        parts = sample.mask_dropped_rows([remove_padding(part, sample.n_rows) for part in parts])
    return jax.tree.unflatten(structure, parts)


def _require_level_rows(sample: Sample) -> None:
    """The few rows of a rare level are fitted almost exactly, which hides their variance."""
    for factor, codes in decode_factors(sample.x, sample.columns).items():
        counts = np.bincount(codes + 1, sample.host_weights)[1:]
        if levels := [
            factor.levels[k] for k in np.flatnonzero((counts > 0) & (counts < _MIN_LEVEL_ROWS))
        ]:
            raise ValueError(
                f"The levels {levels} of {factor.name!r} have fewer than {_MIN_LEVEL_ROWS} rows, "
                "so their standard errors would be far too small; merge them with others."
            )


def require_equations(procedure: Procedure) -> None:
    """Raise for anything but a procedure that has estimating equations."""
    require_procedure(procedure)
    if type(procedure).equations is Procedure.equations:
        raise ValueError(
            f"{type(procedure).__name__} has no estimating equations; use `bootstrap` or "
            "`sensitivity_curve`."
        )


def check_parameter_count(fit: Fit) -> None:
    """Raise if the Jacobian of the estimating equations is too large to invert."""
    if (parameter_count := sum(map(np.size, jax.tree.leaves(fit.params)))) > _MAX_PARAMETERS:
        raise ValueError(
            f"The fit has {parameter_count} parameters, and the limit is {_MAX_PARAMETERS}; "
            "use `bootstrap`."
        )


@with_working_dtype
@functools.partial(jit, serial_if_small=True, static_argnums=(4, 5))
def _propagate_to_statistic(
    procedure: Procedure,
    sample: Sample,
    params: Any,
    gradients: Gradients,
    per_row: bool,
    shapes: tuple[tuple[int, ...], ...],
) -> tuple[list[Array], Array]:
    """`compute_row_effects`, split into the leaves of a statistic with these `shapes`."""
    table, status, _ = compute_row_effects(procedure, sample, params, gradients, per_row, None)
    parts = jnp.split(table, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    pairs = zip(parts, shapes, strict=True)
    return [part.reshape(table.shape[:-1] + shape) for part, shape in pairs], status
