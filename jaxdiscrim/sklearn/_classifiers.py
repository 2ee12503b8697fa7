"""The supervised procedures as scikit-learn classifiers."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from jaxdiscrim._data.costs import CostsLike
from jaxdiscrim._data.frames import require_aligned, restore_mask
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import read_count
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._procedures.covariance.scatter import ScatterEstimator
from jaxdiscrim._procedures.discriminant import indicator, lda, qda, robust_lda
from jaxdiscrim._procedures.logistic import procedure as logistic
from jaxdiscrim._procedures.stepwise import procedure as stepwise
from jaxdiscrim._rules.log_scores import normalize_log_scores
from jaxdiscrim._rules.rules import LinearRule
from jaxdiscrim.sklearn._base import Estimator, generate_constructor
from jaxdiscrim.sklearn._scatter import MCD, SEstimator


class _Classifier(ClassifierMixin, Estimator):
    def fit(self, X: TableLike, y: LabelsLike, sample_weight: NumbersLike | None = None) -> Self:
        """Fit the classification rule.

        Args:
            X: The observations, shape (n, p).
            y: The label of each row.
            sample_weight: The weight of each row. None gives equal weights.

        Returns:
            This estimator, fitted.
        """
        if y is None:
            validate_data(self, X, y)  # Raises scikit-learn's own error.
        require_aligned(X=X, y=y, sample_weight=sample_weight)
        labels = np.asarray(restore_mask(y))
        if labels.ndim > 1:
            y = column_or_1d(labels, warn=True)
        if labels.dtype.kind == "f":
            check_classification_targets(np.repeat(np.unique(labels[np.isfinite(labels)]), 2))
        self._fit_procedure(X, y, sample_weight)
        self.classes_ = self.result_.classes
        return self

    def predict(self, X: TableLike) -> np.ndarray:
        """Predict the label of each row.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The predicted labels, shape (n,).
        """
        return self._call_result("predict", X)

    def score(self, X: TableLike, y: LabelsLike, sample_weight: NumbersLike | None = None) -> float:
        """Compute the accuracy; under `missing="drop"`, on the complete rows.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.
            y: The true label of each row.
            sample_weight: The weight of each row. None gives equal weights.

        Returns:
            The weighted fraction of rows whose label is predicted correctly.
        """
        require_aligned(X=X, y=y, sample_weight=sample_weight)
        if self.get_params(deep=False).get("missing") != "drop":
            return super().score(X, y, sample_weight)
        scores = self.decision_function(X)
        is_kept = ~np.isnan(scores.reshape(len(scores), -1)[:, 0])
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_kept]
        predictions = self.predict(X)[is_kept].astype(self.classes_.dtype)
        return accuracy_score(np.asarray(y)[is_kept], predictions, sample_weight=weights)

    def decision_function(self, X: TableLike) -> np.ndarray:
        """Compute the score of each class.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The scores, shape (n, c). With two classes, the second score minus the first,
            shape (n,).
        """
        check_is_fitted(self)
        scores = np.array(self.result_.rule.scores(self._validate_rows(X, reset=False)))
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores


class _LinearClassifier(_Classifier):
    @property
    def coef_(self) -> np.ndarray:
        """The slopes of the scores, shape (c, p); with two classes, their difference, (1, p)."""
        return self._arrange_by_class(self._get_linear_rule().coef.T)

    @property
    def intercept_(self) -> np.ndarray:
        """The scores at zero, shape (c,); with two classes, their difference, shape (1,)."""
        return self._arrange_by_class(self._get_linear_rule().intercept_at_zero)

    def _get_linear_rule(self) -> LinearRule:
        """The decision rule, or the rule before `costs` if they make the scores nonlinear."""
        check_is_fitted(self)
        rule = self.result_.rule
        return rule if isinstance(rule, LinearRule) else rule.without_costs

    def _arrange_by_class(self, values: Any) -> np.ndarray:
        return np.diff(values, axis=0) if len(values) == 2 else np.array(values)


class _PosteriorClassifier(_Classifier):
    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Compute the posterior probability of each class.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The probabilities, shape (n, c), in the order of `classes_`.
        """
        return self._call_result("predict_proba", X)

    def predict_log_proba(self, X: TableLike) -> np.ndarray:
        """Compute the logarithm of `predict_proba`, which stays finite where that underflows.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The log probabilities, shape (n, c), in the order of `classes_`.
        """
        check_is_fitted(self)
        scores = self.result_.get_scoring_rule().scores(self._validate_rows(X, reset=False))
        return normalize_log_scores(np.asarray(scores))


