"""Small procedures with known answers, written as a user would write them."""

from typing import ClassVar

import jax
import jax.numpy as jnp

import jaxdiscrim as jd


class ClassMeans(jd.Procedure):
    """The nearest class mean, which fails where a class has no rows."""

    supervised: ClassVar[bool] = True

    def solve(self, sample, key):
        moments = sample.class_moments(jnp.zeros((sample.n_classes, sample.n_features)))
        return moments.first / moments.mass[:, None]

    def equations(self, params, distribution):
        return distribution.class_moments(params).first

    def rule(self, params):
        return jd.NearestCenterRule(params, clustering=False)


class HostClassMeans(jd.HostProcedure, ClassMeans):
    pass


class ShuffledHalves(jd.Procedure):
    """The means on either side of zero, as clusters in a random order."""

    def solve(self, sample, key):
        sides = jnp.stack([sample.x[:, 0] < 0, sample.x[:, 0] >= 0]) * sample.row_weights
        return jax.random.permutation(key, sides @ sample.x / sides.sum(axis=1, keepdims=True))

    def rule(self, params):
        return jd.NearestCenterRule(params)


class MedianCut(jd.Procedure):
    """A univariate rule with its threshold at the median."""

    def solve(self, sample, key):
        return jnp.median(sample.x)

    def equations(self, params, distribution):
        return distribution.mass_below(jnp.ones(1), params) - 0.5

    def rule(self, params):
        return jd.NearestCenterRule(params + jnp.array([[-1.0], [1.0]]))
