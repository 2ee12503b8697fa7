"""Recommending the number of clusters and the fraction to trim."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import Status, raise_if_failed
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.typing import NumbersLike, TableLike
from jaxdiscrim._data.validation import (
    KeyLike,
    read_count,
    read_floats,
    read_key,
    require_eager,
    require_valid,
)
from jaxdiscrim._fitting.procedure import pad_sample, read_sample
from jaxdiscrim._model_selection.criteria import (
    compute_adjusted_rand,
    compute_bic,
    estimate_noise_ranges,
)
from jaxdiscrim._model_selection.grid_search import (
    choose_resample_size,
    fit_grid,
    relabel_on_resamples,
)
from jaxdiscrim._procedures.clustering.base import TrimmingProcedure
from jaxdiscrim._trimming.row_counts import count_trimmed

_DEFAULT_ALPHAS = np.arange(11) / 40
_DEFAULT_MAX_CLUSTERS = 6
_MAX_CELLS = 10_000
# A cluster below both limits is treated as a group of outliers.
_MIN_CLUSTER_SHARE, _MIN_CLUSTER_ROWS = 0.1, 30
_MIN_STABILITY = 0.7


class ClusterChoice(Pytree):
    """The result of `choose_clusters`. Grids have one row per k and one column per alpha.

    Attributes:
        n_clusters: The recommended k.
        alpha: The recommended fraction to trim.
        reason: The explanation of the recommendation.
        procedure: The procedure with those two settings, ready to fit.
        ks: The values of k that were evaluated.
        alphas: The values of alpha that were evaluated.
        objective: The inertia, or the log-likelihood, which never gets worse as k rises. With
            equal weights the log-likelihood omits their constant, -log k per row.
        objective_name: Which of the two it is.
        bic: The information criterion. Lower is better.
        best_alphas: For each k, the recommended alpha.
        stability: For each k at that alpha, the mean adjusted Rand index between the fit and its
            refits to bootstrap resamples.
    """

    n_clusters: int = static()
    alpha: float
    reason: str = static()
    procedure: TrimmingProcedure
    ks: Int[np.ndarray, " a"]
    alphas: Float[np.ndarray, " b"]
    objective: Float[np.ndarray, "a b"]
    objective_name: str = static()
    bic: Float[np.ndarray, "a b"]
    best_alphas: Float[np.ndarray, " a"]
    stability: Float[np.ndarray, " a"]

    def to_frame(self) -> Any:
        """Return a frame of the grid, with the objective and the BIC of each k and alpha."""
        ks, alphas = np.meshgrid(self.ks, self.alphas, indexing="ij")
        grids = {"k": ks, "alpha": alphas, self.objective_name: self.objective, "bic": self.bic}
        return make_frame({name: grid.ravel() for name, grid in grids.items()})

    def __repr__(self) -> str:
        best = np.arange(len(self.ks)), np.searchsorted(self.alphas, self.best_alphas)
        columns = self.ks, self.best_alphas, self.objective[best], self.bic[best], self.stability
        header = ["k", "best alpha", self.objective_name, "BIC", "stability"]
        return f"{self.reason}\n{format_table(header, zip(*columns, strict=True))}"


def choose_clusters(
    procedure: TrimmingProcedure,
    x: TableLike,
    *,
    ks: Iterable[int] | None = None,
    alphas: NumbersLike = _DEFAULT_ALPHAS,
    weights: NumbersLike | None = None,
    n_resamples: int = 10,
    key: KeyLike = 0,
) -> ClusterChoice:
    """Fit a grid of k and alpha in one compiled call, and recommend a pair.

    The recommendation has the lowest BIC, as normal clusters among uniform noise, of the fits that
    pass two tests. No cluster may be a group of outliers: under 10% of the rows, and under 30 rows.
    The partition must also be reproduced on resamples, with a stability of at least 0.7.

    Args:
        procedure: A `TrimmedKMeans` or a `TClust`. Its own k and alpha are ignored.
        x: The data, one row per observation.
        ks: The numbers of clusters to evaluate, 1 to 6 by default.
        alphas: The trimming fractions to evaluate, 0 to 0.25 in steps of 0.025 by default.
        weights: Row frequencies.
        n_resamples: The number of bootstrap refits per stability estimate.
        key: A JAX key or an integer.

    Returns:
        The recommended k and alpha, with the scores of the full grid.
    """
    if not isinstance(procedure, TrimmingProcedure):
        raise TypeError(f"procedure must be a TrimmedKMeans or a TClust, got {procedure!r}.")
    require_eager("choose_clusters")
    input_sample = read_sample(procedure, x, weights=weights).remove_dropped_rows()
    if input_sample.has_missing:
        raise ValueError(
            'choose_clusters needs complete rows for its BIC, but missing="marginalize"; choose '
            'with missing="drop", and then fit with missing="marginalize".'
        )
    sample = input_sample.anonymous().fetch_unless_on_one_device()
    alpha_grid = np.unique(read_floats(alphas, "alphas"))
    require_valid(
        (alpha_grid >= 0) & (alpha_grid < 1),
        alpha_grid,
        "alphas",
        "shares in [0, 1), as 0.1 for 10%",
    )
    counts = count_trimmed(alpha_grid, sample)
    if ks is None:
        ks = range(1, int(min(_DEFAULT_MAX_CLUSTERS, sample.size - counts.max(initial=0))) + 1)
    k_grid = np.unique([read_count(k, "Each of ks") for k in np.ravel(np.array(ks))]).astype(
        np.int32
    )
    if not 0 < (n_cells := k_grid.size * alpha_grid.size) <= _MAX_CELLS:
        raise ValueError(f"ks and alphas must make 1 to {_MAX_CELLS} pairs, got {n_cells}.")
    procedure = procedure.copy_with(n_trimmed=None, init=None, init_columns=None)
    max_k_procedure = procedure.copy_with(n_clusters=int(k_grid[-1]), alpha=alpha_grid[-1]).prepare(
        sample
    )

    key, padded = read_key(key), pad_sample(procedure, sample)
    cells = jax.device_get(fit_grid(max_k_procedure, padded, k_grid, counts, key))
    raise_if_failed(Status.OVERFLOW * ~np.isfinite(cells.objective[:, -1]).all(), "choose_clusters")
    weighted_rows = np.asarray(sample.x)[... if sample.weights is None else sample.weights > 0]
    sizes, scatters = cells.sizes.astype(float), cells.scatters.astype(float)
    noise_ranges = estimate_noise_ranges(weighted_rows.astype(float))
    fit_bic, refined_bic = (
        compute_bic(sizes[:, :, i], scatters[:, :, i], sample.size, noise_ranges) for i in (0, 1)
    )
    is_used = np.arange(k_grid[-1]) < k_grid[:, None, None, None]
    is_undersized = is_used & (sizes < min(_MIN_CLUSTER_SHARE * sample.size, _MIN_CLUSTER_ROWS))
    is_admissible, is_refined_admissible = np.moveaxis(~is_undersized.any(axis=-1), -1, 0)
    bic = np.where(is_refined_admissible, np.minimum(fit_bic, refined_bic), fit_bic)

    best_cells = np.arange(len(k_grid)), _find_lowest_allowed(bic, is_admissible)
    fitted = jax.tree.map(lambda leaf: leaf[best_cells], cells.clusters)
    resamples = np.arange(read_count(n_resamples, "n_resamples"), dtype=np.int32)
    resample_size = np.int32(choose_resample_size(sample.n_rows, int(k_grid[-1])))
    labels = jax.device_get(
        relabel_on_resamples(
            max_k_procedure, padded, fitted, counts[best_cells[1]], resamples, resample_size, key
        )
    )
    stability = np.array([_estimate_stability(*pair) for pair in zip(*labels, strict=True)])

    chosen_index = int(
        _find_lowest_allowed(
            bic[best_cells], is_admissible[best_cells] & (stability >= _MIN_STABILITY)
        )
    )
    k, alpha = int(k_grid[chosen_index]), alpha_grid[best_cells[1][chosen_index]]
    name, sign = procedure.objective
    return ClusterChoice(
        k,
        float(alpha),
        _explain_choice(
            k_grid,
            alpha_grid,
            bic,
            is_admissible,
            stability,
            chosen_index,
            best_cells[1][chosen_index],
        ),
        procedure.copy_with(n_clusters=k, alpha=alpha),
        k_grid,
        alpha_grid,
        # With the warm starts, the objective is monotone in k up to rounding error.
        sign * input_sample.weight_scale * np.fmin.accumulate(cells.objective),
        name,
        bic,
        alpha_grid[best_cells[1]],
        stability,
    )


def _find_lowest_allowed(scores: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Along the last axis, the lowest allowed score, or the lowest of all if none is allowed."""
    return np.where(is_allowed | ~is_allowed.any(axis=-1, keepdims=True), scores, np.inf).argmin(
        axis=-1
    )


