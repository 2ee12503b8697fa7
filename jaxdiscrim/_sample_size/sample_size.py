"""The entry point that chooses among the ways to plan a sample size."""

from typing import Any

from jaxdiscrim._analysis.resampling.replicates import require_procedure, require_supervised
from jaxdiscrim._analysis.resampling.simulation import read_simulation_design
from jaxdiscrim._data.costs import CostsLike, read_costs
from jaxdiscrim._data.labels import require_unambiguous_order
from jaxdiscrim._data.typing import LabelsLike, ScalarLike, TableLike
from jaxdiscrim._data.validation import KeyLike, read_count, require_eager
from jaxdiscrim._distributions.models.base import Model
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.procedure import Procedure, read_sample
from jaxdiscrim._metrics.costs import prepare_costs
from jaxdiscrim._planning.optimization.normal_classes import NormalStudy
from jaxdiscrim._planning.optimization.sample_size_result import SampleSize, Target
from jaxdiscrim._planning.study.validation import read_number
from jaxdiscrim._procedures.discriminant.lda import LDA
from jaxdiscrim._sample_size.model_plan import plan_by_simulation
from jaxdiscrim._sample_size.pilot_plan import PilotPlanner


def sample_size(
    distance: ScalarLike | None = None,
    n_features: int | None = None,
    excess: ScalarLike | None = None,
    *,
    error: ScalarLike | None = None,
    probability: ScalarLike | None = None,
    prior1: ScalarLike = 0.5,
    ratio: ScalarLike = 1.0,
    known_covariance: bool = False,
    pilot: tuple[TableLike, LabelsLike] | Sample | None = None,
    procedure: Procedure | None = None,
    model: Model | None = None,
    train: Model | None = None,
    fixed_sizes: bool = False,
    costs: CostsLike | None = None,
    n_replicates: int | None = None,
    key: KeyLike = 0,
) -> SampleSize:
    """The smallest sample with which a procedure reaches a target error.

    The classes are described in one of three ways. With `distance` and `n_features` the size is
    for LDA on two normal classes, from the distribution of its error at finite sizes. With `model`
    the procedure is simulated. With `pilot` the size comes from the pilot's learning curve; but for
    two classes with no `procedure` or `costs`, from normal theory if that agrees with the curve.

    Args:
        distance: The Mahalanobis distance D between two normal classes.
        n_features: The number of features.
        excess: How far the error may exceed the Bayes error. Where that is not known, as for a
            `Contaminated` model or a learning curve, the procedure's error with unlimited data.
        error: The error to reach, instead of `excess`.
        probability: The probability, up to 0.999, with which the rule from one sample must reach
            the target. By default the target is for the expected error.
        prior1: The probability that a new row is of class 1, which the rule knows. Like `ratio` and
            `known_covariance`, it is only for two classes with no `procedure`, `model` or `costs`.
        ratio: n1 / n0. By default the classes are equal, whatever the priors.
        known_covariance: Whether the rule uses the true covariance, as in Barra's paper. Ordinary
            LDA estimates it, and needs about twice the rows.
        pilot: Labelled data `(x, y)`, with any number of classes and columns. Where `ratio` does
            not apply, the plan keeps the class shares of the pilot.
        procedure: The procedure to plan for, with `model` or `pilot`. By default LDA.
        model: The distribution under which the rules are scored.
        train: The distribution of the training rows, such as `Contaminated(model, ...)`. By default
            `model`.
        fixed_sizes: Whether each class of `train` gets its share of the rows, rounded, rather than
            a random number.
        costs: `costs[true, predicted]`, or a frame by class name. The target is then an expected
            cost. A given `procedure` keeps its own `costs`; the default one takes these.
        n_replicates: The number of fits at each size. By default 200 for a pilot; for a model,
            from 250 to 2,000, aiming at a standard error of 1.5% in the size. A `probability`
            near 1 takes more.
        key: A JAX key or an integer, for the simulated samples or the pilot's subsamples.

    Returns:
        A `SampleSize` with the rows in all and by class, an interval, and the expected error.

    Raises:
        ValueError: If the target cannot be reached, or not within the limits on the size.

    Example:
        >>> import jaxdiscrim as jd
        >>> size = jd.sample_size(distance=2.0, n_features=10, excess=0.01)
        >>> size.n0, size.n1
        (117, 117)
    """
    require_eager("sample_size", "`exact_error` and `monte_carlo_error` can")
    prior, size_ratio = read_number(prior1, "prior1", below=1), read_number(ratio, "ratio")
    _require_one_source(distance, n_features, pilot, model)
    target = Target.read(excess, error, probability, costs is not None)
    normal_options = {
        "prior1": prior != 0.5,
        "ratio": size_ratio != 1,
        "known_covariance": bool(known_covariance),
    }
    if model is not None:
        _reject_options(normal_options, "with `model`, whose priors give the class shares")
        procedure = LDA(costs=costs) if procedure is None else procedure
        require_procedure(procedure)
        design = read_simulation_design(
            model, model if train is None else train, 1, fixed_sizes, key
        )
        design = design.copy_with(costs=prepare_costs(read_costs(costs), model))
        return plan_by_simulation(procedure, design, target, n_replicates)
    _reject_options({"train": train is not None, "fixed_sizes": fixed_sizes}, "without `model`")
    if pilot is None:
        options = {"procedure": procedure, "costs": costs, "n_replicates": n_replicates}
        context = "with `distance`; describe the classes by `model=GaussianMixture(...)`"
        _reject_options({name: value is not None for name, value in options.items()}, context)
        study = NormalStudy(
            read_count(n_features, "n_features"), prior, size_ratio, known_covariance
        )
        return study.find_size(read_number(distance, "distance"), target)
    sample = _read_pilot(pilot, procedure)
    planner = PilotPlanner(sample, target, costs, n_replicates, key)
    if procedure is not None or costs is not None or sample.n_classes != 2:
        context = (
            "to a pilot with a `procedure`, `costs` or over two classes, which keeps its shares"
        )
        _reject_options(normal_options, context)
        return planner.plan_procedure(procedure)
    if (prior, size_ratio) != (0.5, 1):
        remedy = "state the order with `pilot=Sample(x, y, classes=...)`"
        require_unambiguous_order(sample.declared_order, "The class of prior1 and ratio", remedy)
    return planner.plan_two_classes(
        NormalStudy(sample.n_features, prior, size_ratio, known_covariance)
    )


def _require_one_source(distance: Any, n_features: Any, pilot: Any, model: Any) -> None:
    source_count = sum(source is not None for source in (distance, pilot, model))
    if source_count != 1 or (distance is None) != (n_features is None):
        raise ValueError(
            "Pass either `distance` and `n_features`, or `pilot=(x, y)`, or `model`; got "
            f"distance={distance}, n_features={n_features}, a pilot of type "
            f"{type(pilot).__name__} and a model of type {type(model).__name__}."
        )


def _reject_options(is_given: dict[str, bool], context: str) -> None:
    if names := [name for name, value in is_given.items() if value]:
        raise ValueError(f"`{names[0]}` does not apply {context}.")


def _read_pilot(pilot: Any, procedure: Procedure | None) -> Sample:
    if not isinstance(pilot, Sample | tuple) or (isinstance(pilot, tuple) and len(pilot) != 2):
        raise TypeError(f"pilot must be a pair (x, y), got {type(pilot).__name__}.")
    procedure = LDA() if procedure is None else procedure
    require_supervised(procedure)
    return read_sample(procedure, *(pilot if isinstance(pilot, tuple) else (pilot,)))
