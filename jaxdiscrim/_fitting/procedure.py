"""The interface that a procedure implements, and the `fit` method that all procedures share."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self, cast, final, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import LIBRARY_TYPES, Pytree, static
from jaxdiscrim._core.status import (
    Status,
    has_nan,
    raise_if_failed,
    warn_user,
)
from jaxdiscrim._core.tracing import is_concrete, is_eager
from jaxdiscrim._data.factors import find_factors, require_no_identifier
from jaxdiscrim._data.missing import MISSING_POLICIES
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import KeyLike, read_choice, read_key, require_eager
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.qmc_samples import generate_qmc_sample
from jaxdiscrim._distributions.reduced_sample import ReducedSample, is_reducible
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.placement import is_faster_on_accelerator
from jaxdiscrim._execution.platforms import has_accelerator
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.fit import Fit, align_row_fields
from jaxdiscrim._fitting.kernel import attach_missing_policy, dispatch_fit, estimate_fit_seconds
from jaxdiscrim._fitting.population import fit_population, prepare_for_model
from jaxdiscrim._rules.base import Rule

QMC_SAMPLE_SIZE = 4096
_REMOVED_HOOKS = {
    "estimate": "name it `fit_sample`",
    "fit_quietly": "subclass `HostProcedure` and define `fit_sample`",
    "traceable": "subclass `HostProcedure`",
    "solve_evenly": "define `approximate`",
    "read": "check the data in `prepare`",
    "searches": "define `estimate_cpu_seconds`",
    "leave_one_out": "name it `predict_leave_one_out`",
}


def _fix_class_order(make_rule: Callable[..., Rule]) -> Callable[..., Rule]:
    """Wrap `Procedure.rule`, so that the classes of a supervised rule are never permuted."""

    @functools.wraps(make_rule)
    def make_ordered_rule(self: Any, params: Any) -> Rule:
        rule = make_rule(self, params)
        return rule.copy_with(clustering=False) if self.supervised and rule.clustering else rule

    return make_ordered_rule


class Procedure[F: Fit](Pytree):
    """An estimator of a classification rule from a distribution.

    A subclass declares its settings as fields and defines `solve`, `equations` and `rule`. Every
    analysis then works on it. Without `equations` it can still be simulated and cross-validated.

    Attributes:
        supervised: Whether the procedure needs labels.
        shardable: Whether `solve` adds its sums over `sample.shards`, as the integrals of a
            `Sample` do, and so can run on each device's own rows.
        can_marginalize: Whether it accepts `missing="marginalize"`, and so a sample with NaN.
        missing: The treatment of missing values: "raise"; "drop", to fit the complete rows and
            predict -1 or NaN for the others; or "marginalize", to use every observed cell.
    """

    supervised: ClassVar[bool] = False
    shardable: ClassVar[bool] = False
    can_marginalize: ClassVar[bool] = False

    missing: str = static(default="raise", kw_only=True, repr=False)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if removed_hooks := [name for name in _REMOVED_HOOKS if name in vars(cls)]:
            raise TypeError(
                f"{cls.__name__} defines `{removed_hooks[0]}`, which the library does not call; "
                f"{_REMOVED_HOOKS[removed_hooks[0]]}."
            )
        # An inherited `fit_sample` may run its own solver, and would ignore this one.
        if "solve" in vars(cls) and "fit_sample" not in vars(cls):
            base = HostProcedure if issubclass(cls, HostProcedure) else Procedure
            cls.fit_sample = base.fit_sample  # type: ignore[method-assign]
        if "rule" in vars(cls):
            cls.rule = _fix_class_order(cls.rule)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        text = super().__repr__()
        if self.missing == "raise":
            return text
        return f"{text[:-1]}{', ' * (text[-2] != '(')}missing={self.missing!r})"

    def read_missing(self, missing: str) -> str:
        """Check the `missing` argument of a constructor.

        Args:
            missing: "raise", "drop" or "marginalize".

        Returns:
            `missing`, if this procedure accepts it.
        """
        if (
            read_choice(missing, "missing", MISSING_POLICIES) != "marginalize"
            or self.can_marginalize
        ):
            return missing
        raise ValueError(
            f'{type(self).__name__} does not take missing="marginalize"; pass missing="drop", or '
            "use LDA, QDA or TrimmedKMeans."
        )

    def solve(self, sample: Sample, key: PRNGKeyArray) -> Any:
        """Estimate the parameters on a sample, by any method that JAX can trace.

        Args:
            sample: The data.
            key: The random key, for random starts.

        Returns:
            The parameters, as a pytree of floats.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `solve`.")

    def equations(self, params: Any, distribution: Distribution) -> Any:
        """Evaluate the estimating equations, using only the integrals of `distribution`.

        Args:
            params: The parameters, with the pytree structure that `solve` returns.
            distribution: The sample or model to integrate over.

        Returns:
            Residuals that are zero at the solution, one per parameter.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no estimating equations, so it has no population fit and "
            "no derivatives; use `simulate`, `bootstrap` or `cross_validate`."
        )

    def rule(self, params: Any) -> Rule:
        """Build the classification rule.

        Args:
            params: The parameters, with the pytree structure that `solve` returns.

        Returns:
            The rule that `params` define.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `rule`.")

    def report(self, params: Any, distribution: Distribution) -> F:
        """Build the result that `fit` returns.

        Args:
            params: The parameters, with the pytree structure that `solve` returns.
            distribution: The sample or model that was fitted.

        Returns:
            The fit, differentiable in `params`.
        """
        return cast(F, Fit(params, self.rule(params)))

    def prepare(self, distribution: Distribution) -> Self:
        """Check the settings against the data, and resolve those that need names or exact counts.

        This runs before compilation and before any cast, so it may raise on concrete values.

        Args:
            distribution: The sample or model to be fitted.

        Returns:
            The procedure with its settings resolved.
        """
        return self

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        """Check the prepared settings, which cannot raise when traced.

        Args:
            distribution: The sample or model to be fitted.

        Returns:
            A `Status` code.
        """
        return jnp.int32(Status.OK)

    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float:
        """Estimate the time of a fit, which determines whether host data are moved to a GPU.

        The default is the time of one pass for the class moments.

        Args:
            n_rows: The number of rows.
            n_features: The number of features.
            n_classes: The number of classes.

        Returns:
            The approximate time on one CPU core, in seconds.
        """
        return 1e-9 * n_rows * (20 + 2 * n_features + n_features**2 / 25)

    def approximate(self, model: Distribution) -> Any:
        """Compute the starting point of Newton's method for a population fit.

        The default runs `solve` on a quasi-Monte Carlo sample of `model`.

        Args:
            model: The model to be fitted.

        Returns:
            Parameters near the global solution.
        """
        return solve_qmc_sample(self, generate_qmc_sample(model, QMC_SAMPLE_SIZE))

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> F:
        """Run the kernel of `fit`. Override it to report solver diagnostics.

        Args:
            sample: The data.
            key: The random key, for random starts.

        Returns:
            The fit, without column or class names.
        """
        return self.report(self.solve(sample, key), sample)

    @final
    def fit(
        self,
        x: TableLike | Distribution,
        y: LabelsLike | None = None,
        *,
        weights: NumbersLike | None = None,
        key: KeyLike = 0,
        classes: LabelsLike | None = None,
    ) -> F:
        """Fit to data, or to the population that a model describes.

        Args:
            x: An array, nested list or frame; or a `Sample` or a model. A supervised procedure
                encodes the categorical and text columns of a frame as dummies.
            y: The labels, for a supervised procedure.
            weights: Row frequencies.
            key: A JAX key or an integer, for random starts.
            classes: The possible labels. Needed only when `y` is traced.

        Returns:
            The fit, with the parameters, the rule and the procedure's own fields.

        Raises:
            ValueError: For invalid input. Under a transformation, invalid values give a failed
                `status`, NaN and labels of -1 instead.
        """
        if isinstance(x, Distribution) and not isinstance(x, Sample):
            if y is not None or weights is not None:
                raise ValueError("x is a model, which has its own labels; leave out y and weights.")
            fit = fit_population(*prepare_for_model(self, x))
            raise_if_failed(fit.status, type(self).__name__)
            columns, names = x.get_names()
            fit = attach_missing_policy(
                fit.named(columns, names if self.supervised else None), self
            )
        else:
            sample = read_sample(self, x, y, weights=weights, classes=classes)
            fit = fit_without_warnings(self, sample.remove_dropped_rows(), key)
            fit = align_row_fields(fit, sample)
        for caveat in fit.caveats() if is_concrete(fit) else ():
            warn_user(caveat)
        return fit


