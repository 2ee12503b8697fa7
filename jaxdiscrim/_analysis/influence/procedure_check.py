"""A check that a procedure's equations are consistent with its solver."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import raise_if_failed
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.qmc_samples import generate_qmc_sample, generate_test_points
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._distributions.point_mass import PointMass
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.population import Solution, prepare_for_model, solve_population
from jaxdiscrim._fitting.procedure import Procedure, solve_qmc_sample
from jaxdiscrim._rules.base import Rule

_ROW_COUNT = 2**15
_ADDED_ROW_COUNT = 2**8
_ROOT_TOLERANCE = 0.02
_INFLUENCE_TOLERANCE = 0.15


class ProcedureCheck(Pytree):
    """The result of `check_procedure`.

    Attributes:
        root_gap: The distance from the result of `solve` to the root of the equations, relative to
            the typical influence of one point.
        influence_gap: The median over the points of the relative gap between the influence that
            the equations give and finite differences of `solve`.
    """

    root_gap: Float[Array, ""]
    influence_gap: Float[Array, ""]

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether both gaps are within the finite-sample tolerances."""
        return (self.root_gap <= _ROOT_TOLERANCE) & (self.influence_gap <= _INFLUENCE_TOLERANCE)

    def __repr__(self) -> str:
        if not is_concrete(self) or jnp.ndim(self.root_gap):
            return super().__repr__()
        verdict = "`equations` and `solve` agree."
        if not self.root_gap <= _ROOT_TOLERANCE:
            verdict = "`solve` does not find the root of `equations`; one of the two is wrong."
        elif not self.ok:
            verdict = (
                "The influence is wrong. Do `solve` and `equations` treat an outlier alike, and "
                "is every derivative of `equations` free of `stop_gradient`?"
            )
        return (
            f"Root gap {self.root_gap:.2g} (at most {_ROOT_TOLERANCE}), influence gap "
            f"{self.influence_gap:.2g} (at most {_INFLUENCE_TOLERANCE}). {verdict}"
        )


def check_procedure(procedure: Procedure, model: Distribution) -> ProcedureCheck:
    """Compare the influence from a procedure's `equations` with finite differences of its `solve`.

    `solve` runs on 32,768 quasi-Monte Carlo rows of the model, with 0.8% and 1.6% more added at
    each of a few points. It does not use the equations, so an error in either one is detected. Both
    sides are compared through the rule's sorted scores, so the order of clusters does not matter.

    Args:
        procedure: A procedure that has estimating equations.
        model: A `GaussianMixture`, a `StudentMixture`, or a `Contaminated` one.

    Returns:
        The gaps in the root and in the influence. Its `ok` is True if both are within tolerance.

    Raises:
        ValueError: If the equations have no regular root near what `solve` finds.
    """
    prepared, model = prepare_for_model(procedure, model)
    if not all(
        isinstance(part, GaussianMixture | StudentMixture | Sample) for _, part in model.parts()
    ):
        raise TypeError(
            "check_procedure needs quasi-Monte Carlo rows of the model, so model must be a "
            f"GaussianMixture, a StudentMixture or a Contaminated one, got {type(model).__name__}."
        )
    check, status = _solve_and_compare(prepared, procedure, model)
    raise_if_failed(status, "check_procedure")
    return check


@with_working_dtype
def _solve_and_compare(
    prepared: Procedure, procedure: Procedure, model: Distribution
) -> tuple[ProcedureCheck, Array]:
    solution = solve_population(prepared, model)
    return _compare_influences(solution, procedure), solution.status


@functools.partial(jit, serial_if_small=True)
def _compare_influences(solution: Solution, procedure: Procedure) -> ProcedureCheck:
    points, test_rows = (
        generate_test_points(solution.model, 6),
        generate_test_points(solution.model).x,
    )
    sample = generate_qmc_sample(solution.model, _ROW_COUNT)

    def compute_sorted_scores(rule: Rule) -> Array:
        scores = jnp.sort(rule.score_rows(test_rows), axis=1)
        return (scores - (rule.n_classes > 1) * scores.mean(axis=1, keepdims=True)).ravel()

    def score_parameters(point: Array) -> Array:
        return compute_sorted_scores(solution.procedure.rule(solution.unflatten(point)))

    def score_refit(n_added: int, point_mass: PointMass) -> Array:
        added = point_mass.x, point_mass.code, jnp.ones((), point_mass.x.dtype)
        x, y, weights = (
            jnp.concatenate([rows, jnp.repeat(row[None], n_added, axis=0)])
            for rows, row in zip((sample.x, sample.codes, sample.row_weights), added, strict=True)
        )
        params = solve_qmc_sample(procedure, sample.copy_with(x=x, y=y, weights=weights))
        return compute_sorted_scores(solution.procedure.rule(params))

    def compute_secant(n_added: int) -> Array:
        contaminated_scores = jax.lax.map(
            lambda point_mass: score_refit(n_added, point_mass), points
        )
        return (contaminated_scores - clean_scores) * (_ROW_COUNT + n_added) / n_added

    clean_scores = compute_sorted_scores(
        solution.procedure.rule(solve_qmc_sample(procedure, sample))
    )
    differences = 2 * compute_secant(_ADDED_ROW_COUNT) - compute_secant(2 * _ADDED_ROW_COUNT)
    root_scores, scores_jvp = jax.linearize(score_parameters, solution.point)
    influences = jax.vmap(
        lambda point_mass: scores_jvp(solution.compute_parameter_influence(point_mass))
    )(points)
    mean_norm = jnp.linalg.norm(influences, axis=1).mean()
    gaps = jnp.linalg.norm(influences - differences, axis=1)
    return ProcedureCheck(
        jnp.linalg.norm(root_scores - clean_scores) / mean_norm, jnp.median(gaps) / mean_norm
    )
