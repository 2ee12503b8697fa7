"""The estimating equations of the pooled MCD and its rounds of reweighting."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.cells import CellIntegrals, Cells
from jaxdiscrim._numerics.linalg.whitening import compute_whitening
from jaxdiscrim._procedures.covariance.class_summary import ClassSummary
from jaxdiscrim._procedures.covariance.consistency import tabulate_chi_squared
from jaxdiscrim._procedures.covariance.scatter import pack_symmetric, unpack_symmetric


class Reweighting(Pytree):
    """The r estimates before the final one. Each selects the rows of the next.

    Attributes:
        means: The class means of the selected rows, first those of the MCD subset.
        triangles: Their pooled covariances, with no consistency factor.
        medians: The median squared distance under each estimate.
        radii: The largest squared distance that each estimate selects in each class.
        threshold: The largest squared distance in the MCD subset, or 1 if nothing is trimmed.
        tied_variances: For a column of mostly ties, a variance that rejects only extreme values.
            Zero for other columns.
    """

    means: Float[Array, "r c p"]
    triangles: Float[Array, "r q"]
    medians: Float[Array, " r"]
    radii: Float[Array, "r c"]
    threshold: Float[Array, ""]
    tied_variances: Float[Array, " p"]


class ReweightedSummary(ClassSummary):
    """The final class moments of the reweighted MCD, and the estimates that led to them."""

    stages: Reweighting

    def compute_residuals(self, distribution: Distribution, kept: Array) -> "ReweightedSummary":
        """The estimating equations, for an MCD subset of mass `kept`.

        On data the subset is centred on the class medians, and here on its own class means. The
        rounds of reweighting damp that difference about a thousandfold.
        """
        stages, shares = self.stages, distribution.compute_class_shares()
        round_count, class_count, p = stages.means.shape
        tied_variances = lax.stop_gradient(stages.tied_variances)
        is_free = tied_variances == 0
        scatters = unpack_symmetric(stages.triangles) * jnp.outer(is_free, is_free)
        whitenings = jax.vmap(compute_whitening, (0, None))(
            scatters + jnp.diag(tied_variances), self.location
        )
        rank = whitenings.kept[-1].sum() - (~is_free).sum()
        median, cutoff, factor = (a[rank] for a in tabulate_chi_squared(p, scatters.dtype))

        # In each class: the MCD subset, what each round selects, and each round's nearer half.
        rounds = np.r_[0, np.arange(round_count), np.arange(round_count)]
        subset_threshold = jnp.where(kept < 1, stages.threshold, np.inf)

        def integrate_class(code: int) -> CellIntegrals:
            def integrate_cell(center: Array, whitener: Array, threshold: Array) -> CellIntegrals:
                cell = Cells(center[None], whitener.T[None], threshold=threshold)
                return jax.tree.map(lambda part: part[0], members.integrate_cells(cell))

            members = distribution.select_class(code)
            thresholds = jnp.r_[subset_threshold, stages.radii[:, code], stages.medians]
            centers = stages.means[rounds, code]
            return jax.vmap(integrate_cell)(centers, whitenings.matrix[rounds], thresholds)

        mass, first, second, _ = jax.tree.leaves(
            jax.tree.map(
                lambda *parts: jnp.stack(parts, axis=1), *map(integrate_class, range(class_count))
            )
        )
        selected, halves = slice(round_count + 1), slice(round_count + 1, None)
        shifts = jnp.concatenate([stages.means, self.means[None]]) - stages.means[rounds[selected]]
        mean_residuals = first[selected] - mass[selected, :, None] * shifts
        centered = (
            second[selected] - (mass[selected, :, None] * shifts)[..., None] * shifts[:, :, None]
        )
        pooled = (
            jnp.einsum("c,rcab->rab", shares, centered) / (mass[selected] @ shares)[:, None, None]
        )
        stretch = jnp.where(is_free, jnp.sqrt(factor), 1)
        # A class keeps its nearer half, even if that reaches beyond the common cutoff.
        slack = (stages.radii - cutoff / median * stages.medians[:, None]) / cutoff
        surplus = mass[1 : round_count + 1] - 0.5
        # A class with no rows has the moments of the whole sample, which nothing depends on.
        return ReweightedSummary(
            shares - self.shares,
            jnp.where(self.present[:, None], mean_residuals[-1], self.means),
            pooled[-1] * jnp.outer(stretch, stretch) - self.within,
            Reweighting(
                jnp.where(self.present[:, None], mean_residuals[:-1], stages.means),
                pack_symmetric(pooled[:-1]) - stages.triangles,
                mass[halves] @ shares - 0.5,
                jnp.where((slack <= surplus) | ~self.present, slack, surplus),
                jnp.where(kept < 1, mass[0] @ shares - kept, stages.threshold - 1),
                stages.tied_variances - tied_variances,
            ),
        )