class _Discriminant(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, _PosteriorClassifier, _LinearClassifier
):
    n_components: int | None = None

    def transform(self, X: TableLike) -> np.ndarray:
        """Project each row onto the discriminant directions.

        Args:
            X: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The discriminant coordinates, shape (n, n_components).
        """
        return self._call_result("transform", X)[:, : self.n_components]

    @property
    def scalings_(self) -> np.ndarray:
        """All min(p, c - 1) discriminant directions, as columns."""
        check_is_fitted(self)
        return np.array(self.result_.scalings)

    @property
    def explained_variance_ratio_(self) -> np.ndarray:
        """The share of the variance between the classes along each of the `n_components`."""
        check_is_fitted(self)
        return np.array(self.result_.explained_variance_ratio[: self.n_components])

    @property
    def _n_features_out(self) -> int:
        return len(self.explained_variance_ratio_)

    def _check_sample(self, sample: Sample) -> None:
        limit = min(sample.n_features, sample.n_classes - 1)
        if self.n_components is not None and read_count(self.n_components, "n_components") > limit:
            raise ValueError(
                f"n_components must be at most min(p, c - 1) = {limit}, got {self.n_components}; "
                "lower it, or pass None for all."
            )


@generate_constructor
class LDA(_Discriminant):
    """`jaxdiscrim.LDA` as an estimator.

    Args:
        priors: The probability of each class, in sorted order or as a mapping from labels. None
            uses the class frequencies.
        covariance: The common covariance, shape (p, p), if it is known.
        shrinkage: The shrinkage of the correlations towards zero, from 0 to 1, or "auto". None
            means "auto" if n - c < 2 p, and otherwise no shrinkage.
        n_components: The number of coordinates that `transform` returns. None means all.
        costs: `costs[true, predicted]`. Predictions then minimise the expected cost.
        missing: The treatment of missing values in `X`: "raise", "drop" or "marginalize".
    """

    _procedure = lda.LDA

    _: dataclasses.KW_ONLY
    priors: NumbersLike | None = None
    covariance: NumbersLike | None = None
    shrinkage: float | str | None = None
    n_components: int | None = None
    costs: CostsLike | None = None
    missing: str = "raise"


@generate_constructor
class QDA(_PosteriorClassifier):
    """`jaxdiscrim.QDA` as an estimator.

    Args:
        priors: The probability of each class, in sorted order or as a mapping from labels. None
            uses the class frequencies.
        shrinkage: The shrinkage of the correlations towards zero, from 0 to 1, or "auto". None
            regularises only the classes with few rows.
        pooling: The share, from 0 to 1, of the pooled covariance in that of each class.
        estimator: An `MCD` or an `SEstimator` to fit to each class, from either interface.
        random_state: The seed of the random starts of `estimator`.
        costs: `costs[true, predicted]`. Predictions then minimise the expected cost.
        missing: The treatment of missing values in `X`: "raise", "drop" or "marginalize".
    """

    _procedure = qda.QDA

    _: dataclasses.KW_ONLY
    priors: NumbersLike | None = None
    shrinkage: float | str | None = None
    pooling: float = 0.0
    estimator: ScatterEstimator | MCD | SEstimator | None = None
    random_state: int | np.random.RandomState | None = 0
    costs: CostsLike | None = None
    missing: str = "raise"


