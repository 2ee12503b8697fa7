"""Every traceable public call lowers for CUDA, with the GPU's strategies and block sizes."""

import re

import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim._execution.platforms import use_platform
from tests.datasets import make_blobs

X, Y = make_blobs(6000)
X, Y = X.astype(np.float32), Y % 3
TRIMMED_TWO_MEANS = jd.TrimmedKMeans(2)


def make_fit_call(procedure, *methods):
    def call(x):
        fit = procedure.fit(x, Y)
        return fit, fit.rule.predict(x), [getattr(fit, name)(x) for name in ("predict", *methods)]

    return call


def make_model(x, k=2):
    return jd.GaussianMixture(x[:k], variances=1.0)


def make_study(x, **options):
    return jd.Study(x[:4], x[0, 0] ** 2 * np.eye(2, dtype=np.float32), n0=20, n1=30, **options)


CALLS = {
    "TrimmedKMeans": make_fit_call(jd.TrimmedKMeans(20), "score"),
    "TClust": make_fit_call(jd.TClust(3, likelihood="mixture"), "predict_proba", "doubt"),
    "LDA": make_fit_call(jd.LDA(), "predict_proba", "transform"),
    "RobustLDA": make_fit_call(jd.RobustLDA()),
    "Logistic": make_fit_call(jd.Logistic(), "predict_proba"),
    "IndicatorRegression": make_fit_call(jd.IndicatorRegression()),
    "error_rate": lambda x: jd.error_rate(jd.bayes_rule(make_model(x, 3)), make_model(x, 3)),
    "influence": lambda x: jd.influence(TRIMMED_TWO_MEANS, make_model(x), x, order=2),
    "efficiency": lambda x: jd.efficiency(jd.Logistic(), make_model(x), reference=jd.LDA()),
    "simulate": lambda x: jd.simulate(TRIMMED_TWO_MEANS, make_model(x), 50, 10).errors,
    "standard_errors": lambda x: jd.standard_errors(TRIMMED_TWO_MEANS, x),
    "bootstrap": lambda x: jd.bootstrap(jd.LDA(), x, Y, n_replicates=4),
    "expansion_error": lambda x: jd.expansion_error(make_study(x)),
    "exact_error": lambda x: jd.exact_error(make_study(x)),
    "monte_carlo_error": lambda x: jd.monte_carlo_error(make_study(x)),
}


def lower_for_cuda(call, x):
    with use_platform("gpu"):
        leaves = jax.jit(lambda x: jax.tree.leaves(call(x)))
        return jax.export.export(leaves, platforms=["cuda"])(x).mlir_module()


def find_products(text):
    """The full-precision products, and the others."""
    products = re.findall(r"stablehlo.dot_general.*", text)
    full = [product for product in products if "precision = [HIGHEST, HIGHEST]" in product]
    return full, [product for product in products if product not in full]


@pytest.mark.parametrize("name", CALLS)
def test_public_calls_lower_for_cuda(name):
    text = lower_for_cuda(CALLS[name], X)
    calls = re.findall(r"custom_call @(\w+)", text)
    assert not [call for call in calls if "callback" in call or "lapack" in call]
    full, reduced = find_products(text)
    assert full
    assert not reduced
    if name == "TClust":  # Its few clusters would contend in a scatter, and its matrices are small.
        assert "stablehlo.scatter" not in text
        assert not [call for call in calls if "solver" in call]


def lower_steps(n, p, k):
    def fit(x):
        return jd.TrimmedKMeans(k, init=x[:k]).fit(x)

    return lower_for_cuda(fit, jax.ShapeDtypeStruct((n, p), np.float32))


def test_wide_steps_screen_all_rows_at_once_in_half_precision():
    full, reduced = find_products(lower_steps(10**6, 256, 256))
    assert all("(tensor<1000000x256xf16>, tensor<256x256xf16>)" in product for product in reduced)
    assert reduced
    assert not any("1000000x" in product for product in full)


def test_narrow_steps_use_a_histogram_and_no_product_over_the_rows():
    text = lower_steps(10**8, 10, 5)
    assert re.search(r"\(tensor<65536xi32>, tensor<100000000x1xi32>, tensor<100000000xi32>\)", text)
    assert not re.search(r"dot_general.*\d{6}", text)


def test_class_moments_split_their_long_product():
    y = np.arange(10**6) % 5
    text = lower_for_cuda(
        lambda x: jd.LDA().fit(x, y), jax.ShapeDtypeStruct((10**6, 30), "float32")
    )
    assert any(
        "batching_dims" in product and "x30x30x" in product for product in find_products(text)[0]
    )
    assert (
        text.count("stablehlo.while") == 1
    )  # `evaluate_check_if`, and no loop over blocks of rows.
