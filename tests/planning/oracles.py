"""Reference values and plain NumPy computations to test against.

`reference.json` holds 16 settings. Its `exact` values come from an independent inversion of the
characteristic function, each confirmed by 500,000 draws of Barra's (4); `expansion` is his (5).
"""

import json
from pathlib import Path

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtr

import jaxdiscrim as jd

CASES = json.loads(Path(__file__).with_name("reference.json").read_text())
SIGMA = np.array([[1.0, 0.8], [0.8, 1.0]])
MU = np.array([1.8, 0.0])


def get_reference(name):
    return np.array([case[name] for case in CASES])


def make_reference_study():
    """All cases in one grid. A feature with equal, known means changes no error, so it can pad."""
    k = max(len(case["mu"]) for case in CASES)
    pads = [k - len(case["mu"]) for case in CASES]
    mu, sigma, lam = zip(
        *(
            (
                np.pad(case["mu"], (0, pad)),
                block_diag(case["sigma"], np.eye(pad)),
                np.pad(case["lam"], (0, pad)),
            )
            for case, pad in zip(CASES, pads, strict=True)
        ),
        strict=True,
    )
    return jd.Study(
        mu, sigma, lam, get_reference("n0"), get_reference("n1"), get_reference("prior1")
    )


def make_random_covariances(rng, *shape):
    factors = rng.normal(size=(*shape, shape[-1] + 2))
    return factors @ factors.mT / shape[-1]


def compute_rule_errors(mu, sigma, m0, m1, prior1, estimate=None):
    """The error of the linear discriminant at each pair of means, with class 0 at the origin."""
    slope = np.linalg.solve(sigma if estimate is None else estimate, (m1 - m0)[..., None])[..., 0]
    score0 = np.log(prior1 / (1 - prior1)) - (slope * (m0 + m1)).sum(axis=-1) / 2
    scale = np.sqrt((slope @ sigma * slope).sum(axis=-1))
    return (1 - prior1) * ndtr(score0 / scale) + prior1 * ndtr(-(score0 + slope @ mu) / scale)


def simulate_means(mu, sigma, cov0, cov1, prior1, n_draws=200_000):
    rng = np.random.default_rng(0)
    m0 = rng.multivariate_normal(0 * mu, cov0, n_draws)
    return compute_rule_errors(mu, sigma, m0, rng.multivariate_normal(mu, cov1, n_draws), prior1)


def simulate_lda(distance, k, n0, n1, prior1=0.5, n_fits=6000, known=False):
    """The errors of LDA fitted to actual rows."""
    rng = np.random.default_rng(1)
    mu, errors = distance * np.eye(k)[0], []
    for _ in range(n_fits // 1000):
        x0, x1 = rng.normal(size=(1000, n0, k)), mu + rng.normal(size=(1000, n1, k))
        m0, m1 = x0.mean(axis=1), x1.mean(axis=1)
        residuals = np.concatenate([x0 - m0[:, None], x1 - m1[:, None]], axis=1)
        pooled = None if known else residuals.mT @ residuals / (n0 + n1 - 2)
        errors.append(compute_rule_errors(mu, np.eye(k), m0, m1, prior1, pooled))
    return np.concatenate(errors)


def is_within_sampling_error(value, draws):
    """Whether a value is within 4 standard errors of the mean of some draws."""
    return abs(value - draws.mean()) < 4 * draws.std() / np.sqrt(len(draws))


def compute_finite_differences(function, point, step=1e-5):
    steps = step * np.eye(len(point))
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in steps])


def make_study_at(v, two_designs=False):
    """A study that depends on 8 numbers. At `POINT`, lam and sigma are both the identity."""
    same, other = np.eye(2), 1 - np.eye(2)
    lam = v[3] * same + v[4] * other
    lam1 = lam + v[3] * np.diag([0.5, 0.0]) + 0.3 * other if two_designs else None
    return jd.Study(v[:2], same + v[2] * other, lam, v[5], v[6], v[7], lam1=lam1)


POINT = (1.5, 0.3, 0.0, 1.0, 0.0, 6.0, 9.0, 0.4)
