"""The greedy search of `Stepwise`, and the record of its steps."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import publish_in
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.frames import Names
from jaxdiscrim._procedures.stepwise.sweep_operator import Tableau

_TIE_TOLERANCE = 1e-10  # Relative tolerance for tied gains; the earlier move is selected.


@publish_in("jaxdiscrim.results")
class Step(NamedTuple):
    """One move of the search.

    Attributes:
        move: "add" or "merge".
        subject: The name of the column or block added, or the labels of the group formed.
        gain: The decrease in the residual sum of squares, n v.
        sum_of_squares: n v after the move.
        residual_variance: v after the move.
    """

    move: str
    subject: Any
    gain: float
    sum_of_squares: float
    residual_variance: float

    def __str__(self) -> str:
        return f"{self.move} {format_group(self.subject) if self.move == 'merge' else self.subject}"


@publish_in("jaxdiscrim.results")
class Steps(tuple[Step, ...]):
    """The moves in order, which print as a table."""

    def to_frame(self) -> Any:
        """Return a frame with one row per move, and one column per field of `Step`."""
        return make_frame({name: [getattr(step, name) for step in self] for name in Step._fields})

    def __repr__(self) -> str:
        rows = ([step, *step[2:], min(2 * step.residual_variance, 1.0)] for step in self)
        return format_table(["step", "gain", "n v", "v", "in-sample bound"], rows)


def format_group(labels: Names) -> str:
    return " + ".join(map(str, labels))


@dataclasses.dataclass(frozen=True)
class Search:
    """The settings of a search, with the user's names resolved to indices.

    Attributes:
        blocks: The columns that each candidate adds, by the candidate's name, in column order.
        block_sizes: How much of `max_features` each candidate uses.
        forced: The first moves: the name of a block, or a set of class codes.
        barred: The names of the blocks that must not enter.
        apart: Which pairs of classes must not share a group.
    """

    blocks: Mapping[Hashable, tuple[int, ...]]
    block_sizes: Mapping[Hashable, int]
    forced: tuple[Hashable, ...]
    barred: frozenset[Hashable]
    apart: Bool[np.ndarray, "c c"]
    classes: Names
    target: float
    max_features: float
    max_merged: int
    least_gain: float

    def run(self, tableau: Tableau, size: float) -> tuple[Tableau, Steps]:
        """Apply the forced moves, then the best, until v is below `target` or stops decreasing."""
        steps, forced = [], list(self.forced)
        while forced or tableau.residual_variance >= self.target:
            move = forced.pop(0) if forced else self._find_best_move(tableau)
            if move is None:
                break
            previous = tableau
            tableau, kind, subject = self._apply_move(tableau, move)
            v = tableau.residual_variance
            steps.append(Step(kind, subject, size * (previous.residual_variance - v), size * v, v))
        return tableau, Steps(steps)

    def _apply_move(self, tableau: Tableau, move: Hashable) -> tuple[Tableau, str, Any]:
        if not isinstance(move, frozenset):
            return tableau.add(self.blocks[move]), "add", move
        group_indices = [index for index, group in enumerate(tableau.groups) if move & set(group)]
        codes = sorted(move.union(*(tableau.groups[index] for index in group_indices)))
        labels = tuple(self.classes[code] for code in codes)
        if len(group_indices) == len(tableau.groups):
            raise ValueError(f"force merges all the classes, {labels}; leave at least two groups.")
        if self.apart[np.ix_(codes, codes)].any():
            raise ValueError(f"force merges the classes {labels}, but forbid excludes that merge.")
        return (tableau.merge(group_indices) if group_indices else tableau), "merge", labels

    def _find_best_move(self, tableau: Tableau) -> Hashable | None:
        best, required_gain = None, self.least_gain
        for gain, move in (*self._list_additions(tableau), *self._list_merges(tableau)):
            if gain > required_gain:
                best, required_gain = move, gain * (1 + _TIE_TOLERANCE)
        return best

    def _list_additions(self, tableau: Tableau) -> Iterator[tuple[float, Hashable]]:
        gains, chosen = tableau.compute_column_gains().tolist(), set(tableau.features)
        remaining_count = self.max_features - sum(
            self.block_sizes[name] for name, columns in self.blocks.items() if columns[0] in chosen
        )
        for name, columns in self.blocks.items():
            if (
                name in self.barred
                or self.block_sizes[name] > remaining_count
                or columns[0] in chosen
            ):
                continue
            if len(columns) == 1:
                yield gains[columns[0]], name
            else:
                yield tableau.residual_variance - tableau.add(columns).residual_variance, name

    def _list_merges(self, tableau: Tableau) -> Iterator[tuple[float, Hashable]]:
        # Merging all the groups would give v = 0 and a trivial rule.
        for size in range(2, min(self.max_merged, len(tableau.groups) - 1) + 1):
            candidates, gains = tableau.compute_merge_gains(size, self.apart)
            best = np.argmax(gains >= gains.max() * (1 - _TIE_TOLERANCE))
            yield gains[best], frozenset(tableau.groups[index][0] for index in candidates[best])
