"""The `Distribution` interface: integrals that are linear in the distribution."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._data.frames import Names
from jaxdiscrim._distributions.cells import CellIntegrals, Cells
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._rules.base import Rule

Integrand = Callable[[Float[Array, " p"], Int[Array, ""]], Any]


class ClassMoments(Pytree):
    """Moments of each class j about its own origin o_j.

    Args:
        mass: P(class j).
        first: E[(x - o_j) 1(class j)].
        scatter: The sum over j of E[(x - o_j)(x - o_j)' 1(class j)].
    """

    mass: Float[Array, " c"]
    first: Float[Array, "c p"]
    scatter: Float[Array, "p p"]


class CellMoments(Pytree):
    """Moments of each cell A_j: the points nearest to centre c_j and within the radius of it.

    Args:
        mass: P(A_j).
        first: E[(x - c_j) 1(A_j)].
        inertia: E[|x - c_j|^2 1(A_j)].
    """

    mass: Float[Array, " k"]
    first: Float[Array, "k p"]
    inertia: Float[Array, " k"]


class Distribution(Pytree):
    """A joint distribution of points and their classes: a `Sample` or a `Model`.

    A procedure writes its estimating equations with these integrals alone. The library can
    therefore differentiate it with respect to the distribution.
    """

    @property
    def n_features(self) -> int:
        raise NotImplementedError

    @property
    def n_classes(self) -> int:
        raise NotImplementedError

    def get_names(self) -> tuple[Names | None, Names | None]:
        """Return the names of the features and of the classes, each None if there are none."""
        return None, None

    def anonymous(self) -> Self:
        """Return a copy without names, so that new names do not trigger recompilation."""
        return self

    def align_names(self, columns: Names | None, classes: Names | None, name: str) -> Self:
        """Reorder the features and class codes by name, if the distribution has names.

        Args:
            columns: The feature names in the expected order, or None to keep the order.
            classes: The class labels in the expected order, or None to keep the order.
            name: The argument name to use in error messages.

        Returns:
            The reordered distribution.

        Raises:
            ValueError: If it lacks one of `columns`, or has a class outside `classes`.
        """
        return self

    def status(self) -> Int[Array, ""]:
        """Return the `Status` of the distribution's values; traced values cannot raise errors."""
        raise NotImplementedError

    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        """Compute the mass, first moment and pooled scatter of the classes.

        Args:
            origins: One row per class, about which its moments are taken.

        Returns:
            The moments of the classes.
        """

        def compute_terms(x: Array, code: Array) -> ClassMoments:
            membership = jax.nn.one_hot(code, self.n_classes, dtype=x.dtype)
            offset = x - jnp.asarray(origins)[code]
            return ClassMoments(
                membership, jnp.outer(membership, offset), jnp.outer(offset, offset)
            )

        return self.expect(compute_terms)

    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        """Compute the moments of the trimmed nearest-centre cells.

        Args:
            centers: One row per cell.
            radius: The trimming radius, which may be infinite.

        Returns:
            The mass, first moment and inertia of each cell.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `cell_moments`, which this procedure integrates."
        )

    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        """Integrate over cells with quadratic boundaries, differentiably in those boundaries.

        Args:
            cells: The cells, such as one ellipsoid, or those of normal clusters.

        Returns:
            The mass, the first and second moments about the centre, and the cost of each cell.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `integrate_cells`, which this procedure integrates."
        )

    def compute_class_shares(self) -> Float[Array, " c"]:
        """Compute the probability of each class."""
        return self.expect(lambda x, code: jax.nn.one_hot(code, self.n_classes, dtype=x.dtype))

    def select_class(self, code: int) -> "Distribution":
        """Condition on one class, so that every integral is taken within it.

        Args:
            code: The index of the class.

        Returns:
            The unlabelled distribution of that class. It is arbitrary if the class has no mass.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `select_class`, which this procedure needs."
        )

    def trimmed_moments(
        self, centers: Float[Array, "k p"], radius: ArrayLike, kept: ArrayLike
    ) -> CellMoments:
        """Compute `cell_moments` for a radius that is intended to retain the mass `kept`.

        The result differs from `cell_moments` only where a point of positive probability lies near
        the radius. There may then be no radius that retains exactly `kept`, so that point gets a
        fractional weight.

        Args:
            centers: One row per cell.
            radius: The trimming radius, which may be infinite.
            kept: The target probability mass of all cells together.

        Returns:
            The mass, first moment and inertia of each cell.
        """
        return self.cell_moments(centers, radius)

    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        """Compute E[integrand(x, class)].

        The integrand is a piecewise smooth function of the scores `x @ along` times a polynomial in
        x of degree at most 2. Its kinks and jumps are found from its comparisons, `abs`, `clip`,
        `maximum` and `minimum`. Other discontinuities, such as `argmax`, raise.

        Args:
            integrand: A function of one point and its class code that returns any pytree.
            along: The directions in which `integrand` may be non-polynomial, one per column. By
                default all, unless it is a polynomial.

        Returns:
            The expectation, with the pytree structure of the output of `integrand`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `expect`, which this procedure integrates."
        )

    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        """Compute P(direction . x <= threshold).

        Args:
            direction: One vector of shape (p,).
            threshold: Thresholds of any shape.

        Returns:
            A probability for each entry of `threshold`.
        """
        normal = jnp.asarray(direction)

        def compute_mass_below(level: Array) -> Array:
            boundary_point = normal * level / (normal @ normal)
            return self.cell_moments(
                jnp.stack([boundary_point - normal, boundary_point + normal]), jnp.inf
            ).mass[0]

        levels = jnp.asarray(threshold)
        return jax.vmap(compute_mass_below)(levels.ravel()).reshape(levels.shape)

    def compute_miss_rates(self, rule: Rule, choices: Int[Array, "c t"]) -> Float[Array, "c t"]:
        """Compute P(class j, and `rule` does not predict `choices[j, t]`).

        Args:
            rule: Any rule on these features.
            choices: For each class, class codes of the rule. The code -1 is never predicted.

        Returns:
            A joint probability for each entry of `choices`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `compute_miss_rates`.")

    def parts(self) -> list[tuple[Any, "Distribution"]]:
        """List the constituent mixtures and samples with their weights, the clean model first."""
        return [(1, self)]


class DistributionWrapper(Distribution):
    """A distribution that delegates its features and classes to `model`."""

    model: Distribution

    @property
    def n_features(self) -> int:
        return self.model.n_features

    @property
    def n_classes(self) -> int:
        return self.model.n_classes

    def get_names(self) -> tuple[Names | None, Names | None]:
        return self.model.get_names()


class ConvexCombination(DistributionWrapper):
    """The distribution (1 - epsilon) model + epsilon outliers, whose integrals mix likewise."""

    outliers: Distribution
    epsilon: Float[Array, ""]

    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        return self._mix_integrals(lambda part: part.class_moments(origins))

    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        return self._mix_integrals(lambda part: part.cell_moments(centers, radius))

    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        return self._mix_integrals(lambda part: part.integrate_cells(cells))

    @with_working_dtype
    def select_class(self, code: int) -> Self:
        clean, outlying = (
            part.compute_class_shares()[code] for part in (self.model, self.outliers)
        )
        return self.copy_with(
            model=self.model.select_class(code),
            outliers=self.outliers.select_class(code),
            epsilon=self.epsilon * outlying / self._mix_values(clean, outlying),
        )

    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        return self._mix_integrals(lambda part: part.expect(integrand, along))

    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        return self._mix_integrals(lambda part: part.mass_below(direction, threshold))

    def _mix_integrals[T](self, integrate: Callable[[Distribution], T]) -> T:
        return self._mix_values(integrate(self.model), integrate(self.outliers))

    def _mix_values[T](self, clean: T, outlying: T) -> T:
        return jax.tree.map(lambda a, b: (1 - self.epsilon) * a + self.epsilon * b, clean, outlying)
