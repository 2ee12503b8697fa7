"""Stepwise choice of columns and merging of classes (Heuchenne, 1981)."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, raise_if_failed
from jaxdiscrim._data.costs import CostMatrix, CostsLike, read_costs
from jaxdiscrim._data.factors import get_source_columns
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.typing import ScalarLike
from jaxdiscrim._data.validation import (
    read_choice,
    read_count,
    read_scalar,
    require_eager,
    require_valid,
)
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.procedure import HostProcedure, fit_without_warnings
from jaxdiscrim._metrics.costs import prepare_costs
from jaxdiscrim._numerics.linalg.whitening import get_variance_tolerance
from jaxdiscrim._procedures.covariance.class_summary import (
    check_shape,
    require_replicates,
    summarize_classes,
)
from jaxdiscrim._procedures.discriminant.indicator import IndicatorRegression
from jaxdiscrim._procedures.discriminant.lda import LDA
from jaxdiscrim._procedures.stepwise.fit import StepwiseFit, assemble_fit, attach_costs
from jaxdiscrim._procedures.stepwise.moves import (
    expand_blocks,
    index_blocks,
    read_blocks,
    read_moves,
    resolve_move,
)
from jaxdiscrim._procedures.stepwise.search import Search
from jaxdiscrim._procedures.stepwise.sweep_operator import Tableau

_MIN_PADDED_COLUMNS = 8


class Stepwise(HostProcedure[StepwiseFit]):
    """Add the column, or merge the classes, that lowers the residual variance v most; repeat.

    The search stops when v < `target`, so that the training error is below twice that, or when no
    move lowers v. Ties go to the first column, then to the first merge. Selection biases every
    in-sample estimate, even leave-one-out: use `cross_validate` for the error on new rows.

    The search runs on the host, so it cannot be traced or differentiated. It can be simulated.

    Args:
        target: The stopping threshold for v. Zero continues while any move lowers v.
        merge: Whether the search may merge classes. Merging changes the question, since the
            bounds then concern the groups.
        max_features: The maximum number of columns to select. A factor counts as one.
        max_merged: The maximum number of groups that one step may merge.
        blocks: Columns that enter together, as `{name: columns}`. A factor's dummies always do.
        force: Moves to make first, in order. A move is a column (by name or position), the name of
            a block, or a set of labels to merge.
        forbid: Moves never to make. No two labels of a set will share a group.
        final: "indicator", or "lda" for LDA on the chosen columns and groups. That avoids masking,
            but the bounds do not cover it.
        costs: `costs[true, predicted]` in sorted class order, or a frame by class name. The search
            ignores them. The final rule predicts the original label of minimum expected cost.
        missing: "raise" for a missing value, or "drop" to fit the complete rows.

    Example:
        >>> import jaxdiscrim as jd
        >>> x = [[5, 0], [3, 1], [4, 0], [4, 1], [3, 8], [5, 9], [4, 8], [4, 9]]
        >>> fit = jd.Stepwise().fit(x, list("aabbcccc"))
        >>> fit.features, fit.groups
        ((1,), (('a', 'b'), ('c',)))
    """

    supervised: ClassVar[bool] = True

    target: Float[Array, ""]
    merge: bool = static()
    max_features: int | None = static()
    max_merged: int = static()
    blocks: tuple[tuple[Hashable, Names], ...] = static()
    force: tuple[Hashable, ...] = static()
    forbid: tuple[Hashable, ...] = static()
    final: str = static()
    costs: CostMatrix | None = None

    def __init__(
        self,
        target: ScalarLike = 0.25,
        *,
        merge: bool = True,
        max_features: int | None = None,
        max_merged: int = 2,
        blocks: Mapping[Hashable, Iterable[Hashable]] | None = None,
        force: Iterable[Hashable | Iterable[Hashable]] = (),
        forbid: Iterable[Hashable | Iterable[Hashable]] = (),
        final: str = "indicator",
        costs: CostsLike | None = None,
        missing: str = "raise",
    ) -> None:
        threshold = read_scalar(target, "target")
        require_valid((threshold >= 0) & (threshold <= 1), threshold, "target", "from 0 to 1")
        if not isinstance(merge, bool | np.bool_):
            raise ValueError(f"merge must be True or False, got {merge!r}.")
        self._store(
            target=threshold,
            merge=bool(merge),
            max_features=None
            if max_features is None
            else read_count(max_features, "max_features", 0),
            max_merged=read_count(max_merged, "max_merged", 2),
            blocks=read_blocks(blocks),
            force=read_moves(force, "force"),
            forbid=read_moves(forbid, "forbid"),
            final=read_choice(final, "final", ("indicator", "lda")),
            costs=read_costs(costs),
            missing=self.read_missing(missing),
        )

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        return super()._merge_arguments({"blocks": dict(self.blocks)} | changes)

    def prepare(self, distribution: Distribution) -> Self:
        return self.copy_with(costs=prepare_costs(self.costs, distribution))

    def approximate(self, model: Distribution) -> Any:
        raise NotImplementedError(
            "Stepwise has no population fit and no derivatives; use `simulate` or `cross_validate`."
        )

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> StepwiseFit:
        require_eager("Stepwise", "choose the columns outside, and trace IndicatorRegression")
        check_shape(sample, "Stepwise")
        require_replicates(sample)
        # In float32, nearly collinear columns would seem redundant.
        widened = sample.fetch_unless_on_one_device().widen().pad_rows()
        summary = jax.device_get(with_working_dtype(summarize_classes)(widened))
        sample = jax.device_get(sample)
        search = self._make_search(sample)
        is_finite = np.isfinite(summary.within).all() and np.isfinite(summary.means).all()
        raise_if_failed(Status.OK if is_finite else Status.OVERFLOW, "Stepwise")
        initial_tableau = Tableau.from_summary(summary)
        tableau, steps = search.run(initial_tableau, sample.size)
        reduced = _reduce_sample(sample, tableau)
        fit = assemble_fit(
            sample,
            tableau,
            steps,
            shares=summary.shares,
            regression=fit_without_warnings(IndicatorRegression(), reduced, key),
            lda=fit_without_warnings(LDA(), reduced, key) if self.final == "lda" else None,
            start=initial_tableau.residual_variance,
            target=float(self.target),
        )
        return fit if self.costs is None else attach_costs(fit, summary.shares, self.costs)

    def _make_search(self, sample: Sample) -> Search:
        encoded, classes = sample.columns or tuple(range(sample.n_features)), sample.classes or ()
        columns = get_source_columns(encoded)
        blocks = index_blocks(self.blocks, columns)
        forced, forbidden = (
            tuple(resolve_move(move, name, blocks, columns, classes) for move in moves)
            for name, moves in (("force", self.force), ("forbid", self.forbid))
        )
        forced_blocks = [move for move in forced if not isinstance(move, frozenset)]
        if conflicts := [
            move for move in forced_blocks if move in forbidden or forced_blocks.count(move) > 1
        ]:
            raise ValueError(f"{conflicts[0]!r} is forced twice, or both forced and forbidden.")
        max_features = np.inf if self.max_features is None else self.max_features
        if sum(len(blocks[name]) for name in forced_blocks) > max_features:
            raise ValueError(
                f"force adds more columns than max_features={max_features}; increase it."
            )
        cannot_merge = np.zeros((len(classes), len(classes)), bool)
        for codes in (list(move) for move in forbidden if isinstance(move, frozenset)):
            cannot_merge[np.ix_(codes, codes)] = True
        return Search(
            blocks=expand_blocks(blocks, encoded),
            block_sizes={name: len(block) for name, block in blocks.items()},
            forced=forced,
            barred=frozenset(forbidden),
            apart=cannot_merge & ~np.eye(len(classes), dtype=bool),
            classes=classes,
            target=float(self.target),
            max_features=max_features,
            max_merged=self.max_merged if self.merge else 1,
            least_gain=get_variance_tolerance(sample.x.dtype),
        )


def _reduce_sample(sample: Sample, tableau: Tableau) -> Sample:
    """The chosen columns and groups, padded with zeros and empty classes to limit recompilation."""
    feature_count = len(tableau.features)
    width = min(max(1 << (feature_count - 1).bit_length(), _MIN_PADDED_COLUMNS), sample.n_features)
    x = np.zeros((sample.n_rows, width), sample.x.dtype)
    x[:, :feature_count] = sample.x[:, list(tableau.features)]
    groups = tableau.membership(sample.n_classes).argmax(axis=1).astype(np.int32)
    return sample.anonymous().copy_with(x=x, y=groups[sample.y])
