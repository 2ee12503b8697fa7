"""The result of a stepwise search, in the user's own columns and labels."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiscrim._core.pytree import static
from jaxdiscrim._data.costs import CostMatrix
from jaxdiscrim._data.factors import get_source_columns
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._metrics.score_bounds import Bounds
from jaxdiscrim._procedures.discriminant.indicator import IndicatorFit
from jaxdiscrim._procedures.discriminant.lda_fit import LDAFit
from jaxdiscrim._procedures.stepwise.search import Steps, format_group
from jaxdiscrim._procedures.stepwise.sweep_operator import Tableau
from jaxdiscrim._rules.base import get_table_fields
from jaxdiscrim._rules.costs import apply_costs, apply_costs_to_indicators
from jaxdiscrim._rules.rules import ABSENT_CLASS_SCORE, LinearRule


class StepwiseFit(Fit):
    """The result of `Stepwise.fit`.

    `rule` and `predict` take the original columns, and predict the most frequent original label of
    the chosen group. A frame needs only `features`; an array may hold NaN in the other columns.

    Attributes:
        features: The chosen columns, by name or position, in order of entry.
        groups: The original labels in each group.
        steps: The moves.
        group_rule: The rule that scores the groups.
        residual_variance: v of the indicator regression on these columns and groups.
        rho_squared: Its rho squared.
        bounds: Its in-sample bounds, which concern the groups. None if the final rule is LDA.
        left_out: The same by leave-one-out with the selection held fixed, which is still
            optimistic. None if the final rule is LDA.
        initial_variance: v before the first move.
        target: The stopping threshold for v.
        notes: The caveats of the final regression or LDA.
    """

    features: Names = static()
    groups: tuple[Names, ...] = static()
    steps: Steps = static()
    group_rule: LinearRule
    residual_variance: Float[Array, ""]
    rho_squared: Float[Array, ""]
    bounds: Bounds | None
    left_out: Bounds | None
    initial_variance: float
    target: float
    notes: tuple[str, ...] = static()

    @property
    def reached_target(self) -> bool:
        return bool(self.residual_variance < self.target)

    @property
    def class_groups(self) -> Int[np.ndarray, " c"]:
        """The index in `groups` of each of `classes`, or -1 for a class that had no rows."""
        index = {label: group for group, labels in enumerate(self.groups) for label in labels}
        return np.array([index.get(label, -1) for label in self.rule.classes or ()])

    def get_class_groups(self) -> Int[np.ndarray, " c"]:
        return self.class_groups

    def get_scoring_rule(self) -> LinearRule:
        """Each class scores as its group does, whereas in `rule` one class represents the group."""
        groups, rule = self.class_groups, self.group_rule
        intercept = np.where(groups < 0, ABSENT_CLASS_SCORE, rule.intercept[groups])
        return rule.copy_with(
            coef=rule.coef[:, groups], intercept=intercept, **get_table_fields(self.rule)
        )

    def predict_group(self, x: TableLike) -> Int[np.ndarray, " n"]:
        """Predict the group of merged classes for each row.

        Args:
            x: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The index in `groups` of each row's predicted group, shape (n,); -1 for a dropped row.
        """
        return np.append(self.class_groups, -1)[self.rule.copy_with(classes=None).predict(x)]

    def caveats(self) -> list[str]:
        if not self.features:
            return ["No column was chosen, so the rule always predicts the largest group."]
        if self.reached_target or self.target == 0:
            return list(self.notes)
        target_caveat = (
            f"The search missed its target: v = {self.residual_variance:.4g} is not below "
            f"{self.target:.4g}, and no allowed move lowers it."
        )
        return [target_caveat, *self.notes]

    def summary(self) -> str:
        lines = [
            f"Stepwise: {len(self.features)} of {len(get_source_columns(self.columns))} columns; "
            f"groups {', '.join(map(format_group, self.groups))}",
            repr(self.steps),
        ]
        if self.bounds is None or self.left_out is None:
            lines.append("The final rule is LDA, which these bounds do not cover.")
        else:
            lines += [self.bounds.headline(), self.left_out.headline()]
            if self.rule.cost_free is not None:
                lines.append("These errors and bounds concern the rule without costs.")
            lines.append(
                f"always naming the largest group: error {1 - self.bounds.shares.max():.4g}"
            )
        advice = "The selection biases these estimates; `cross_validate` repeats it per fold."
        return "\n".join([*lines, advice])


def assemble_fit(
    sample: Sample,
    tableau: Tableau,
    steps: Steps,
    *,
    shares: Float[Array, " c"],
    regression: IndicatorFit,
    lda: LDAFit | None,
    start: float,
    target: float,
) -> StepwiseFit:
    """Map fits on the padded columns and groups back to the columns and classes of `sample`."""
    columns, classes = sample.columns or tuple(range(sample.n_features)), sample.classes or ()
    groups = tuple(tuple(classes[code] for code in group) for group in tableau.groups)
    names = tuple(group[0] if len(group) == 1 else format_group(group) for group in groups)
    padded_names = (*names, *range(len(classes) - len(names)))
    final_fit = jax.device_get((lda or regression).named(None, padded_names))
    group_rule = _expand_rule(final_fit.rule, tableau, sample).copy_with(classes=names)
    representatives = [group[np.argmax(shares[list(group)])] for group in tableau.groups]
    coef = np.zeros((len(columns), len(classes)), group_rule.coef.dtype)
    intercept = np.full(len(classes), ABSENT_CLASS_SCORE, coef.dtype)
    coef[:, representatives], intercept[representatives] = group_rule.coef, group_rule.intercept

    def remove_padding(bounds: Any) -> Bounds | None:
        truncated = jax.tree.map(lambda a: np.asarray(a)[(slice(len(names)),) * a.ndim], bounds)
        return None if lda else truncated.copy_with(classes=names)

    return StepwiseFit(
        None,
        group_rule.copy_with(coef=coef, intercept=intercept, classes=classes),
        features=get_source_columns(tuple(columns[k] for k in tableau.features)),
        groups=groups,
        steps=steps,
        group_rule=group_rule,
        residual_variance=regression.residual_variance,
        rho_squared=regression.rho_squared,
        bounds=remove_padding(regression.bounds),
        left_out=remove_padding(regression.left_out),
        initial_variance=start,
        target=target,
        notes=tuple(final_fit.caveats()) if tableau.features else (),
    )


def attach_costs(fit: StepwiseFit, shares: Float[Array, " c"], costs: CostMatrix) -> StepwiseFit:
    """Minimise the expected cost, dividing a group's probability by the shares of its classes."""
    groups, rule = fit.class_groups, fit.get_scoring_rule()
    group_shares = np.bincount(groups + 1, shares)[groups + 1]
    fractions = np.asarray(shares / np.where(groups < 0, 1, group_shares), rule.coef.dtype)
    if fit.bounds is None:
        intercept = rule.intercept + np.log(np.where(groups < 0, 1, fractions))
        decision = with_working_dtype(apply_costs)(rule.copy_with(intercept=intercept), costs)
    else:
        rule = rule.copy_with(coef=rule.coef * fractions, intercept=rule.intercept * fractions)
        decision = with_working_dtype(apply_costs_to_indicators)(rule, costs)
    return fit.copy_with(rule=decision)


def _expand_rule(rule: Any, tableau: Tableau, sample: Sample) -> LinearRule:
    """A rule on the chosen columns as one on all of them."""
    selected_columns, n_groups = list(tableau.features), len(tableau.groups)
    coef = np.zeros((sample.n_features, n_groups), rule.coef.dtype)
    origin = np.zeros(sample.n_features, coef.dtype)
    coef[selected_columns], origin[selected_columns] = (
        rule.coef[: len(selected_columns), :n_groups],
        rule.origin[: len(selected_columns)],
    )
    intercept = rule.intercept[:n_groups]
    return rule.copy_with(
        coef=coef,
        intercept=intercept,
        origin=origin,
        columns=sample.columns,
        unused_columns=tuple(sorted(set(range(sample.n_features)) - set(selected_columns))),
    )
