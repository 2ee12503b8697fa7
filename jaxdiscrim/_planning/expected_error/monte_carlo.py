"""The expected error by simulating the estimates and averaging the exact error of each rule."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.tracing import get_array_module, is_concrete, is_eager
from jaxdiscrim._data.validation import KeyLike, read_count, read_key
from jaxdiscrim._execution.batching import count_workers, map_batches
from jaxdiscrim._execution.blocks import choose_block_size, materialize_array
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.precision import with_dtype_and_cost
from jaxdiscrim._numerics.kernels.reductions import sum_together
from jaxdiscrim._numerics.probability.threefry import draw_normals, fold_in
from jaxdiscrim._planning.expected_error.estimated_rules import (
    EstimatedCovariance,
    EstimatedRule,
    SharedDesign,
    TwoDesigns,
)
from jaxdiscrim._planning.study.bayes_boundary import get_square_tolerance
from jaxdiscrim._planning.study.grid import Grid
from jaxdiscrim._planning.study.study import Study, require_study

_MIN_DRAW_COUNT = 6  # Three pairs: one each for the mean, the slope and the standard error.
_MAX_DRAW_COUNT = 2**32
_SETTINGS_PER_TILE = 512  # Enough to amortise the cost of a draw.
_PAIRS_PER_BLOCK = 2**16  # Over all the settings of a tile, so that a block stays in cache.
_GPU_PAIRS_PER_BLOCK = 2**25
_LANE_COUNT = 8  # A block's pairs fill complete vector registers.
_BLOCKS_PER_STEP = 128  # The host handles KeyboardInterrupt between steps.


class Totals(Pytree):
    """Sums over pairs, which add up across steps, devices and pieces.

    The error of a pair is split as `baseline` + y + a multiple of x, the control variate with mean
    zero. The regression of y on x is invariant to the split; a small y avoids cancellation.
    """

    baseline: Float[Array, "*grid"]
    x: Float[Array, "*grid"]
    y: Float[Array, "*grid"]
    xx: Float[Array, "*grid"]
    xy: Float[Array, "*grid"]
    yy: Float[Array, "*grid"]


class MonteCarloError(Pytree):
    """The result of `monte_carlo_error`.

    Attributes:
        mean: The estimate of the expected error.
        standard_error: Its standard error. Settings share draws, so their errors are correlated.
        totals: The sufficient statistics that `combine` sums.
        ranges: The indices of the draws, as (start, stop) pairs.
    """

    mean: Float[Array, "*grid"]
    standard_error: Float[Array, "*grid"]
    totals: Totals
    ranges: tuple[tuple[int, int], ...] = static()

    @property
    def n_draws(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @classmethod
    def combine(cls, pieces: Iterable[Self]) -> Self:
        """The result of one run over the draws of all the pieces, which share a study.

        Args:
            pieces: Results of `monte_carlo_error` for one study, over disjoint ranges of draws.

        Returns:
            The estimate and standard error over all the draws.

        Raises:
            ValueError: If the pieces share draws, or come from different studies.
        """
        pieces = list(pieces)
        ranges = tuple(sorted(span for piece in pieces for span in piece.ranges))
        if not ranges or any(a[1] > b[0] for a, b in itertools.pairwise(ranges)):
            raise ValueError(
                f"The pieces must cover separate draws, got the ranges {list(ranges)}; give each "
                "its own `start`."
            )
        if not all(_is_same_study(pieces[0], piece) for piece in pieces):
            raise ValueError(
                "`pieces` come from different studies: their `totals.baseline` per draw differ."
            )
        totals = jax.tree.map(lambda *terms: sum(terms), *(piece.totals for piece in pieces))
        return cls.from_totals(totals, ranges)

    @classmethod
    def from_totals(cls, totals: Totals, ranges: tuple[tuple[int, int], ...]) -> Self:
        """Regress the error on the control variate, and evaluate the fit where that is zero.

        Args:
            totals: The sums over all antithetic pairs in `ranges`.
            ranges: The indices of the draws, as (start, stop) pairs.

        Returns:
            The regression estimate of the expected error, with its standard error.
        """
        xp = get_array_module(totals)
        n = sum(stop - start for start, stop in ranges) / 2
        mean_x, mean_y = totals.x / n, totals.y / n
        centered_xx = totals.xx - totals.x * mean_x
        centered_xx = xp.where(centered_xx > get_square_tolerance(centered_xx), centered_xx, 1)
        centered_xy = totals.xy - totals.x * mean_y
        slope = centered_xy / centered_xx
        mean = totals.baseline / n + mean_y - slope * mean_x
        residual = xp.maximum(totals.yy - totals.y * mean_y - slope * centered_xy, 0) / (n - 2)
        rounding_error = xp.finfo(mean.dtype).eps * mean
        variance = residual * (1 / n + mean_x**2 / centered_xx) + rounding_error**2
        # The inner `where` keeps the derivative finite where the result is exact.
        return cls(
            mean, xp.sqrt(xp.where(variance == 0, 1, variance)) * (variance != 0), totals, ranges
        )

    def __repr__(self) -> str:
        text = Pytree.__repr__(self.copy_with(totals=None, ranges=None))
        return f"{text[:-1]}, n_draws={self.n_draws})"


class _Job(Pytree):
    """The inputs shared by all steps. Pairs are indexed from 0, and the index sets a pair's key."""

    grid: Grid
    key: PRNGKeyArray
    end: np.uint32
    pairs_per_block: int = static()
    blocks_per_step: int = static()


