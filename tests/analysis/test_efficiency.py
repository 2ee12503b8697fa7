import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxdiscrim as jd
from tests.analysis.oracles import REFERENCE, TwoMedians, make_balanced_mixture

TWO_MEANS, TRIMMED_TWO_MEANS = jd.TrimmedKMeans(2, 0), jd.TrimmedKMeans(2, 0.05)


def test_excess_error_of_trimmed_kmeans_matches_the_reference():
    rows = REFERENCE["trimmed_losses"]
    losses = [
        jd.excess_error(
            jd.TrimmedKMeans(2, row["alpha"]), make_balanced_mixture(row["delta"], row["p"])
        )
        for row in rows
    ]
    assert_allclose(losses, [row["loss"] for row in rows], rtol=1e-8)


@pytest.mark.parametrize(
    ("name", "procedure", "widths"),
    [
        ("lda_estimated_priors", jd.LDA(), (2,)),
        ("lda_known_priors", jd.LDA(priors=[0.5, 0.5]), (2,)),
        ("logistic", jd.Logistic(), (1, 2, 5)),
    ],
)
def test_excess_error_of_supervised_procedures_matches_the_reference(name, procedure, widths):
    rows = [row for row in REFERENCE["supervised_losses"] if row["p"] in widths]
    losses = [
        jd.excess_error(procedure, make_balanced_mixture(row["delta"], row["p"])) for row in rows
    ]
    assert_allclose(losses, [row["loss"][name] for row in rows], rtol=1e-8)


def test_minimum_efficiency_at_five_percent_trimming_matches_the_reference():
    lowest = optimize.minimize_scalar(
        lambda distance: jd.efficiency(
            TRIMMED_TWO_MEANS, make_balanced_mixture(distance), reference=TWO_MEANS
        ),
        (1, 2, 3),
    )
    assert (round(lowest.fun, 6), round(lowest.x, 4)) == (0.556464, 2.0128)


def test_efficiency_of_logistic_relative_to_lda_matches_the_reference():
    values = [
        jd.efficiency(jd.Logistic(), make_balanced_mixture(d, 2), jd.LDA()) for d in (2, 2.5, 3)
    ]
    assert np.round(values, 3).tolist() == [0.899, 0.786, 0.641]


def test_known_covariance_and_priors_give_barras_expansion():
    covariance, mu = np.array([[2, 0.6], [0.6, 1]]), np.array([1.5, -0.7])
    model = jd.GaussianMixture([[0, 0], mu], covariance)
    excess = jd.excess_error(jd.LDA(priors=[0.5, 0.5], covariance=covariance), model)
    study = jd.Study(mu, covariance, n0=500, n1=500)
    assert_allclose(excess, 1000 * (jd.expansion_error(study) - study.bayes_error), rtol=1e-8)


def test_excess_error_of_heavy_tailed_classes_is_half_the_mean_influence():
    model = jd.GaussianMixture(
        [-2, -2, 2, 2], variances=[1, 9, 1, 9], priors=[0.45, 0.05] * 2, labels=[0, 0, 1, 1]
    )
    x = np.arange(-25, 25, 1e-3) + 5e-4
    density = stats.norm.pdf(x[:, None], model.means[:, 0], model.variances**0.5) @ model.priors
    mean = 1e-3 * density @ jd.influence(TRIMMED_TWO_MEANS, model, x, order=2)
    assert_allclose(jd.excess_error(TRIMMED_TWO_MEANS, model), mean / 2, rtol=1e-3)


def test_excess_error_composes_with_vmap_and_grad_in_float32():
    def compute_excess(alpha, distance):
        model = jd.GaussianMixture(jnp.array([-distance, distance]) / 2)
        return jd.excess_error(jd.TrimmedKMeans(2, alpha), model)

    def evaluate_eagerly(alpha, distance):
        return jd.excess_error(jd.TrimmedKMeans(2, alpha), make_balanced_mixture(distance))

    alphas, distances = np.array([0.05, 0.2]), np.array([2.0, 5.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(compute_excess, (0, 1))))(
        alphas, distances
    )
    for i, (alpha, distance) in enumerate(zip(alphas, distances, strict=True)):
        assert_allclose(values[i], evaluate_eagerly(alpha, distance), rtol=1e-4)
        for slope, (a, d) in zip(slopes, 1e-6 * np.eye(2), strict=True):
            difference = evaluate_eagerly(alpha + a, distance + d) - evaluate_eagerly(
                alpha - a, distance - d
            )
            assert_allclose(slope[i], difference / 2e-6, rtol=1e-3)


def test_excess_error_rejects_non_bayes_rules():
    with pytest.raises(ValueError, match="not the Bayes rule"):
        jd.excess_error(TWO_MEANS, jd.GaussianMixture([-1, 1], priors=[0.499, 0.501]))
    # By symmetry the error is flat at LDA's rule, but the Bayes boundary is a cross.
    covariances = [[[1, 0.5], [0.5, 1]], [[1, -0.5], [-0.5, 1]]]
    mirrored = jd.GaussianMixture([[-1, 0], [1, 0]], covariances)
    with pytest.raises(ValueError, match="not the Bayes rule"):
        jd.excess_error(jd.LDA(), mirrored)
    with pytest.raises(TypeError, match="simulate"):
        jd.excess_error(TWO_MEANS, jd.Contaminated(make_balanced_mixture(2), [5], 0.1))


def test_user_defined_two_medians_has_the_simulated_excess_error():
    model = make_balanced_mixture(2)
    values = [
        jd.efficiency(TwoMedians(), make_balanced_mixture(d), reference=TWO_MEANS)
        for d in (1, 2, 3, 4)
    ]
    assert np.round(values, 4).tolist() == [0.5972, 0.5677, 0.6923, 0.7254]
    excess = jd.excess_error(TwoMedians(), model)
    assert_allclose(jd.influence(TwoMedians(), model, [0.5, -50], order=2), 2 * excess)
    simulated = jd.simulate(TwoMedians(), model, 4000, n_replicates=500)
    assert abs(simulated.mean - stats.norm.sf(1) - excess / 4000) < 4 * simulated.standard_error


class NestedMedians(TwoMedians):
    def equations(self, centers, distribution):
        return jax.vmap(lambda c: super(NestedMedians, self).equations(c, distribution))(
            centers[None]
        )[0]


class FixedBoundaryMedians(TwoMedians):
    """The correct root with an incorrect derivative: the boundary is held constant."""

    def equations(self, centers, distribution):
        left, right = distribution.mass_below([1.0], centers)
        split = distribution.mass_below([1.0], jax.lax.stop_gradient(centers.mean()))
        return jnp.array([left - split / 2, right - (1 + split) / 2])


class RootlessMedians(TwoMedians):
    def equations(self, centers, distribution):
        return super().equations(centers, distribution) ** 2 + 1 + jnp.sin(centers) / 2


def test_check_procedure_detects_incorrect_procedures():
    assert jd.check_procedure(TwoMedians(), make_balanced_mixture(2)).ok
    wrong = jd.check_procedure(FixedBoundaryMedians(), make_balanced_mixture(2))
    assert not wrong.ok
    assert "influence is wrong" in repr(wrong)


def test_integrals_inside_vmap_give_the_same_excess_error():
    nested, direct = (
        jd.excess_error(procedure, make_balanced_mixture(2))
        for procedure in (NestedMedians(), TwoMedians())
    )
    assert nested == pytest.approx(direct, rel=1e-9)


def test_equations_without_a_root_raise():
    with pytest.raises(ValueError, match="no root"):
        RootlessMedians().fit(make_balanced_mixture(2))
