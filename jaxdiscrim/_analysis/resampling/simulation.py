"""The error of a procedure at a finite sample size, by fitting it to many simulated samples."""

import functools
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxdiscrim._analysis.error.error_rate import error_rate
from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._analysis.resampling.simulation_result import Simulation
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.costs import CostMatrix, CostsLike, read_costs
from jaxdiscrim._data.validation import KeyLike, read_count, read_key
from jaxdiscrim._distributions.models.base import Model
from jaxdiscrim._distributions.models.gaussian_error import count_error_entries
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.batching import iterate_batches
from jaxdiscrim._execution.blocks import choose_block_size, map_blocks
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.custom_jvp import forbid_derivative
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.precision import with_dtype_and_cost, with_working_dtype
from jaxdiscrim._fitting.kernel import fit_with_status
from jaxdiscrim._fitting.procedure import Procedure, read_sample
from jaxdiscrim._metrics.costs import check_costs, prepare_costs
from jaxdiscrim._metrics.misclassification import compute_min_error

_MAX_CELLS = 2**30
_ENTRIES_PER_BLOCK = 2**22
_SECONDS_PER_DRAW = 4e-8


class SimulationDesign(Pytree):
    """How each replicate is drawn and scored."""

    model: Model
    train: Model
    key: PRNGKeyArray
    n: int | tuple[int, ...] = static()
    fixed_sizes: bool = static()
    costs: CostMatrix | None = None

    def anonymous(self) -> Self:
        return self.copy_with(model=self.model.anonymous(), train=self.train.anonymous())

    def draw(self, index: UInt32[Array, ""]) -> tuple[Sample, PRNGKeyArray]:
        """The training sample of a replicate, and the key of its fit."""
        data_key, fit_key = replicates.derive_replicate_keys(self.key, index)
        return self.train.draw(data_key, self.n, fixed_sizes=self.fixed_sizes), fit_key


def simulate(
    procedure: Procedure | Sequence[Procedure] | Mapping[Hashable, Procedure],
    model: Model,
    n: int | Sequence[int],
    n_replicates: int = 1000,
    train: Model | None = None,
    *,
    costs: CostsLike | None = None,
    fixed_sizes: bool = False,
    key: KeyLike = 0,
    start: int = 0,
    mesh: Mesh | None = None,
) -> Simulation:
    """Fit a procedure to many random samples, and score each rule by its exact `error_rate`.

    A replicate's sample and fit depend only on `key` and its index. The call works under `jit`
    and `vmap`. It has no derivative: the draws and the assignments are discontinuous.

    Args:
        procedure: A procedure; or a list, or a mapping by name, of several that use the same draws.
        model: The distribution under which the rules are scored.
        n: The total row count of each sample, or the row count of each class.
        n_replicates: The number of samples.
        train: The training distribution, such as `Contaminated(model, ...)`. By default `model`.
        costs: `costs[true, predicted]` in the class order of `model`, or a frame by class name.
            The errors are then expected costs. The procedures keep their own `costs`.
        fixed_sizes: Whether each class, and the outliers, get their fraction of n, rounded,
            rather than a random number of rows.
        key: A JAX key or an integer.
        start: The index of the first replicate. Runs over separate ranges can be joined by
            `Simulation.combine`.
        mesh: Devices to shard the replicates over.

    Returns:
        The error rate and status of each replicate, for each procedure.

    Raises:
        ValueError: If every fit of a procedure fails. If only some do, they are counted, left out
            of the mean, and warned of.

    Example:
        >>> import jaxdiscrim as jd
        >>> result = jd.simulate(jd.LDA(), jd.GaussianMixture([-1, 1]), 40)
        >>> print(f"{result.mean:.2f}", result.errors.shape)
        0.17 (1000,)
    """
    names, procedures = read_procedures(procedure)
    indices = replicates.make_replicate_indices(n_replicates, start)
    design = read_simulation_design(model, model if train is None else train, n, fixed_sizes, key)
    design = design.copy_with(costs=prepare_costs(read_costs(costs), model))
    template, design = make_template_sample(design), design.anonymous()
    runs = []
    for name, member in zip(names, procedures, strict=True):
        if member.supervised and design.train.n_classes != model.n_classes:
            raise ValueError(
                f"train has {design.train.n_classes} classes, but model has {model.n_classes}."
            )
        if replicates.is_untraceable(member):
            errors, status, converged = _simulate_on_host(
                member, design, indices, template.columns, template.classes
            )
        else:
            prepared = member.prepare(read_sample(member, template))
            errors, status, converged = _simulate_on_device(prepared, design, indices, mesh)
        replicates.report_failures(status, converged, str(name))
        runs.append((errors, status))
    is_single = isinstance(procedure, Procedure)
    errors, status = (
        runs[0] if is_single else map(get_array_module(runs).array, zip(*runs, strict=True))
    )
    return Simulation(
        errors, status, indices, _compute_checksum(procedures, design), names, costs is not None
    )


def _estimate_seconds(
    procedure: Procedure, design: SimulationDesign, indices: np.ndarray, *_: Any
) -> float:
    n, p = int(np.sum(design.n)), design.model.n_features
    fit_seconds = procedure.estimate_cpu_seconds(n, p, design.model.n_classes)
    return len(indices) * (fit_seconds + n * (p + 1) * _SECONDS_PER_DRAW)


