"""The result of TCLUST, and its densities at new rows."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree, declare_per_cluster, static
from jaxdiscrim._core.tracing import get_array_module
from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import map_blocks
from jaxdiscrim._execution.precision import is_resolvable
from jaxdiscrim._fitting.posterior_fit import compute_posteriors
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._procedures.clustering.fit import ClusterFit
from jaxdiscrim._rules.rules import QuadraticRule
from jaxdiscrim._trimming.elliptical import (
    choose_cluster_block_rows,
)


class TClustParams(Pytree):
    """The parameters of TCLUST. With nothing trimmed, `cutoff` is a finite placeholder."""

    centers: Float[Array, "k p"] = declare_per_cluster()
    covariances: Float[Array, "k p p"] = declare_per_cluster()
    priors: Float[Array, " k"] = declare_per_cluster()
    cutoff: Float[Array, ""] | None = None


class TClustFit(ClusterFit):
    """The result of `TClust.fit`.

    Attributes:
        covariances: The scatter of each cluster, with divisor its size, after the restriction.
        priors: The weight of each cluster.
        log_likelihood: Summed over the kept rows, with all its constants.
        cutoff: The lowest log density of a kept row. Minus infinity if nothing is trimmed.
        mixture: Whether densities are those of the mixture, and not of the best cluster.
    """

    rule: QuadraticRule
    covariances: Float[Array, "k p p"] = declare_per_cluster()
    priors: Float[Array, " k"] = declare_per_cluster()
    log_likelihood: Float[Array, ""]
    cutoff: Float[Array, ""]
    mixture: bool = static()

    def predict(self, x: TableLike) -> Int[Array, " n"]:
        """Assign each row to its most probable cluster, or trim it.

        Args:
            x: The rows, shape (n, p). A frame's columns are matched by name.

        Returns:
            The cluster index of each row, or -1 if its log density is below `cutoff`.
            `rule.predict` always returns a cluster.
        """
        return self._compute_labels_and_doubt(x)[0]

    def predict_proba(self, x: TableLike) -> Float[Array, "n k"]:
        """Compute the posterior probability of each cluster, given that the row belongs to one.

        Args:
            x: The rows, shape (n, p). A frame's columns are matched by name.

        Returns:
            The probabilities, shape (n, k).
        """
        return self.rule.map_rows(compute_posteriors, x, self.rule.anonymous())

    def doubt(self, x: TableLike) -> Float[Array, " n"]:
        """Measure the ambiguity of each row's assignment.

        For a kept row it is the weighted density of the second best cluster over that of the best.
        For a trimmed row it is the row's density over the cutoff. tclust's `DiscrFact` gives the
        logarithm, and calls a decision doubtful above 0.1.

        Args:
            x: The rows, shape (n, p). A frame's columns are matched by name.

        Returns:
            One value per row, from 0 (unambiguous) to 1 (a tie).
        """
        return self._compute_labels_and_doubt(x)[1]

    def compute_row_costs(self, x: Float[Array, "n p"]) -> tuple[Float[Array, " n"], Any]:
        rule = self.rule
        costs = map_blocks(
            lambda block: compute_costs(rule, block, self.mixture)[0],
            x,
            choose_cluster_block_rows(rule.centers),
        )
        return costs, bound_log_density(rule)

    def scale_sums(self, factor: Any) -> Self:
        return self.copy_with(log_likelihood=self.log_likelihood * factor)

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        spreads = jnp.sqrt(self.priors @ jnp.diagonal(self.covariances, axis1=1, axis2=2))
        return self.is_spread_resolved(spreads, sample)

    def caveats(self) -> list[str]:
        spreads = np.sqrt(np.diagonal(self.covariances, axis1=1, axis2=2))
        if (is_resolvable(spreads, np.abs(self.centers).max()) & (spreads > 1e-100)).any():
            return super().caveats()
        unbounded = "Every cluster is one repeated row, so the likelihood has no upper bound."
        return [*super().caveats(), unbounded]

    def summary(self) -> str:
        return (
            f"TCLUST: {len(self.sizes)} clusters, {self.n_trimmed:.6g} trimmed, "
            f"log-likelihood {self.log_likelihood:.6g}\n{self.table()}"
        )

    def _compute_labels_and_doubt(self, x: TableLike) -> tuple[Array, Array]:
        # The tolerance keeps the row that defines the cutoff despite rounding.
        cutoff = get_array_module(self.cutoff).asarray(self.cutoff)
        tolerance = 64 * jnp.finfo(cutoff.dtype).eps * (abs(cutoff) + self.centers.size)
        return self.rule.map_rows(
            _compute_labels_and_doubt, x, self.drop_names_and_labels(), cutoff - tolerance
        )


def bound_log_density(rule: QuadraticRule) -> Float[Array, ""]:
    """An upper bound on the log density of every cluster and of their mixture."""
    return jax.nn.logsumexp(rule.intercept)


def compute_costs(
    rule: QuadraticRule, x: Float[Array, "n p"], mixture: bool
) -> tuple[Array, Array, Array]:
    """Each row's cost (upper bound minus log density), its label, and its cost per cluster."""
    cluster_costs = jnp.fmin(bound_log_density(rule) - rule.score_rows(x).T, jnp.inf)
    labels = PackedArgmin.from_costs(cluster_costs).labels
    costs = -jax.nn.logsumexp(-cluster_costs, axis=0) if mixture else cluster_costs.min(axis=0)
    return abs(costs), labels, cluster_costs


def _compute_labels_and_doubt(
    fit: TClustFit, cutoff: Array, x: Float[Array, "n p"]
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    rule = fit.rule

    def evaluate_block(block: Array) -> tuple[Array, Array]:
        costs, labels, cluster_costs = compute_costs(rule, block, fit.mixture)
        margin = bound_log_density(rule) - costs - cutoff
        other_costs = jnp.where(
            labels == jnp.arange(rule.n_classes)[:, None], jnp.inf, cluster_costs
        )
        log_density_ratio = cluster_costs.min(axis=0) - other_costs.min(axis=0)
        return jnp.where(margin >= 0, labels, -1), jnp.exp(
            jnp.where(margin >= 0, log_density_ratio, margin)
        )

    return map_blocks(evaluate_block, x, choose_cluster_block_rows(rule.centers))
