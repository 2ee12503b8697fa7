"""Which of two sampling designs has the smaller error, to first order: Barra's criterion (6)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._core.formatting import find_first_index
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.typing import NumbersLike
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._numerics.linalg.covariances import keep_diagonal
from jaxdiscrim._numerics.linalg.factorizations import compute_eigenvalue_range
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary
from jaxdiscrim._planning.study.grid import map_grid
from jaxdiscrim._planning.study.setting import Matrices, Setting
from jaxdiscrim._planning.study.study import Study, map_study, require_study
from jaxdiscrim._planning.study.validation import read_design

_VERDICTS = np.array(["the same", "always better", "always worse", "depends on mu", "undefined"])


class DesignComparison(Pytree):
    """The result of `compare_designs`. A negative number favours the study's own design.

    Attributes:
        criterion: Barra's (6), at the study's `mu`.
        error_change: The first-order change of the error: the criterion times
            (1/n0 + 1/n1) K / (2 D).
        lowest: The minimum criterion over all directions of `mu`, at the same distance D.
        highest: The maximum over those directions.
        eigenvalue_range: The extreme eigenvalues of lam minus the reference, relative to `sigma`.
    """

    criterion: Float[Array, "*grid"]
    error_change: Float[Array, "*grid"]
    lowest: Float[Array, "*grid"]
    highest: Float[Array, "*grid"]
    eigenvalue_range: Float[Array, "*grid 2"]

    @property
    def verdict(self) -> Any:
        """Over all directions at this distance: "always better", "always worse", "the same" or
        "depends on mu". "Always" allows ties."""
        return _choose_verdict(self.lowest, self.highest)

    @property
    def verdict_at_any_distance(self) -> Any:
        """The verdict that holds at every distance, prior and size."""
        return _choose_verdict(self.eigenvalue_range[..., 0], self.eigenvalue_range[..., 1])

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.criterion):
            return super().__repr__()
        return (
            f"Criterion {self.criterion:.4g}, so the error changes by {self.error_change:.3g}\n"
            f"Over all directions, {self.lowest:.4g} to {self.highest:.4g}: {self.verdict}\n"
            f"Over all distances too: {self.verdict_at_any_distance}"
        )


def compare_designs(study: Study, reference: NumbersLike | None = None) -> DesignComparison:
    """Compare the study's design with another, to first order, for its `mu` and for any.

    Against complete rows the criterion is Barra's (6), with its printed sign corrected:

        T - k + (D^2/4 + beta (n0 - n1)/(n0 + n1) + beta^2/D^2 - 1) (S - 1)

    Args:
        study: The settings, with the design to evaluate as `lam`.
        reference: The `lam` to compare with. By default `sigma`, which is complete rows.

    Returns:
        A `DesignComparison`. Negative values favour the study's design.

    Raises:
        ValueError: If the classes coincide, or a prior is 0. Traced, that gives NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> sigma = [[1, 0.8], [0.8, 1]]
        >>> jd.compare_designs(jd.Study([1.8, 0], sigma, jd.supplement_design(sigma, 0.5))).verdict
        'always better'
    """
    _require_known_covariance(study)
    reference_lam = read_design(reference, "reference", study.n_features, study.columns)
    comparison = _map_comparison(study, reference_lam)
    _require_defined(comparison.criterion)
    return comparison


def paradox_threshold(study: Study) -> Float[Array, "*grid"]:
    """The gamma below which pooling extra rows is worse than dropping them, to first order.

    This is Brailovsky's paradox, for `supplement_design` with `estimator="mean"`. Zero means that
    extra rows always help. With two features, correlation rho, `mu` along an axis and equal priors,
    the threshold is 2 D^2 rho^2 / ((D^2 + 4) (1 - rho^2)) - 1. The study's `lam` is ignored.

    Args:
        study: The setting, or grid of settings, to evaluate.

    Returns:
        The threshold for gamma, of shape `study.shape`.

    Example:
        >>> import jaxdiscrim as jd
        >>> print(f"{13 * jd.paradox_threshold(jd.Study([1.8, 0], [[1, 0.8], [0.8, 1]])):.6f}")
        19.000000
    """
    _require_known_covariance(study)
    thresholds = map_study(_compute_paradox_threshold, study)
    _require_defined(thresholds)
    return thresholds


def compute_misalignment_matrix(
    boundary: BayesBoundary, covariances: Matrices
) -> Float[Array, "k k"]:
    """The matrix M for which the mean squared misalignment is u'Mu, if classes differ along u."""
    (first, second), (gap0, gap1) = covariances, boundary.squared_gaps
    identity = jnp.eye(len(first), dtype=first.dtype)
    return (first + second).trace() * identity + (gap0 - 1) * first + (gap1 - 1) * second


