"""The allocation of a budget to complete and partial rows that minimises the expected error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._data.frames import find_names, order_by_name
from jaxdiscrim._data.typing import NumbersLike, ScalarLike, TableLike
from jaxdiscrim._data.validation import require_eager
from jaxdiscrim._execution.batching import map_batches
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._numerics.linalg.covariances import (
    compute_whitener,
    invert_covariance,
    read_covariance,
)
from jaxdiscrim._numerics.linalg.factorizations import eigh
from jaxdiscrim._planning.designs.comparison import compute_misalignment_matrix
from jaxdiscrim._planning.designs.pooling import compute_row_precision, read_flags
from jaxdiscrim._planning.expected_error.exact import exact_error
from jaxdiscrim._planning.optimization.integer_search import IntegerDesignProblem
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary
from jaxdiscrim._planning.study.study import Study
from jaxdiscrim._planning.study.validation import read_difference, read_number, read_positive

_MAX_PARTIAL_KINDS = 12
_MAX_ROWS = 10**9
_STEP_COUNT = 600
_LEARNING_RATE = 0.3
_DESIGNS_PER_BATCH = 128


class Allocation(Pytree):
    """The result of `optimize_design`. The first axis is the class.

    Attributes:
        n_complete: The number of complete rows.
        n_partial: The number of partial rows of each kind.
        cost: The total cost of the rows.
        error: The exact expected error, for the worst direction if no `mu` was given.
        study: The study that has this error, with that direction as its `mu`.
    """

    n_complete: np.ndarray
    n_partial: np.ndarray
    cost: float
    error: float
    study: Study

    def __repr__(self) -> str:
        header = "class", "complete", *(f"partial {j}" for j in range(self.n_partial.shape[1]))
        rows = ((j, self.n_complete[j], *self.n_partial[j]) for j in range(2))
        table = format_table(header, rows)
        return f"Design: cost {self.cost:.6g}, expected error {self.error:.6g}\n{table}"


def optimize_design(
    sigma: NumbersLike,
    mu: NumbersLike | None = None,
    *,
    budget: ScalarLike,
    distance: ScalarLike | None = None,
    complete_cost: NumbersLike = 1.0,
    partial_cost: NumbersLike | None = None,
    observed: TableLike | None = None,
    prior1: ScalarLike = 0.5,
) -> Allocation:
    """The numbers of complete and partial rows of each class that minimise the expected error.

    The means are to be estimated by generalised least squares (`estimate_means`), with `sigma`
    known. Optax minimises the first-order error over real numbers, and a search from there
    minimises the exact error over integers.

    Args:
        sigma: The covariance within a class.
        mu: The difference of the class means.
        budget: The maximum total cost.
        distance: Instead of `mu`, its Mahalanobis length. The error is then minimised for the worst
            direction, taken among the principal axes of the first-order error.
        complete_cost: The cost of a complete row, or a pair of costs for the two classes.
        partial_cost: The cost of a partial row: one number, one for each kind, or an array of
            shape (2, kinds) by class and kind. Without it, all rows are complete.
        observed: For each of up to 12 kinds of partial row, which features it has. By default there
            is one kind, that of `supplement_design`: each feature measured on a unit of its own.
        prior1: The probability that a new row is of class 1.

    Returns:
        An `Allocation` with the row counts, their total cost and the exact expected error.

    Raises:
        ValueError: If the budget is below the cost of observing every feature once in each class.

    Example:
        >>> import jaxdiscrim as jd
        >>> sigma = [[1, 0.8], [0.8, 1]]
        >>> best = jd.optimize_design(sigma, [1.8, 0], budget=100, partial_cost=0.5, prior1=0.3)
        >>> best.n_complete.tolist(), best.n_partial.tolist()
        ([51, 34], [[12], [18]])
    """
    require_eager("optimize_design", "`exact_error` can")
    columns = find_names(sigma)
    difference = None if mu is None else read_difference(mu, columns)
    ordered_observed = order_by_name(observed, columns, "observed")
    covariance = np.asarray(read_covariance(sigma, "sigma"), float)
    if covariance.ndim != 2:
        raise ValueError(
            f"sigma must be one matrix, got shape {covariance.shape}; loop over the batch."
        )
    patterns, independent = _read_kinds(ordered_observed, partial_cost, len(covariance))
    costs = _read_costs(complete_cost, partial_cost, len(patterns) - 1)
    problem = IntegerDesignProblem(
        costs, patterns, read_number(budget, "budget", below=_MAX_ROWS * costs.min())
    )
    prior = read_number(prior1, "prior1", below=1)
    objective = _make_objective(
        covariance,
        patterns,
        independent,
        *_read_directions(covariance, difference, distance),
        prior,
    )

    start = problem.budget * np.asarray(_optimize_shares(objective, costs / problem.budget)) / costs
    counts = problem.search(lambda designs: _evaluate_designs(objective, designs)[0], start)
    (errors,), (directions,), (covariances,) = _evaluate_designs(objective, counts[None])
    factor = np.linalg.cholesky(covariance)
    lam, lam1 = factor @ covariances @ factor.T
    study = Study(factor @ directions, covariance, lam, 1, 1, prior, lam1=lam1).copy_with(
        columns=columns
    )
    return Allocation(
        counts[:, 0], counts[:, 1:], float(problem.compute_cost(counts)), float(errors), study
    )


class _DesignObjective(Pytree):
    """The objective function, in the coordinates where `sigma` is the identity.

    Attributes:
        precisions: The information matrix for a mean, from one row of each kind.
        difference: The difference of the class means, or None for the worst one.
    """

    precisions: Float[Array, "kinds k k"]
    difference: Float[Array, " k"] | None
    boundary: BayesBoundary

    def covariances(self, counts: Float[Array, "2 kinds"]) -> Float[Array, "2 k k"]:
        return jax.vmap(invert_covariance)(jnp.tensordot(counts, self.precisions, 1))

    def differences(self, covariances: Float[Array, "2 k k"]) -> Float[Array, "m k"]:
        """The candidate differences, over which the error is maximised."""
        if self.difference is not None:
            return self.difference[None]
        _, axes = eigh(lax.stop_gradient(self.compute_misalignment_matrix(covariances)))
        return self.boundary.distance * axes.T

    def compute_misalignment_matrix(
        self, covariances: Float[Array, "2 k k"]
    ) -> Float[Array, "k k"]:
        return compute_misalignment_matrix(self.boundary, (covariances[0], covariances[1]))


@with_working_dtype
@jit
def _make_objective(
    sigma: Any, observed: Any, independent: Any, mu: Any, distance: Any, prior1: Any
) -> _DesignObjective:
    inverse, _ = compute_whitener(sigma)
    factor = sigma @ inverse.T
    precisions = factor.T @ jax.vmap(compute_row_precision, (None, 0, 0))(
        sigma, observed, independent
    )
    difference = None if mu is None else inverse @ mu
    squared_distance = distance**2 if difference is None else difference @ difference
    return _DesignObjective(
        precisions @ factor, difference, BayesBoundary.from_distance(squared_distance, prior1)
    )


@with_working_dtype
@jit
def _optimize_shares(
    objective: _DesignObjective, costs: Float[Array, "2 kinds"]
) -> Float[Array, "2 kinds"]:
    """The shares of the budget that minimise the first-order excess, which is convex in them."""
    import optax  # Imported lazily to reduce the import time of jaxdiscrim.

    def compute_shares(logits: Array) -> Array:
        return jax.nn.softmax(logits, axis=None)

    def compute_log_excess(logits: Array) -> Array:
        covariances = objective.covariances(compute_shares(logits) / costs)
        z = objective.differences(covariances)[-1]
        return jnp.log(z @ objective.compute_misalignment_matrix(covariances) @ z)

    def run_iteration(_: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        logits, optimizer_state = state
        updates, optimizer_state = optimizer.update(
            jax.grad(compute_log_excess)(logits), optimizer_state
        )
        return optax.apply_updates(logits, updates), optimizer_state

    # A small b2 tracks a decaying gradient, so a share whose optimum is zero converges to zero.
    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _STEP_COUNT), b2=0.95)
    logits = jnp.zeros_like(costs)
    return compute_shares(
        lax.fori_loop(0, _STEP_COUNT, run_iteration, (logits, optimizer.init(logits)))[0]
    )


@with_working_dtype
def _evaluate_designs(objective: _DesignObjective, designs: np.ndarray) -> list[np.ndarray]:
    """For each design: its worst exact error, the difference that gives it, and its covariances."""
    # Whole batches, so that only one size is compiled.
    rows = np.arange(len(designs) + -len(designs) % _DESIGNS_PER_BATCH)
    counts = designs.take(rows, axis=0, mode="clip").astype(float)
    results = map_batches(
        _evaluate_batch, objective, counts, batch_size=_DESIGNS_PER_BATCH, unit="design"
    )
    return [result[: len(designs)] for result in results]


def _evaluate_batch(objective: _DesignObjective, counts: Array) -> tuple[Array, Array, Array]:
    covariances = jax.vmap(objective.covariances)(counts)
    differences = jax.vmap(objective.differences)(covariances)
    identity = jnp.eye(differences.shape[-1], dtype=counts.dtype)
    lam, lam1 = covariances[:, :1], covariances[:, 1:]
    errors = exact_error(
        Study(differences, identity, lam, 1, 1, objective.boundary.prior1, lam1=lam1)
    )
    return (
        errors.max(axis=1),
        differences[np.arange(len(counts)), errors.argmax(axis=1)],
        covariances,
    )


def _read_directions(sigma: np.ndarray, mu: Any, distance: Any) -> tuple[Any, Any]:
    if (mu is None) == (distance is None):
        raise ValueError(
            "Pass either `mu`, or its length as `distance` for the worst direction; got "
            f"mu={mu}, distance={distance}."
        )
    if mu is None:
        return None, read_number(distance, "distance")
    if mu.shape != sigma.shape[:1] or not mu.any():
        raise ValueError(f"mu must be {len(sigma)} numbers that are not all zero, got {mu}.")
    return mu, None


def _read_kinds(observed: Any, partial_cost: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
    """For each kind of row, complete first: its features, and whether they are independent."""
    if observed is None:
        kind_count = 1 if partial_cost is None else 2
        return np.ones((kind_count, k), bool), np.arange(kind_count) == 1
    observed = read_flags(observed, "observed", (None, k))
    if partial_cost is None:
        raise ValueError("The rows in `observed` require a cost, got partial_cost=None.")
    if len(observed) > _MAX_PARTIAL_KINDS:
        raise ValueError(
            f"observed has {len(observed)} kinds of row, above the limit of {_MAX_PARTIAL_KINDS}."
        )
    return np.vstack([np.ones(k, bool), observed]), np.zeros(len(observed) + 1, bool)


def _read_costs(complete_cost: Any, partial_cost: Any, partial_kind_count: int) -> np.ndarray:
    def read_cost(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
        costs = np.asarray(read_positive(value, name), float)
        try:
            return np.broadcast_to(costs, shape).reshape(2, -1)
        except ValueError:
            raise ValueError(
                f"{name} must broadcast to shape {shape}, got {costs.shape}."
            ) from None

    complete = read_cost(complete_cost, "complete_cost", (2,))
    if partial_cost is None:
        return complete
    return np.hstack([complete, read_cost(partial_cost, "partial_cost", (2, partial_kind_count))])
