"""The sample size at which a pilot's learning curve reaches a target error."""

import math

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdiscrim._analysis.resampling.learning_curve_result import Band, LearningCurve
from jaxdiscrim._numerics.probability.normal import Z_95
from jaxdiscrim._planning.optimization.sample_size_result import (
    MAX_ROWS,
    SampleSize,
    Target,
    UnreachableTargetError,
)
from jaxdiscrim._sample_size.nested_simulation import allocate_rows

_GRID_RATIO = 1.002


def plan_from_curve(
    curve: LearningCurve, target: Target, shares: Float[np.ndarray, " c"], note: str = ""
) -> SampleSize:
    """The first size from which the curve stays within the target, and the same for its band."""
    if len(curve.sizes) < 2:
        raise ValueError(
            f"The pilot's {curve.n_rows} rows are too few for a learning curve; collect more rows."
        )
    step_count = int(math.log(MAX_ROWS / curve.sizes[0], _GRID_RATIO))
    sizes = np.union1d(np.geomspace(curve.sizes[0], MAX_ROWS, step_count).round(), curve.sizes)
    errors, max_error = curve.predict(sizes), target.compute_error(curve.limit)
    sources, scales = _find_deviation_sources(curve, sizes)
    offsets = np.zeros(len(sizes))
    if target.probability is not None:
        offsets = np.nanquantile(curve.deviations, target.probability, axis=1)[sources] * scales
    if (position := _find_last_crossing(errors + offsets <= max_error)) is None:
        limit_low, limit_high = curve.predict_interval(np.inf)
        raise UnreachableTargetError(
            f"An error of {max_error:.6g} cannot be reached, judging by the pilot: its held-out "
            f"error is {curve.errors[-1]:.3g} with {curve.sizes[-1]} rows, and extrapolates to "
            f"{curve.limit:.3g} (95% interval {limit_low:.3g} to {limit_high:.3g}) with unlimited "
            f"rows. {note + ' ' * bool(note)}Pass a larger `error`, or another `procedure`."
        )
    low, high = _compute_band(curve, sizes, target)
    low_position = _find_last_crossing(low + offsets <= max_error)
    # The true curve falls, so it is within the target from wherever the whole band first is.
    high_sizes = sizes[position:][(high + offsets <= max_error)[position:]]
    deviations = curve.deviations[sources[position]] * scales[position]
    return SampleSize.from_class_sizes(
        allocate_rows(shares, int(sizes[position])),
        error=float(errors[position]),
        target=max_error,
        probability=float(np.mean(errors[position] + deviations <= max_error)),
        bayes_error=math.nan,
        bounds=(
            int(sizes[low_position]) if low_position else len(shares),
            int(high_sizes[0]) if len(high_sizes) else math.inf,
        ),
        limit_error=curve.limit,
        curve=curve,
        method="learning_curve",
        note=note,
    )


def _compute_band(curve: LearningCurve, sizes: np.ndarray, target: Target) -> Band:
    if target.error is not None:
        return curve.predict_interval(sizes)
    # An excess is a difference, in which the sampling errors of the curve and its limit cancel.
    weights = curve.compute_weights(sizes) - curve.compute_weights(np.inf)
    margins = Z_95 * np.sqrt(np.maximum((weights @ curve.covariance * weights).sum(axis=1), 0))
    return curve.predict(sizes) - margins, curve.predict(sizes) + margins


def _find_deviation_sources(
    curve: LearningCurve, sizes: np.ndarray
) -> tuple[Int[np.ndarray, " m"], Float[np.ndarray, " m"]]:
    """For each size, a size of the curve whose deviations stand for its own, and their scale.

    Subsamples of over half the rows overlap too much, and leave too few to test on. The deviations
    shrink as 1 / sqrt(n), the slowest rate, and are corrected for sampling without replacement.
    """
    last = max(int(np.searchsorted(curve.sizes, curve.n_rows / 2, "right")) - 1, 0)
    sources = np.minimum(np.searchsorted(curve.sizes, sizes, "right") - 1, last)
    source_sizes = curve.sizes[sources]
    return sources, np.sqrt(source_sizes / sizes / (1 - source_sizes / curve.n_rows))


def _find_last_crossing(is_sufficient: Bool[np.ndarray, " m"]) -> int | None:
    """The first index from which every entry is True, or None if the last is False."""
    failures = np.flatnonzero(~is_sufficient)
    return None if not is_sufficient[-1] else int(failures.max(initial=-1)) + 1
