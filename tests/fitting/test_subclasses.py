"""A subclass of a built-in procedure keeps its constructor, and its overrides take effect."""

import pickle

import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from tests.datasets import make_blobs

X, Y = make_blobs(60, k=2, outliers=0, gap=2.0)


class ShiftedLDA(jd.LDA):
    shift: float = 1.0

    def solve(self, sample, key=None):
        return super().solve(sample.replace(x=sample.x + self.shift), key)


class ShiftedLogistic(jd.Logistic):
    def solve(self, sample, key=None):
        return super().solve(sample.replace(x=sample.x + 1), key)


class MedianSplit(jd.HostProcedure):
    supervised = True

    def solve(self, sample, key):
        x, y = np.asarray(sample.x), np.asarray(sample.y)
        return np.array(
            [np.median(x[(y == code) & (sample.host_weights > 0)], 0) for code in (0, 1)]
        )

    def rule(self, params):
        return jd.NearestCenterRule(params, clustering=False)


@pytest.mark.parametrize(
    ("subclass", "options"),
    [(ShiftedLDA, {"priors": [0.3, 0.7]}), (ShiftedLogistic, {"penalty": 0.1})],
)
def test_an_overridden_solve_takes_effect(subclass, options):
    expected = subclass.__base__(**options).fit(X + 1, Y).predict_proba(X)
    np.testing.assert_allclose(subclass(**options).fit(X, Y).predict_proba(X), expected, atol=1e-9)


def test_leave_one_out_refits_a_subclass():
    expected = [
        jd.LDA().fit(X + 1, Y, weights=np.arange(60) != row).predict(X)[row] for row in range(60)
    ]
    result = jd.cross_validate(ShiftedLDA(), X, Y, folds="loo")
    np.testing.assert_array_equal(result.predictions, expected)


def test_added_fields_extend_the_inherited_constructor():
    procedure = ShiftedLDA(shift=2.0, shrinkage=0.5).replace(priors=[0.4, 0.6])
    procedure = pickle.loads(pickle.dumps(procedure))
    assert (procedure.shift, procedure.shrinkage, procedure.priors[0]) == (2, 0.5, 0.4)
    with pytest.raises(ValueError, match="shrinkage"):
        ShiftedLDA(shrinkage=2)


@pytest.mark.parametrize("name", ["estimate", "fit_quietly", "traceable", "solve_evenly"])
def test_an_override_that_would_be_ignored_is_refused(name):
    with pytest.raises(TypeError, match=f"defines `{name}`"):
        type("Outdated", (jd.Procedure,), {name: None})


def test_a_host_procedure_runs_any_python_code_and_refuses_tracing():
    fit = MedianSplit().fit(X, np.array(["a", "b"])[Y])
    np.testing.assert_array_equal(fit.params, [np.median(X[code == Y], 0) for code in (0, 1)])
    assert fit.classes.tolist() == ["a", "b"]
    assert jd.cross_validate(MedianSplit(), X, Y).error == pytest.approx(0.16, abs=0.1)
    with pytest.raises(TypeError, match="MedianSplit"):
        jax.jit(MedianSplit().fit, static_argnums=1)(X, tuple(Y))


def test_a_supervised_rule_is_never_permuted():
    class DefaultRule(MedianSplit):
        def rule(self, params):
            return jd.NearestCenterRule(params)

    fit = DefaultRule().fit(X, 1 - Y)
    assert jd.error_rate(fit, jd.Sample(X, Y)) == pytest.approx(np.mean(fit.predict(X) != Y))
    assert np.mean(fit.predict(X) != Y) > 0.5
