"""A distribution contaminated by a fraction of another."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._data.frames import Names, require_aligned
from jaxdiscrim._data.labels import encode_labels, sort_unnamed_classes
from jaxdiscrim._data.typing import LabelsLike, ScalarLike, TableLike
from jaxdiscrim._data.validation import (
    KeyLike,
    read_key,
    read_scalar,
    require_valid,
)
from jaxdiscrim._distributions.base import (
    CellMoments,
    ClassMoments,
    ConvexCombination,
    Distribution,
    Integrand,
)
from jaxdiscrim._distributions.cells import (
    CellIntegrals,
    Cells,
    assign_points,
    subtract_centers,
    sum_points,
)
from jaxdiscrim._distributions.models.base import Model
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._numerics.regions.cells.moments import compute_safe_sqrt
from jaxdiscrim._rules.base import Rule


class Contaminated(ConvexCombination, Model):
    """The distribution (1 - epsilon) model + epsilon outliers.

    Outliers with no labels take that of the row they replace, so the priors do not change. A model
    of outliers is labelled if it has as many classes as `model`.

    Args:
        model: The clean distribution.
        outliers: Points, one per row and all equally likely; a `Sample`; or another model.
        epsilon: The fraction of outliers, from 0 to 1.
        y: The class, by its name or as 0, 1, ..., of each point, or one class for all of them.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.Contaminated(jd.GaussianMixture([-1, 1]), [20.0], 0.01)
        >>> model.draw(0, 500).x.max().item()
        20.0
    """

    def __init__(
        self,
        model: Distribution,
        outliers: TableLike | Distribution,
        epsilon: ScalarLike,
        *,
        y: LabelsLike | Hashable | None = None,
    ) -> None:
        if not isinstance(model, Distribution):
            raise TypeError(f"model must be a distribution, as GaussianMixture is, got {model!r}.")
        fraction = read_scalar(epsilon, "epsilon")
        require_valid((fraction >= 0) & (fraction <= 1), fraction, "epsilon", "a share from 0 to 1")
        self._store(model=model, outliers=read_points(model, outliers, y, "outliers"))
        self._store(epsilon=fraction)

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        outliers: Any = self.outliers
        if isinstance(outliers, Sample) and "y" in changes:
            outliers = outliers.x
        elif isinstance(outliers, Sample) and outliers.y is not None:
            outliers = outliers.copy_with(classes=self.get_names()[1] or outliers.classes)
        return {"model": self.model, "outliers": outliers, "epsilon": self.epsilon} | changes

    def anonymous(self) -> Self:
        return self.copy_with(model=self.model.anonymous())

    def align_names(self, columns: Names | None, classes: Names | None, name: str) -> Self:
        model_columns, model_classes = self.get_names()
        model_classes = model_classes if self._is_labelled else None
        named_outliers = _attach_names(self.outliers, model_columns, model_classes)
        outliers = named_outliers.align_names(columns, model_classes and classes, name).anonymous()
        return self.copy_with(
            model=self.model.align_names(columns, classes, name), outliers=outliers
        )

    def status(self) -> Int[Array, ""]:
        codes = self.model.status(), self.outliers.status()
        is_epsilon_valid = (self.epsilon >= 0) & (self.epsilon <= 1)
        return find_first_failure(*codes, (is_epsilon_valid, Status.BAD_SETTING))

    @with_working_dtype
    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        if self._is_labelled:
            return super().class_moments(origins)
        clean = self.model.class_moments(origins)
        pooled = jax.vmap(self.outliers.class_moments)(
            jnp.repeat(origins[:, None], self.outliers.n_classes, axis=1)
        )
        first = clean.mass[:, None] * pooled.first.sum(axis=1)
        scatter = jnp.tensordot(clean.mass, pooled.scatter, 1)
        return self._mix_values(clean, ClassMoments(clean.mass, first, scatter))

    @with_working_dtype
    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        return super().cell_moments(centers, radius)

    @with_working_dtype
    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        return super().mass_below(direction, threshold)

    def trimmed_moments(
        self, centers: Float[Array, "k p"], radius: ArrayLike, kept: ArrayLike
    ) -> CellMoments:
        if not self._has_points:
            return self.cell_moments(centers, radius)
        continuous, x, weights = self._split_points(lambda part: part.cell_moments(centers, radius))
        points = Cells.from_radius(centers, radius).copy_with(kept=kept - continuous.mass.sum())
        integrals = _trim_points(x, weights, points)
        point_moments = CellMoments(integrals.mass, integrals.first, integrals.cost)
        return jax.tree.map(jnp.add, continuous, point_moments)

    @with_working_dtype
    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        if cells.kept is None or cells.power or not self._has_points:
            return super().integrate_cells(cells.copy_with(kept=None))
        continuous, x, weights = self._split_points(lambda part: part.integrate_cells(cells))
        points = cells.copy_with(kept=cells.kept - continuous.mass.sum())
        return jax.tree.map(jnp.add, continuous, _trim_points(x, weights, points))

    def select_class(self, code: int) -> Self:
        if self._is_labelled:
            return super().select_class(code)
        return self.copy_with(model=self.model.select_class(code))

    @property
    def _has_points(self) -> bool:
        return any(isinstance(part, Sample) for _, part in self.parts())

    def _split_points[T](self, integrate: Callable[[Distribution], T]) -> tuple[T, Array, Array]:
        """An integral over the continuous parts; and the point masses and their probabilities."""
        samples = [(share, part) for share, part in self.parts() if isinstance(part, Sample)]
        models = [(share, part) for share, part in self.parts() if not isinstance(part, Sample)]
        shares = jnp.array([share for share, _ in models])
        total = jax.tree.map(
            lambda *values: jnp.tensordot(shares, jnp.stack(values), 1),
            *(integrate(part) for _, part in models),
        )
        weights = jnp.concatenate([share * part.row_weights / part.size for share, part in samples])
        return total, jnp.concatenate([part.x for _, part in samples]), weights

    @with_working_dtype
    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        if self._is_labelled:
            return super().expect(integrand, along)
        classes = jnp.arange(self.n_classes, dtype=jnp.int32)
        priors = self.model.expect(lambda x, code: (code == classes).astype(x.dtype))

        def average_over_classes(x: Array, _: Array) -> Any:
            values = jax.vmap(integrand, (None, 0))(x, classes)
            return jax.tree.map(lambda value: jnp.tensordot(priors, value, 1), values)

        clean = self.model.expect(integrand, along)
        return self._mix_values(clean, self.outliers.expect(average_over_classes, along))

    def compute_miss_rates(self, rule: Rule, choices: Int[Array, "c t"]) -> Float[Array, "c t"]:
        if self._is_labelled:
            rates = self.outliers.compute_miss_rates(rule, choices)
        else:  # An outlier takes the class of the row that it replaces.
            priors = self.model.compute_miss_rates(rule, jnp.full((len(choices), 1), -1))
            all_choices = jnp.tile(choices.ravel(), (self.outliers.n_classes, 1))
            pooled = self.outliers.compute_miss_rates(rule, all_choices).sum(axis=0)
            rates = priors * pooled.reshape(choices.shape)
        return self._mix_values(self.model.compute_miss_rates(rule, choices), rates)

    def parts(self) -> list[tuple[Any, Distribution]]:
        operands = (1 - self.epsilon, self.model), (self.epsilon, self.outliers)
        return [
            (operand_weight * share, part)
            for operand_weight, operand in operands
            for share, part in operand.parts()
        ]

    def draw(self, key: KeyLike, n: int | Sequence[int], *, fixed_sizes: bool = False) -> Sample:
        """Draw a sample of the clean model in which outliers replace some rows.

        Each row is replaced with probability epsilon. With fixed sizes exactly n epsilon are,
        rounded, and evenly over the classes.

        Args:
            key: A JAX key or an integer.
            n: The number of rows, or the number in each class.
            fixed_sizes: Whether the class sizes (see `Model.draw`) and the number of outliers are
                fixed rather than random.

        Returns:
            The sample, with the names of the model.
        """
        sizes = tuple(np.asarray(n).tolist()) if np.ndim(n) else np.asarray(n).item()
        sample = _draw_sample(
            self.anonymous(), read_key(key), sizes, fixed_sizes or bool(np.ndim(n))
        )
        return _attach_names(sample, *self.get_names())

    @property
    def _is_labelled(self) -> bool:
        return self.outliers.n_classes == self.n_classes


def _attach_names(part: Distribution, columns: Names | None, classes: Names | None) -> Any:
    """Outliers or draws with the names of the model, in whose order they are stored."""
    if isinstance(part, Contaminated):
        return part.copy_with(model=_attach_names(part.model, columns, classes))
    if isinstance(part, StudentMixture):
        return part.copy_with(normal=_attach_names(part.normal, columns, classes))
    if not isinstance(part, Sample | GaussianMixture):  # Other models take no names.
        return part
    return part.copy_with(columns=columns, classes=classes or part.classes)


def _trim_points(
    x: Float[Array, "n p"], weights: Float[Array, " n"], cells: Cells
) -> CellIntegrals:
    """Integrate over weighted points, of which the one nearest the threshold may be partly trimmed.

    That point's weight is the remainder of `cells.kept` plus its relative depth below the
    threshold, clipped to the range from zero to its full weight. The total therefore equals
    `cells.kept` only if the point is fully retained, fully trimmed, or exactly on the threshold.
    """
    offsets = subtract_centers(x, cells.centers)
    memberships, costs = assign_points(cells, cells.compute_costs(offsets))
    floor = (
        0 if cells.offsets is None else jax.lax.stop_gradient(cells.offsets.min() - 2 * len(costs))
    )
    is_untrimmed, target_mass = jnp.isinf(cells.threshold), jnp.asarray(cells.kept)
    distances = compute_safe_sqrt((memberships * costs).sum(axis=0) - floor)
    radius = compute_safe_sqrt(jnp.where(is_untrimmed, 1, cells.threshold - floor))
    scales = jax.lax.stop_gradient(jnp.maximum(radius, distances))
    depths = jnp.where(is_untrimmed, 1, (radius - distances) / scales)
    boundary_index = abs(depths).argmin()
    is_on_boundary = (x == x[boundary_index]).all(axis=1)
    interior_weights, boundary_weights = (
        weights * (~is_on_boundary & (depths >= 0)),
        weights * is_on_boundary,
    )
    boundary_mass = target_mass - interior_weights.sum() + depths[boundary_index]
    is_partial = (boundary_mass > 0) & (boundary_mass < boundary_weights.sum())
    retained_fraction = boundary_mass / jnp.where(is_partial, boundary_weights.sum(), 1)
    retained_weights = interior_weights + boundary_weights * jnp.where(
        is_partial, retained_fraction, boundary_mass > 0
    )
    return sum_points(offsets, memberships * retained_weights, costs)


def read_points(model: Distribution, points: Any, y: Any, name: str) -> Distribution:
    """Points, with their labels if they have any, coded as the model codes its classes."""
    columns, classes = model.get_names()
    if not isinstance(points, Distribution):
        require_aligned(**{name: points, "y": y})
        points = Sample(points)
        if y is not None:
            is_scalar_label = not isinstance(y, list | tuple) and np.ndim(y) == 0
            fill_array = jnp.full if isinstance(y, jax.core.Tracer) else np.full
            labels = fill_array(points.n_rows, y) if is_scalar_label else y
            known_classes = classes or tuple(range(model.n_classes))
            points = points.attach_labels(encode_labels(labels, known_classes))
    elif y is not None:
        raise ValueError(f"{name} is a distribution, which has its own labels; leave out y.")
    if isinstance(points, Sample):
        classes = classes or tuple(range(model.n_classes))
    elif classes is None and points.n_classes > 1:
        classes = sort_unnamed_classes(points.get_names()[1], name)
    points = points.align_names(columns, classes, name)
    if points.n_features != model.n_features:
        raise ValueError(
            f"{name} has {points.n_features} columns, but the model has {model.n_features}. "
            "A 1-D array is one column; write a single point as [point]."
        )
    return points.anonymous()


@with_working_dtype
@functools.partial(jit, static_argnums=(2, 3))
def _draw_sample(model: Contaminated, key: PRNGKeyArray, n: Any, is_fixed: bool) -> Sample:
    clean_key, outlier_key, choice_key = jax.random.split(key, 3)
    clean = _draw_part(model.model, clean_key, n, is_fixed)
    outliers = _draw_part(model.outliers, outlier_key, clean.n_rows, False)
    if is_fixed:
        counts = jnp.floor(jnp.arange(clean.n_rows + 1) * model.epsilon + 0.5)
        is_replaced = jnp.diff(counts) > 0
    else:
        is_replaced = jax.random.uniform(choice_key, (clean.n_rows,), jnp.float32) < model.epsilon
    x = mask_failed_result(
        jnp.where(is_replaced[:, None], outliers.x, clean.x), model.status() == Status.OK
    )
    if clean.y is None or not model._is_labelled:
        return clean.copy_with(x=x)
    return clean.copy_with(x=x, y=jnp.where(is_replaced, outliers.codes, clean.codes))


def _draw_part(part: Any, key: PRNGKeyArray, n: Any, is_fixed: bool) -> Sample:
    if not isinstance(part, Sample):
        return part.draw(key, n, fixed_sizes=is_fixed)
    n_rows = int(np.sum(n))
    if part.n_rows == 1:
        row_indices = jnp.zeros(n_rows, jnp.int32)
    else:
        probabilities = (part.row_weights / part.size).astype(jnp.float32)
        row_indices = jax.random.choice(key, part.n_rows, (n_rows,), p=probabilities)
    return jax.tree.map(lambda leaf: leaf[row_indices], part.copy_with(weights=None))
