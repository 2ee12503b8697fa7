"""The expected error to first order in 1/n, and the quantities of Barra's formula (5)."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.formatting import find_first_index
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import mask_failed_result, warn_user
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.typing import NumbersLike
from jaxdiscrim._data.validation import read_floats, require_valid
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary
from jaxdiscrim._planning.study.study import Study, map_study
from jaxdiscrim._planning.study.validation import read_positive


class ExpansionTerms(Pytree):
    """The parts of P0 + (1/n0 + 1/n1) (K/4) (2R/D + K'S), which is Barra's (5).

    With two designs, R and S are the averages over the classes that keep this formula true.

    Attributes:
        error: The expansion, unclipped. With an estimated covariance it has one more term.
        valid: Whether it can be read as a probability: the noise in the estimated difference is
            at most D^2, and `error` is at most 1/2 and at most twice the Bayes error.
        bayes_error: P0.
        distance: D, the Mahalanobis distance between the classes.
        across: R, the variance of an estimated mean across `mu`, relative to `sigma`.
        along: S, its variance along `mu`.
        density: K, the density of either class on the Bayes boundary, times its prior.
        along_weight: K'.
    """

    error: Float[Array, "*grid"]
    valid: Bool[Array, "*grid"]
    bayes_error: Float[Array, "*grid"]
    distance: Float[Array, "*grid"]
    across: Float[Array, "*grid"]
    along: Float[Array, "*grid"]
    density: Float[Array, "*grid"]
    along_weight: Float[Array, "*grid"]


def expansion_error(study: Study) -> Float[Array, "*grid"]:
    """The expected error to first order in the inverse sizes: Barra's (5).

        P0 + (1/n0 + 1/n1) (K/4) (2R/D + K'S)

    An estimated covariance adds K D (k - 1 + 2c^2) / (2 (n0 + n1 - 2)). For small sizes or close
    classes the series does not approximate the error. The result is then NaN, and an eager call
    warns; `expansion_terms` has the value of the formula regardless.

    Args:
        study: The setting, or grid of settings, to evaluate.

    Returns:
        The first-order error, of shape `study.shape`, with NaN outside the range of validity.

    Raises:
        ValueError: If the classes coincide, where there is no expansion. Traced, that gives NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> study = jd.Study([2.0, 0.0], [[1, 0], [0, 1]], n0=[10, 100], n1=[10, 100])
        >>> jd.expansion_error(study).round(4).tolist()
        [0.1708, 0.1599]
    """
    return _validate_error_range(*map_study(_compute_masked_error, study))


def expansion_terms(study: Study) -> ExpansionTerms:
    """The expansion with its validity, and the paper's D, R, S, K and K'.

    It never warns, and what is undefined where the classes coincide is NaN.

    Args:
        study: The setting, or grid of settings, to evaluate.

    Returns:
        An `ExpansionTerms` whose fields have shape `study.shape`.
    """
    return map_study(_compute_terms, study)


def okamoto_error(
    distance: NumbersLike, n_features: NumbersLike, n: NumbersLike
) -> Float[Array, "*grid"]:
    """Okamoto's case of the expansion, Barra's (3): equal priors, `n` complete rows a class.

        Phi(-D/2) + exp(-D^2/8) (D/2 + 2 (k - 1)/D) / (4 n sqrt(2 pi))

    The arguments broadcast, so unlike a `Study` it can vary the number of features too. It
    warns as `expansion_error` does.

    Args:
        distance: The Mahalanobis distance D between the classes.
        n_features: The number of features k.
        n: The number of complete rows in each class.

    Returns:
        The first-order error in the broadcast shape, with NaN outside the range of validity.
    """
    k = read_floats(n_features, "n_features")
    require_valid((k >= 1) & (k % 1 == 0), k, "n_features", "a whole number of at least 1")
    return _validate_error_range(
        *_compute_okamoto_error(read_positive(distance, "distance"), k, read_positive(n, "n"))
    )


def _compute_terms(study: Study) -> ExpansionTerms:
    setting = study.whiten()
    boundary, (n0, n1) = setting.boundary, setting.sizes
    excess = jnp.where(boundary.is_apart, boundary.curvature * setting.mean_squared_misalignment, 0)
    is_exact = setting.is_noiseless | ~setting.has_two_classes
    error = mask_failed_result(
        setting.report(boundary.bayes_error + excess), boundary.is_apart | is_exact
    )
    across, along = setting.variances()
    gaps = boundary.squared_gaps[0] / n0 + boundary.squared_gaps[1] / n1
    scale = 1 / n0 + 1 / n1
    symbols = across / scale, along / gaps, boundary.density, 2 * gaps / scale / boundary.distance
    return ExpansionTerms(
        error,
        setting.is_valid & (is_exact | _is_in_range(boundary, setting.noise, error)),
        setting.report(boundary.bayes_error),
        mask_failed_result(boundary.distance * boundary.is_apart, setting.is_valid),
        *mask_failed_result(
            symbols, setting.is_valid & boundary.is_apart & setting.has_two_classes
        ),
    )


def _compute_masked_error(study: Study) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    terms = _compute_terms(study)
    return mask_failed_result(terms.error, terms.valid), jnp.isnan(terms.error)


@with_working_dtype
@jit
def _compute_okamoto_error(distance: Array, n_features: Array, n: Array) -> tuple[Array, Array]:
    boundary = BayesBoundary.from_distance(distance**2, jnp.full_like(distance, 0.5))
    slope = 2 * boundary.curvature * (n_features - 1 + distance**2 / 4)
    slope = mask_failed_result(slope, (distance > 0) & (n_features >= 1))
    inverse_size = mask_failed_result(1 / n, n > 0)
    error = boundary.bayes_error + slope * inverse_size
    is_valid = _is_in_range(boundary, 2 * n_features / n, error)
    return mask_failed_result(error, is_valid), jnp.isnan(slope)


def _is_in_range(boundary: BayesBoundary, noise: Array, error: Array) -> Bool[Array, ""]:
    is_correction = error <= jnp.minimum(2 * boundary.bayes_error, 0.5)
    return is_correction & (noise <= boundary.squared_distance)


def _validate_error_range(errors: Array, is_undefined: Array) -> Array:
    """The errors, after an eager call has raised or warned for those that are NaN."""
    if not is_concrete(errors, is_undefined) or not np.isnan(np.asarray(errors).max(initial=0)):
        return errors
    if np.any(is_undefined):
        _, location = find_first_index(np.broadcast_to(is_undefined, errors.shape))
        raise ValueError(
            f"The expansion is undefined{location}: it needs classes that differ (mu other than "
            "zero). Use `exact_error`."
        )
    warn_user(
        "The expansion is outside its range of validity in "
        f"{np.isnan(np.asarray(errors)).sum()} of {errors.size} settings, which are NaN. "
        "Use `exact_error` or `monte_carlo_error`; "
        "`expansion_terms(study).error` has the value of the formula."
    )
    return errors
