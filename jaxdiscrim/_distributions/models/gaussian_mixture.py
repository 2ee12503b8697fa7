"""A mixture of normal components, each of which belongs to a class."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import is_concrete, is_infinite
from jaxdiscrim._data.frames import Names, find_names, find_positions, is_record, order_by_name
from jaxdiscrim._data.typing import NumbersLike
from jaxdiscrim._distributions.base import CellMoments, ClassMoments, Integrand
from jaxdiscrim._distributions.cells import CellIntegrals, Cells, raise_unless_infinite
from jaxdiscrim._distributions.models.base import Model, allocate_classes, select_by_share
from jaxdiscrim._distributions.models.gaussian_cells import integrate_normal_cells
from jaxdiscrim._distributions.models.gaussian_error import compute_normal_miss_rates
from jaxdiscrim._distributions.models.validation import (
    find_component_labels,
    order_components,
    read_covariances,
    read_labels,
    read_means,
    read_priors,
    read_variances,
)
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks
from jaxdiscrim._execution.precision import is_resolvable, with_working_dtype
from jaxdiscrim._numerics.linalg.covariances import VALIDATION_TOLERANCE
from jaxdiscrim._numerics.linalg.factorizations import cholesky, is_symmetric
from jaxdiscrim._numerics.probability.expectation import compute_normal_expectation
from jaxdiscrim._numerics.probability.normal import compute_normal_tail
from jaxdiscrim._numerics.probability.threefry import draw_normals
from jaxdiscrim._numerics.regions.cells import compute_normal_cell_moments, is_exact, rays
from jaxdiscrim._rules.base import Rule


class GaussianMixture(Model):
    """Normal classes: the distribution sum_j priors_j N(means_j, covariances_j).

    Args:
        means: One row per component. A 1-D array is one feature. Frames name the features, and
            are matched by name; an index of text gives the default `labels`.
        covariances: Shape (p, p) for all components, or (c, p, p). The identity by default.
        variances: Instead of `covariances`, one number or one per component, for spherical
            components. These stay spherical under any transformation, and have exact integrals.
        priors: The probability of each component. Equal by default.
        labels: The class of each component: 0, 1, ..., or names, which are matched to those of a
            fit. Components with one label form one class, such as a heavy-tailed one. By default
            each component is a class.

    Attributes:
        spread: The variances, shape (c,), if the components are spherical; else the covariances.
        labels: The class code of each component.
        classes: The names of the classes, in order of first appearance, or None.
        columns: The names of the features, or None.

    Raises:
        ValueError: For a covariance that is asymmetric or not positive definite, or priors that
            do not sum to 1. Traced, these make every result NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.GaussianMixture([[-1, 0], [1, 0]], priors=[0.3, 0.7])
        >>> model.is_round, model.covariances.shape
        (True, (2, 2, 2))
    """

    means: Float[Array, "m p"]
    spread: Float[Array, " m"] | Float[Array, "m p p"]
    priors: Float[Array, " m"]
    labels: tuple[int, ...] = static()
    classes: Names | None = static(default=None)
    columns: Names | None = static(default=None)

    def __init__(
        self,
        means: NumbersLike,
        covariances: NumbersLike | None = None,
        *,
        variances: NumbersLike | None = None,
        priors: NumbersLike | None = None,
        labels: Sequence[Hashable] | None = None,
    ) -> None:
        labels = find_component_labels(means) if labels is None else labels
        is_table = not is_record(means)  # The entries of a series are components, not features.
        columns = find_names(means if is_table else None, covariances)
        mean_matrix = read_means(order_by_name(means, columns if is_table else None, "means"))
        codes, classes = read_labels(labels, len(mean_matrix))
        names = None if classes is None else [classes[code] for code in codes]
        if covariances is None:
            variances = 1 if variances is None else order_components(variances, names, "variances")
            spread = read_variances(variances, mean_matrix)
        elif variances is None:
            covariances = order_by_name(covariances, columns, "covariances", is_square=True)
            spread = read_covariances(covariances, mean_matrix)
        else:
            raise ValueError("Give covariances or variances, not both.")
        prior_vector = read_priors(order_components(priors, names, "priors"), mean_matrix)
        self._store(means=mean_matrix, spread=spread, priors=prior_vector)
        self._store(labels=codes, classes=classes, columns=columns)

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        arguments = {"means": self.means, "priors": self.priors, "labels": self.labels}
        if self.classes:
            arguments["labels"] = [self.classes[code] for code in self.labels]
        if not changes.keys() & {"variances", "covariances"}:
            arguments["variances" if self.is_round else "covariances"] = self.spread
        ordered = {
            name: order_by_name(changes[name], self.columns, name, is_square=name != "means")
            for name in changes.keys() & {"means", "covariances"}
            if self.columns and not is_record(changes[name])
        }
        return arguments | changes | ordered

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some constructor arguments replaced.

        Args:
            **changes: New values of constructor arguments, by name.

        Returns:
            The new mixture.
        """
        copy = super().replace(**changes)
        is_same_width = self.columns and copy.n_features == self.n_features
        return copy.copy_with(columns=self.columns) if is_same_width else copy

    def match_mixture(self) -> Self:
        return self

    def get_names(self) -> tuple[Names | None, Names | None]:
        return self.columns, self.classes

    def anonymous(self) -> Self:
        return self.copy_with(classes=None, columns=None)

    def align_names(self, columns: Names | None, classes: Names | None, name: str) -> Self:
        model = self
        if columns and self.columns not in (None, columns):
            order = np.array(find_positions(self.columns or (), columns, name))
            spread = self.spread if self.is_round else self.spread[:, order][:, :, order]
            model = model.copy_with(means=self.means[:, order], spread=spread, columns=columns)
        if classes and self.classes not in (None, classes):
            codes = find_positions(classes, self.classes or (), "The model", "classes")
            if len(codes) == len(classes):
                labels = tuple(codes[label] for label in self.labels)
                return model.copy_with(labels=labels, classes=classes)
            if len(codes) > 1:  # One class is a model of unlabelled outliers.
                raise ValueError(f"{name} has the classes {self.classes}, expected {classes}.")
        return model

    @property
    def n_features(self) -> int:
        return self.means.shape[-1]

    @property
    def n_classes(self) -> int:
        return max(self.labels) + 1

    @property
    def is_round(self) -> bool:
        """Whether every covariance is a multiple of the identity by structure."""
        return self.spread.ndim < self.means.ndim

    @property
    def variances(self) -> Float[Array, " m"]:
        """The variance of each component, averaged over the features."""
        return self.spread if self.is_round else self.spread.trace(0, -2, -1) / self.n_features

    @property
    def covariances(self) -> Float[Array, "m p p"]:
        """The full covariance of each component."""
        identity = np.eye(self.n_features, dtype=self.spread.dtype)
        return self.spread[..., None, None] * identity if self.is_round else self.spread

    @property
    def factors(self) -> Float[Array, "m p p"]:
        """The lower Cholesky factor of each covariance."""
        if self.is_round:
            return self.covariances / self.spread[..., None, None] ** 0.5
        if is_concrete(self):
            return np.linalg.cholesky(self.spread)  # type: ignore[return-value]
        return jax.vmap(cholesky)(jnp.asarray(self.spread))

    @property
    def membership(self) -> Float[np.ndarray, "c m"]:
        """One where a class holds a component, and zero elsewhere."""
        return np.eye(self.n_classes, dtype=self.priors.dtype)[:, self.labels]

    @property
    def class_priors(self) -> Float[Array, " c"]:
        """The probability of each class."""
        return self.priors @ self.membership.T

    def is_resolved(self) -> Bool[Array, ""]:
        """Whether the rounding of the means is small relative to the standard deviations."""
        return is_resolvable(jnp.sqrt(self.covariances.diagonal(0, 1, 2)), self.means).all()

    def status(self) -> Int[Array, ""]:
        means, spread, priors = jax.lax.stop_gradient((self.means, self.spread, self.priors))
        is_valid = (
            jnp.isfinite(means).all()
            & (priors > 0).all()
            & (abs(priors.sum() - 1) <= VALIDATION_TOLERANCE)
        )
        if self.is_round:
            is_valid &= (jnp.isfinite(spread) & (spread > 0)).all()
        else:
            is_valid &= (
                is_symmetric(spread, VALIDATION_TOLERANCE).all()
                & jnp.isfinite(jax.vmap(cholesky)(jnp.asarray(spread))).all()
            )
        return find_first_failure((is_valid, Status.BAD_MODEL))

    @with_working_dtype
    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        offsets = self.means - self.membership.T @ origins
        weighted = self.priors[:, None] * offsets
        scatter = jnp.tensordot(self.priors, self.covariances, 1) + weighted.T @ offsets
        return ClassMoments(self.class_priors, self.membership @ weighted, scatter)

    @with_working_dtype
    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        integrals = self._integrate_nearest(jnp.asarray(centers, self.means.dtype), radius)
        return CellMoments(integrals.mass, integrals.first, integrals.cost)

    @with_working_dtype
    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        if cells.is_nearest_center and len(cells.centers) > 1:
            return self._integrate_nearest(
                cells.centers, raise_unless_infinite(cells.threshold, 0.5)
            )
        return integrate_normal_cells(cells, self.priors, self.means, self.factors)

    def _integrate_nearest(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellIntegrals:
        (k, p), is_trimmed = centers.shape, not is_infinite(radius)
        is_reducible = self.is_round or not is_trimmed
        if p > rays.MAX_FEATURES and is_reducible and not is_exact(k, p, self.is_round, is_trimmed):
            cells = Cells.from_radius(centers, radius)
            return integrate_normal_cells(cells, self.priors, self.means, self.factors, 3)
        mass, first, second = compute_normal_cell_moments(
            self.priors,
            self.means,
            self.spread,
            centers,
            jnp.asarray(radius, centers.dtype) if is_trimmed else None,
        )
        return CellIntegrals(mass, first, second, second.trace(0, 1, 2))

    def compute_class_shares(self) -> Float[Array, " c"]:
        return self.class_priors

    def select_class(self, code: int) -> Self:
        indices = np.flatnonzero(np.equal(self.labels, code))
        model = jax.tree.map(lambda leaf: leaf[indices], self)
        priors = model.priors / model.priors.sum()
        return model.copy_with(priors=priors, labels=(0,) * len(indices), classes=None)

    @with_working_dtype
    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        def integrate_component(mean: Array, factor: Array, code: Array) -> Any:
            return compute_normal_expectation(lambda x: integrand(x, code), mean, factor, along)

        values = jax.vmap(integrate_component)(
            self.means, self.factors, jnp.array(self.labels, jnp.int32)
        )
        return jax.tree.map(lambda value: jnp.tensordot(self.priors, value, 1), values)

    @with_working_dtype
    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        normal, level = (jnp.asarray(value, self.means.dtype) for value in (direction, threshold))
        deviations = jnp.sqrt(self.covariances @ normal @ normal)
        return (
            compute_normal_tail((self.means @ normal - level[..., None]) / deviations) @ self.priors
        )

    def compute_miss_rates(self, rule: Rule, choices: Int[Array, "c t"]) -> Float[Array, "c t"]:
        rule, model = jax.tree.map(jnp.asarray, (rule, self))
        component_choices = choices[np.array(model.labels)]
        rates = compute_normal_miss_rates(
            rule, model.means, model.factors, jnp.maximum(component_choices, 0)
        )
        return (model.membership * model.priors) @ jnp.where(component_choices < 0, 1, rates)

    def _draw_labelled_rows(
        self, key: PRNGKeyArray, sizes: tuple[int, ...], is_fixed: bool, scales: ArrayLike = 1
    ) -> tuple[Float[Array, "n p"], Int[Array, " n"]]:
        n, dtype = sum(sizes), self.means.dtype
        factors = None if self.is_round else self.factors
        fixed_codes = jnp.asarray(allocate_classes(self.class_priors, sizes), jnp.int32)

        def draw_block(block: tuple[Array, Array | None, Array]) -> tuple[Array, Array]:
            rows, codes, scales = block
            # The first column selects the component, and the others are the noise.
            normals = draw_normals(key, (len(rows), self.n_features + 1), rows[0]).astype(dtype)
            components = self._select_components(normals[:, 0], codes)
            x = self._transform_noise(normals[:, 1:] * scales, components, factors)
            return jax.lax.optimization_barrier(x), components  # Consumers would repeat gathers.

        rows = jnp.arange(n, dtype=np.uint32), fixed_codes if is_fixed else None
        x, components = map_blocks(
            draw_block,
            (*rows, jnp.broadcast_to(jnp.asarray(scales, dtype), (n, 1))),
            choose_block_rows(self.n_features if self.is_round else self.means.size, 2**19),
        )
        return x, fixed_codes if is_fixed else jnp.asarray(self.labels, jnp.int32)[components]

    def _select_components(
        self, normals: Float[Array, " n"], codes: Int[Array, " n"] | None
    ) -> Int[Array, " n"]:
        """A random component for each row, from its class if `codes` are given."""
        probabilities = self.priors
        if codes is not None:
            if self.labels == tuple(range(self.n_classes)):
                return codes
            probabilities = (self.membership * self.priors / self.class_priors[:, None])[codes]
        return select_by_share(compute_normal_tail(normals), probabilities)

    def place(
        self, noise: Float[Array, "n p"], components: Int[Array, " n"]
    ) -> Float[Array, "n p"]:
        """Transform standard normal rows to the distributions of their components.

        Args:
            noise: Standard normal rows.
            components: The component index of each row.

        Returns:
            The transformed rows.
        """
        return self._transform_noise(noise, components, None if self.is_round else self.factors)

    def _transform_noise(self, noise: Array, components: Array, factors: Array | None) -> Array:
        if factors is None:
            return self.means[components] + jnp.sqrt(self.spread)[components, None] * noise
        transformed = jnp.einsum("nj,mij->nmi", noise, factors)
        return self.means[components] + transformed[jnp.arange(len(noise)), components]
