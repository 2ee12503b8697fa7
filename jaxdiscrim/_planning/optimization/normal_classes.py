"""The sample size at which LDA reaches a target error, for two normal classes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._data.validation import read_floats
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._numerics.probability.sobol import generate_sobol_points
from jaxdiscrim._planning.expected_error.exact import compute_complete_rows_error
from jaxdiscrim._planning.expected_error.ordinary_lda import LdaDraws, OrdinaryLda
from jaxdiscrim._planning.optimization.sample_size_result import (
    MAX_ROWS,
    SampleSize,
    Target,
    UnreachableTargetError,
)
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary

_SOBOL_POINTS = 2**16
_DISTANCE_GRID_SIZE = 9
_MIN_DISTANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class NormalStudy:
    """A study of two normal classes, but for their distance and its size.

    Attributes:
        prior1: The probability of class 1, which the rule knows.
        ratio: n1 / n0.
        known_covariance: Whether the rule uses the true covariance.
    """

    n_features: int
    prior1: float
    ratio: float
    known_covariance: bool

    def compute_expected_error(self, distance: float, n0: int, n1: int) -> float:
        """The mean error of the rule from samples of these class sizes."""
        return self._evaluate_sizes(_make_boundary(distance, self.prior1)[0], n0, n1, 0.0)[0]

    def find_size(self, distance: float, target: Target) -> SampleSize:
        """The smallest class sizes that reach the target."""
        boundary, bayes_error = _make_boundary(distance, self.prior1)
        max_error = target.compute_error(float(bayes_error))
        if target.error is not None and max_error <= bayes_error:
            raise UnreachableTargetError(
                f"error={max_error} cannot be reached: the Bayes error, the lower bound at any "
                f"size, is {bayes_error:.4g}. Pass a larger `error`, or use features with a larger "
                "`distance`."
            )

        @functools.cache
        def evaluate_size(n: int) -> SampleSize:
            """At `n` rows in the smaller class."""
            larger = math.ceil(round(n * max(self.ratio, 1 / self.ratio), 6))
            n0, n1 = (n, larger) if self.ratio >= 1 else (larger, n)
            mean, probability = self._evaluate_sizes(boundary, n0, n1, max_error)
            return SampleSize(n0, n1, mean, max_error, probability, float(bayes_error), distance)

        def is_sufficient(n: int) -> bool:
            if target.probability is None:
                return evaluate_size(n).error <= max_error
            return evaluate_size(n).probability >= target.probability

        return evaluate_size(_find_min_size(is_sufficient, max_error))

    def find_size_range(self, low: float, high: float, target: Target) -> tuple[float, float]:
        """The least and the greatest total size over the distances from `low` to `high`."""

        def find_total(distance: float) -> float:
            try:
                return self.find_size(max(distance, _MIN_DISTANCE), target).n
            except UnreachableTargetError:
                return math.inf

        # The size for a given error falls with the distance. That for a given excess has a peak.
        point_count = _DISTANCE_GRID_SIZE if target.error is None else 2
        totals = list(map(find_total, np.linspace(low, high, point_count).tolist()))
        return min(totals), max(totals)

    def _evaluate_sizes(
        self, boundary: BayesBoundary, n0: int, n1: int, max_error: float
    ) -> tuple[float, float]:
        k = self.n_features
        if not self.known_covariance and n0 + n1 < k + 2:
            return math.inf, 0.0  # Too few rows to estimate a covariance.
        lda = OrdinaryLda(boundary, read_floats(n0, "n0"), read_floats(n1, "n1"), float(k))
        known_features = k if self.known_covariance else None
        mean, probability = _integrate_errors(
            lda, _generate_sobol_draws(k), max_error, known_features
        )
        return float(mean), float(probability)


def _find_min_size(is_sufficient: Callable[[int], bool], target: float) -> int:
    """By doubling, then bisection."""
    low, high = 0, 1
    while not is_sufficient(high):
        if high == MAX_ROWS:
            raise UnreachableTargetError(
                f"An error of {target:.12g} cannot be reached within the limit of {MAX_ROWS:,} "
                "rows in a class; allow a larger excess."
            )
        low, high = high, min(2 * high, MAX_ROWS)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return high


@with_working_dtype
@jit
def _make_boundary(distance: Any, prior1: Any) -> tuple[BayesBoundary, Float[Array, ""]]:
    boundary = BayesBoundary.from_distance(distance**2, prior1)
    return boundary, boundary.bayes_error


@with_working_dtype
@functools.partial(jit, static_argnums=3)
def _integrate_errors(
    lda: OrdinaryLda, draws: LdaDraws, target: Any, known_features: int | None
) -> tuple[Any, Any]:
    """The expected error, and the probability of an error within the target."""
    errors, weights = lda.errors(draws, known_covariance=known_features is not None)
    mean, success_probability = (
        jnp.average(terms, weights=weights) for terms in (errors, errors <= target)
    )
    if known_features is not None:
        mean = compute_complete_rows_error(lda.boundary, known_features, lda.n0, lda.n1)
    return mean, success_probability


@with_working_dtype
@jit
def _generate_sobol_uniforms() -> Float[Array, "7 points"]:
    return generate_sobol_points(7, _SOBOL_POINTS, np.dtype(float))


@functools.lru_cache(maxsize=4)
def _generate_sobol_draws(n_features: int) -> LdaDraws:
    """Fixed points, so that the error is a smooth function of the sizes."""
    from scipy import special  # Imported lazily to reduce the import time of jaxdiscrim.

    uniforms = np.asarray(_generate_sobol_uniforms())
    tilt, along, midpoint, length, tilt_size = special.ndtri(uniforms[2:])
    squares = (
        special.chdtri(degrees_of_freedom, row) if degrees_of_freedom > 0 else 0 * row
        for degrees_of_freedom, row in zip(
            (n_features - 1, n_features - 2), uniforms[:2], strict=True
        )
    )
    return LdaDraws(along, midpoint, length, tilt_size, tilt * (n_features > 1), *squares)
