"""A sample size from pilot data: by normal theory where the pilot supports it, else by refits."""

import contextlib
import dataclasses
import math

import numpy as np
from jaxtyping import Float

from jaxdiscrim._analysis.resampling.learning_curve import (
    compute_learning_curve,
    expand_rows,
    has_whole_weights,
)
from jaxdiscrim._analysis.resampling.learning_curve_result import LearningCurve
from jaxdiscrim._analysis.resampling.subsample_fits import ROTATION_COUNT, count_trainable_rows
from jaxdiscrim._data.costs import CostsLike
from jaxdiscrim._data.validation import KeyLike, read_count
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._planning.optimization.normal_classes import NormalStudy
from jaxdiscrim._planning.optimization.pilot import PilotDistance
from jaxdiscrim._planning.optimization.sample_size_result import (
    SampleSize,
    Target,
    UnreachableTargetError,
)
from jaxdiscrim._procedures.discriminant.lda import LDA
from jaxdiscrim._sample_size.curve_plan import plan_from_curve

# The normal model is rejected if it is this many standard errors too optimistic at the planned
# size, or `_MAX_Z` off at any size. Within the curve the rejection costs no extrapolation, so it
# takes less evidence.
_MAX_INTERPOLATED_Z = 1.0
_MAX_EXTRAPOLATED_Z = 2.0
_MAX_Z = 3.0
_MIN_RESIDUAL_SHARE = 0.3
_MIN_SPARE_ROWS = 4
_MIN_ROWS_PER_FEATURE = 4
_MIN_TAIL_REFITS = 4


