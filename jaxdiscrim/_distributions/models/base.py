"""The interface of a population model: a distribution from which samples can be drawn."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxdiscrim._core.status import Status, mask_failed_result
from jaxdiscrim._data.validation import KeyLike, read_count, read_key
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.rules import SupportsLinear

if TYPE_CHECKING:
    from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture


class Model(Distribution):
    """A population of labelled points, such as a `GaussianMixture` or a `Contaminated`.

    A subclass declares its parameters as fields and implements `match_mixture`. It then adds what
    its analyses need: `draw_rows` to simulate, `compute_class_cdf` for error rates, and `expect` or
    `cell_moments` for population fits and influence. Its classes are 0, 1, ...
    """

    def match_mixture(self) -> "GaussianMixture":
        """Return normal classes with the same priors, and similar locations and scales.

        Only the priors must be exact. The rest gives solvers their initial values and scales.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `match_mixture`.")

    def draw_rows(self, key: PRNGKeyArray, codes: Int[Array, " n"]) -> Float[Array, "n p"]:
        """Draw one random row from each of the classes `codes`.

        Args:
            key: A JAX key.
            codes: The class of each row.

        Returns:
            The rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `draw_rows` to be sampled.")

    def compute_class_cdf(
        self, direction: Float[Array, " p"], threshold: Float[Array, ""]
    ) -> Float[Array, " c"]:
        """Compute P(direction . x <= threshold | class), differentiably in both arguments.

        Args:
            direction: A vector of any length and sign.
            threshold: One number.

        Returns:
            The probability in each class.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `compute_class_cdf` for error rates and "
            "`mass_below`."
        )

    @property
    def n_features(self) -> int:
        return self.match_mixture().n_features

    @property
    def n_classes(self) -> int:
        return self.match_mixture().n_classes

    def status(self) -> Int[Array, ""]:
        return self.match_mixture().status()

    @with_working_dtype
    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        compute_cdf = functools.partial(self.compute_class_cdf, jnp.asarray(direction))
        cdfs = jnp.vectorize(compute_cdf, signature="()->(c)")(threshold)
        return cdfs @ self.match_mixture().class_priors

    def compute_miss_rates(self, rule: Rule, choices: Int[Array, "c t"]) -> Float[Array, "c t"]:
        if not isinstance(rule, SupportsLinear) or rule.n_classes != 2:
            raise NotImplementedError(
                f"{type(self).__name__} must define `compute_miss_rates` for a "
                f"{type(rule).__name__} with {rule.n_classes} classes; the default covers one "
                "hyperplane."
            )
        linear = rule.linear()
        direction = linear.coef[:, 1] - linear.coef[:, 0]
        threshold = linear.origin @ direction + linear.intercept[0] - linear.intercept[1]
        first_rates = self.compute_class_cdf(direction, threshold)[:, None]
        rates = jnp.select([choices == 0, choices == 1], [1 - first_rates, first_rates], 1)
        return self.match_mixture().class_priors[:, None] * rates

    def draw(self, key: KeyLike, n: int | Sequence[int], *, fixed_sizes: bool = False) -> Sample:
        """Draw a labelled random sample. The call can be traced.

        Args:
            key: A JAX key or an integer.
            n: The number of rows, or the number in each class.
            fixed_sizes: Whether each class gets its share of `n`, rounded, rather than a random
                number of rows. With fixed sizes the rows come in the order of their classes.

        Returns:
            The sample, with the names of the model.
        """
        sizes = tuple(read_count(size, "n", 1) for size in np.atleast_1d(np.asarray(n, object)))
        if np.ndim(n) and len(sizes) != self.n_classes:
            raise ValueError(
                f"n must be one number, or one for each of {self.n_classes} classes, got {n!r}."
            )
        is_fixed = fixed_sizes or bool(np.ndim(n))
        sample = _draw_sample(self.anonymous(), read_key(key), sizes, is_fixed)
        columns, classes = self.get_names()
        return sample.copy_with(columns=columns, classes=classes or sample.classes)

    def _draw_labelled_rows(
        self, key: PRNGKeyArray, sizes: tuple[int, ...], is_fixed: bool
    ) -> tuple[Float[Array, "n p"], Int[Array, " n"]]:
        class_key, row_key = jax.random.split(key)
        priors = self.match_mixture().class_priors
        if is_fixed:
            codes = jnp.asarray(allocate_classes(priors, sizes), jnp.int32)
        else:
            codes = select_by_share(jax.random.uniform(class_key, sizes, jnp.float32), priors)
        return self.draw_rows(row_key, codes), codes


@with_working_dtype
@functools.partial(jit, static_argnums=(2, 3))
def _draw_sample(model: Model, key: PRNGKeyArray, sizes: tuple[int, ...], is_fixed: bool) -> Sample:
    x, codes = model._draw_labelled_rows(key, sizes, is_fixed)
    x = mask_failed_result(x, model.status() == Status.OK)
    return Sample(x).copy_with(y=codes, classes=tuple(range(model.n_classes)))


def select_by_share(uniform: Float[Array, " n"], shares: Float[Array, "*n m"]) -> Int[Array, " n"]:
    """Invert the cumulative distribution of `shares` at each number of (0, 1)."""
    cumulative_shares = jnp.cumsum(shares, axis=-1)
    return (uniform[:, None] * cumulative_shares[..., -1:] > cumulative_shares[..., :-1]).sum(
        axis=1, dtype=jnp.int32
    )


def allocate_classes(priors: Float[Array, " c"], sizes: tuple[int, ...]) -> ArrayLike:
    """Return sorted class codes, for a size per class or for one total split by `priors`."""
    if len(sizes) > 1:
        return np.repeat(np.arange(len(sizes)), sizes)
    return select_by_share((jnp.arange(sizes[0], dtype=priors.dtype) + 0.5) / sizes[0], priors)
