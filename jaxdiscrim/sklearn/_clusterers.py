"""The trimming procedures as scikit-learn clusterers. Trimmed rows get the label -1."""

import dataclasses
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from jaxdiscrim._data.typing import NumbersLike, TableLike
from jaxdiscrim._data.validation import read_choice
from jaxdiscrim._procedures.clustering import tclust, trimmed_kmeans
from jaxdiscrim.sklearn._base import Estimator, generate_constructor


@generate_constructor
class _Clusterer(ClusterMixin, Estimator):
    n_clusters: int = 2
    alpha: float | None = None
    _: dataclasses.KW_ONLY
    n_trimmed: int | None = None
    n_init: int | None = None
    max_iter: int = trimmed_kmeans.TrimmedKMeans.max_iter
    init: TableLike | str | None = None
    random_state: int | np.random.RandomState | None = 0
    missing: str = "raise"

    def fit(self, X: TableLike, y: object = None, sample_weight: NumbersLike | None = None) -> Self:
        """Cluster the rows of `X`.

        Args:
            X: The observations, shape (n, p).
            y: Ignored.
            sample_weight: The weight of each row. None gives equal weights.

        Returns:
            This estimator, fitted.
        """
        self._fit_procedure(X, None, sample_weight)
        self.cluster_centers_ = self.result_.centers
        return self

    def _get_settings(self) -> dict[str, Any]:
        settings = super()._get_settings()
        if isinstance(self.init, str):  # The search seeds its starts by k-means++ in any case.
            read_choice(self.init, "init", ("k-means++",))
            settings["init"] = None
        return settings

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict the cluster of each row.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The cluster indices, shape (n,), with -1 for a row that would be trimmed.
        """
        return self._call_result("predict", X)

    def score(
        self, X: TableLike, y: object = None, sample_weight: NumbersLike | None = None
    ) -> float:
        """Evaluate the objective on `X`, with the same share trimmed as in the fit.

        The score favours larger `alpha` and `n_clusters`; select those with `choose_clusters`.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.
            y: Ignored.
            sample_weight: The weight of each row. None gives equal weights.

        Returns:
            The negative inertia for `TrimmedKMeans`, or the log-likelihood for `TClust`.
        """
        return float(self._call_result("score", X, weights=sample_weight))


@generate_constructor
class TrimmedKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Clusterer):
    """`jaxdiscrim.TrimmedKMeans` as an estimator.

    Args:
        n_clusters: The number of clusters, k.
        alpha: The share of the weight to trim, 0.05 by default.
        n_trimmed: The number of rows to trim, instead of `alpha`.
        n_init: The number of starts. None selects it automatically.
        max_iter: The maximum number of iterations per start.
        init: Initial centres, shape (k, p), instead of a search. "k-means++" is the same as None:
            a search whose starts are seeded by an outlier-resistant k-means++.
        random_state: The seed of the random starts: an integer, a `RandomState`, or None for
            NumPy's global generator.
        missing: The treatment of missing values in `X`: "raise", "drop" or "marginalize".
        tol: After 20 iterations, a start stops when the relative decrease of the objective is
            below this value.
    """

    _procedure = trimmed_kmeans.TrimmedKMeans

    _: dataclasses.KW_ONLY
    tol: float = trimmed_kmeans.TrimmedKMeans.tol

    def transform(self, X: TableLike) -> np.ndarray:
        """Compute the distance from each row to each centre.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The Euclidean distances, shape (n, k).
        """
        check_is_fitted(self)
        return np.sqrt(-2 * self.result_.rule.scores(self._validate_rows(X, reset=False)))

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)


@generate_constructor
class TClust(_Clusterer):
    """`jaxdiscrim.TClust` as an estimator.

    Args:
        n_clusters: The number of clusters, k.
        alpha: The share of the weight to trim, 0.05 by default.
        n_trimmed: The number of rows to trim, instead of `alpha`.
        n_init: The number of starts. None selects it automatically.
        max_iter: The maximum number of iterations per start.
        init: Initial centres, shape (k, p), instead of a search. "k-means++" is the same as None:
            a search whose starts are seeded by an outlier-resistant k-means++.
        random_state: The seed of the random starts: an integer, a `RandomState`, or None for
            NumPy's global generator.
        missing: The treatment of missing values in `X`: "raise" or "drop".
        max_ratio: The maximum ratio of the largest to the smallest value, across all clusters.
        restrict: The values that `max_ratio` constrains: "eigenvalues" or "determinants".
        likelihood: "hard" for the classification likelihood, or "mixture".
        equal_weights: Whether every cluster weight is 1/k, rather than estimated.
        tol: After 20 iterations, a start stops when the gain per row is below this value.
    """

    _procedure = tclust.TClust

    _: dataclasses.KW_ONLY
    max_ratio: float = tclust.TClust.max_ratio
    restrict: str = tclust.TClust.restrict
    likelihood: str = tclust.TClust.likelihood
    equal_weights: bool = tclust.TClust.equal_weights
    tol: float = tclust.TClust.tol

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Compute the posterior probability of each cluster.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The probabilities, shape (n, k).
        """
        return self._call_result("predict_proba", X)