@with_dtype_and_cost(_estimate_seconds)
def _simulate_on_device(
    procedure: Procedure, design: SimulationDesign, indices: np.ndarray, mesh: Mesh | None
) -> Any:
    procedure, design = forbid_derivative(
        (procedure, design),
        "simulate has no derivative, as its draws and assignments are discontinuous; use "
        "`excess_error`, or finite differences with one key.",
    )
    shape = int(np.sum(design.n)), design.model.n_features
    return replicates.map_fit_batches(
        _simulate_batch, (procedure, design), indices, procedure, shape, mesh
    )


def _simulate_batch(
    job: tuple[Procedure, SimulationDesign], indices: UInt32[Array, " b"]
) -> tuple[Array, ...]:
    procedure, design = job

    def fit_replicate(index: Array) -> tuple[Any, Array, Any]:
        sample, key = design.draw(index)
        sample = read_sample(procedure, sample)
        fit = fit_with_status(procedure, sample, key)
        return fit.rule, fit.status, fit.has_converged()

    rules, status, converged = jax.vmap(fit_replicate)(indices)
    score = functools.partial(compute_min_error, model=design.model, costs=design.costs)
    block_size = choose_block_size(count_error_entries(rules), _ENTRIES_PER_BLOCK)
    # A CPU is fastest on one large error at a time.
    is_batched = is_gpu() or len(indices) <= block_size
    errors = (
        map_blocks(jax.vmap(score), rules, block_size) if is_batched else jax.lax.map(score, rules)
    )
    status_codes = design.model.status(), design.train.status(), check_costs(design.costs), status
    is_valid = ~jnp.isnan(errors)
    status = find_first_failure(*status_codes, (is_valid, Status.OVERFLOW))
    return mask_failed_result(errors, status == Status.OK), status, converged


@with_working_dtype
def _simulate_on_host(
    procedure: Procedure, design: SimulationDesign, indices: np.ndarray, columns: Any, classes: Any
) -> Any:
    def fit_replicate(index: Any) -> tuple[Any, int, Any]:
        sample, key = draw_replicate(design, index)
        fit = replicates.try_fit(procedure, sample.copy_with(columns=columns, classes=classes), key)
        if fit is None:
            return np.nan, Status.BAD_DATA, False
        return (
            error_rate(fit.rule.anonymous(), design.model, costs=design.costs),
            Status.OK,
            fit.has_converged(),
        )

    runs = [fit_replicate(indices[row]) for (row,) in iterate_batches(len(indices), 1, "fit")]
    return tuple(map(np.array, zip(*runs, strict=True)))


draw_replicate = jit(SimulationDesign.draw)


def read_procedures(argument: Any) -> tuple[tuple[Hashable, ...], list[Procedure]]:
    candidates = argument.values() if isinstance(argument, Mapping) else argument
    procedures = list(candidates) if isinstance(candidates, Iterable) and candidates else [argument]
    for procedure in procedures:
        replicates.require_procedure(procedure)
    names = (
        argument
        if isinstance(argument, Mapping)
        else (type(member).__name__ for member in procedures)
    )
    return tuple(names), procedures


def read_simulation_design(
    model: Any, train: Any, n: Any, fixed_sizes: bool, key: KeyLike
) -> SimulationDesign:
    for name, distribution in (("model", model), ("train", train)):
        if not isinstance(distribution, Model):
            raise TypeError(
                f"{name} must be a Model, such as a GaussianMixture, got "
                f"{type(distribution).__name__}; for data use `bootstrap` or `cross_validate`."
            )
    columns, classes = model.get_names()
    classes = classes if train.n_classes == model.n_classes else None
    train = train.align_names(columns, classes, "train")
    if train.n_features != model.n_features:
        raise ValueError(
            f"train has {train.n_features} features, but model has {model.n_features}."
        )
    sizes = tuple(read_count(size, "n") for size in n) if np.ndim(n) else read_count(n, "n")
    if np.sum(sizes) * model.n_features > _MAX_CELLS:
        raise ValueError(f"A sample may contain at most {_MAX_CELLS} numbers, but n is {n}.")
    return SimulationDesign(model, train, read_key(key), sizes, bool(fixed_sizes))


def make_template_sample(design: SimulationDesign) -> Sample:
    """A sample of the simulated shape, to validate settings and compute exact row counts."""
    n, classes = int(np.sum(design.n)), tuple(range(design.train.n_classes))
    x = np.broadcast_to(0.0, (n, design.train.n_features))
    sample = Sample(x, np.arange(n) % len(classes), classes=classes)
    columns, names = (
        a or b for a, b in zip(design.train.get_names(), design.model.get_names(), strict=True)
    )
    return sample.copy_with(
        columns=columns, classes=names if len(names or ()) == len(classes) else classes
    )


def _compute_checksum(procedures: list[Procedure], design: SimulationDesign) -> Any:
    if not is_concrete(procedures, design):
        return np.uint32(0)
    with jax.core.eval_context():
        serializable_design = design.copy_with(key=jax.random.key_data(design.key))
    leaves, structure = jax.tree.flatten((procedures, serializable_design))
    leaf_bytes = b"".join(np.asarray(leaf).tobytes() for leaf in leaves)
    return np.uint32(zlib.crc32(str(structure).encode() + leaf_bytes))