class HostProcedure[F: Fit](Procedure[F]):
    """A procedure whose `solve` or `fit_sample` is never traced, and so may be any Python code.

    Analyses fit it one sample at a time, and reject it under a JAX transformation.
    """

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> F:
        require_eager(type(self).__name__)
        fit = with_working_dtype(Procedure.fit_sample)(self, sample, key)
        if has_nan(fit.rule):
            return fit.copy_with(status=np.int32(Status.OVERFLOW))
        return fit


@runtime_checkable
class SupportsLeaveOneOut(Protocol):
    """A procedure with a closed form for leave-one-out."""

    def predict_leave_one_out(self, sample: Sample) -> Int[Array, " n"] | None:
        """Predict each row's class code without that row: -1 to refit it, or None to refit all."""


@runtime_checkable
class SupportsPreciseRefit(Protocol):
    """A procedure that can do more than switch to float64 after a fit lost its precision."""

    def refit_precisely(self, sample: Sample, key: KeyLike) -> Any:
        """Fit again, as `fit_unchecked` does."""


@runtime_checkable
class SupportsReduction(Protocol):
    """A procedure that may depend on the rows only through their class moments."""

    def reduce_sample(self, sample: Sample) -> ReducedSample | None:
        """Return the moments that the fit needs, or None if these settings need the rows."""


