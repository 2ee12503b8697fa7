"""Seeded data that several test modules share."""

import numpy as np


def make_blobs(n=200, p=2, k=3, outliers=0.05, seed=0, gap=8.0):
    """Unit normal groups on a ring, and uniform outliers labelled -1, in random order."""
    rng = np.random.default_rng(seed)
    angles = 2 * np.pi * np.arange(k) / k + 0.3
    radius = gap / (2 * np.sin(np.pi / max(k, 2)))
    centers = radius * np.column_stack([np.cos(angles), np.sin(angles)]) @ np.eye(2, p)
    labels = np.arange(n) % k
    x = centers[labels] + rng.normal(size=(n, p))
    m = round(n * outliers)
    x[:m], labels[:m] = rng.uniform(-radius - 12, radius + 12, (m, p)), -1
    order = rng.permutation(n)
    return x[order], labels[order]
