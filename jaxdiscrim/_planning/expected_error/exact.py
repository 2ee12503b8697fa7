"""The expected error with no expansion.

A new row of one class is misclassified when a quadratic function of itself and of the two estimated
means is positive. Values come from that function's eigenvalues. Derivatives come from the same
integral written with matrices, since eigenvectors have none where eigenvalues coincide.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Complex, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._execution.precision import with_dtype_and_cost
from jaxdiscrim._numerics.linalg.factorizations import cholesky, eigh, invert_lower, invert_matrix
from jaxdiscrim._numerics.probability.quadratic_form import Contour, QuadraticForm
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary
from jaxdiscrim._planning.study.grid import map_grid
from jaxdiscrim._planning.study.setting import Setting
from jaxdiscrim._planning.study.study import Study, require_study

_SECONDS_PER_SETTING = 4e-5
_SETTINGS_PER_TILE = 256


def exact_error(study: Study) -> Float[Array, "*grid"]:
    """The expected error of the linear discriminant with estimated means, exactly.

    It is the mean of Barra's (4) over the estimates, found by inverting a moment function along a
    contour. It holds at any sizes and for any `lam`, and can be differentiated repeatedly.

    Args:
        study: The setting, or grid of settings, with `known_covariance=True`.

    Returns:
        The expected error, of shape `study.shape`.

    Raises:
        ValueError: If the study estimates its covariance; use `monte_carlo_error` for that.

    Example:
        >>> import jaxdiscrim as jd
        >>> study = jd.Study([1.8, 0.0], [[1, 0.8], [0.8, 1]], n0=20, n1=20)
        >>> print(f"{jd.exact_error(study):.6f}")
        0.070350
    """
    require_study(study)
    if not study.known_covariance:
        raise ValueError(
            "exact_error needs known_covariance=True; use `monte_carlo_error` for ordinary LDA."
        )
    return _map_exact_error(study)


@with_dtype_and_cost(lambda study: math.prod(study.shape) * _SECONDS_PER_SETTING)
def _map_exact_error(study: Study) -> Float[Array, "*grid"]:
    tile_size = min(
        choose_block_size(1, _SETTINGS_PER_TILE), choose_block_size(64 * study.n_features**2)
    )
    return map_grid(_compute_exact_error, study, study.ranks, tile_size)


def compute_complete_rows_error(
    boundary: BayesBoundary, n_features: int, n0: Array, n1: Array
) -> Array:
    """The value of `exact_error` for lam = sigma, which takes no matrices."""

    def compute_class_error(own: Array, other: Array, log_odds: Array) -> Array:
        ones = jnp.ones(n_features, own.dtype)
        squares = jnp.zeros_like(ones).at[0].set(boundary.squared_distance)
        form = _make_diagonal_form(squares, ones / own, ones / other, log_odds)
        return Contour.from_saddle(form, log_odds).integrate()[0]

    sizes = jnp.stack([n0, n1])
    return boundary.priors @ jax.vmap(compute_class_error)(
        sizes, sizes[::-1], boundary.odds_against
    )


class _ClassView(Pytree):
    """A setting centred on one class: its mean is 0, and the other mean is `difference`.

    Attributes:
        own: The covariance of its estimated mean.
        other: That of the other class.
        log_odds: In favour of the other class.
    """

    difference: Float[Array, " k"]
    own: Float[Array, "k k"]
    other: Float[Array, "k k"]
    log_odds: Float[Array, ""]

    def compute_moment_ratio(self, t: Complex[Array, ""]) -> Complex[Array, ""]:
        """The moment function over its `stop_gradient`. The value is 1 on every complex branch."""
        z, a, b = self.difference, self.own, self.other
        matrix = jnp.eye(len(z), dtype=z.dtype) + t * (b - a) - t**2 * (a + b + a @ b)
        inverse, log_determinant = invert_matrix(matrix)
        psi = self.log_odds * t + (z @ inverse @ (t**2 * (z + a @ z) - t * z) - log_determinant) / 2
        return jnp.exp(psi - lax.stop_gradient(psi))


def _make_diagonal_form(
    squares: Float[Array, " k"], own: Array, other: Array, log_odds: Array
) -> QuadraticForm:
    """The form when both covariances are diagonal, from the difference's squared coordinates."""
    spread = own + other + own * other
    return QuadraticForm(
        log_odds - squares.sum() / 2, own - other, spread, squares * (1 + other), squares * spread
    )


