"""The sample size at which any procedure reaches a target error on a model, by simulation."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxdiscrim._analysis.error.bayes import bayes_rule
from jaxdiscrim._analysis.influence.efficiency import excess_error
from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._analysis.resampling.simulation import SimulationDesign
from jaxdiscrim._core.status import warn_user
from jaxdiscrim._data.validation import read_count
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._numerics.probability.normal import Z_95
from jaxdiscrim._planning.optimization.sample_size_result import (
    SampleSize,
    Target,
    UnreachableTargetError,
)
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._sample_size.limit_rule import fit_limit_rule
from jaxdiscrim._sample_size.nested_simulation import CHUNK_SIZE, NestedSimulation, allocate_rows
from jaxdiscrim._sample_size.scoring import RuleScorer

_REPLICATE_RANGE = 250, 2000
_MIN_TAIL_REPLICATES = 10
_RELATIVE_STANDARD_ERROR = 0.015
_QUANTILE_VARIANCE_FACTOR = 4
_MAX_SIMULATED_ROWS = 2**17
_MAX_SIMULATED_CELLS = 2**22
# For a larger rule, the Hessian in `excess_error` costs more than the simulation.
_MAX_EXPANDED_ENTRIES = 48
_EXCESS_PER_ENTRY = 0.25
_MAX_STEP_FACTOR = 8
_MAX_EXTRAPOLATED_STEPS = 4
_COARSE_TOLERANCE = 0.2
_FINE_TOLERANCE = 0.02


class _Estimate(NamedTuple):
    """The mean or the quantile of the simulated errors, and its standard error."""

    value: float
    standard_error: float


@dataclasses.dataclass(frozen=True)
class _SizeSearch:
    """A safeguarded root search, which assumes an error of `limit + b / n` to propose sizes."""

    limit: float
    target: float
    min_size: int
    max_size: int

    def extrapolate_size(self, n: int, error: float, goal: float) -> float:
        """The size that gives `goal`, if size n gives `error`."""
        return n * (error - self.limit) / (goal - self.limit)

    def run(self, estimate: Callable[[int], _Estimate], start: float, tolerance: float) -> int:
        """A size that reaches the target, by less than `tolerance` times the excess error."""
        slack = tolerance * (self.target - self.limit)
        low, high, proposal, bracketed_steps = self.min_size - 1, self.max_size + 1, start, 0
        while high - low > max(1, tolerance * high / 4) or high > self.max_size:
            n = int(np.clip(math.ceil(proposal), low + 1, high - 1))
            error = estimate(n).value
            if self.target - slack <= error <= self.target:
                return n
            low, high = (low, n) if error <= self.target else (n, high)
            proposal = self.extrapolate_size(n, error, self.target - slack / 2)
            if low == self.max_size:
                raise UnreachableTargetError(
                    f"The target cannot be reached within the simulation limit of {n:,} rows, "
                    f"where the error is {error:.6g}; in 1/n it takes about {proposal:,.0f} rows. "
                    "Pass a larger `error` or `excess`."
                )
            proposal = np.clip(proposal, n / _MAX_STEP_FACTOR, n * _MAX_STEP_FACTOR)
            bracketed_steps += low >= self.min_size and high <= self.max_size
            if bracketed_steps > _MAX_EXTRAPOLATED_STEPS or not low < proposal < high:
                proposal = (low * high) ** 0.5 if bracketed_steps else proposal
        return high


def plan_by_simulation(
    procedure: Procedure, design: SimulationDesign, target: Target, n_replicates: int | None
) -> SampleSize:
    """Locate the size with a few replicates, and settle it with all of them."""
    _check_classes(design)
    if n_replicates is not None:
        min_count = _count_min_replicates(target.probability)
        n_replicates = read_count(n_replicates, "n_replicates", min_count)
    model, name = design.model, type(procedure).__name__
    limit_rule = fit_limit_rule(procedure, design)
    scorer = RuleScorer.from_reference(
        limit_rule, model.anonymous(), design.costs, design.key, target.probability is not None
    )
    limit, bayes_error = scorer.score_rule(limit_rule), _compute_bayes_error(scorer)
    max_error = target.compute_error(limit if np.isnan(bayes_error) else bayes_error)
    if max_error <= limit:
        raise UnreachableTargetError(
            f"An error of {max_error:.6g} cannot be reached: with unlimited data {name} has an "
            f"error of {limit:.6g} on this model. Pass a larger `error` or `excess`, or another "
            "`procedure`."
        )
    simulation = NestedSimulation(procedure, design, scorer)
    max_loss = 1.0 if design.costs is None else float(design.costs.matrix.max())

    def get_errors(n: int, count: int) -> np.ndarray:
        return np.nan_to_num(simulation.simulate(n, count).errors, nan=max_loss)

    def estimate_error(count: int, n: int) -> _Estimate:
        return _summarize_errors(get_errors(n, count), target.probability)

    max_size = min(_MAX_SIMULATED_ROWS, _MAX_SIMULATED_CELLS // model.n_features)
    search = _SizeSearch(limit, max_error, model.n_classes + 1, max_size)
    is_bayes = scorer.points is None and abs(limit - bayes_error) < 1e-6
    start = _guess_excess(procedure, design, limit_rule, limit, is_bayes) / (max_error - limit)
    # The coarse search accepts a size on either side of the target.
    coarse_target = max_error + _COARSE_TOLERANCE / 2 * (max_error - limit)
    coarse_estimate = functools.partial(estimate_error, min(n_replicates or CHUNK_SIZE, CHUNK_SIZE))
    n = dataclasses.replace(search, target=coarse_target).run(
        coarse_estimate, start, _COARSE_TOLERANCE
    )
    goal = max_error - _FINE_TOLERANCE / 2 * (max_error - limit)
    start = np.clip(search.extrapolate_size(n, coarse_estimate(n).value, goal), 0.8 * n, 1.2 * n)
    replicate_count = n_replicates or _choose_replicate_count(
        get_errors(n, CHUNK_SIZE), max_error - limit, target.probability
    )
    n = search.run(functools.partial(estimate_error, replicate_count), start, _FINE_TOLERANCE)
    _warn_of_failures(simulation, n, replicate_count, max_loss)
    errors, (value, standard_error) = (
        get_errors(n, replicate_count),
        estimate_error(replicate_count, n),
    )
    low, high = (
        search.extrapolate_size(n, value + sign * Z_95 * standard_error, max_error)
        for sign in (-1, 1)
    )
    return SampleSize.from_class_sizes(
        allocate_rows(simulation.shares, n),
        error=float(errors.mean()),
        target=max_error,
        probability=float(np.mean(errors <= max_error)),
        bayes_error=bayes_error,
        bounds=(min(max(math.floor(low), search.min_size), n), max(math.ceil(high), n)),
        limit_error=limit,
        procedure=procedure,
        method="simulation",
        classes=model.get_names()[1],
    )


def _check_classes(design: SimulationDesign) -> None:
    class_count, train_count = design.model.n_classes, design.train.n_classes
    if class_count < 2:
        raise ValueError(f"model must have two or more classes, got {class_count}.")
    if train_count != class_count:
        raise ValueError(f"train has {train_count} classes, but model has {class_count}.")


def _count_min_replicates(probability: float | None) -> int:
    tail = 0.5 if probability is None else min(probability, 1 - probability)
    return math.ceil(round(_MIN_TAIL_REPLICATES / tail, 6))


def _choose_replicate_count(errors: np.ndarray, excess: float, probability: float | None) -> int:
    """Enough whole chunks for the size to have a standard error of about 1.5%."""
    count = (errors.std() / excess / _RELATIVE_STANDARD_ERROR) ** 2
    count *= 1 if probability is None else _QUANTILE_VARIANCE_FACTOR
    count = max(np.clip(count, *_REPLICATE_RANGE), 2 * _count_min_replicates(probability))
    return math.ceil(count / CHUNK_SIZE) * CHUNK_SIZE


def _guess_excess(
    procedure: Procedure, design: SimulationDesign, rule: Rule, limit: float, is_bayes: bool
) -> float:
    """The b of an expected error of `limit + b / n`: from theory, or from the rule's size."""
    entry_count = sum(map(np.size, jax.tree.leaves(rule)))
    is_plain = design.train is design.model and design.costs is None
    if is_bayes and is_plain and entry_count <= _MAX_EXPANDED_ENTRIES:
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            return float(excess_error(procedure, design.model))  # type: ignore[arg-type]
    return _EXCESS_PER_ENTRY * entry_count * limit


