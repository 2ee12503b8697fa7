"""The distance between two classes, estimated from pilot data without bias, and its interval."""

import dataclasses
import math
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxdiscrim._data.validation import require_valid
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._numerics.linalg.covariances import read_covariance

_TAIL_PROBABILITY = 0.025
_BISECTION_STEPS = 40


@dataclasses.dataclass(frozen=True)
class PilotDistance:
    """The squared Mahalanobis distance D^2 between the class means of a pilot, and its sizes."""

    squared_distance: float
    sizes: Float[np.ndarray, "2"]
    n_features: int

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """Measure the distance, and raise if the pooled covariance cannot be inverted."""
        if sample.n_classes != 2:
            raise ValueError(f"The pilot must have two classes, got {sample.classes}.")
        x, codes, k = np.asarray(sample.x, float), np.asarray(sample.codes), sample.n_features
        weights = sample.host_weights
        class_weights = (codes == np.arange(2)[:, None]) * weights
        sizes = class_weights.sum(axis=1)
        require_valid(sizes > 0, sizes, "The size of each class of the pilot", "positive")
        degrees_of_freedom = sizes.sum() - 2
        require_valid(
            degrees_of_freedom > k + 1,
            sizes.sum(),
            "The pilot's size",
            f"at least {k + 4} for {k} features",
        )
        x = x - x[0]
        means = class_weights @ x / sizes[:, None]
        residuals = x - means[codes]
        pooled = read_covariance(
            residuals.T * weights @ residuals / degrees_of_freedom, "The pilot's covariance"
        )
        difference = means[1] - means[0]
        squared_distance = difference @ np.linalg.solve(pooled, difference)
        return cls(float(squared_distance), sizes, k)

    def estimate_unbiased(self) -> float:
        """The root of (nu - k - 1) / nu D^2 - k (1/n0 + 1/n1), with nu = n0 + n1 - 2."""
        degrees, k = self.sizes.sum() - 2, self.n_features
        corrected = (degrees - k - 1) / degrees * self.squared_distance - k * (1 / self.sizes).sum()
        if corrected <= 0:
            raise ValueError(
                f"The pilot's distance of {self.squared_distance**0.5:.3g} is no more than chance "
                f"gives with {k} features; collect more rows, or pass `distance` and `n_features`."
            )
        return math.sqrt(corrected)

    def compute_interval(self) -> tuple[float, float]:
        """The exact 95% interval for the true distance, from the noncentral F law of D^2."""
        from scipy import special  # Imported lazily to reduce the import time of jaxdiscrim.

        degrees, k, scale = self.sizes.sum() - 2, self.n_features, 1 / (1 / self.sizes).sum()
        statistic = (degrees - k + 1) / (degrees * k) * scale * self.squared_distance
        levels = np.array([1 - _TAIL_PROBABILITY, _TAIL_PROBABILITY])
        low, high = np.zeros(2), np.full(2, 3 * (self.squared_distance**0.5 + scale**-0.5))
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            probabilities = special.ncfdtr(k, degrees - k + 1, scale * middle**2, statistic)
            # Far in a tail SciPy gives NaN, and the side of the estimate decides.
            is_below = np.where(
                np.isnan(probabilities), middle**2 < self.squared_distance, probabilities > levels
            )
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return float(low[0]), float(high[1])
