"""A local search for the optimal integer row counts under a budget constraint."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

_MAX_BOX_SIZE = 1500
_MAX_LOCAL_STEP = 8
_COST_TOLERANCE = 1e-12


@dataclasses.dataclass(frozen=True)
class IntegerDesignProblem:
    """Row costs, patterns and a budget. A design is an integer array shaped like `costs`.

    Attributes:
        costs: The cost of one row, by class and kind.
        observed: Which features each kind has.
    """

    costs: np.ndarray
    observed: np.ndarray
    budget: float

    def __post_init__(self) -> None:
        if not self.is_feasible(min_cost_design := self.find_min_cost_design()):
            raise ValueError(
                f"budget={self.budget:g} is too small: observing every feature once in both "
                f"classes costs {self.compute_cost(min_cost_design):g}."
            )

    def compute_cost(self, designs: np.ndarray) -> np.ndarray:
        return (designs * self.costs).sum(axis=(-2, -1))

    def is_feasible(self, designs: np.ndarray) -> np.ndarray:
        """Whether each design is within the budget, and observes every feature in both classes."""
        is_valid = (designs >= 0).all(axis=(-2, -1)) & (designs @ self.observed).all(axis=(-2, -1))
        return is_valid & (self.compute_cost(designs) <= self.budget * (1 + _COST_TOLERANCE))

    def find_min_cost_design(self) -> np.ndarray:
        """The minimum-cost design that observes every feature in both classes."""
        subsets = np.array(list(itertools.product((0, 1), repeat=len(self.observed))))
        covers = subsets[(subsets @ self.observed).all(axis=1)]
        return covers[(covers @ self.costs.T).argmin(axis=0)]

    def search(
        self, compute_errors: Callable[[np.ndarray], np.ndarray], start: np.ndarray
    ) -> np.ndarray:
        """From a design in real numbers, move to the best neighbour until none is better."""
        visited: set[bytes] = set()
        best, min_error = self.find_min_cost_design(), np.inf
        candidates = np.concatenate([best[None], self._list_neighbors(np.floor(start).astype(int))])
        while True:
            unique_designs = {design.tobytes(): design for design in candidates}
            designs = np.array(
                [
                    design
                    for design_key, design in unique_designs.items()
                    if design_key not in visited
                ]
            )
            visited.update(unique_designs)
            errors = compute_errors(designs) if len(designs) else np.array([np.inf])
            if not np.nanmin(errors) < min_error * (1 - _COST_TOLERANCE):
                return best
            best, min_error = designs[np.nanargmin(errors)], np.nanmin(errors)
            candidates = self._list_neighbors(best)

    def _list_neighbors(self, design: np.ndarray) -> np.ndarray:
        """Change some counts, then optionally allocate the remaining budget to one other kind.

        Near the optimum the error is flat, and the best design minimises the unused budget. It may
        be several steps away, so the neighbourhood covers a box and long steps along each axis.
        """
        counts, costs, n = design.ravel(), self.costs.ravel(), design.size
        max_count = int(self.budget / costs.min())
        steps = np.union1d(np.arange(_MAX_LOCAL_STEP), 2 ** np.arange(max_count.bit_length()))
        axis_offsets = np.kron(np.union1d(steps, -steps)[:, None], np.eye(n, dtype=int))
        axis_neighbors = np.maximum(counts + axis_offsets, 0)
        neighbors = [axis_neighbors]
        for slack_index in range(n):
            trials = np.concatenate([axis_neighbors, self._enumerate_box(counts, slack_index)])
            trials[:, slack_index] = 0
            remaining_budget = self.budget * (1 + _COST_TOLERANCE) - trials @ costs
            trials[:, slack_index] = np.floor(remaining_budget / costs[slack_index])
            neighbors.append(trials)
        designs = np.concatenate(neighbors).reshape(-1, *design.shape)
        return designs[self.is_feasible(designs)]

    def _enumerate_box(self, counts: np.ndarray, slack_index: int) -> np.ndarray:
        """The largest cube around `counts` within `_MAX_BOX_SIZE`, excluding `slack_index`."""
        limits = (self.budget * (1 + _COST_TOLERANCE) / self.costs.ravel()).astype(int)
        limits[slack_index] = 0
        centre = np.minimum(counts, limits)
        radii = np.arange(_MAX_BOX_SIZE // 2)[:, None]
        lows = np.maximum(centre - radii, 0)
        sides = np.minimum(centre + radii, limits) - lows + 1
        radius = np.flatnonzero(sides.prod(axis=1, dtype=float) <= _MAX_BOX_SIZE)[-1]
        return lows[radius] + np.indices(sides[radius]).reshape(len(counts), -1).T
