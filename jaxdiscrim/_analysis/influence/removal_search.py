"""A beam search for few rows whose removal moves a statistic past a target."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._analysis.influence.row_removal import Refit, RemovalProblem
from jaxdiscrim._fitting.kernel import estimate_fit_seconds

# The number of refits a round follows from the estimated cost, so it is the same on any machine.
_SECONDS_PER_ROUND = 0.05
_OVERHEAD_SECONDS = 6e-4
_MAX_BRANCH_COUNT = 20
_MAX_FAILED_REFITS = 20
_MAX_LOOKAHEAD_ROWS = 64
_MAX_BLOCK_SHARE = 0.005
_MIN_BLOCK_SIZE = 8


@dataclasses.dataclass(frozen=True)
class RemovalSearch:
    """The search for one target.

    Attributes:
        sign: 1 if the statistic must fall, and -1 if it must rise.
        max_count: The maximum number of rows to remove.
    """

    problem: RemovalProblem
    target: float
    sign: float
    max_count: int

    def compute_gap(self, refit: Refit) -> float:
        """The remaining distance to the target; zero or negative once it is reached."""
        return self.sign * (refit.value - self.target)

    def rank_rows(self, refit: Refit) -> tuple[Int[np.ndarray, " m"], Float[np.ndarray, " m"]]:
        """The rows that may still be removed, best first, and their predicted gains."""
        gains = -self.sign * self.problem.predict_changes(refit)
        rows = np.flatnonzero(~np.isnan(gains))
        rows = rows[np.argsort(-gains[rows], kind="stable")]
        return rows, gains[rows]

    def run(self, original: Refit) -> Refit:
        """The first refit that reaches the target, or else the one that comes closest."""
        fit_seconds = estimate_fit_seconds(self.problem.procedure, self.problem.sample)
        refit_count = max(int(_SECONDS_PER_ROUND / (fit_seconds + _OVERHEAD_SECONDS)), 1)
        beam_width = -(-refit_count // _MAX_BRANCH_COUNT)
        beam, closest = [original], original
        while beam and self.compute_gap(closest) > 0 and len(beam[0].rows) < self.max_count:
            block_size = self._choose_block_size(beam[0], is_greedy=refit_count == 1)
            if block_size > 1 and (refit := self._remove_block(beam[0], block_size)):
                beam = [refit]
            else:
                children = self._remove_single_rows(beam, min(refit_count, _MAX_BRANCH_COUNT))
                beam = self._select_beam(sorted(children, key=self.compute_gap), beam_width)
            closest = min([closest, *beam], key=self.compute_gap)
        return closest

    def _select_beam(self, refits: list[Refit], width: int) -> list[Refit]:
        """Choose among refits that are sorted by their gap.

        In a small table a few rows can shrink the statistic and the influence of the others alike,
        which is no progress. Half of the beam therefore goes by the predicted rows to the target.
        """
        if self.problem.sample.n_rows > _MAX_LOOKAHEAD_ROWS:
            return refits[:width]
        kept_count = -(-width // 2)
        others = sorted(refits[kept_count:], key=self._predict_row_count)
        return refits[:kept_count] + others[: width - kept_count]

    def _predict_row_count(self, refit: Refit) -> float:
        """The fractional number of further rows that the linear prediction needs."""
        gains, gap = self.rank_rows(refit)[1], self.compute_gap(refit)
        sums = np.cumsum(np.r_[0, gains[gains > 0]])
        if gap > sums[-1]:
            return len(gains) + 1 - sums[-1] / gap
        return float(np.interp(gap, sums, np.arange(len(sums))))

    def _choose_block_size(self, refit: Refit, is_greedy: bool) -> int:
        """Most of the rows that the linear prediction asks for, up to a small share of all."""
        row_count = self.problem.sample.n_rows
        max_size = min(int(_MAX_BLOCK_SHARE * row_count), self.max_count - len(refit.rows))
        if max_size <= 1:
            return 1
        size = _count_rows_to_gain(self.rank_rows(refit)[1], self.compute_gap(refit))
        if size > _MIN_BLOCK_SIZE:
            return min(size - -(-size // 16), max_size)
        return min(size, max_size) if is_greedy else 1

    def _remove_block(self, parent: Refit, size: int) -> Refit | None:
        """Remove the best rows at once. If that passes the target, try fewer."""
        rows, gains = self.rank_rows(parent)
        gap, successful = self.compute_gap(parent), None
        while size > 0:
            refit = self.problem.refit_without(parent, tuple(rows[:size].tolist()))
            if refit is None:
                size //= 2
            elif self.compute_gap(refit) > 0:
                return refit if successful is None else self._finish_block(refit, successful)
            else:
                successful, needed_share = refit, gap / (gap - self.compute_gap(refit))
                smaller_size = _count_rows_to_gain(gains, needed_share * gains[:size].sum())
                size = smaller_size if smaller_size < size else 0
        return successful

    def _finish_block(self, failing: Refit, successful: Refit) -> Refit:
        """Bisect between two nested sets, of which only the larger reaches the target."""
        while (difference := len(successful.rows) - len(failing.rows)) > 1:
            rows = successful.rows[len(failing.rows) :][: difference // 2]
            if (refit := self.problem.refit_without(failing, rows)) is None:
                break
            failing, successful = (
                (refit, successful) if self.compute_gap(refit) > 0 else (failing, refit)
            )
        return successful

    def _remove_single_rows(self, beam: list[Refit], branch_count: int) -> Iterator[Refit]:
        """Refit without each of the best rows of each set. Equal sets are fitted once."""
        visited: set[frozenset[int]] = set()

        def generate_children(parent: Refit) -> Iterator[Refit]:
            for row in self.rank_rows(parent)[0][: branch_count + _MAX_FAILED_REFITS].tolist():
                if (row_set := frozenset((*parent.rows, row))) not in visited:
                    visited.add(row_set)
                    if refit := self.problem.refit_without(parent, (row,)):
                        yield refit

        for parent in beam:
            yield from itertools.islice(generate_children(parent), branch_count)


def _count_rows_to_gain(gains: Float[np.ndarray, " m"], total: float) -> int:
    """The length of the first prefix whose gains sum to `total`, or else that with the largest."""
    sums = np.cumsum(gains)
    return int(np.argmax(sums >= min(total, sums.max()))) + 1
