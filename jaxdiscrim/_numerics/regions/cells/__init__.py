"""Normal moments over trimmed nearest-centre cells, by the best method for the shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._execution.custom_jvp import forbid_second_derivative
from jaxdiscrim._numerics.linalg.factorizations import cholesky, invert_lower
from jaxdiscrim._numerics.regions.cells.axial import integrate_along_axis
from jaxdiscrim._numerics.regions.cells.line import integrate_on_line
from jaxdiscrim._numerics.regions.cells.moments import Factor, Moments
from jaxdiscrim._numerics.regions.cells.plane import integrate_in_plane
from jaxdiscrim._numerics.regions.cells.rays import NO_SECOND_DERIVATIVE, integrate_by_rays
from jaxdiscrim._numerics.regions.cells.untrimmed import integrate_polytope
from jaxdiscrim._numerics.regions.polytopes import MAX_EXACT_DIMENSIONS

__all__ = ["Moments", "compute_normal_cell_moments", "is_exact", "is_one_dimensional"]


def is_one_dimensional(n_centers: int, n_features: int, is_spherical: bool) -> bool:
    """Whether the integrals reduce to one dimension."""
    return n_features == 1 or (is_spherical and n_centers <= 2)


def is_exact(n_centers: int, n_features: int, is_spherical: bool, is_trimmed: bool = True) -> bool:
    """Whether quadrature gives the integrals and their derivatives, not quasi-Monte Carlo."""
    is_polytope = not is_trimmed and n_centers <= MAX_EXACT_DIMENSIONS + 1
    return n_features == 2 or is_polytope or is_one_dimensional(n_centers, n_features, is_spherical)


@jax.jit
def compute_normal_cell_moments(
    priors: Float[Array, " m"],
    means: Float[Array, "m p"],
    covariances: Float[Array, " m"] | Float[Array, "m p p"],
    centers: Float[Array, "k p"],
    radius: Float[Array, ""] | None,
) -> Moments:
    """The moments of each cell about its centre, under a mixture with variances or covariances.

    A `radius` of None is infinite by structure, which allows a closed form in any dimension.
    """
    (k, p), is_spherical = centers.shape, covariances.ndim == 1
    has_exact_method = is_exact(k, p, is_spherical, radius is not None)
    radius = jnp.asarray(np.inf if radius is None else radius, means.dtype)
    if not has_exact_method:
        # This and the factors stay outside the loop, where JAX keeps their derivative rules.
        means, covariances, centers, radius = forbid_second_derivative(
            (means, covariances, centers, radius), NO_SECOND_DERIVATIVE
        )
    other_centers = jnp.stack([jnp.roll(centers, -shift, axis=0) for shift in range(k)], axis=1)
    cells = means - centers[:, None], other_centers[:, 1:] - centers[:, None]

    def integrate_cell(
        method: Callable[..., Moments], scales: Any, cell: tuple[Array, Array]
    ) -> Moments:
        moments = jax.vmap(method, (0, 0, None, None))(cell[0], scales, cell[1], radius)
        return jax.tree.map(lambda part: _sum_components(priors, part), moments)

    if is_one_dimensional(k, p, is_spherical):
        return jax.vmap(
            partial(
                integrate_cell,
                integrate_on_line if p == 1 else integrate_along_axis,
                jnp.sqrt(covariances),
            )
        )(cells)
    method: Callable[..., Moments] = integrate_in_plane
    if p > 2:
        method = integrate_polytope if has_exact_method else integrate_by_rays
    return jax.lax.map(partial(integrate_cell, method, _compute_factors(covariances, p)), cells)


def _compute_factors(
    covariances: Float[Array, " m"] | Float[Array, "m p p"], n_features: int
) -> Factor:
    if covariances.ndim == 1:
        deviations, identity = (
            covariances[:, None, None] ** 0.5,
            np.eye(n_features, dtype=covariances.dtype),
        )
        return Factor(deviations * identity, identity / deviations)
    matrices = jax.vmap(cholesky)(covariances)
    return Factor(matrices, jax.vmap(invert_lower)(matrices))


def _sum_components(priors: Float[Array, " m"], values: Any) -> Float[Array, "*rest"]:
    """Unrolled for a few components, so that it fuses and stays fast in a batch of models."""
    if len(priors) > 4:
        return jnp.tensordot(priors, values, 1)
    return sum((priors[i] * values[i] for i in range(1, len(priors))), priors[0] * values[0])