def _compute_exact_error(study: Study) -> Float[Array, ""]:
    setting = study.whiten()
    boundary, (cov0, cov1) = setting.boundary, setting.covariances
    classes = _ClassView(
        jnp.stack([setting.difference, -setting.difference]),
        jnp.stack([cov0, cov1]),
        jnp.stack([cov1, cov0]),
        boundary.odds_against,
    )
    detached_setting, detached_classes = lax.stop_gradient((setting, classes))
    if setting.shares_design:
        forms = _make_shared_design_forms(detached_setting, detached_classes.log_odds)
    else:
        forms = jax.vmap(_make_two_design_form)(detached_classes)
    error = boundary.priors @ jax.vmap(_compute_class_error)(classes, forms)
    is_constant = setting.is_noiseless & ~boundary.is_apart
    return setting.report(jnp.where(is_constant, boundary.guessing_error, error))


def _compute_class_error(view: _ClassView, form: QuadraticForm) -> Float[Array, ""]:
    contour = Contour.from_saddle(form, view.log_odds)
    error, n_blocks = contour.integrate()
    return attach_surrogate_derivatives(
        _compute_class_error_by_matrices, error, view, contour, n_blocks
    )


def _compute_class_error_by_matrices(view: _ClassView, contour: Contour, n_blocks: Array) -> Array:
    return lax.stop_gradient(contour).integrate_reweighted(
        jax.vmap(view.compute_moment_ratio), n_blocks
    )


def _make_shared_design_forms(setting: Setting, log_odds: Float[Array, " 2"]) -> QuadraticForm:
    spectrum, axes = eigh(setting.designs[0])
    variances = jnp.maximum(spectrum, 0) / jnp.stack(setting.sizes)[:, None]
    squares = (setting.difference @ axes) ** 2
    return jax.vmap(_make_diagonal_form, (None, 0, 0, 0))(
        squares, variances, variances[::-1], log_odds
    )


def _make_two_design_form(view: _ClassView) -> QuadraticForm:
    """The form is log_odds + d'v: the estimated difference, times the row less the midpoint.

    With x and y standard normal, v = -z/2 + F x and d = z + H x + R y.
    """
    z, total = view.difference, view.own + view.other
    f = cholesky(jnp.eye(len(z), dtype=z.dtype) + total / 4)
    h = (view.own - view.other) @ invert_lower(f).T / 2
    residual_variances, axes = eigh(total - h @ h.T)
    r = axes * jnp.sqrt(jnp.maximum(residual_variances, 0))
    hessian = jnp.block([[f.T @ h + h.T @ f, f.T @ r], [r.T @ f, jnp.zeros_like(r)]])
    eigenvalues, axes = eigh(hessian)
    slopes = jnp.concatenate([z @ f - z @ h / 2, -z @ r / 2]) @ axes
    # Half the eigenvalues have each sign. Pairing them from the outside in keeps zeros together.
    k = len(z)
    low, high = jnp.minimum(eigenvalues[:k], 0), jnp.maximum(eigenvalues[: k - 1 : -1], 0)
    low_squares, high_squares = slopes[:k] ** 2, slopes[: k - 1 : -1] ** 2
    return QuadraticForm(
        drift=view.log_odds - z @ z / 2,
        trace=low + high,
        spread=-low * high,
        variance=low_squares + high_squares,
        skew=low_squares * high + high_squares * low,
    )
