"""Boundary terms on a sample: exact counts with derivatives from a kernel estimate.

No row crosses a boundary under an infinitesimal shift, so autodiff gives a count zero derivative.
The kernel estimates the density on the boundary, which is the derivative in the population.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxdiscrim._distributions.base import CellMoments, Integrand
from jaxdiscrim._distributions.cells import (
    CellIntegrals,
    Cells,
    assign_points,
    subtract_centers,
    sum_points,
)
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._numerics.linalg.factorizations import invert_matrix
from jaxdiscrim._numerics.probability.normal import compute_normal_tail
from jaxdiscrim._numerics.probability.switches import Switches

_BLOCK_ROWS = 2048
_SHARE_PER_WIDTH = 0.8  # The normal probability within w of the mean, per unit of w.


class SmoothedSample(Sample):
    """A sample whose cells have the derivatives of cells with kernel-smoothed boundaries."""

    @classmethod
    def from_sample(cls, sample: Sample) -> "SmoothedSample":
        return cls.assemble(**vars(sample))

    def average(
        self, total: Callable[[Array, Array, Array], Any], *, row_entries: int | None = None
    ) -> Any:
        """`Sample.average` over disjoint blocks, with a gradient in the weights of linear cost.

        The gradient of each slice that `Sample.average` takes has the length of the whole sample.
        """
        block_count = -(-len(self.x) // choose_block_size(1, _BLOCK_ROWS))
        if block_count == 1:
            return super().average(total)

        def split_rows(rows: Array, mode: str) -> Array:
            widths = [(0, -len(rows) % block_count)] + [(0, 0)] * (rows.ndim - 1)
            return jnp.pad(rows, widths, mode).reshape(block_count, -1, *rows.shape[1:])

        sum_block = jax.jit(jax.checkpoint(total, prevent_cse=False))
        x, codes = split_rows(self.x, "edge"), split_rows(self.codes, "edge")
        weights = split_rows(self.row_weights, "constant")
        sums, _ = lax.scan(
            lambda sums, block: (jax.tree.map(jnp.add, sums, sum_block(*block)), None),
            jax.tree.map(jnp.zeros_like, sum_block.eval_shape(x[0], codes[0], weights[0])),
            (x, codes, weights),
        )
        total_weight = self.size
        return jax.tree.map(lambda value: value / total_weight, self.shards.sum(sums))

    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        integrals = self.integrate_cells(Cells.from_radius(centers, radius))
        return CellMoments(integrals.mass, integrals.first, integrals.cost)

    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        if cells.power and (cells.soft or len(cells.centers) == 1):  # The weight is continuous.
            return super().integrate_cells(cells)
        fixed = lax.stop_gradient(cells)
        # A tolerance of a few ULPs retains the row that determined the threshold.
        tolerance = 16 * jnp.finfo(self.x.dtype).eps * abs(fixed.threshold)
        exact = super().integrate_cells(fixed.copy_with(threshold=fixed.threshold + tolerance))
        sample, integrals = lax.stop_gradient((self, exact))
        inertia = fixed.whiten(fixed.whiten(integrals.second).mT).trace(0, 1, 2)
        first = fixed.whiten(integrals.first[..., None])[..., 0]
        deviation = _compute_within_deviation(CellMoments(integrals.mass, first, inertia))
        bandwidth = choose_relative_bandwidth(sample) * deviation
        return _add_surrogate_gradient(exact, _integrate_smoothed(sample, cells, bandwidth))

    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        exact = super().expect(integrand, along)
        switches = Switches.from_function(integrand, self.x[0], self.codes[0])
        if not switches.is_jump.any():
            return exact
        return _add_surrogate_gradient(exact, _sum_jumps(lax.stop_gradient(self), switches))

    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        scores = self.x @ jnp.asarray(direction)
        return jnp.vectorize(lambda level: self._compute_share_below_zero(scores - level))(
            threshold
        )

    def _compute_share_below_zero(self, margins: Float[Array, " n"]) -> Float[Array, ""]:
        exact_fraction = self.row_weights @ (margins <= 0) / self.size
        sample = lax.stop_gradient(self)
        bandwidth = _choose_margin_bandwidth(sample, lax.stop_gradient(margins))
        smoothed = sample.row_weights @ compute_normal_tail(margins / bandwidth) / sample.size
        return _add_surrogate_gradient(exact_fraction, smoothed)


def _choose_margin_bandwidth(sample: Sample, margins: Float[Array, " n"]) -> Float[Array, ""]:
    """The bandwidth for the density of `margins` at zero."""
    relative_bandwidth = choose_relative_bandwidth(sample)
    projected_sample = Sample.assemble(**{**vars(sample), "x": margins[:, None]})
    deviation = _compute_within_deviation(
        projected_sample.cell_moments(abs(margins).max() * np.array([[-1], [1]]), np.inf)
    )
    # Outliers and further clusters inflate the deviation, but not the smallest distances.
    level = jnp.array([_SHARE_PER_WIDTH * relative_bandwidth])
    (distance_quantile,) = compute_quantiles(abs(margins), sample.row_weights, level)
    bandwidth = relative_bandwidth * deviation
    return jnp.where(distance_quantile > 0, jnp.minimum(distance_quantile, bandwidth), bandwidth)


def _sum_jumps(sample: Sample, switches: Switches) -> Any:
    """A surrogate whose derivative is the size of each jump times the flow of rows across it."""
    rows = sample.x, sample.codes

    def sum_jump(flips: Array) -> Any:
        def compute_level(x: Array, code: Array) -> Array:
            return switches.compute_levels(x, code)[flips.argmax()]

        levels, slopes = jax.vmap(jax.value_and_grad(compute_level))(*rows)
        lengths = lax.stop_gradient(jnp.linalg.norm(slopes * spreads, axis=1))
        is_used = (lengths > 0) & jnp.isfinite(levels)
        margins = jnp.where(is_used, levels, 0) / jnp.where(is_used, lengths, 1)
        fixed_margins, used = lax.stop_gradient(margins), sample.row_weights * is_used
        bandwidth = _choose_margin_bandwidth(sample.copy_with(weights=used), fixed_margins)
        # The share of each row that the kernel puts on the other side of the boundary.
        shares = compute_normal_tail(jnp.where(fixed_margins > 0, margins, -margins) / bandwidth)
        own, other = (
            jax.vmap(switches.evaluate_flipped, (None, 0, 0))(mask, *rows)
            for mask in (jnp.zeros_like(flips), flips)
        )

        def sum_leaf(own: Array, other: Array) -> Array:
            sizes = jnp.nan_to_num(lax.stop_gradient(other * 1.0 - own), posinf=0, neginf=0)
            return jnp.tensordot(jnp.where(is_used, used * shares, 0), sizes, 1) / sample.size

        return jax.tree.map(sum_leaf, own, other)

    spreads = sample.row_weights @ abs(sample.x - sample.center()) / sample.size
    sums = lax.map(sum_jump, np.eye(len(switches.is_jump), dtype=bool)[switches.is_jump])
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), sums)


def _integrate_smoothed(sample: Sample, cells: Cells, bandwidth: Array) -> CellIntegrals:
    """Each boundary's level is divided by its gradient's norm, in the units of the cell."""
    k, fixed = len(cells.centers), lax.stop_gradient(cells)
    others = (np.arange(k)[:, None] + np.arange(1, k)) % k
    is_trimmed = jnp.isfinite(cells.threshold)
    threshold = jnp.where(is_trimmed, cells.threshold, 0)
    if fixed.factors is not None:
        inverses = jax.vmap(invert_matrix)(fixed.factors)[0]

    def compute_share(levels: Array, slopes: Array) -> Array:
        """The smoothed indicator of levels <= 0. `slopes` has the shape (k, ..., p, n)."""
        if fixed.factors is not None:
            slopes = jnp.einsum("kab,k...an->k...bn", inverses, slopes)
        return compute_normal_tail(levels / (bandwidth * _compute_safe_sqrt((slopes**2).sum(-2))))

    def sum_integrals(x: Array, _: Array, weights: Array) -> CellIntegrals:
        offsets = subtract_centers(x, cells.centers)
        costs, slopes = cells.compute_costs(offsets), 2 * fixed.whiten(lax.stop_gradient(offsets))
        slopes = slopes if fixed.factors is None else fixed.factors.mT @ slopes
        if cells.soft:
            memberships, costs = assign_points(cells, costs)
            slopes = (lax.stop_gradient(memberships)[:, None] * slopes).sum(0) + 0 * slopes
        else:
            gaps = costs[:, None] - costs[others], slopes[:, None] - slopes[others]
            memberships = compute_share(*gaps).prod(axis=1)
        if cells.power:
            memberships *= jnp.maximum(threshold - costs, 0) ** cells.power
        else:
            # The root of a cost is linear in the distance, which lowers the kernel's bias.
            depths = _compute_safe_sqrt(costs - floors), _compute_safe_sqrt(threshold - floors)
            levels = (depths[0] - depths[1]) * 2 * lax.stop_gradient(depths[0])
            memberships *= jnp.where(is_trimmed, compute_share(levels, slopes), 1)
        return sum_points(offsets, memberships * weights, costs)

    floors = jnp.zeros((k, 1), threshold.dtype) if fixed.offsets is None else fixed.offsets[:, None]
    floors = floors.min() - 2 * np.log(k) if cells.soft else floors
    return sample.average(sum_integrals)


def choose_relative_bandwidth(sample: Sample) -> Float[Array, ""]:
    """The bandwidth, in standard deviations."""
    return 0.5 * sample.size**-0.2


def _compute_within_deviation(cells: CellMoments) -> Float[Array, ""]:
    """The standard deviation of one feature about the mean of its cell."""
    mean_offset_inertia = (cells.first**2).sum(axis=1) / jnp.where(cells.mass > 0, cells.mass, 1)
    return _compute_safe_sqrt(
        (cells.inertia - mean_offset_inertia).sum() / (cells.mass.sum() * cells.first.shape[1])
    )


def compute_quantiles(
    values: Float[Array, " n"], weights: Float[Array, " n"], levels: Array
) -> Array:
    order = jnp.argsort(values)
    cumulative_weights = jnp.cumsum(weights[order])
    return values[
        order[(cumulative_weights < levels[:, None] * cumulative_weights[-1]).sum(axis=1)]
    ]


def _compute_safe_sqrt(squares: Array) -> Array:
    """A positive square root, with a finite derivative at zero."""
    return jnp.sqrt(jnp.where(squares > 0, squares, jnp.finfo(squares.dtype).tiny ** 0.5))


def _add_surrogate_gradient[T](exact: T, smoothed: T) -> T:
    """Return the values of `exact`, with the sum of the derivatives of both arguments."""
    return jax.tree.map(
        lambda value, surrogate: value + (surrogate - lax.stop_gradient(surrogate)), exact, smoothed
    )