@generate_constructor
class RobustLDA(_Discriminant):
    """`jaxdiscrim.RobustLDA` as an estimator.

    Args:
        alpha: The largest share of outliers to tolerate, at most 0.5. None means 0.25.
        estimator: An `MCD` or an `SEstimator` to fit to each class, from either interface.
        priors: The probability of each class, in sorted order or as a mapping from labels. None
            uses the class frequencies.
        shrinkage: The shrinkage of the correlations towards zero, from 0 to 1, or "auto". None
            means "auto" if n - c < 2 p, and otherwise no shrinkage.
        random_state: The seed of the random starts: an integer, a `RandomState`, or None for
            NumPy's global generator.
        n_components: The number of coordinates that `transform` returns. None means all.
        costs: `costs[true, predicted]`. Predictions then minimise the expected cost.
        missing: The treatment of missing values in `X`: "raise" or "drop".
    """

    _procedure = robust_lda.RobustLDA

    alpha: float | None = None
    _: dataclasses.KW_ONLY
    estimator: ScatterEstimator | MCD | SEstimator | None = None
    priors: NumbersLike | None = None
    shrinkage: float | str | None = None
    random_state: int | np.random.RandomState | None = 0
    n_components: int | None = None
    costs: CostsLike | None = None
    missing: str = "raise"


@generate_constructor
class Logistic(_PosteriorClassifier, _LinearClassifier):
    """`jaxdiscrim.Logistic` as an estimator.

    With more than two classes, `coef_` and `intercept_` sum to zero over the classes, as in
    scikit-learn, whereas `decision_function` gives log odds against the first class.

    Args:
        penalty: The coefficient of the ridge penalty on the slopes.
        max_iter: The maximum number of Newton iterations.
        costs: `costs[true, predicted]`. Predictions then minimise the expected cost.
        missing: The treatment of missing values in `X`: "raise" or "drop".
    """

    _procedure = logistic.Logistic

    _: dataclasses.KW_ONLY
    penalty: float = 0.0
    max_iter: int = 200
    costs: CostsLike | None = None
    missing: str = "raise"

    def _arrange_by_class(self, values: Any) -> np.ndarray:
        # Against one class, the magnitudes that feature selection ranks depend on the class order.
        is_present = np.asarray(self.result_.moments.present)
        return super()._arrange_by_class(values - values[is_present].mean(axis=0))


@generate_constructor
class IndicatorRegression(_LinearClassifier):
    """`jaxdiscrim.IndicatorRegression` as an estimator.

    Args:
        max_checked: The maximum number of rows used for the observed errors and the leave-one-out
            correction. None means all.
        costs: `costs[true, predicted]`. Predictions then minimise the expected cost.
        missing: The treatment of missing values in `X`: "raise" or "drop".
    """

    _procedure = indicator.IndicatorRegression

    _: dataclasses.KW_ONLY
    max_checked: int | None = 100_000
    costs: CostsLike | None = None
    missing: str = "raise"


@generate_constructor
class Stepwise(_LinearClassifier):
    """`jaxdiscrim.Stepwise` as an estimator.

    Args:
        target: The stopping threshold for the residual variance.
        merge: Whether the search may merge classes.
        max_features: The maximum number of columns to select.
        max_merged: The maximum number of groups that one step may merge.
        blocks: Columns that enter together, as `{name: columns}`.
        force: Moves to apply first, in order: columns, block names, or sets of labels to merge.
        forbid: Moves to exclude, in the format of `force`.
        final: The rule fitted to the selected columns and groups: "indicator" or "lda".
        costs: `costs[true, predicted]`. Predictions then minimise the expected cost.
        missing: The treatment of missing values in `X`: "raise" or "drop".
    """

    _procedure = stepwise.Stepwise

    target: float = 0.25
    _: dataclasses.KW_ONLY
    merge: bool = True
    max_features: int | None = None
    max_merged: int = 2
    blocks: Mapping[Hashable, Iterable[Hashable]] | None = None
    force: Iterable[Hashable | Iterable[Hashable]] = ()
    forbid: Iterable[Hashable | Iterable[Hashable]] = ()
    final: str = "indicator"
    costs: CostsLike | None = None
    missing: str = "raise"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = bool(self.merge)  # Merged classes share one prediction.
        return tags
