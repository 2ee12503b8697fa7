"""The base class of the LDA and logistic discrimination fits."""

from collections.abc import Iterable

import jax
from jaxtyping import Array, Float

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._data.typing import ScalarLike, TableLike
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._rules.base import Rule


class PosteriorFit(Fit):
    """A rule whose scores before any costs are log posterior probabilities, up to a constant."""

    def predict_proba(self, x: TableLike) -> Float[Array, "n c"]:
        """Compute the posterior probability of each class.

        Args:
            x: An array, nested list or frame with the features of the fit.

        Returns:
            One row per row of `x`, and one column per class in the order of `classes`.
        """
        return self.rule.map_rows(compute_posteriors, x, self.rule.anonymous())

    def format_class_table(
        self, name: str, first: Iterable[ScalarLike], rows: Iterable[Iterable[ScalarLike]]
    ) -> str:
        """Format a table with one line per class.

        Args:
            name: The header of the first numeric column.
            first: The value of that column for each class.
            rows: For each class, one value per feature.

        Returns:
            The table as text.
        """
        lines = zip(self.classes, first, rows, strict=True)
        return format_table(["class", name, *self.columns], ([a, b, *c] for a, b, c in lines))


def compute_posteriors(rule: Rule, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
    """The probabilities of a rule whose scores are their logarithms, up to a constant per row."""
    return jax.nn.softmax(rule.without_costs.score_observed(x), axis=1)
