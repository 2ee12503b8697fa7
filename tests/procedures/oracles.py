"""Data and brute-force oracles for the linear classifiers. Shapes repeat, to limit compilation."""

import json
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

import jaxdiscrim as jd
from jaxdiscrim._fitting.procedure import fit_without_warnings

X, Y = load_iris(return_X_y=True)
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(Y)).astype(float)
EXAMPLE = json.loads(Path(__file__).with_name("worked_example.json").read_text())


def fit_ignoring_warnings(procedure, x, y, **options):
    return fit_without_warnings(procedure, jd.Sample(x, y, **options))


def fit_least_squares(x, y, weights, n_classes):
    """The function that gives the fitted indicators, by NumPy's own solver."""
    root = np.sqrt(weights)[:, None]
    design = np.c_[np.ones(len(x)), x]
    coef = np.linalg.lstsq(root * design, root * np.eye(n_classes)[y], rcond=None)[0]
    return lambda new: coef[0] + new @ coef[1:]


def predict_by_refitting(procedure, x, y, weights, rows):
    """The prediction for each of these rows by a fit in which it has no weight."""
    others = weights * (1 - np.eye(len(y)))
    return [
        fit_ignoring_warnings(procedure, x, y, weights=others[row]).predict(x)[row] for row in rows
    ]
