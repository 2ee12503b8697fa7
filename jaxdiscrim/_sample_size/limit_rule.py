"""The rule that a procedure gives with unlimited training data."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxdiscrim._analysis.resampling.simulation import SimulationDesign, make_template_sample
from jaxdiscrim._core.status import Status
from jaxdiscrim._distributions.models.base import Model
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.population import fit_population, prepare_for_model
from jaxdiscrim._fitting.procedure import Procedure, fit_without_warnings, read_sample
from jaxdiscrim._rules.base import Rule

_SAMPLE_ROWS = 2**16
_MAX_SAMPLE_CELLS = 2**22
_RELATIVE_STEP = 1e-6


def fit_limit_rule(procedure: Procedure, design: SimulationDesign) -> Rule:
    """The population fit where there is one, and otherwise the fit to a large sample."""
    if type(procedure).equations is not Procedure.equations:
        with contextlib.suppress(ValueError, NotImplementedError):
            prepared, model = prepare_for_model(procedure, design.train)
            if type(procedure).approximate is not Procedure.approximate:
                rule, is_root = _try_approximation(prepared, model)
                if is_root:
                    return rule.anonymous()
            if (fit := fit_population(prepared, model)).status == Status.OK:
                return fit.rule.anonymous()
    row_count = min(_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // design.train.n_features)
    draw = design.train.draw(design.key, row_count, fixed_sizes=True)
    sample = make_template_sample(design.copy_with(n=row_count)).copy_with(x=draw.x, y=draw.y)
    fit = fit_without_warnings(procedure, read_sample(procedure, sample), design.key)
    return fit.rule.anonymous()


@with_working_dtype
@jit
def _try_approximation(procedure: Procedure, model: Model) -> tuple[Rule, Bool[Array, ""]]:
    """The rule of `approximate`, and whether that solves the equations, as class moments do.

    Newton's method would take a Jacobian, which for QDA costs more than the whole simulation.
    """
    params = procedure.approximate(model)
    shifted = jax.tree.map(lambda leaf: leaf * (1 + _RELATIVE_STEP), params)

    def is_negligible(residual: Array, shifted_residual: Any) -> Array:
        return abs(residual).max() <= abs(shifted_residual - residual).max()

    checks = jax.tree.map(
        is_negligible, procedure.equations(params, model), procedure.equations(shifted, model)
    )
    return procedure.rule(params), jnp.array(jax.tree.leaves(checks)).all()
