"""The result of cross-validating one procedure."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._analysis.resampling.roc import compute_auc
from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.export import RowIndex, make_frame
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.labels import decode_labels
from jaxdiscrim._data.validation import read_choice
from jaxdiscrim._numerics.probability.normal import Z_95
from jaxdiscrim._rules.log_scores import normalize_log_scores

MAX_STORED_SCORES = 2**27


class CrossValidation(Pytree):
    """The result of `cross_validate`.

    With `repeats` above 1, the per-row predictions, folds and probabilities have a leading axis
    for the repeats, and every summary is a mean over them. A row that is dropped, or has weight
    zero, has the code and fold -1 and probabilities of NaN.

    Attributes:
        error: The weighted fraction of rows that were misclassified, on the original labels. With
            `costs`, the mean cost per row.
        standard_error: The binomial one, or with `groups` the larger of that and the one between
            groups, times `inflation`.
        confusion: The weight of the rows in each class (row) by predicted class (column).
        baseline: The error of always predicting the largest class; with `costs`, the cheapest.
        merged_error: For a procedure that merged classes, the fraction of rows outside the
            predicted group, each by the groups of its own fold. Otherwise None.
        merged_baseline: The same for always predicting the largest group.
        codes: The index in `classes` of each row's prediction.
        folds: The fold of each row.
        effective_size: The number of independent rows that would give the binomial standard error.
        classes: The labels.
        inflation: From 1 to 1.48, for the dependence between folds. It grows with the fraction of
            rows on which the fits without different folds disagree.
        unlearned: The classes that some training fold lacked, whose rows were all misclassified.
        unlearned_levels: The (factor, level) pairs that some training fold lacked.
        repeat_errors: The `error` of each repeat.
        scores: The held-out log posteriors, up to a constant per row. None if the procedure gives
            no probabilities, or if there are more than 2^27 of them.
        true_codes: The index in `classes` of each row's label.
        weights: The rescaled weight of each row, or None if all are 1.
        costs: The matrix `costs[true, predicted]` in the order of `classes`, or None.
        n_dropped: The number of rows that `missing="drop"` left out.
        index: The pandas index of the input, for `to_frame`.
    """

    error: float
    standard_error: float
    confusion: Float[np.ndarray, "c c"]
    baseline: float
    merged_error: float | None
    merged_baseline: float | None
    codes: Int[np.ndarray, "*r n"] = dataclasses.field(repr=False)
    folds: Int[np.ndarray, "*r n"] = dataclasses.field(repr=False)
    effective_size: float
    classes: Names = static()
    inflation: float = 1.0
    unlearned: Names = static(default=())
    unlearned_levels: Names = static(default=())
    repeat_errors: Float[np.ndarray, " r"] | None = None
    scores: Float[np.ndarray, "*r n c"] | None = None
    true_codes: Int[np.ndarray, " n"] | None = None
    weights: Float[np.ndarray, " n"] | None = None
    costs: Float[np.ndarray, "c c"] | None = None
    n_dropped: int = static(default=0)
    index: RowIndex | None = static(default=None, repr=False)

    @property
    def predictions(self) -> np.ndarray:
        """The label predicted for each row while it was held out."""
        return decode_labels(self.codes, self.classes)

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the error of the fit to all the rows: Wilson's, times `inflation`.

        With `costs`, it has their observed variance, and allows for costly errors not yet seen.
        """
        losses = get_loss_matrix(self.costs, len(self.classes))
        minimum, extent = losses.min(), np.ptp(losses) or 1
        mean = (self.error - minimum) / extent
        variance = compute_loss_variance(self.confusion, losses) / extent**2
        correction = Z_95**2 / self.effective_size
        half_width = np.sqrt(correction * variance + correction**2 / 4)
        bounds = (mean + correction / 2 + np.array([-half_width, half_width])) / (1 + correction)
        low, high = minimum + extent * np.clip(mean + self.inflation * (bounds - mean), 0, 1)
        return float(low), float(high)

    @property
    def misclassification_rate(self) -> float:
        """The weighted fraction of rows that were misclassified, whatever the `costs`."""
        return float(1 - self.confusion.trace() / self.confusion.sum())

    @property
    def class_errors(self) -> Float[np.ndarray, " c"]:
        """The fraction of each class that was misclassified, or NaN if it has no rows."""
        with np.errstate(invalid="ignore"):
            return 1 - self.confusion.diagonal() / self.confusion.sum(axis=1)

    @property
    def probabilities(self) -> Float[np.ndarray, "*r n c"] | None:
        """The posterior probabilities of each row while it was held out, or None as `scores`."""
        return None if self.scores is None else np.exp(normalize_log_scores(self.scores))

    @property
    def log_loss(self) -> float | None:
        """Minus the mean log probability of the true class. Infinite if a class was `unlearned`."""
        if self.scores is None:
            return None
        scores, true_codes, weights = self.select_scored_rows(self.scores)
        log_probabilities = normalize_log_scores(scores)[:, np.arange(len(weights)), true_codes]
        return float(-(log_probabilities @ weights).mean() / weights.sum())

    @property
    def class_aucs(self) -> Float[np.ndarray, " c"] | None:
        """The area under the ROC curve of each class against the rest, or NaN if it has no rows."""
        if self.scores is None:
            return None
        repeats, true_codes, weights = self.select_scored_rows(self.probabilities)
        # With two classes both areas are equal, but for ties where a probability rounds to 1.
        codes = [1, 1] if len(self.classes) == 2 else range(len(self.classes))
        areas = {
            code: np.mean([compute_auc(p[:, code], true_codes == code, weights) for p in repeats])
            for code in set(codes)
        }
        return np.array([areas[code] for code in codes])

    @property
    def auc(self) -> float | None:
        """The area under the ROC curve; with more than two classes, the mean of `class_aucs`."""
        if (areas := self.class_aucs) is None:
            return None
        return float(np.mean(areas[self.confusion.sum(axis=1) > 0]))

    def select_scored_rows(self, values: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Select the rows that were held out.

        Args:
            values: An array with the shape of `scores`.

        Returns:
            Its m selected rows, in shape (repeats, m, c); their true codes; and their weights.
        """
        n_rows = self.codes.shape[-1]
        weights = np.ones(n_rows) if self.weights is None else self.weights
        is_used = weights > 0
        values = values.reshape(-1, n_rows, len(self.classes))[:, is_used]
        return values, np.asarray(self.true_codes)[is_used], weights[is_used]

    def to_frame(self, table: str = "rows") -> Any:
        """Export the result as a pandas frame, or a polars frame if pandas is not installed.

        Args:
            table: "rows" for the fold, label, prediction and probabilities of each row, with the
                index of the input; repeats are concatenated. "classes" for the size, error and
                AUC of each class.

        Returns:
            The frame.
        """
        if read_choice(table, "table", ("rows", "classes")) == "classes":
            columns = {"size": self.confusion.sum(axis=1), "error": self.class_errors}
            if (areas := self.class_aucs) is not None:
                columns["auc"] = areas
            return make_frame(columns, self.classes, "class")
        folds = np.atleast_2d(self.folds)
        repeats, rows = np.indices(folds.shape).reshape(2, -1)
        columns = {"repeat": repeats} if len(folds) > 1 else {}
        columns["fold"] = folds.ravel()
        if self.true_codes is not None:
            columns["label"] = _decode_or_none(self.true_codes[rows], self.classes)
        columns["prediction"] = _decode_or_none(self.codes.ravel(), self.classes)
        if (probabilities := self.probabilities) is not None:
            for code, label in enumerate(self.classes):
                columns[f"probability[{label}]"] = probabilities[..., code].ravel()
        if len(folds) == 1:
            return make_frame(columns, self.index)
        return make_frame(
            columns, RowIndex(self.index.values[rows]) if self.index else rows.tolist()
        )

    def format_design(self) -> str:
        """Return the number of folds and repeats, as text."""
        repeats = f", {len(self.folds)} repeats" * (self.folds.ndim > 1)
        return f"{self.folds.max() + 1} folds{repeats}"

    def __repr__(self) -> str:
        low, high = self.interval
        name, best = ("error", "largest") if self.costs is None else ("mean cost", "cheapest")
        lines = [
            f"Cross-validation, {self.format_design()}: {name} {self.error:.4g} "
            f"(95% interval {low:.3g} to {high:.3g})",
            f"always naming the {best} class: {name} {self.baseline:.4g}",
        ]
        if self.scores is not None:
            lines.append(f"log loss {self.log_loss:.4g}, AUC {self.auc:.4g}")
        if self.merged_error is not None:
            lines.append(
                f"on merged labels: error {self.merged_error:.4g}, "
                f"against {self.merged_baseline:.4g} for the largest group"
            )
        if self.n_dropped:
            lines.append(f"{self.n_dropped} rows with missing values were dropped")
        if unlearned := [*self.unlearned, *self.unlearned_levels]:
            lines.append(f"missing from a training fold: {unlearned}")
        rows = zip(self.classes, self.confusion, self.class_errors, strict=True)
        table = format_table(
            ["true \\ predicted", *self.classes, "error"],
            ([label, *row, f"{error:.3g}"] for label, row, error in rows),
        )
        return "\n".join([*lines, table])


def get_loss_matrix(costs: np.ndarray | None, n_classes: int) -> Float[np.ndarray, "c c"]:
    """`costs`, or by default a loss of 1 for each error."""
    return 1 - np.eye(n_classes) if costs is None else costs


def compute_loss_variance(confusion: np.ndarray, losses: np.ndarray) -> float:
    """The variance of the loss of one row."""
    mean = np.average(losses, weights=confusion)
    return float(np.average((losses - mean) ** 2, weights=confusion))


def _decode_or_none(codes: np.ndarray, classes: Names) -> np.ndarray:
    labels = decode_labels(np.maximum(codes, 0), classes)
    if (codes < 0).any():
        labels = labels.astype(object)
        labels[codes < 0] = None
    return labels
