"""Finding where a function of a point has kinks and jumps, by reading its jaxpr.

Each comparison, `max` or `abs` that depends on the point is a switch. Its level is a smooth
function of the point that changes sign where the switch does.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Bool, Float

MAX_LEVELS = 1024
_JUMPS = {"lt", "le", "gt", "ge", "sign"}
_KINKS = {"max", "min", "abs", "clamp", "reduce_max", "reduce_min"}
_UNSUPPORTED = {"argmax", "argmin", "sort", "top_k", "floor", "ceil", "round", "rem"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_LOOPS = {"scan", "while", "cond"}
# These are smooth, although they are computed with switches.
_SMOOTH_CALLS = {"logaddexp", "_logsumexp_impl", "_softmax", "log_softmax", "log_ndtr"}
_TRANSCENDENTAL = {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "sqrt", "rsqrt", "cbrt"),
    *("tanh", "sinh", "cosh", "sin", "cos", "tan", "atan", "atan2", "asinh", "erf", "erfc"),
}
_SIGN_PRESERVING = {"add", "mul", "reduce_sum", "sqrt", "broadcast_in_dim", "reshape"}


class _Step(NamedTuple):
    """An equation of the inlined jaxpr. Its operands are indices into one list of values."""

    equation: Any
    inputs: list[int]
    outputs: list[int]

    @property
    def name(self) -> str:
        return self.equation.primitive.name


@dataclasses.dataclass(eq=False)
class Switches:
    """The switches of a function of a point x and other arguments.

    Attributes:
        is_polynomial: Whether the function applies only arithmetic to x.
    """

    steps: list[_Step] = dataclasses.field(default_factory=list)
    switches: list[_Step] = dataclasses.field(default_factory=list)
    values: list[Any] = dataclasses.field(default_factory=list)
    inputs: list[int] = dataclasses.field(default_factory=list)
    outputs: list[int] = dataclasses.field(default_factory=list)
    structure: Any = None
    is_polynomial: bool = True

    @classmethod
    def from_function(cls, function: Callable[..., Any], *arguments: Any) -> "Switches":
        """Trace `function(x, *others)`. Raise for a discontinuity that has no level."""
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self = cls(structure=jax.tree.structure(shapes))
        self.inputs = [self._add_value(None) for _ in arguments]
        self.outputs = self._inline_jaxpr(jaxpr, self.inputs, {self.inputs[0]})
        self._find_switches()
        if len(self.is_jump) > MAX_LEVELS:
            raise ValueError(
                f"The integrand has {len(self.is_jump)} comparisons and kinks, and the limit is "
                f"{MAX_LEVELS}; take its boundaries from `integrate_cells`."
            )
        return self

    @property
    def is_jump(self) -> Bool[np.ndarray, " m"]:
        """Whether each level may mark a jump, rather than a kink."""
        is_jump = np.array([step.name in _JUMPS for step in self.switches], bool)
        return is_jump.repeat([_count_levels(step) for step in self.switches])

    def compute_levels(self, *arguments: Any) -> Float[Array, " m"]:
        values = self._run_steps([i for step in self.switches for i in step.inputs], arguments)
        levels = [_compute_levels(s, [values[i] for i in s.inputs]) for s in self.switches]
        return jnp.concatenate([level.ravel() for level in levels]).astype(arguments[0].dtype)

    def evaluate_flipped(self, flips: Bool[Array, " m"], *arguments: Any) -> Any:
        """Evaluate the function with the jumps of the selected levels on their other sides."""
        ends = np.cumsum([_count_levels(step) for step in self.switches])
        masks = {
            step.outputs[0]: mask
            for step, mask in zip(self.switches, jnp.split(flips, ends[:-1]), strict=True)
            if step.name in _JUMPS
        }
        values = self._run_steps(self.outputs, arguments, masks)
        return jax.tree.unflatten(self.structure, [jnp.asarray(values[i]) for i in self.outputs])

    def _add_value(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _inline_jaxpr(self, closed: Any, inputs: list[int], varying: set[int]) -> list[int]:
        """Append the steps of a jaxpr, and of the calls in it that depend on x."""
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        indices = dict(zip(jaxpr.constvars, map(self._add_value, constants), strict=True))
        indices.update(zip(jaxpr.invars, inputs, strict=True))

        def find_index(atom: Any) -> int:
            return self._add_value(atom.val) if isinstance(atom, core.Literal) else indices[atom]

        for equation in jaxpr.eqns:
            operands, parameters = list(map(find_index, equation.invars)), equation.params
            is_varying = not varying.isdisjoint(operands)
            is_call = equation.primitive.name in _CALLS
            if is_varying and is_call and parameters.get("name") not in _SMOOTH_CALLS:
                body = parameters["call_jaxpr" if "call_jaxpr" in parameters else "jaxpr"]
                results = self._inline_jaxpr(body, operands, varying)
            else:
                results = [self._add_value(None) for _ in equation.outvars]
                self.steps.append(_Step(equation, operands, results))
                varying.update(results if is_varying else ())
            indices.update(zip(equation.outvars, results, strict=True))
        return list(map(find_index, jaxpr.outvars))

    def _find_switches(self) -> None:
        """Propagate to each value that depends on x the indices of the switches that affect it."""
        sources: dict[int, set[int]] = {self.inputs[0]: set()}
        non_negative: set[int] = set()
        for index, step in enumerate(self.steps):
            if sources.keys().isdisjoint(step.inputs):
                continue
            found = set[int]().union(*(sources.get(i, ()) for i in step.inputs))
            is_float = any(
                i in sources and jnp.issubdtype(atom.aval.dtype, jnp.floating)
                for i, atom in zip(step.inputs, step.equation.invars, strict=True)
            )
            # The guard of a norm compares it with zero, and never switches on an open set.
            is_guard = step.name not in ("reduce_max", "reduce_min") and all(
                i in non_negative if i in sources else _is_zero(self.values[i]) for i in step.inputs
            )
            is_guard &= sum(i in sources for i in step.inputs) == 1
            if step.name == "stop_gradient":  # As in a softmax, whose shift cancels.
                found = {i for i in found if self.steps[i].name not in _KINKS}
            elif is_float and (step.name in _JUMPS | _KINKS or _is_unsupported(step.equation)):
                found |= set() if is_guard and step.name in _JUMPS | _KINKS else {index}
            if _is_non_negative(step, non_negative):
                non_negative.update(step.outputs)
            is_quotient = step.name == "div" and step.inputs[1] in sources
            if is_quotient or step.name in _TRANSCENDENTAL | _CALLS | _LOOPS:
                self.is_polynomial = False
            sources.update(dict.fromkeys(step.outputs, found))
        reached = set[int]().union(*(sources.get(i, ()) for i in self.outputs))
        self.switches = [self.steps[index] for index in sorted(reached)]
        if names := [step.name for step in self.switches if step.name not in _JUMPS | _KINKS]:
            raise ValueError(
                f"The integrand is discontinuous through `{names[0]}`, whose boundaries cannot be "
                "located. Write it with comparisons and `jnp.where`, outside JAX loops, or take "
                "the boundaries from `integrate_cells` or `mass_below`."
            )

    def _run_steps(
        self, targets: list[int], arguments: tuple[Any, ...], flips: dict[int, Array] | None = None
    ) -> list[Any]:
        """Evaluate only the steps that the values at `targets` need."""
        needed, steps, values = set(targets), [], list(self.values)
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        for index, argument in zip(self.inputs, arguments, strict=True):
            values[index] = argument
        for equation, inputs, outputs in reversed(steps):
            primitive = equation.primitive
            parameters = primitive.get_bind_params(equation.params)
            results = primitive.bind(*(values[i] for i in inputs), **parameters)
            if flips and outputs[0] in flips:
                opposite = ~results if results.dtype == bool else -results
                results = jnp.where(flips[outputs[0]].reshape(results.shape), opposite, results)
            for i, result in zip(
                outputs, results if primitive.multiple_results else [results], strict=True
            ):
                values[i] = result
        return values


def _is_zero(value: Any) -> bool:
    return value is not None and not isinstance(value, jax.core.Tracer) and not np.any(value)


def _is_non_negative(step: _Step, non_negative: set[int]) -> bool:
    is_square = step.name == "square" or step.equation.params.get("y") == 2
    is_square |= step.name == "mul" and step.inputs[0] == step.inputs[1]
    is_preserved = step.name in _SIGN_PRESERVING and non_negative.issuperset(step.inputs)
    return step.name in ("exp", "abs") or is_square or is_preserved


def _is_unsupported(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in _LOOPS:
        return any(map(_has_float_switch, _iterate_equations(equation)))
    is_truncation = name == "convert_element_type" and jnp.issubdtype(
        equation.params["new_dtype"], jnp.integer
    )
    return name in _UNSUPPORTED or is_truncation


def _has_float_switch(equation: Any) -> bool:
    return equation.primitive.name in _JUMPS | _KINKS | _UNSUPPORTED and jnp.issubdtype(
        equation.invars[0].aval.dtype,
        jnp.floating,
    )


def _iterate_equations(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    if equation.params.get("name") not in _SMOOTH_CALLS:
        for jaxpr in core.jaxprs_in_params(equation.params):
            for inner in jaxpr.eqns:
                yield inner
                yield from _iterate_equations(inner)


def _count_levels(step: _Step) -> int:
    operand, result = step.equation.invars[0].aval, step.equation.outvars[0].aval
    size = math.prod(result.shape)
    if step.name.startswith("reduce"):
        return size * math.comb(math.prod(operand.shape) // size, 2)
    return 2 * size if step.name == "clamp" else size


def _compute_levels(step: _Step, operands: list[Any]) -> Array:
    if step.name.startswith("reduce"):
        axes = step.equation.params["axes"]
        rows = jax.lax.collapse(jnp.moveaxis(operands[0], axes, range(len(axes))), 0, len(axes))
        first, second = np.triu_indices(len(rows), 1)
        return rows[first] - rows[second]
    if step.name == "clamp":
        return jnp.stack([operands[1] - operands[0], operands[1] - operands[2]])
    return jnp.asarray(operands[0] - operands[1] if len(operands) == 2 else operands[0])
