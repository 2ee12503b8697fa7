"""The result of a trimmed clustering."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import declare_per_cluster, declare_per_row
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._data.frames import require_aligned
from jaxdiscrim._data.typing import NumbersLike, TableLike
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import is_resolvable, with_working_dtype
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._numerics.kernels.selection import trim_costs
from jaxdiscrim._numerics.neighbors.nearest import find_nearest_center
from jaxdiscrim._rules.base import check_resolution
from jaxdiscrim._trimming.multistart.rival import Rival
from jaxdiscrim._trimming.row_counts import count_trimmed


class ClusterFit(Fit):
    """The fields common to all trimmed clustering results.

    Attributes:
        centers: One row per cluster, in order of the first column, or in the order of `init`.
        labels: The cluster of each row, and -1 if it is trimmed. None for a population.
        sizes: The number, or weight, of kept rows in each cluster. For a population, their share.
        n_trimmed: The number, or weight, of trimmed rows. For a population, their share.
        converged: Whether the best start stopped before `max_iter`.
        n_iter: The number of iterations of the best start.
        rival: A competing optimum, if `rival.exists`. None for a population, or with `init`.
    """

    centers: Float[Array, "k p"] = declare_per_cluster()
    labels: Int[Array, " n"] | None = declare_per_row()
    sizes: Array = declare_per_cluster()
    n_trimmed: Array
    converged: Bool[Array, ""]
    n_iter: Int[Array, ""]
    rival: Rival | None = dataclasses.field(default=None, kw_only=True)

    def score(self, x: TableLike, *, weights: NumbersLike | None = None) -> Float[Array, ""]:
        """Score new rows, trimming the same fraction as in the fit.

        Args:
            x: The rows, shape (n, p). A frame's columns are matched by name.
            weights: The frequency of each row, or None for equal weights.

        Returns:
            The negative inertia (`TrimmedKMeans`) or the log-likelihood (`TClust`) of the kept
            rows. Higher is better.
        """
        require_aligned(x=x, weights=weights)
        sample = Sample(self.rule.read(x), weights=weights, missing=self.rule.missing)
        trimmed_fraction = self.n_trimmed / (self.n_trimmed + self.sizes.sum())
        count, may_be_narrowed = count_trimmed(trimmed_fraction, sample), not is_eager()
        return (
            _compute_score(self.drop_names_and_labels(), sample.pad_rows(), count, may_be_narrowed)
            * sample.weight_scale
        )

    def remove_padding(self, sample: Sample) -> Self:
        # Padding adds weights, but the sizes of an unweighted sample are integers.
        with np.errstate(invalid="ignore"):  # Those of a failed fit are NaN.
            sizes = self.sizes.astype(self.n_trimmed.dtype)
        return super().remove_padding(sample).copy_with(sizes=sizes)

    def drop_names_and_labels(self) -> Self:
        """The fit without its names and labels, so that a kernel compiles once for all of them."""
        return self.named(None, None).copy_with(labels=None, rival=None, dropped=None, index=None)

    def compute_row_costs(self, x: Float[Array, "n p"]) -> tuple[Float[Array, " n"], Any]:
        """The kernel of `score`: an upper bound minus each row's score, and the upper bound."""
        return find_nearest_center(x, self.centers)[0], 0

    def tabulate_classes(self) -> list[tuple[Hashable, Any]]:
        return [("size", self.sizes), *zip(self.columns, self.centers.T, strict=True)]

    def has_converged(self) -> Bool[Array, ""]:
        return self.converged

    def get_row_labels(self) -> Int[Array, " n"] | None:
        return self.labels

    def caveats(self) -> list[str]:
        caveats = []
        if not self.converged:
            caveats.append("The fit stopped at max_iter before it converged; raise max_iter.")
        if (n_found := np.count_nonzero(self.sizes)) < len(self.sizes):
            caveats.append(
                f"Only {n_found} distinct clusters exist, not {len(self.sizes)}; the other "
                "centres have no rows. Lower n_clusters."
            )
        return caveats

    def is_spread_resolved(self, spread: Array, sample: Sample) -> Bool[Array, ""]:
        """Whether the rounding error of the rows is small against the within-cluster `spread`."""
        origin = sample.center()
        # Clusters of repeated rows have no spread, and are resolved if they are far apart.
        between_spread = jnp.linalg.norm(self.centers - origin, axis=1).max()
        return is_resolvable(jnp.maximum(spread, 1e-5 * between_spread), origin).all()

    def table(self) -> str:
        """The size and centre of each cluster, and the centres of any competing optimum."""
        rows = zip(np.asarray(self.sizes), np.asarray(self.centers), strict=True)
        table = format_table(
            ["cluster", "size", *self.columns],
            ([j, size, *center] for j, (size, center) in enumerate(rows)),
        )
        if self.rival is None or not self.rival.exists:
            return table
        rival_table = format_table(self.columns, sorted(np.asarray(self.rival.centers).tolist()))
        return f"{table}\n{self.rival.describe()}\n{rival_table}"


@with_working_dtype
@functools.partial(jit, static_argnums=3)
def _compute_score(
    fit: ClusterFit, sample: Sample, n_trimmed: Array, may_be_narrowed: bool
) -> Float[Array, ""]:
    costs, score_bound = fit.compute_row_costs(sample.x)
    kept_weights, _ = trim_costs(costs, sample.weights, n_trimmed, sample.shards)
    total = jnp.where(kept_weights > 0, kept_weights * (score_bound - costs), 0).sum()
    return (
        mask_failed_result(total, check_resolution(fit.rule, sample.x).all())
        if may_be_narrowed
        else total
    )