@dataclasses.dataclass(frozen=True)
class PilotPlanner:
    """A pilot, a target, and the settings of its learning curve."""

    sample: Sample
    target: Target
    costs: CostsLike | None
    n_replicates: int | None
    key: KeyLike

    def plan_procedure(self, procedure: Procedure | None) -> SampleSize:
        """Plan from the learning curve, for a study with the class shares of the pilot."""
        sample = expand_rows(self.sample)
        if procedure is None:
            is_wide = sample.n_rows < _MIN_ROWS_PER_FEATURE * sample.n_features
            procedure = LDA(shrinkage="auto" if is_wide else None, costs=self.costs)
        shares = np.bincount(np.asarray(sample.y), minlength=sample.n_classes) / sample.n_rows
        return self._plan_from_curve(procedure, self._compute_curve(procedure), shares)

    def plan_two_classes(self, study: NormalStudy) -> SampleSize:
        """Plan for LDA with the priors and the class ratio of `study`."""
        priors = np.array([1 - study.prior1, study.prior1])
        shares = np.array([1, study.ratio]) / (1 + study.ratio)
        named_priors = dict(zip(self.sample.classes or (), priors.tolist(), strict=True))
        try:
            pilot = PilotDistance.from_sample(self.sample)
        except ValueError as error:
            if study.known_covariance:
                raise
            is_wide = self.sample.size < _MIN_ROWS_PER_FEATURE * study.n_features
            procedure = LDA(priors=named_priors, shrinkage="auto" if is_wide else None)
            curve = self._compute_curve(procedure, shares=shares, priors=priors)
            note = f"Normal theory does not apply. {error}"
            return self._plan_from_curve(procedure, curve, shares, note)
        distance, min_size = pilot.estimate_unbiased(), study.n_features + _MIN_SPARE_ROWS
        max_size = (count_trainable_rows(pilot.sizes.astype(int)) / shares).min()
        if max_size < min_size + _MIN_SPARE_ROWS or not has_whole_weights(self.sample):
            note = "The normal model is not checked: that needs more rows, and whole weights."
            return self._plan_normal(study, pilot).copy_with(note=note)
        procedure = LDA(priors=named_priors, shrinkage=0.0)
        curve = self._compute_curve(procedure, shares=shares, priors=priors, min_size=min_size)
        planned_size = math.inf
        with contextlib.suppress(UnreachableTargetError):
            planned_size = study.find_size(distance, self.target).n
        if (conflict := _find_conflict(curve, pilot, study, planned_size)) is None:
            note = "The normal model agrees with the pilot's learning curve."
            return self._plan_normal(study, pilot).copy_with(curve=curve, note=note)
        if study.known_covariance:
            raise ValueError(f"{conflict} Leave out `known_covariance` to plan from the curve.")
        return self._plan_from_curve(procedure, curve, shares, conflict)

    def _plan_normal(self, study: NormalStudy, pilot: PilotDistance) -> SampleSize:
        def find_range() -> tuple[float, float]:
            return study.find_size_range(*pilot.compute_interval(), self.target)

        try:
            size = study.find_size(pilot.estimate_unbiased(), self.target)
        except UnreachableTargetError as error:
            if math.isinf(low := find_range()[0]):
                raise
            raise UnreachableTargetError(
                f"{error} The pilot is too small to be sure: at the favourable end of its 95% "
                f"interval, {low} rows in all would suffice."
            ) from None
        low, high = find_range()
        bounds = min(low, size.n), max(high, size.n)
        return size.copy_with(bounds=bounds, classes=self.sample.classes)

    def _plan_from_curve(
        self, procedure: Procedure, curve: LearningCurve, shares: np.ndarray, note: str = ""
    ) -> SampleSize:
        size = plan_from_curve(curve, self.target, shares, note)
        return size.copy_with(procedure=procedure, classes=self.sample.classes)

    def _compute_curve(
        self,
        procedure: Procedure,
        shares: Float[np.ndarray, " c"] | None = None,
        priors: Float[np.ndarray, " c"] | None = None,
        min_size: int = 0,
    ) -> LearningCurve:
        refit_count = self.n_replicates
        if (probability := self.target.probability) is not None and refit_count is None:
            refit_count = max(math.ceil(_MIN_TAIL_REFITS / min(probability, 1 - probability)), 200)
        repeats = refit_count and -(-read_count(refit_count, "n_replicates") // ROTATION_COUNT)
        return compute_learning_curve(
            procedure,
            expand_rows(self.sample),
            repeats=repeats,
            costs=self.costs,
            key=self.key,
            shares=shares,
            priors=priors,
            min_size=min_size,
        )


def _find_conflict(
    curve: LearningCurve, pilot: PilotDistance, study: NormalStudy, planned_size: float
) -> str | None:
    """Describe where the learning curve contradicts the normal model, or return None."""
    ordinary_study, distance = (
        dataclasses.replace(study, known_covariance=False),
        pilot.estimate_unbiased(),
    )
    expected = np.array(
        [ordinary_study.compute_expected_error(distance, *sizes) for sizes in curve.class_sizes]
    )
    priors = np.array([1 - study.prior1, study.prior1])
    scores = _compute_discrepancies(curve, expected, pilot.sizes, priors)
    position = int(abs(np.log(curve.sizes / min(planned_size, curve.sizes[-1]))).argmin())
    max_score = _MAX_INTERPOLATED_Z if planned_size <= curve.sizes[-1] else _MAX_EXTRAPOLATED_Z
    if scores[position] <= max_score:
        position = int(abs(scores).argmax())
        if abs(scores[position]) <= _MAX_Z:
            return None
    return (
        f"The normal model is rejected: it predicts an error of {expected[position]:.3g} with "
        f"{curve.sizes[position]} rows, where the pilot's held-out error is "
        f"{curve.errors[position]:.3g}."
    )


def _compute_discrepancies(
    curve: LearningCurve, expected: np.ndarray, class_counts: np.ndarray, priors: np.ndarray
) -> Float[np.ndarray, " s"]:
    """The held-out errors minus the normal model's, in standard errors of that difference.

    Both come from the same rows. Under the model the plug-in estimate is efficient, so the variance
    of the difference is that of the count minus that of the plug-in estimate (Hausman, 1978).
    """
    from scipy import special  # Imported lazily to reduce the import time of jaxdiscrim.

    half_distances = special.ndtri(np.clip(expected, 1e-300, 0.5))
    row_share = (priors**2 / class_counts).sum()
    count_variances = expected * (1 - expected) * row_share
    plug_in_variances = (
        np.exp(-(half_distances**2))
        / (2 * np.pi)
        * (row_share + half_distances**2 / (2 * class_counts.sum()))
    )
    variances = np.maximum(
        count_variances - plug_in_variances, _MIN_RESIDUAL_SHARE * count_variances
    )
    variances += np.nanvar(curve.deviations, axis=1) / curve.deviations.shape[1]
    # A count is discrete: where errors are rare, a single one is no evidence.
    variances += (priors / class_counts).max() ** 2 / 4
    return (curve.errors - expected) / np.sqrt(variances)
