"""Influence functions of the error rate, or of any other statistic of a population fit."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxdiscrim._analysis.influence.von_mises import FlatStatistic, VonMisesExpansion
from jaxdiscrim._analysis.statistics import Statistic, read_statistic
from jaxdiscrim._core.status import Status, mask_failed_result, raise_if_failed
from jaxdiscrim._data.costs import CostMatrix, CostsLike, read_costs
from jaxdiscrim._data.typing import LabelsLike, TableLike
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.contaminated import read_points
from jaxdiscrim._distributions.point_mass import PointMass
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks
from jaxdiscrim._execution.buckets import remove_padding
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.population import Solution, prepare_for_model, solve_population
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._metrics.costs import prepare_costs

_MAX_VALUES = 2**29


def influence(
    procedure: Procedure,
    model: Distribution,
    x: TableLike,
    y: LabelsLike | Hashable | None = None,
    *,
    order: int = 1,
    of: Statistic | None = None,
    costs: CostsLike | None = None,
) -> Any:
    """The derivative of the error rate in the contamination fraction e at each point.

    The procedure is fitted to (1 - e) model + e point, and its error is taken under the clean
    model, so that error(e) = error(0) + e IF1 + e^2 IF2 / 2 + ... If the rule is the Bayes rule,
    IF1 is zero and IF2 is the leading term. Clusters keep the classes that they have at e = 0.

    The influence jumps at the boundary of a cell. A point exactly on the trimming radius is not
    trimmed, and one equidistant from two centres is assigned to the first.

    Args:
        procedure: Any procedure that has estimating equations.
        model: A `Model`, such as a `GaussianMixture` or a `Contaminated`.
        x: The points, one per row.
        y: For a supervised procedure, the class of each point, or one for all.
        order: 1 or 2, for the first or second derivative.
        of: A pure function of the fit, to differentiate instead of the error rate. It may return
            any pytree of floats, and is compiled once per function object.
        costs: `costs[true, predicted]` in the class order of `model`, or a frame by class name, to
            differentiate the expected cost instead. The procedure keeps its own `costs`.

    Returns:
        One value per row of `x`; with `of`, its result with a leading axis of rows.

    Raises:
        ValueError: If the population fit fails or is not unique, or for a second derivative that
            cannot be computed correctly. Under a transformation the values are NaN instead.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.GaussianMixture([-1, 1])
        >>> jd.influence(jd.TrimmedKMeans(2, 0.05), model, [0.6, 2.1], order=2).round(3).tolist()
        [0.721, 3.534]
    """
    check_request(order, of)
    if of is not None and costs is not None:
        raise ValueError("Pass of or costs, not both; `of` can call `error_rate` with `costs`.")
    procedure, anonymous_model = prepare_for_model(procedure, model)
    if procedure.supervised and y is None:
        raise ValueError(
            f"{type(procedure).__name__} is supervised, so each point needs a class; pass `y`."
        )
    points: Any = read_points(model, x, y if procedure.supervised else None, "x")
    ordered_costs = prepare_costs(read_costs(costs), model)
    values, status = _solve_influence(
        procedure,
        anonymous_model,
        points.pad_rows().copy_with(weights=None),
        order,
        of,
        ordered_costs,
    )
    raise_if_failed(status, "influence")
    return jax.tree.map(lambda leaf: remove_padding(leaf, points.n_rows), values)


def check_request(order: Any, of: Any) -> None:
    """Raise unless `order` is 1 or 2, and `of` is callable or None."""
    if isinstance(order, bool) or order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, got {order!r}.")
    read_statistic(of)


@with_working_dtype
def _solve_influence(
    procedure: Procedure,
    model: Distribution,
    points: Any,
    order: int,
    of: Statistic | None,
    costs: CostMatrix | None,
) -> tuple[Any, Array]:
    # Two kernels, so that the population fit is compiled once for all analyses that use it.
    return _evaluate_at_points(solve_population(procedure, model), points, order, of, costs)


@functools.partial(jit, serial_if_small=True, static_argnums=(2, 3))
def _evaluate_at_points(
    solution: Solution, points: Sample, order: int, of: Statistic | None, costs: CostMatrix | None
) -> tuple[Any, Array]:
    statistic = FlatStatistic.at(solution, of).copy_with(costs=costs)
    expansion = VonMisesExpansion.from_solution(statistic, order)
    n_values, n_parameters = expansion.multipliers.shape
    if n_values * max(points.n_rows, n_parameters**order) > _MAX_VALUES:
        raise ValueError(
            f"The influence of {n_values} values at {points.n_rows} padded points exceeds the "
            f"limit of {_MAX_VALUES} numbers; pass fewer rows in `x`, or return fewer from `of`."
        )

    def evaluate_at_point(x: Array, code: Array) -> Any:
        values = expansion(PointMass(x, code, solution.model.n_classes))
        is_valid = (expansion.status == Status.OK) & jnp.isfinite(x).all() & (code >= 0)
        return statistic.unflatten(mask_failed_result(values, is_valid))

    block_size = choose_block_rows(n_parameters * (n_values if order == 2 else 1) + n_values)
    values = map_blocks(
        lambda block: jax.vmap(evaluate_at_point)(*block), (points.x, points.codes), block_size
    )
    return values, expansion.status
