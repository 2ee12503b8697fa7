"""Assignment of rows to folds."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxdiscrim._data.labels import encode_labels
from jaxdiscrim._data.validation import (
    KeyLike,
    read_choice,
    read_count,
    read_key,
    require_one_per_row,
)
from jaxdiscrim._distributions.sample import Sample


def read_groups(groups: Any, n_rows: int) -> Int[np.ndarray, " n"] | None:
    """The code of each row's group, or None if there are no groups."""
    if groups is None:
        return None
    codes = np.asarray(encode_labels(groups, name="groups").codes)
    require_one_per_row(codes, "groups", n_rows)
    return codes


def assign_folds(
    sample: Sample, folds: Any, repeats: int, groups: Int[np.ndarray, " n"] | None, key: KeyLike
) -> Int[np.ndarray, "r n"]:
    """The fold of each row in each repeat. Rows of weight zero get -1, and affect no others."""
    is_used = sample.host_weights > 0
    units = np.arange(is_used.sum())
    if groups is not None:
        units = np.unique(groups[is_used], return_inverse=True)[1]
    n_units = int(units.max()) + 1
    is_leave_one_out = isinstance(folds, str) and bool(read_choice(folds, "folds", ("loo",)))
    n_folds = n_units if is_leave_one_out else read_count(folds, "folds", 2)
    if n_units < max(n_folds, 2):
        raise ValueError(
            f"folds={folds!r} needs more {'rows' if groups is None else 'groups'} than the "
            f'{n_units} given; use fewer folds, or "loo" with at least two.'
        )
    assignments = np.full((read_count(repeats, "repeats"), sample.n_rows), -1)
    if is_leave_one_out:
        if repeats > 1:
            raise ValueError(
                f'folds="loo" is not random, so repeats must be 1, got {repeats}; leave out '
                "repeats, or give a number of folds."
            )
        assignments[0, is_used] = units
        return assignments
    rng = np.random.default_rng(np.asarray(jax.random.key_data(read_key(key))))
    codes = np.asarray(sample.y)[is_used]
    for fold_of in assignments:
        order = rng.permutation(n_units)
        fold_of[is_used] = (
            _assign_stratified_folds(codes, order, n_folds)
            if groups is None
            else _assign_group_folds(units, codes, order, n_folds)
        )
    return assignments


def _assign_stratified_folds(codes: np.ndarray, order: np.ndarray, n_folds: int) -> np.ndarray:
    """Assign the shuffled rows of each class in turn to the folds, round-robin."""
    fold_of = np.empty(len(codes), int)
    fold_of[order[np.argsort(codes[order], kind="stable")]] = np.arange(len(codes)) % n_folds
    return fold_of


def _assign_group_folds(
    units: np.ndarray, codes: np.ndarray, order: np.ndarray, n_folds: int
) -> np.ndarray:
    """Assign each group, largest first, to the fold with the smallest load of its classes."""
    counts = np.zeros((len(order), codes.max() + 1))
    np.add.at(counts, (units, codes), 1)
    fractions = counts / np.maximum(counts.sum(axis=0), 1)
    loads, fold_of = np.zeros((n_folds, fractions.shape[1])), np.empty(len(order), int)
    for group in order[np.argsort(-counts.sum(axis=1)[order], kind="stable")]:
        fold_of[group] = np.lexsort((loads.sum(axis=1), loads @ fractions[group]))[0]
        loads[fold_of[group]] += fractions[group]
    return fold_of[units]
