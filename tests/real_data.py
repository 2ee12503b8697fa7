"""Real data sets for the tests of refits. Those of R are skipped where it is missing."""

import functools

import numpy as np
import pytest
from sklearn import datasets

from experiments.benchmarks.harness import MissingPeer
from experiments.benchmarks.r import load_r_data

_R_TABLES = {
    "biopsy": ("MASS", "biopsy", "-1"),
    "pima": ("mlbench", "PimaIndiansDiabetes2", "TRUE"),
    "pima_train": ("MASS", "Pima.tr", "TRUE"),
    "pima_test": ("MASS", "Pima.te", "TRUE"),
    "ionosphere": ("mlbench", "Ionosphere", "-(1:2)"),
}


@functools.cache
def load_complete_rows(name):
    """The columns and the class codes, from R or from scikit-learn."""
    if name not in _R_TABLES:
        return getattr(datasets, f"load_{name}")(return_X_y=True)
    try:
        table = load_r_data(*_R_TABLES[name])
    except MissingPeer:
        pytest.skip(f"{name} needs R's {_R_TABLES[name][0]}")
    table = table[~np.isnan(table).any(axis=1)]
    return table[:, :-1], table[:, -1].astype(int) - 1