def read_sample(
    procedure: Procedure, x: Any, y: Any = None, *, weights: Any = None, classes: Any = None
) -> Sample:
    """Read the arguments of `fit` as a checked sample. An unsupervised procedure ignores labels."""
    name, missing = type(procedure).__name__, procedure.read_missing(procedure.missing)
    if procedure.supervised and (x.y if isinstance(x, Sample) and y is None else y) is None:
        raise ValueError(f"{name} needs labels; pass them as `y`.")
    if not isinstance(x, Sample):
        labels = y if procedure.supervised else None
        x = Sample(x, labels, weights=weights, classes=classes, missing=missing)
    elif y is not None or weights is not None:
        raise ValueError("x is a Sample already; give the labels and weights to the Sample.")
    elif x.has_missing and (
        missing != "marginalize" or (x.y is not None and not procedure.supervised)
    ):
        x = x.replace(missing=missing, **({} if procedure.supervised else {"y": None}))
    for factor in find_factors(x.columns):
        if not procedure.supervised:
            raise ValueError(
                f"Column {factor.name!r} of x is a factor, which {name} cannot use; drop the "
                "column or convert it to numbers."
            )
        if is_concrete(x.weights):
            require_no_identifier(factor, x.size)
    return x if procedure.supervised else x.copy_with(y=None, classes=None, declared_order=None)


def solve_qmc_sample(procedure: Procedure, sample: Sample) -> Any:
    """Run `solve`, from a fixed seed, on a labelled quasi-Monte Carlo sample of a model."""
    sample = read_sample(procedure, sample)
    return procedure.prepare(sample).solve(sample, read_key(0))


def fit_without_warnings[F: Fit](procedure: Procedure[F], sample: Sample, key: KeyLike = 0) -> F:
    """Fit to a sample without warning of the fit's caveats, for analyses that fit many times."""
    fit = fit_unchecked(procedure, sample, key)
    if is_eager() and np.asarray(fit.status) == Status.PRECISION_LOST:
        if isinstance(procedure, SupportsPreciseRefit):
            fit = procedure.refit_precisely(sample, key)
        else:
            fit = fit_unchecked(procedure, sample.widen(), key)
    raise_if_failed(fit.status, type(procedure).__name__)
    if sample.given_weights is not None:
        fit = fit.scale_sums(sample.weight_scale)
    return fit.named(sample.columns, sample.classes)


def fit_unchecked[F: Fit](procedure: Procedure[F], sample: Sample, key: KeyLike) -> F:
    """Run the kernel once. The fit may have a failed `status`, and lacks the sample's names."""
    prepared = procedure.prepare(sample)
    if isinstance(prepared, HostProcedure):
        return attach_missing_policy(prepared.fit_sample(sample, read_key(key)), prepared)
    if (reduced := _reduce_large_sample(prepared, sample)) is not None:
        fit = dispatch_fit(prepared, reduced, read_key(key))
        if fit.status == Status.OK:
            return fit
    padded = pad_sample(prepared, sample)
    fit = dispatch_fit(prepared, padded, read_key(key))
    return fit if padded.weights is sample.weights else fit.remove_padding(sample)


def _reduce_large_sample(procedure: Procedure, sample: Sample) -> ReducedSample | None:
    if not (is_reducible(sample) and is_library_procedure(procedure)):
        return None
    seconds = estimate_fit_seconds(procedure, sample)
    if has_accelerator() and is_faster_on_accelerator(seconds, sample.x.nbytes):
        return None
    return procedure.reduce_sample(sample) if isinstance(procedure, SupportsReduction) else None


def pad_sample(procedure: Procedure, sample: Sample) -> Sample:
    """The anonymous sample for a kernel: padded, unless a user's code could depend on its shape."""
    return sample.pad_rows() if is_library_procedure(procedure) else sample.anonymous()


def is_library_procedure(procedure: Procedure) -> bool:
    """Whether the library defines the class of `procedure`, and of each procedure in it."""
    nested = (value for value in vars(procedure).values() if isinstance(value, Procedure))
    is_library_type = LIBRARY_TYPES.get(type(procedure).__name__) is type(procedure)
    return is_library_type and all(map(is_library_procedure, nested))