@with_working_dtype
def _map_comparison(study: Study, reference: Array | None) -> DesignComparison:
    ranks = study.ranks + (() if reference is None else (2,))
    return map_grid(
        _compare_setting, (study, reference), ranks, choose_block_size(4 * study.n_features**2)
    )


def _compare_setting(settings: tuple[Study, Array | None]) -> DesignComparison:
    study, reference = settings
    setting, reference_setting = study.whiten(), _replace_design(study, reference)
    (n0, n1), boundary, u = setting.sizes, setting.boundary, setting.direction
    design_differences = [design - reference_setting.designs[0] for design in setting.designs]

    def compute_criterion_matrix(first: Array, second: Array) -> Array:
        return compute_misalignment_matrix(
            boundary, (first * n1 / (n0 + n1), second * n0 / (n0 + n1))
        )

    matrix = compute_criterion_matrix(*design_differences)
    criterion, spectrum = u @ matrix @ u, compute_eigenvalue_range(design_differences[0])
    if setting.shares_design:  # The matrix then has the design difference's eigenvectors.
        criteria = compute_criterion_matrix(*[jnp.diag(spectrum)] * 2).diagonal()
        criteria += design_differences[0].trace() - spectrum.sum()
    else:
        criteria = compute_eigenvalue_range(matrix)
        spectrum = jnp.append(spectrum, compute_eigenvalue_range(design_differences[1]))
    comparison = DesignComparison(
        criterion,
        (1 / n0 + 1 / n1) * boundary.curvature * criterion,
        criteria.min(),
        criteria.max(),
        jnp.stack([spectrum.min(), spectrum.max()]),
    )
    return mask_failed_result(comparison, _is_defined(setting) & reference_setting.is_valid)


def _compute_paradox_threshold(study: Study) -> Float[Array, ""]:
    """The excess is linear in lam, so pooling scales it by (1 + gamma ratio) / (1 + gamma)^2."""
    complete = _replace_design(study, None)
    separate = _replace_design(study, keep_diagonal(study.sigma))
    ratio = separate.mean_squared_misalignment / complete.mean_squared_misalignment
    return mask_failed_result(jnp.maximum(ratio - 2, 0), _is_defined(complete))


def _replace_design(study: Study, lam: Array | None) -> Setting:
    return Study.assemble(**{**vars(study), "given_lam": lam, "given_lam1": None}).whiten()


def _is_defined(setting: Setting) -> Array:
    return setting.is_valid & setting.boundary.is_apart & setting.has_two_classes


def _require_known_covariance(study: Study) -> None:
    require_study(study)
    if not study.known_covariance:
        raise ValueError(
            "Comparing designs requires a study with known_covariance=True, got False."
        )


def _require_defined(values: Array) -> None:
    if is_concrete(values) and (is_nan := np.isnan(np.asarray(values))).any():
        _, location = find_first_index(is_nan)
        raise ValueError(
            f"The first-order comparison is undefined{location}: it needs mu other than zero, and "
            "prior1 strictly between 0 and 1. Compare by `exact_error`."
        )


def _choose_verdict(lowest: Array, highest: Array) -> Any:
    low, high = np.asarray(lowest), np.asarray(highest)
    tolerance = np.finfo(low.dtype).eps ** 0.6 * (1 + abs(low) + abs(high))
    verdicts = _VERDICTS[np.where(np.isnan(low), -1, (low < -tolerance) + 2 * (high > tolerance))]
    return verdicts if low.ndim else str(verdicts)