def monte_carlo_error(
    study: Study,
    n_draws: int = 10_000,
    *,
    key: KeyLike = 0,
    start: int = 0,
    mesh: Mesh | None = None,
) -> MonteCarloError:
    """The expected error by Monte Carlo, with its standard error.

    Each draw is a pair of estimated means, with a pooled covariance if the study estimates it, and
    the error of its rule is exact: Barra's (4). Draws come in antithetic pairs, and the quadratic
    term of (4) is a control variate with a fitted coefficient. For a fixed key the estimate is a
    smooth function of the study, and its derivatives are those of that function.

    Args:
        study: The settings, which all use the same draws.
        n_draws: The number of rules. An antithetic pair counts as two, so an odd number grows by 1.
        key: A JAX key or an integer.
        start: The even index of the first draw. Runs over separate ranges can be joined by
            `MonteCarloError.combine`.
        mesh: Devices to spread the settings over, or the draws if the settings are few. The answer
            is the same on any mesh, up to rounding.

    Returns:
        A `MonteCarloError` whose `mean` and `standard_error` have shape `study.shape`.

    Example:
        >>> import jaxdiscrim as jd
        >>> study = jd.Study([2.0, 0.0], [[1, 0], [0, 1]], n0=[10, 100], n1=[10, 100])
        >>> jd.monte_carlo_error(study).mean.round(3).tolist()
        [0.171, 0.16]
    """
    require_study(study)
    n_draws, start = read_count(n_draws, "n_draws", _MIN_DRAW_COUNT), read_count(start, "start", 0)
    stop = start + n_draws + n_draws % 2
    if start % 2:
        raise ValueError(f"start must be even, since draws come in pairs, got {start}.")
    if stop > _MAX_DRAW_COUNT:
        raise ValueError(f"start + n_draws must be at most the limit of 2**32, got {stop}.")
    totals = _accumulate_totals(study, read_key(key), start // 2, stop // 2, mesh)
    return MonteCarloError.from_totals(totals, ((start, stop),))


def _estimate_seconds(study: Study, _: Any, first: int, end: int, *__: Any) -> float:
    setting_count = math.prod(study.shape)
    return (
        1e-9
        * (end - first)
        * (setting_count * (12 + study.n_features**2 / 10) + 60 * study.n_features)
    )


@with_dtype_and_cost(_estimate_seconds)
def _accumulate_totals(
    study: Study, key: PRNGKeyArray, first: int, end: int, mesh: Mesh | None
) -> Totals:
    """Split the work into steps, each one tile of settings by one range of pairs, and sum them."""
    n_products = study.n_features**2
    grid = Grid.cut(
        study,
        study.ranks,
        min(choose_block_size(n_products), choose_block_size(1, _SETTINGS_PER_TILE)),
    )
    block_pairs = _GPU_PAIRS_PER_BLOCK if is_gpu() else _PAIRS_PER_BLOCK
    pairs_per_block = max(block_pairs // max(grid.tile_size, n_products // 8, 16), 1)
    n_blocks = math.ceil((end - first) / pairs_per_block)
    n_steps = math.ceil(count_workers(mesh) / grid.n_tiles)
    if is_eager():
        n_steps = max(n_steps, math.ceil(n_blocks / _BLOCKS_PER_STEP))
    blocks_per_step = math.ceil(n_blocks / n_steps)
    pairs_per_block = _LANE_COUNT * math.ceil(
        (end - first) / (n_steps * blocks_per_step * _LANE_COUNT)
    )

    job = _Job(grid, key, np.uint32(end), pairs_per_block, blocks_per_step)
    starts = first + pairs_per_block * blocks_per_step * np.arange(n_steps, dtype=np.uint32)
    steps = np.arange(grid.n_tiles, dtype=np.int32).repeat(n_steps), np.tile(starts, grid.n_tiles)
    totals = map_batches(
        _run_step, job, steps, batch_size=1, mesh=mesh, unit="step", n_summed=n_steps
    )
    return grid.join(totals)


class _Regression(Pytree):
    """One setting, ready to turn draws into `Totals`."""

    rule: EstimatedRule
    mean_miss: Float[Array, ""]
    excess: Float[Array, ""]  # An estimate of the expected excess error, and so of the slope.
    baseline: Float[Array, ""]
    scale: Float[Array, ""]  # `Setting.report` of 1: 0 for one class, NaN if invalid.

    @classmethod
    def from_setting(cls, study: Study) -> Self:
        setting = study.whiten()
        boundary, mean_misalignment = setting.boundary, setting.mean_squared_misalignment
        damping = boundary.squared_distance / (boundary.distance**2 + setting.noise)
        excess = lax.stop_gradient(boundary.curvature * mean_misalignment * damping)
        return cls(
            _choose_rule_type(study).from_setting(setting),
            mean_misalignment,
            excess,
            boundary.bayes_error + excess,
            setting.report(jnp.ones_like(excess)),
        )

    def totals(self, draws: Any, is_counted: Float[Array, " pairs"]) -> Totals:
        excess, misalignment = self.rule.evaluate(draws)
        inverse_mean = 1 / jnp.where(
            self.mean_miss > get_square_tolerance(misalignment), self.mean_miss, 1
        )
        x = (misalignment - self.mean_miss) * inverse_mean * is_counted
        y = (excess - self.excess * (1 + x)) * self.scale * is_counted
        baseline = self.baseline * self.scale * is_counted.sum()
        return Totals(baseline, *sum_together((x, y, x * x, x * y, y * y), 0))


def _run_step(job: _Job, steps: tuple[Int[Array, " 1"], UInt32[Array, " 1"]]) -> Totals:
    (tile,), (first,) = steps
    study = job.grid.settings
    rule_type, dtype = _choose_rule_type(study), study.mu.dtype
    n_normals = rule_type.n_normals(study.n_features)
    regressions = job.grid.map_tile(_Regression.from_setting, tile)

    def draw_pair(pair: Array) -> Array:
        return draw_normals(fold_in(job.key, pair), (n_normals,))

    @jax.checkpoint
    def sum_block(regressions: _Regression, block: Array) -> Totals:
        pairs = first + block * job.pairs_per_block + lax.iota(np.uint32, job.pairs_per_block)
        # XLA would otherwise recompute each draw for every product that it enters.
        draws = rule_type.expand(
            materialize_array(jax.vmap(draw_pair, out_axes=1)(pairs).astype(dtype))
        )
        is_counted = (pairs < job.end).astype(dtype)
        return jax.vmap(lambda regression: regression.totals(draws, is_counted))(regressions)

    def accumulate_block(totals: Totals, block: Array) -> tuple[Totals, None]:
        return jax.tree.map(jnp.add, totals, sum_block(regressions, block)), None

    zeros = Totals(*jnp.zeros((6, job.grid.tile_size), dtype))
    totals, _ = lax.scan(accumulate_block, zeros, lax.iota(np.uint32, job.blocks_per_step))
    return jax.tree.map(lambda leaf: leaf[None], totals)


def _choose_rule_type(study: Study) -> type[EstimatedRule]:
    if not study.known_covariance:
        return EstimatedCovariance
    return SharedDesign if study.given_lam1 is None else TwoDesigns


def _is_same_study(first: MonteCarloError, second: MonteCarloError) -> bool:
    """Compare the baselines, which depend on the study and not on the draws."""
    a, b = (piece.totals.baseline / piece.n_draws for piece in (first, second))
    if np.shape(a) != np.shape(b) or not is_concrete(a, b):
        return np.shape(a) == np.shape(b)
    tolerance = max(np.finfo(a.dtype).eps, np.finfo(b.dtype).eps) ** 0.6
    return np.allclose(a, b, rtol=tolerance, atol=0, equal_nan=True)
