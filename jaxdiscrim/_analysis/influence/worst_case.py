"""The point contamination that maximizes the error rate of a procedure."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiscrim._analysis.influence.maximization import (
    Maximum,
    SearchConfig,
    count_searches,
    run_searches,
    select_maximum,
)
from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import (
    Status,
    find_first_failure,
    mask_failed_result,
    raise_if_failed,
    warn_user,
)
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.typing import NumbersLike
from jaxdiscrim._data.validation import read_floats, require_valid
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.contaminated import Contaminated
from jaxdiscrim._execution.batching import map_batches
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.custom_jvp import forbid_derivative
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.population import prepare_for_model, solve_population
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._metrics.misclassification import compute_min_error

_UNIVARIATE_CONFIG, _MULTIVARIATE_CONFIG = SearchConfig(4, 20, 50), SearchConfig(8, 24, 50)
_MAX_FAILED_SHARE = 0.02


class WorstContamination(Pytree):
    """The result of `worst_contamination`. Every field leads with the shape of `epsilon`.

    Attributes:
        epsilon: The fraction of outliers.
        error: The largest error rate found, under the clean model.
        x: The location of the outliers. A very distant point means that the error has saturated.
        y: Their class, or None if the procedure is not supervised.
        failed: The fraction of the grid points at which the procedure had no solution.
        status: A `Status` code. An eager call raises instead of returning a failure.
    """

    epsilon: Float[Array, "..."]
    error: Float[Array, "..."]
    x: Float[Array, "... p"]
    y: Int[Array, "..."] | None
    failed: Float[Array, "..."]
    status: Int[Array, "..."]

    def __repr__(self) -> str:
        if not is_concrete(self):
            return super().__repr__()
        columns = {"epsilon": self.epsilon, "error": self.error}
        columns |= {} if self.y is None else {"y": self.y}
        columns |= {f"x{j}": self.x[..., j] for j in range(self.x.shape[-1])}
        rows = zip(*(column.ravel() for column in columns.values()), strict=True)
        return f"Worst contamination at one point\n{format_table(list(columns), rows)}"


def worst_contamination(
    procedure: Procedure, model: Distribution, epsilon: NumbersLike
) -> WorstContamination:
    """The point at which a fraction epsilon of training outliers maximizes the error rate.

    Each candidate gets a global population fit, whose error is taken under the clean model with
    the best matching. A supervised procedure gets the worst label too. The result is attained, so
    it is a lower bound on the error that outliers at several points can cause.

    Args:
        procedure: Any procedure that has estimating equations.
        model: The clean model.
        epsilon: The fraction of outliers, in [0, 1), or an array for the maximum-error curve.

    Returns:
        The worst point, its class and the error rate, for each value of `epsilon`.

    Raises:
        ValueError: If no point gives a fit; and under `grad`, as the worst point is at a
            discontinuity.
    """
    fractions = read_floats(epsilon, "epsilon")
    require_valid(
        (fractions >= 0) & (fractions < 1),
        fractions,
        "epsilon",
        "a share in [0, 1), as 0.1 for 10%",
    )
    if fractions.size == 0:
        raise ValueError("epsilon is empty; pass at least one fraction.")
    worst = _find_worst_points(*prepare_for_model(procedure, model), fractions)
    raise_if_failed(worst.status, "worst_contamination")
    if is_concrete(worst) and np.max(worst.failed) > _MAX_FAILED_SHARE:
        warn_user(
            f"{type(procedure).__name__} had no solution at {np.max(worst.failed):.0%} of the "
            "points on the grid, and the error may be larger there."
        )
    return worst


@with_working_dtype
def _find_worst_points(
    procedure: Procedure, model: Distribution, epsilon: Array
) -> WorstContamination:
    search_count = count_searches(model.n_classes if procedure.supervised else 1)
    # A CPU runs the searches on separate threads, and a GPU those of one fraction as a batch.
    batch_size = search_count if is_gpu() else 1
    searches = np.arange(search_count, dtype=np.int32).reshape(-1, batch_size)
    items = epsilon.ravel().repeat(len(searches)), np.tile(searches, (epsilon.size, 1))
    maxima = map_batches(_search_batch, (procedure, model), items, batch_size=1, unit="search")
    return _report_maxima(procedure, model, epsilon, maxima)


def _search_batch(job: tuple[Procedure, Distribution], batch: tuple[Array, Array]) -> Maximum:
    (procedure, model), (epsilon,) = forbid_derivative(
        (job, batch[0]),
        "The worst point is usually at a discontinuity of the fit, which autodiff ignores; use "
        "finite differences of `worst_contamination`.",
    )

    # Under vmap, every fit takes as many steps as the slowest.
    fit_and_score = (
        _compute_contaminated_error
        if is_gpu()
        else jax.custom_batching.sequential_vmap(_compute_contaminated_error)
    )
    objective = functools.partial(fit_and_score, procedure, model, epsilon)

    # A fraction epsilon moves a mean by the extent of the model from 1 / epsilon extents away.
    max_radius = 30 / jnp.maximum(epsilon, jnp.where(epsilon > 0, 1e-9, 1))
    config = _UNIVARIATE_CONFIG if model.n_features == 1 else _MULTIVARIATE_CONFIG
    maxima = run_searches(objective, model, batch[1][0], max_radius, config)
    return jax.tree.map(lambda leaf: leaf[None], maxima)


@jit
def _report_maxima(
    procedure: Procedure, model: Distribution, epsilon: Array, maxima: Maximum
) -> WorstContamination:
    status_codes = model.status(), procedure.status(model)

    def report_fraction(epsilon: Array, maxima: Maximum) -> WorstContamination:
        maximum = select_maximum(maxima)
        status = find_first_failure(
            *status_codes,
            ((epsilon >= 0) & (epsilon < 1), Status.BAD_SETTING),
            (jnp.isfinite(maximum.value), Status.NO_ROOT),
        )
        fields = maximum.value, maximum.x, maximum.code if procedure.supervised else None
        return WorstContamination(
            epsilon, *mask_failed_result(fields, status == Status.OK), maximum.failed, status
        )

    maxima = jax.tree.map(lambda leaf: leaf.reshape(epsilon.size, -1, *leaf.shape[2:]), maxima)
    worst = jax.vmap(report_fraction)(epsilon.ravel(), maxima)
    return jax.tree.map(lambda leaf: leaf.reshape(epsilon.shape + leaf.shape[1:]), worst)


def _compute_contaminated_error(
    procedure: Procedure, model: Distribution, epsilon: Array, x: Array, code: Array
) -> Float[Array, ""]:
    contaminated = Contaminated(model, x[None], epsilon, y=code if procedure.supervised else None)
    solution = solve_population(procedure, contaminated)
    return mask_failed_result(
        compute_min_error(procedure.rule(solution.params), model), solution.is_root
    )
