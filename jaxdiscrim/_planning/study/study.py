"""A planned study of two normal classes, or a grid of them (Barra, 1981)."""

from collections.abc import Callable
from typing import Any, Self

import jax
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.frames import Names, find_names, order_by_name
from jaxdiscrim._data.typing import NumbersLike
from jaxdiscrim._data.validation import require_valid
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._numerics.linalg.covariances import read_covariance
from jaxdiscrim._planning.study.grid import broadcast_batch_shape, map_grid
from jaxdiscrim._planning.study.setting import Setting
from jaxdiscrim._planning.study.validation import (
    read_design,
    read_difference,
    read_positive,
    read_prior,
)

_RANKS = {"mu": 1, "sigma": 2, "given_lam": 2, "given_lam1": 2, "n0": 0, "n1": 0, "prior1": 0}


class Study(Pytree):
    """Two normal classes, and how well their means will be estimated.

    The classes are N(mu0, sigma) and N(mu1, sigma). Their means are estimated independently, with
    covariances `lam / n0` and `lam1 / n1`, and put into the linear discriminant. The leading axes
    of all arguments broadcast, so one study is a grid of settings. Frames and series are
    matched by name, and put in the order of `sigma`.

    Args:
        mu: The difference mu1 - mu0. Its last axis is the features.
        sigma: The covariance within a class.
        lam: n times the covariance of an estimated mean, which may be singular. The default,
            `sigma`, is that of n complete rows; functions such as `pattern_design` give others.
        n0: The size of class 0, any positive number.
        n1: The size of class 1.
        prior1: The probability that a new row is of class 1.
        lam1: The `lam` of class 1, if it differs.
        known_covariance: Whether the rule uses the true `sigma`, as in Barra's paper. If not, it
            is ordinary LDA: complete rows, and their pooled covariance.

    Raises:
        ValueError: For an invalid value, with its grid index. Traced, it gives NaN results.

    Example:
        >>> import jaxdiscrim as jd
        >>> study = jd.Study([2.0, 0.0], [[1, 0], [0, 1]], n0=[10, 100], n1=[10, 100])
        >>> study.shape, study.bayes_error.round(4).tolist()
        ((2,), [0.1587, 0.1587])
    """

    mu: Float[Array, "*#grid k"]
    sigma: Float[Array, "*#grid k k"]
    given_lam: Float[Array, "*#grid k k"] | None
    given_lam1: Float[Array, "*#grid k k"] | None
    n0: Float[Array, "*#grid"]
    n1: Float[Array, "*#grid"]
    prior1: Float[Array, "*#grid"]
    known_covariance: bool = static()
    columns: Names | None = static(default=None)

    def __init__(
        self,
        mu: NumbersLike,
        sigma: NumbersLike,
        lam: NumbersLike | None = None,
        n0: NumbersLike = 20,
        n1: NumbersLike = 20,
        prior1: NumbersLike = 0.5,
        *,
        lam1: NumbersLike | None = None,
        known_covariance: bool = True,
    ) -> None:
        columns = find_names(sigma, mu, lam, lam1)
        difference = read_difference(mu, columns)
        k = difference.shape[-1]
        self._store(
            mu=difference,
            sigma=read_covariance(sigma, "sigma", k, columns=columns),
            given_lam=read_design(lam, "lam", k, columns),
            given_lam1=read_design(lam1, "lam1", k, columns),
            n0=read_positive(n0, "n0"),
            n1=read_positive(n1, "n1"),
            prior1=read_prior(prior1),
            known_covariance=bool(known_covariance),
            columns=columns,
        )
        self._require_grid()
        if not known_covariance:
            self._require_ordinary_lda()

    @property
    def lam(self) -> Float[Array, "*#grid k k"]:
        return self.sigma if self.given_lam is None else self.given_lam

    @property
    def lam1(self) -> Float[Array, "*#grid k k"]:
        return self.lam if self.given_lam1 is None else self.given_lam1

    @property
    def n_features(self) -> int:
        return self.mu.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid, and of every result."""
        return broadcast_batch_shape(jax.tree.leaves(self), self.ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        """For each leaf, how many trailing axes belong to one setting."""
        return tuple(rank for name, rank in _RANKS.items() if getattr(self, name) is not None)

    @property
    def bayes_error(self) -> Float[Array, "*grid"]:
        """The error of the rule that knows the means: Barra's (1)."""
        return map_study(_compute_bayes_error, self)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some of the constructor's arguments changed.

        Args:
            **changes: New values for arguments of the constructor, by name.

        Returns:
            A new `Study`. It keeps `columns` if the number of features is unchanged.
        """
        copy = super().replace(**changes)
        has_same_feature_count = self.columns and copy.n_features == self.n_features
        return copy.copy_with(columns=self.columns) if has_same_feature_count else copy

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        ordered = {
            name: order_by_name(changes[name], self.columns, name, is_square=name != "mu")
            for name in changes.keys() & {"mu", "sigma", "lam", "lam1"}
            if self.columns
        }
        given = {"lam": self.given_lam, "lam1": self.given_lam1}
        return super()._merge_arguments(given | changes | ordered)

    def whiten(self) -> Setting:
        """A single setting, in the coordinates where `sigma` is the identity."""
        return Setting.whiten(
            self.mu,
            self.sigma,
            (self.given_lam, self.given_lam1),
            (self.n0, self.n1),
            self.prior1,
            self.known_covariance,
        )

    def __repr__(self) -> str:
        return super().__repr__().replace("given_", "")

    def _require_grid(self) -> None:
        try:
            is_grid = 0 not in self.shape
        except ValueError:
            is_grid = False
        if not is_grid:
            arrays = {name.removeprefix("given_"): getattr(self, name) for name in _RANKS}
            shapes = {name: array.shape for name, array in arrays.items() if array is not None}
            raise ValueError(
                f"The leading axes of a Study must broadcast to a grid that is not empty, got "
                f"shapes {shapes}. To cross two arguments, give one another axis: `n0[:, None]`."
            )

    def _require_ordinary_lda(self) -> None:
        if self.given_lam is not None or self.given_lam1 is not None:
            raise ValueError(
                "known_covariance=False describes complete rows; lam and lam1 must be None."
            )
        total, min_total = self.n0 + self.n1, self.n_features + 2
        requirement = (
            f"at least {min_total} to estimate the covariance of {self.n_features} features"
        )
        require_valid(total >= min_total, total, "n0 + n1", requirement)


@with_working_dtype
def map_study(function: Callable[[Study], Any], study: Study) -> Any:
    """A module-level `function` of one setting, at every setting of a study."""
    require_study(study)
    tile_size = choose_block_size(study.n_features**2 + 16, 2**21)
    return map_grid(function, study, study.ranks, tile_size)


def require_study(study: Any) -> None:
    """Raise `TypeError` for anything but a `Study`."""
    if not isinstance(study, Study):
        raise TypeError(f"study must be a Study, got {study!r}; pass `Study(mu, sigma, ...)`.")


def _compute_bayes_error(study: Study) -> Float[Array, ""]:
    setting = study.whiten()
    return setting.report(setting.boundary.bayes_error)