def _compute_bayes_error(scorer: RuleScorer) -> float:
    """NaN for a model that has no known Bayes rule."""
    try:
        rule = bayes_rule(scorer.model, costs=scorer.costs)  # type: ignore[arg-type]
    except TypeError:
        return math.nan
    return scorer.score_rule(rule)


def _summarize_errors(errors: np.ndarray, probability: float | None) -> _Estimate:
    if probability is None:
        return _Estimate(errors.mean(), errors.std(ddof=1) / len(errors) ** 0.5)
    step = (probability * (1 - probability) / len(errors)) ** 0.5
    levels = np.clip(probability + step * np.arange(-1, 2), 0, 1)
    low, quantile, high = np.quantile(errors, levels, method="inverted_cdf")
    return _Estimate(quantile, (high - low) / 2)


def _warn_of_failures(simulation: NestedSimulation, n: int, count: int, max_loss: float) -> None:
    errors, converged = simulation.simulate(n, count)
    name, is_failed = type(simulation.procedure).__name__, np.isnan(errors)
    if is_failed.any():
        warn_user(
            f"{is_failed.sum()} of {count} fits of {name} to {n} rows failed, and count as an "
            f"error of {max_loss:g}."
        )
    replicates.report_failures(np.zeros(count, int), converged | is_failed, name)
