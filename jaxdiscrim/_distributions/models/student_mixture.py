"""A mixture of Student t components, integrated as a mixture of normal ones over their scale."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._data.frames import Names, is_frame
from jaxdiscrim._data.typing import NumbersLike, ScalarLike
from jaxdiscrim._data.validation import read_scalar, require_valid
from jaxdiscrim._distributions.base import CellMoments, ClassMoments, Integrand
from jaxdiscrim._distributions.cells import CellIntegrals, Cells
from jaxdiscrim._distributions.models.base import Model, select_by_share
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._rules.base import Rule

_POSITIONS = np.arange(-27, 13)
_MAX_TAIL_SHARE = 1e-4


class ScaleRule(Pytree):
    """Nodes and weights for the factor by which a t variable multiplies a normal covariance."""

    variances: Float[Array, " s"]
    weights: Float[Array, " s"]

    @classmethod
    def from_degrees(cls, degrees: Float[Array, ""]) -> "ScaleRule":
        """The trapezoid rule in the log of the gamma variable, stretched in its long left tail."""
        positions = _POSITIONS.astype(degrees.dtype)
        step, stretch = jax.lax.rsqrt(7.5 + 1.4 * degrees), np.exp(-(positions + 12.5) / 3)
        logs = step * (positions - stretch)
        log_weights = degrees / 2 * (logs - jnp.expm1(logs)) + np.log1p(stretch / 3)
        max_log_variance = np.log(float(jnp.finfo(degrees.dtype).max)) / 5
        return cls(jnp.exp(jnp.minimum(-logs, max_log_variance)), jax.nn.softmax(log_weights))


class StudentMixture(Model):
    """Classes with heavy tails: the distribution sum_j priors_j t(means_j, scales_j).

    A component has the covariance `scales * df / (df - 2)`, and moments only of order below df.
    An analysis that needs a higher one fails.

    Args:
        means: One row per component, as for `GaussianMixture`.
        scales: The scale matrices, shape (p, p) or (c, p, p). A number s, or one per component,
            means s times the identity.
        degrees_of_freedom: The df that all components share, at least 1.
        priors: The probability of each component. Equal by default.
        labels: The class of each component, as for `GaussianMixture`.

    Attributes:
        normal: The limit as the degrees of freedom grow, which holds the other parameters.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.StudentMixture([-1, 1], degrees_of_freedom=3)
        >>> print(f"{jd.error_rate(jd.bayes_rule(model), model):.6f}")
        0.195501
    """

    normal: GaussianMixture
    degrees_of_freedom: Float[Array, ""]

    def __init__(
        self,
        means: NumbersLike,
        scales: NumbersLike = 1.0,
        degrees_of_freedom: ScalarLike = 5,
        priors: NumbersLike | None = None,
        *,
        labels: Sequence[Hashable] | None = None,
    ) -> None:
        degrees = read_scalar(degrees_of_freedom, "degrees_of_freedom")
        is_valid = (degrees >= 1) & (degrees < np.inf)
        require_valid(is_valid, degrees, "degrees_of_freedom", "finite and at least 1")
        normal = GaussianMixture(means, **_name_scales(scales), priors=priors, labels=labels)
        self._store(normal=normal, degrees_of_freedom=degrees)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some constructor arguments replaced.

        Args:
            **changes: New values of constructor arguments, by name.

        Returns:
            The new mixture.
        """
        degrees = changes.pop("degrees_of_freedom", self.degrees_of_freedom)
        scales = _name_scales(changes.pop("scales")) if "scales" in changes else {}
        validated = StudentMixture([0.0], degrees_of_freedom=degrees).degrees_of_freedom
        normal = self.normal.replace(**changes, **scales)
        return self.copy_with(normal=normal, degrees_of_freedom=validated)

    @property
    def means(self) -> Float[Array, "m p"]:
        """The centre of each component."""
        return self.normal.means

    @property
    def scales(self) -> Float[Array, "m p p"]:
        """The scale matrix of each component."""
        return self.normal.covariances

    @property
    def priors(self) -> Float[Array, " m"]:
        """The probability of each component."""
        return self.normal.priors

    def match_mixture(self) -> GaussianMixture:
        return self.normal

    def get_names(self) -> tuple[Names | None, Names | None]:
        return self.normal.get_names()

    def anonymous(self) -> Self:
        return self.copy_with(normal=self.normal.anonymous())

    def align_names(self, columns: Names | None, classes: Names | None, name: str) -> Self:
        return self.copy_with(normal=self.normal.align_names(columns, classes, name))

    def compute_class_shares(self) -> Float[Array, " c"]:
        return self.normal.class_priors

    def select_class(self, code: int) -> Self:
        return self.copy_with(normal=self.normal.select_class(code))

    def status(self) -> Int[Array, ""]:
        is_valid = (self.degrees_of_freedom >= 1) & (self.degrees_of_freedom < np.inf)
        return find_first_failure(self.normal.status(), (is_valid, Status.BAD_MODEL))

    @with_working_dtype
    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        degrees = self.degrees_of_freedom
        inflation = mask_failed_result(
            degrees / jnp.where(degrees > 2, degrees - 2, 1), degrees > 2
        )
        return self._scale_normal(inflation).class_moments(origins)

    @with_working_dtype
    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        return self._average_over_scales(lambda normal: normal.cell_moments(centers, radius))

    @with_working_dtype
    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        return self._average_over_scales(lambda normal: normal.integrate_cells(cells))

    @with_working_dtype
    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        return self._average_over_scales(lambda normal: normal.expect(integrand, along))

    @with_working_dtype
    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        return self._average_over_scales(lambda normal: normal.mass_below(direction, threshold))

    def compute_miss_rates(self, rule: Rule, choices: Int[Array, "c t"]) -> Float[Array, "c t"]:
        return self._average_over_scales(lambda normal: normal.compute_miss_rates(rule, choices))

    def expand_mixture(self) -> GaussianMixture:
        """Return the mixture of normal components that has nearly the same density."""
        rule, normal = ScaleRule.from_degrees(jnp.asarray(self.degrees_of_freedom)), self.normal
        spread = jnp.tensordot(rule.variances, normal.spread, 0)
        return normal.copy_with(
            means=jnp.tile(normal.means, (len(spread), 1)),
            spread=jax.lax.collapse(spread, 0, 2),
            priors=jnp.outer(rule.weights, normal.priors).ravel(),
            labels=normal.labels * len(spread),
        )

    def compute_scale_quantiles(self, levels: Float[Array, " n"]) -> Float[Array, " n"]:
        """Compute the factors that turn normal noise into t noise, on the nodes of the integrals.

        Args:
            levels: Numbers in (0, 1).

        Returns:
            The quantiles of the factor, in decreasing order of `levels`.
        """
        rule = ScaleRule.from_degrees(jnp.asarray(self.degrees_of_freedom))
        return jnp.sqrt(rule.variances[select_by_share(levels, rule.weights)])

    def _draw_labelled_rows(
        self, key: PRNGKeyArray, sizes: tuple[int, ...], is_fixed: bool
    ) -> tuple[Float[Array, "n p"], Int[Array, " n"]]:
        normal_key, scale_key = jax.random.split(key)
        degrees = jnp.asarray(self.degrees_of_freedom, jnp.float32)
        squares = jax.random.chisquare(scale_key, degrees, (sum(sizes), 1), jnp.float32)
        factors = jax.lax.rsqrt(squares / degrees).astype(self.means.dtype)
        return self.normal._draw_labelled_rows(normal_key, sizes, is_fixed, factors)

    def _scale_normal(self, variance: Float[Array, ""]) -> GaussianMixture:
        return self.normal.copy_with(spread=self.normal.spread * variance)

    def _average_over_scales[T](self, integrate: Callable[[GaussianMixture], T]) -> T:
        """The mean of an integral over the scale, and NaN where its tail does not converge."""
        rule = ScaleRule.from_degrees(jnp.asarray(self.degrees_of_freedom))
        values = jax.lax.map(
            lambda variance: integrate(self._scale_normal(variance)), rule.variances
        )

        def average_leaf(leaf: Array) -> Array:
            sizes = jax.lax.stop_gradient(rule.weights * abs(leaf).reshape(len(leaf), -1).sum(1))
            is_convergent = sizes[0] <= _MAX_TAIL_SHARE * sizes.sum()
            return mask_failed_result(jnp.tensordot(rule.weights, leaf, 1), is_convergent)

        return jax.tree.map(average_leaf, values)


def _name_scales(scales: Any) -> dict[str, Any]:
    """`scales` as the matching argument of `GaussianMixture`."""
    is_matrix = is_frame(scales) or np.ndim(scales) >= 2
    return {"covariances" if is_matrix else "variances": scales}