def _estimate_stability(labels: np.ndarray, refits: np.ndarray) -> float:
    is_kept = labels >= 0
    return float(
        np.mean([compute_adjusted_rand(labels[is_kept], refit[is_kept]) for refit in refits])
    )


def _explain_choice(
    ks: np.ndarray,
    alphas: np.ndarray,
    bic: np.ndarray,
    is_admissible: np.ndarray,
    stability: np.ndarray,
    row: int,
    column: int,
) -> str:
    sentences = [f"k = {ks[row]} with alpha = {alphas[column]:g}"]
    if is_admissible[row, column] and stability[row] >= _MIN_STABILITY:
        sentences[0] += (
            f" has the lowest BIC of the admissible fits, and stability {stability[row]:.2f}."
        )
    else:
        sentences[0] += (
            " has the lowest BIC, but no fit is both stable and free of undersized clusters."
        )
    lowest_cell = np.unravel_index(bic.argmin(), bic.shape)
    if bic[lowest_cell] < bic[row, column]:
        rejection_reason = (
            "is not stable"
            if is_admissible[lowest_cell]
            else "makes a cluster of a few outlying rows"
        )
        sentences.append(
            f"k = {ks[lowest_cell[0]]} with alpha = {alphas[lowest_cell[1]]:g} scores lower "
            f"but {rejection_reason}."
        )
    if len(ks) > 1 and row == len(ks) - 1:
        sentences.append("It is the largest k tried; try larger ones.")
    if len(alphas) > 1 and column == len(alphas) - 1:
        sentences.append("It is the largest alpha tried; try larger ones.")
    return " ".join(sentences)
