"""The robust estimators of location and scatter as scikit-learn outlier detectors."""

import dataclasses
from typing import Self

import numpy as np
from sklearn.base import OutlierMixin

from jaxdiscrim._data.typing import NumbersLike, TableLike
from jaxdiscrim._procedures.covariance import mcd, s_estimator
from jaxdiscrim.sklearn._base import Estimator, generate_constructor


class _ScatterEstimator(OutlierMixin, Estimator):
    def fit(self, X: TableLike, y: object = None, sample_weight: NumbersLike | None = None) -> Self:
        """Estimate `location_` and `covariance_`.

        As in scikit-learn, `dist_` holds the squared distances of the rows, `support_` marks those
        that are not outliers, and `offset_` is minus the squared cutoff.

        Args:
            X: The observations, shape (n, p).
            y: Ignored.
            sample_weight: The weight of each row. None gives equal weights.

        Returns:
            This estimator, fitted.
        """
        result = self._fit_procedure(X, None, sample_weight).result_
        self.dist_, self.support_ = result.distances**2, result.distances <= result.cutoff
        self.offset_ = -float(result.cutoff**2)
        return self

    def mahalanobis(self, X: TableLike) -> np.ndarray:
        """Compute the squared robust Mahalanobis distances.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The squared distances, shape (n,).
        """
        return self._call_result("compute_distances", X) ** 2

    def score_samples(self, X: TableLike) -> np.ndarray:
        """Compute minus `mahalanobis`, so that outliers score low.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The scores, shape (n,).
        """
        return -self.mahalanobis(X)

    def decision_function(self, X: TableLike) -> np.ndarray:
        """Compute `score_samples` minus `offset_`, which is negative for an outlier.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The shifted scores, shape (n,).
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: TableLike) -> np.ndarray:
        """Flag the rows beyond the 97.5% ellipsoid.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            -1 for an outlier or a dropped row, and 1 for any other, shape (n,).
        """
        return np.where(self._call_result("predict", X) < 0, -1, 1)


@generate_constructor
class MCD(_ScatterEstimator):
    """`jaxdiscrim.MCD` as an estimator, like `MinCovDet` and `EllipticEnvelope` together.

    Args:
        alpha: The share of the weight to trim, at most 0.5.
        reweight: Whether to estimate again, from all rows within the 97.5% ellipsoid.
        n_init: The number of starts. None selects it automatically.
        random_state: The seed of the random starts: an integer, a `RandomState`, or None for
            NumPy's global generator.
        missing: The treatment of missing values in `X`: "raise" or "drop".
    """

    _procedure = mcd.MCD

    alpha: float = 0.25
    reweight: bool = True
    _: dataclasses.KW_ONLY
    n_init: int | None = None
    random_state: int | np.random.RandomState | None = 0
    missing: str = "raise"


@generate_constructor
class SEstimator(_ScatterEstimator):
    """`jaxdiscrim.SEstimator` as an estimator.

    Args:
        breakdown: The share of outliers to tolerate, at most 0.5.
        n_init: The number of starts.
        random_state: The seed of the random starts: an integer, a `RandomState`, or None for
            NumPy's global generator.
        missing: The treatment of missing values in `X`: "raise" or "drop".
    """

    _procedure = s_estimator.SEstimator

    breakdown: float = 0.5
    _: dataclasses.KW_ONLY
    n_init: int = 32
    random_state: int | np.random.RandomState | None = 0
    missing: str = "raise"
