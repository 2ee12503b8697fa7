import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxdiscrim as jd

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def make_balanced_mixture(distance, p=1):
    return jd.GaussianMixture(np.outer([-distance / 2, distance / 2], np.eye(p)[0]))


def get_centers_and_radius(fit):
    return fit.centers, fit.radius


def compute_trimmed_cost(centers, alpha, model, atom=0.0, epsilon=0.0, n=2000):
    """The objective of each row of centres, on a fine grid of quantiles with one feature."""
    quantiles = stats.norm.ppf((np.arange(n) + 0.5) / n)
    x = np.append(model.means + np.sqrt(model.variances)[:, None] * quantiles, atom)
    weights = np.append(np.repeat(model.priors, n) * (1 - epsilon) / n, epsilon)
    costs = ((x - np.asarray(centers)[..., None]) ** 2).min(axis=-2)
    weights = weights[costs.argsort(axis=-1)]
    kept = np.clip(1 - alpha - weights.cumsum(axis=-1) + weights, 0, weights)
    return (np.sort(costs, axis=-1) * kept).sum(axis=-1)


class TwoMedians(jd.Procedure):
    def solve(self, sample, key):
        order = jnp.argsort(sample.x[:, 0])
        x, weights = sample.x[order, 0], sample.row_weights[order]
        levels = (jnp.cumsum(weights) - weights / 2) / weights.sum()

        def compute_medians(split):
            return jnp.interp(jnp.array([split, 1 + split]) / 2, levels, x)

        def run_step(_, centers):
            return compute_medians(jnp.interp(centers.mean(), x, levels))

        return jax.lax.fori_loop(0, 50, run_step, compute_medians(0.5))

    def equations(self, centers, distribution):
        thresholds = jnp.array([centers[0], centers.mean(), centers[1]])
        left, split, right = distribution.mass_below([1.0], thresholds)
        return jnp.array([left - split / 2, right - (1 + split) / 2])

    def rule(self, centers):
        return jd.NearestCenterRule(centers[:, None])
