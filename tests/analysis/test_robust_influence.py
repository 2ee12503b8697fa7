"""Influence, efficiency and standard errors of the robust procedures.

Printed reference values come from independent SciPy quadrature and finite differences of the
population functionals. The closed forms are those of Croux and Haesbroeck (1999).
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxdiscrim as jd

pytestmark = pytest.mark.optimized
RAW = jd.MCD(0.25, reweight=False)
UNEQUAL = jd.GaussianMixture([-2, 2], variances=[1, 2.25], priors=[0.4, 0.6])


def get_entries(fit):
    return jnp.stack([fit.location[0], fit.covariance[1, 0], fit.covariance[0, 0]])


def get_centers(fit):
    return fit.centers


def make_standard_normal(p):
    return jd.GaussianMixture(np.zeros((1, p)))


@pytest.mark.parametrize(
    ("p", "efficiencies"), [(2, [0.4034, 0.1632, 0.2622]), (10, [0.5973, 0.4377, 0.4585])]
)
def test_raw_mcd_matches_its_closed_forms(p, efficiencies):
    x = np.random.default_rng(0).normal(size=(12, p))
    q, s = stats.chi2.ppf(0.75, p), (x**2).sum(axis=1)
    second, fourth = stats.chi2.cdf(q, [p + 2, p + 4])
    is_kept = s <= q
    assert 0 < is_kept.sum() < len(x)
    scale = ((s - q) * is_kept + q * 0.75) / (p * second) - 1
    expected = [
        x[:, 0] * is_kept / second,
        x[:, 0] * x[:, 1] * is_kept / fourth,
        (x[:, 0] ** 2 - s / p) * is_kept / fourth + scale,
    ]
    model = make_standard_normal(p)
    np.testing.assert_allclose(jd.influence(RAW, model, x, of=get_entries).T, expected, atol=1e-6)
    actual = [1, 1, 2] / jd.compute_asymptotic_variance(RAW, model, of=get_entries)
    np.testing.assert_allclose(actual[:2], [second, fourth], atol=1e-6)
    np.testing.assert_allclose(actual, efficiencies, atol=5e-5)


def test_reweighted_mcd_has_the_published_efficiencies():
    model, classical = make_standard_normal(2), RAW.replace(alpha=0)
    actual = jd.efficiency(jd.MCD(), model, classical, of=get_entries)
    np.testing.assert_allclose(actual, [0.8735, 0.6335, 0.6516], atol=5e-5)


def test_raw_mcd_variance_under_heavy_tails():
    model = jd.StudentMixture(np.zeros((1, 2)), degrees_of_freedom=5)
    np.testing.assert_allclose(jd.compute_asymptotic_variance(RAW, model), 2.04085, atol=5e-6)


def test_second_order_influence_of_mcd_matches_differences():
    model, point, step = jd.GaussianMixture([[0, 0]], [[1, 0.5], [0.5, 2]]), [[0.7, -0.4]], 2e-4
    with jax.enable_x64(True):
        values = [get_entries(RAW.fit(jd.Contaminated(model, point, e * step))) for e in range(4)]
    expected = np.array([2, -5, 4, -1]) @ np.array(values, float) / step**2
    actual = jd.influence(RAW, model, point, order=2, of=get_entries)
    np.testing.assert_allclose(actual[0], expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("breakdown", "expected"), [(0.5, 0.286826), (0.25, 0.759040), (0.1, 0.966162)]
)
def test_s_estimator_location_efficiency(breakdown, expected):
    variance = jd.compute_asymptotic_variance(jd.SEstimator(breakdown), make_standard_normal(1))
    assert 1 / variance[0] == pytest.approx(expected, abs=1e-6)


def test_lda_on_s_estimators_matches_its_closed_form():
    def integrate(function, threshold):
        return stats.chi2(3).expect(lambda s: function(s, 1 - s / threshold), ub=threshold)

    threshold = optimize.brentq(lambda t: integrate(lambda _, depth: depth**3, t) - 0.5, 1, 50)
    location, off_diagonal = (
        divisor
        * integrate(lambda s, depth, j=j: depth**4 * s**j, threshold)
        / integrate(lambda s, depth, j=j: depth**2 * s**j, threshold) ** 2
        for j, divisor in ((1, 3), (2, 15))
    )
    model = jd.GaussianMixture([[0, 0, 0], [1, 0, 0]])
    actual = jd.efficiency(jd.RobustLDA(estimator=jd.SEstimator()), model, jd.LDA())
    assert actual == pytest.approx(3.75 / (2.25 * location + 0.5 * off_diagonal + 1), abs=1e-7)


@pytest.mark.parametrize(
    ("max_ratio", "priors", "centers", "influences"),
    [
        (12, [0.42994, 0.57006], [-1.82784, 1.90838], [[-0.67702, -4.95188], [0.56617, -0.6955]]),
        (1.5, [0.44325, 0.55675], [-1.80776, 1.92262], [[-0.31715, -4.89872], [0.71418, -0.54724]]),
    ],
)
def test_tclust_matches_the_reference(max_ratio, priors, centers, influences):
    procedure = jd.TClust(2, 0.1, max_ratio=max_ratio)
    fit = procedure.fit(UNEQUAL)
    np.testing.assert_allclose([fit.priors, fit.centers[:, 0]], [priors, centers], atol=5e-6)
    actual = jd.influence(procedure, UNEQUAL, [1, 9], of=get_centers)
    np.testing.assert_allclose(actual[..., 0], influences, atol=5e-6)


def test_mixture_likelihood_equations_agree_with_refits():
    options = {"restrict": "determinants", "likelihood": "mixture", "init": [-2, 2]}
    procedure = jd.TClust(2, 0.1, max_ratio=1.5, **options)
    check = jd.check_procedure(procedure, UNEQUAL)
    assert check.ok, check


def test_tclust_sensitivity_is_the_largest_influence():
    procedure, x = jd.TClust(2, 0.1), np.linspace(-9, 9, 20_001)
    norms = np.linalg.norm(jd.influence(procedure, UNEQUAL, x, of=get_centers)[..., 0], axis=1)
    actual = jd.gross_error_sensitivity(procedure, UNEQUAL, of=get_centers)
    assert actual == pytest.approx(norms.max(), rel=2e-3)


def test_round_tclust_has_the_efficiency_of_trimmed_kmeans():
    # With equal weights and a ratio of 1, the two procedures have the same centres and boundary.
    model = jd.GaussianMixture([[-1.5, 0], [1.5, 0]])
    procedure = jd.TClust(2, 0.1, max_ratio=1, equal_weights=True)
    assert jd.efficiency(procedure, model, jd.TrimmedKMeans(2, 0.1)) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("procedure", [jd.TClust(2, 0.1), jd.MCD(), jd.RobustLDA()], ids=repr)
def test_intervals_cover_the_mean_estimate(procedure):
    means = [[0, 0]] if isinstance(procedure, jd.MCD) else [[-2, 0], [2, 0]]
    model = jd.GaussianMixture(means, [[1, 0.3], [0.3, 1]])

    def get_statistics(fit):
        if isinstance(procedure, jd.RobustLDA):
            return jnp.append(fit.means, fit.rule.coef[:, 1] - fit.rule.coef[:, 0])
        is_scatter = isinstance(procedure, jd.MCD)
        return get_entries(fit) if is_scatter else jnp.append(fit.centers, fit.covariances[:, 0])

    def estimate(seed):
        sample = model.draw(seed, 2000)
        errors = jd.standard_errors(procedure, sample, of=get_statistics)
        return get_statistics(procedure.fit(sample)), errors

    with jax.enable_x64(True):
        values, errors = np.moveaxis([estimate(seed) for seed in range(150)], 1, 0)
    coverage = (abs(values - values.mean(axis=0)) < 1.96 * errors).mean()
    assert 0.92 <= coverage <= 0.97


def test_a_competing_optimum_is_reported_and_refuses_standard_errors():
    # Three equal groups in a row, so that two centres can merge either neighbouring pair.
    x = np.random.default_rng(0).normal(size=300) + np.repeat([-8, 0, 8], 100)
    procedure = jd.TrimmedKMeans(2, 0)
    fit = procedure.fit(x)
    np.testing.assert_allclose(np.sort(-fit.rival.centers[:, 0]), fit.centers[:, 0], atol=0.5)
    assert "A distant optimum" in repr(fit)
    with pytest.raises(ValueError, match=r"distant optimum.*`bootstrap`"):
        jd.standard_errors(procedure, x)
    unique = np.where(x > 4, x + 8, x)
    assert not procedure.fit(unique).rival.exists
    assert jd.standard_errors(procedure, unique).max() < 0.5


def test_ray_error_does_not_hide_a_singular_jacobian():
    # Three centres in one round class can rotate freely.
    with pytest.raises(ValueError, match="singular"):
        jd.TrimmedKMeans(3, 0.1).fit(make_standard_normal(3))
