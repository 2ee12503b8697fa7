import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdiscrim as jd
from tests.procedures.oracles import EXAMPLE, fit_ignoring_warnings, fit_least_squares

X, Y = np.array(EXAMPLE["x"], float), np.array(EXAMPLE["labels"])
FRAME, NAMES = pd.DataFrame(X, columns=["g1", "g2", "g3", "g4", "g5"]), np.array(list("abcd"))[Y]


def fit_forced_moves(moves):
    return fit_ignoring_warnings(jd.Stepwise(1, force=moves), X, Y)


def compute_sum_of_squares(columns, y):
    scores = fit_least_squares(X[:, columns], y, np.ones(20), 4)(X[:, columns])
    return ((np.eye(4)[y] - scores) ** 2).sum()


def assert_state(moves, state):
    fit = fit_forced_moves(moves)
    assert fit.features == tuple(state["predictors"])
    assert fit.groups == tuple(map(tuple, state["groups"]))
    pairs = [
        (fit.residual_variance, "v"),
        (fit.rho_squared, "rho2"),
        (fit.group_rule.coef, "coef"),
        (fit.group_rule.intercept_at_zero, "intercept"),
        (20 * fit.bounds.products, "residual_sp"),
        (fit.left_out.residual_variance, "v_loo"),
    ]
    for value, name in pairs:
        assert_allclose(value, state[name], atol=1e-9, rtol=0, err_msg=name)
    wrong = np.flatnonzero(fit.predict_group(X) != fit.class_groups[Y])
    assert wrong.tolist() == state["misclassified"]
    assert 20 * fit.left_out.observed_error == pytest.approx(len(state["misclassified_loo"]))
    next_options = [(option["predictor"], option["gain"]) for option in state["next_add"]]
    if len(fit.groups) > 2:
        next_options += [
            ({a[0], b[0]}, o["gain"]) for o in state["next_merge"] for a, b in [o["groups"]]
        ]
    for move, gain in next_options:
        assert fit_forced_moves([*moves, move]).steps[-1].gain == pytest.approx(gain, abs=1e-9)


@pytest.mark.parametrize("path", EXAMPLE["paths"])
def test_every_step_matches_the_worked_example(path):
    moves = []
    assert_state(moves, EXAMPLE["start"])
    for state in EXAMPLE["paths"][path]:
        moves.append(state["add"] if "add" in state else set(state["merge"]))
        assert_state(moves, state)
        assert_allclose(
            fit_forced_moves(moves).steps[-1][2:], [state[k] for k in ("gain", "sum_sp", "v")]
        )


def test_default_search_matches_the_paper_and_reports_the_original_names():
    with pytest.warns(jd.FitWarning, match=r"masks the classes \['a'\]"):
        fit = pickle.loads(pickle.dumps(jd.Stepwise().fit(FRAME, NAMES)))
    assert [str(step) for step in fit.steps] == ["add g1", "merge b + c"]
    assert 20 * fit.residual_variance == pytest.approx(4.980, abs=5e-4)
    assert "merge b + c  3.52941  4.98039" in repr(fit)
    assert fit.groups == (("a",), ("b", "c"), ("d",))
    reordered = FRAME[FRAME.columns[::-1]]
    assert_array_equal(fit.predict(reordered), np.array(list("acd"))[fit.predict_group(FRAME)])


def test_search_without_merging_selects_four_columns():
    assert fit_ignoring_warnings(jd.Stepwise(merge=False), X, Y).features == (0, 3, 4, 1)


def test_forbidden_moves_are_never_made():
    fit = fit_ignoring_warnings(jd.Stepwise(0, forbid=["g1", {"b", "c"}]), FRAME, NAMES)
    assert "g1" not in fit.features
    assert len(fit.groups) == 2
    assert not any({"b", "c"} <= set(group) for group in fit.groups)


def test_a_missed_target_is_reported():
    with pytest.warns(jd.FitWarning) as caught:
        fit = jd.Stepwise(merge=False, max_features=2).fit(X, Y)
    assert "missed its target" in str(caught[0].message)
    assert (fit.features, fit.reached_target) == ((0, 3), False)


def test_column_block_is_added_in_one_step_with_its_joint_gain():
    fit = fit_ignoring_warnings(jd.Stepwise(0.4, blocks={"pair": ["g2", "g4"]}), FRAME, NAMES)
    assert (str(fit.steps[0]), fit.features) == ("add pair", ("g2", "g4"))
    assert fit.steps[0].gain == pytest.approx(14 - compute_sum_of_squares([1, 3], Y))


def test_several_classes_merge_at_once():
    step = fit_ignoring_warnings(jd.Stepwise(max_merged=3), X, Y).steps[0]
    gains = {
        triple: 14 - compute_sum_of_squares([], np.where(np.isin(Y, triple), triple[0], Y))
        for triple in itertools.combinations(range(4), 3)
    }
    assert step.subject == max(gains, key=gains.get)
    assert step.gain == pytest.approx(max(gains.values()))


def test_redundant_and_constant_columns_are_skipped_and_ties_go_to_the_first():
    x = np.c_[X[:, 0], 3 * X[:, 0] + 1e8, np.full(20, 0.1), X[:, 3], X[:, 0] + X[:, 3]]
    assert fit_ignoring_warnings(
        jd.Stepwise(0, merge=False), X[:, [0, 0, 0, 3, 3]], Y
    ).features == (0, 3)
    assert len(fit_ignoring_warnings(jd.Stepwise(0, merge=False), x, Y).features) == 2


def test_the_final_rule_can_be_lda_which_has_no_bounds():
    fit = fit_ignoring_warnings(jd.Stepwise(force=[1, 3, {0, 3}], final="lda"), X, Y)
    expected = jd.LDA().fit(X * [0, 1, 0, 1, 0], fit.class_groups[Y], classes=range(4))
    assert_allclose(fit.group_rule.scores(X), expected.rule.scores(X)[:, :3], atol=1e-10)
    assert fit.bounds is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"force": ["g9"]}, "'g9', which is not a column"),
        ({"force": "g1"}, "must be a list of moves"),
        ({"force": [{"a", "z"}]}, "must name two or more of"),
        ({"force": [set("abcd")]}, "leave at least two groups"),
        ({"force": ["g1"], "forbid": ["g1"]}, "both forced and forbidden"),
        ({"force": ["g1", "g2"], "max_features": 1}, "more columns than max_features=1"),
        ({"blocks": {"one": ["g1"], "two": ["g1", "g2"]}}, "share a column"),
        ({"target": -1}, "target must be from 0 to 1"),
        ({"max_features": 2.5}, "max_features must be a whole number"),
    ],
)
def test_stepwise_rejects_invalid_settings(options, message):
    with pytest.raises(ValueError, match=message):
        jd.Stepwise(**options).fit(FRAME, NAMES)


def test_tracing_stepwise_raises_and_names_the_alternative():
    with pytest.raises(TypeError, match="trace IndicatorRegression"):
        jax.jit(lambda x: jd.Stepwise().fit(x, Y))(X)
