"""The error that estimation adds to the Bayes error, and the efficiencies that follow from it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxdiscrim._analysis.error.bayes import bayes_rule
from jaxdiscrim._analysis.influence.variance import (
    compute_asymptotic_variance,
    integrate_squared_psi,
)
from jaxdiscrim._analysis.influence.von_mises import FlatStatistic, estimate_root_tolerance
from jaxdiscrim._analysis.statistics import Statistic
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result, raise_if_failed
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.qmc_samples import generate_test_points
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.population import Solution, prepare_for_model, solve_population
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._metrics.misclassification import compute_matched_error

type Mixture = GaussianMixture | StudentMixture


def excess_error(procedure: Procedure, model: Mixture) -> Float[Array, ""]:
    """The limit of n E[error - Bayes error], for the rule fitted to n random rows of the model.

    It is half the mean of the second-order influence, trace(H V) / 2, where H is the Hessian of the
    error and V the limiting covariance of the parameters. The class sizes are random. It composes
    with `vmap`, and with `grad` along any change that keeps the rule the Bayes rule.

    Args:
        procedure: A procedure that has estimating equations.
        model: The distribution of the training and test rows.

    Returns:
        The limit, a scalar.

    Raises:
        ValueError: If the rule fitted to the model itself is not the Bayes rule, so that the limit
            is infinite; or if V cannot be computed correctly. Traced, the first gives NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> print(f"{jd.excess_error(jd.TrimmedKMeans(2, 0.05), jd.GaussianMixture([-1, 1])):.4f}")
        0.7327
    """
    if isinstance(model, Distribution) and not isinstance(model, GaussianMixture | StudentMixture):
        raise TypeError(
            f"model must be a GaussianMixture or a StudentMixture, got {type(model).__name__}. "
            "Under contamination the error does not tend to the Bayes error; use `simulate` with "
            "`train=`."
        )
    excess, status = _solve_excess_error(*prepare_for_model(procedure, model))
    raise_if_failed(status, f"excess_error of {type(procedure).__name__}")
    return excess


@with_working_dtype
def efficiency(
    procedure: Procedure, model: Mixture, reference: Procedure, *, of: Statistic | None = None
) -> Any:
    """The fraction of the procedure's sample size that gives the reference the same excess error.

    That is `excess_error(reference, model) / excess_error(procedure, model)`, and it fails as they
    do. Above 1, the procedure is more efficient than the reference.

    Args:
        procedure: A procedure that has estimating equations.
        model: The distribution of the training and test rows.
        reference: The procedure to compare with, which also needs estimating equations.
        of: A pure function of the fit, whose asymptotic variances are compared instead.

    Returns:
        The asymptotic relative efficiency: a scalar, or one for each value of `of(fit)`.

    Example:
        >>> import jaxdiscrim as jd
        >>> trimmed, plain = jd.TrimmedKMeans(2, 0.05), jd.TrimmedKMeans(2, 0)
        >>> print(f"{jd.efficiency(trimmed, jd.GaussianMixture([-1, 1]), reference=plain):.4f}")
        0.5565
    """
    if of is not None:
        variances = (compute_asymptotic_variance(p, model, of=of) for p in (reference, procedure))
        return jax.tree.map(jnp.divide, *variances)
    reference_excess, procedure_excess = (
        excess_error(reference, model),
        excess_error(procedure, model),
    )
    if (
        is_concrete(reference_excess, procedure_excess)
        and min(reference_excess, procedure_excess) <= 0
    ):
        raise ValueError(
            "The excess errors underflow to zero; reduce the class separation in `model`."
        )
    return reference_excess / procedure_excess


@with_working_dtype
def _solve_excess_error(procedure: Procedure, model: Mixture) -> tuple[Array, Array]:
    return _compute_half_trace(solve_population(procedure, model), model)


@functools.partial(jit, serial_if_small=True)
def _compute_half_trace(solution: Solution, model: Mixture) -> tuple[Array, Array]:
    error = FlatStatistic.at(solution, None)
    if error.of is not None:
        raise TypeError(
            f"{type(solution.procedure).__name__} is no classifier, so it has no excess error; "
            "pass a statistic to `efficiency`, as in `of=lambda fit: fit.location`."
        )

    def flatten_rule(point: Array) -> tuple[Array, Any]:
        return ravel_pytree(solution.procedure.rule(solution.unflatten(point)))

    def compute_error(flat_rule: Array) -> Array:
        return compute_matched_error(unflatten_rule(flat_rule), model, error.matching)

    # The rule often has far fewer numbers than the parameters, and the error is flat in it.
    flat_rule, unflatten_rule = flatten_rule(solution.point)
    slopes = jax.jacfwd(lambda point: flatten_rule(point)[0])(solution.point)
    hessian, gradient = jax.jacfwd(lambda r: (jax.grad(compute_error)(r),) * 2, has_aux=True)(
        flat_rule
    )
    mean, is_supported = integrate_squared_psi(solution, slopes @ solution.inverse, hessian)
    is_flat = error.is_flat((slopes.T @ hessian @ slopes)[None], (gradient @ slopes)[None])[0]
    status = find_first_failure(
        solution.status,
        (is_flat & _is_bayes_rule(error, model), Status.NOT_BAYES),
        (is_supported, Status.UNSUPPORTED),
        (jnp.isfinite(mean), Status.NOT_INTEGRABLE),
    )
    return mask_failed_result(mean / 2, status == Status.OK), status


def _is_bayes_rule(error: FlatStatistic, model: Mixture) -> Bool[Array, ""]:
    """A rule can be optimal in its family, with a stationary error, and not be the Bayes rule."""
    solution, model = jax.lax.stop_gradient((error.solution, model))
    x = generate_test_points(model, 64).x
    chosen = solution.procedure.rule(solution.params).score_rows(x).argmax(axis=1)
    scores = bayes_rule(model).score_rows(x)
    chosen_scores = jnp.where(chosen[:, None] == jnp.asarray(error.matching), scores, -jnp.inf).max(
        axis=1
    )
    return (
        scores.max(axis=1) - chosen_scores
        <= jnp.minimum(1000 * estimate_root_tolerance(solution), 0.5)
    ).all()
