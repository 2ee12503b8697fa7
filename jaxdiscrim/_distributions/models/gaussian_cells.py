"""Integrals over quadratic cells under a mixture of normal components."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiscrim._distributions.cells import CellIntegrals, Cells
from jaxdiscrim._execution.custom_jvp import forbid_second_derivative
from jaxdiscrim._numerics.regions.cells import quadratic
from jaxdiscrim._numerics.regions.cells.ellipsoid import integrate_ellipsoid

MAX_ELLIPSOID_FEATURES = 64


def is_exact(cells: Cells) -> bool:
    """Whether the integrals and all their derivatives avoid quasi-Monte Carlo."""
    k, p = cells.centers.shape
    return k == 1 or quadratic.is_exact(p, cells.soft)


@functools.partial(jax.jit, static_argnums=4)
def integrate_normal_cells(
    cells: Cells,
    priors: Float[Array, " m"],
    means: Float[Array, "m p"],
    factors: Float[Array, "m p p"],
    degree: int = 5,
) -> CellIntegrals:
    """The integrals for x = means[i] + factors[i] @ z. See `integrate_quadratic_cells`."""
    k, p = cells.centers.shape
    max_features = quadratic.MAX_FEATURES if k > 1 and degree == 5 else MAX_ELLIPSOID_FEATURES
    if p > max_features or k > quadratic.MAX_CELLS:
        raise ValueError(
            f"Integrals over these cells take at most {max_features} features and "
            f"{quadratic.MAX_CELLS} cells, got {p} and {k}; use `simulate`."
        )
    if not is_exact(cells):
        cells, means, factors = forbid_second_derivative(
            (cells, means, factors),
            "Second derivatives over several quadratic cells are accurate only with one feature, "
            "or two and hard memberships; use `simulate`, or finite differences.",
        )
    offsets = jnp.zeros(k, means.dtype) if cells.offsets is None else cells.offsets

    def integrate_component(mean: Array, factor: Array) -> CellIntegrals:
        # These map y = (1, z) to x minus each centre.
        maps = jnp.concatenate(
            [(mean - cells.centers)[..., None], jnp.broadcast_to(factor, (k, p, p))], axis=2
        )
        whitened = cells.whiten(maps)
        forms = whitened.mT @ whitened
        # An infinite threshold becomes one that no point of measurable probability reaches.
        max_cost = jax.lax.stop_gradient((offsets + (4 * p + 200) * forms.trace(0, 1, 2)).min())
        is_clipped = (cells.threshold > max_cost) & (cells.power == 0)
        threshold = jnp.where(is_clipped, max_cost, cells.threshold)
        depths = threshold - offsets
        if k == 1:
            depth = jnp.where(depths[0] > 0, depths[0], 1)
            form = forms[0].at[0, 0].add(-depth)
            moments = (depths > 0) * integrate_ellipsoid(form, depth, cells.power)[None]
            costs = (moments * forms).sum(axis=(1, 2)) + offsets * moments[:, 0, 0]
        else:
            moments, costs = quadratic.integrate_quadratic_cells(
                forms.at[:, 0, 0].add(-depths), cells.power, cells.soft, degree
            )
            costs += threshold * moments[:, 0, 0]
        mapped = maps @ moments
        return CellIntegrals(moments[:, 0, 0], mapped[..., 0], mapped @ maps.mT, costs)

    if p <= 2:
        parts = jax.vmap(integrate_component)(means, factors)
    else:  # A loop bounds the memory.
        parts = jax.lax.map(lambda component: integrate_component(*component), (means, factors))
    return jax.tree.map(lambda part: jnp.tensordot(priors, part, 1), parts)
