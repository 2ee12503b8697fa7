"""Comparing padded calls with unpadded ones."""

import contextlib

import jax
import numpy as np
import pytest

from tests.compilations import record_compilations


def make_data(row_count):
    generator = np.random.default_rng(row_count)
    y = np.arange(row_count) % 3
    return generator.normal(size=(row_count, 2)) + np.array([[2, 0], [0, 2], [-1, -1]])[y], y


@contextlib.contextmanager
def disable_padding():
    with pytest.MonkeyPatch.context() as patch:
        for module in ("_distributions.sample", "_data.row_map"):
            patch.setattr(f"jaxdiscrim.{module}.can_pad", lambda array: False)
        yield


def assert_same_leaves(actual, expected):
    for (path, leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert type(leaf) is type(expected_leaf), path
        np.testing.assert_allclose(
            leaf, expected_leaf, 1e-9, 1e-11, err_msg=jax.tree_util.keystr(path), strict=True
        )


def assert_shares_bucket_and_result(analyze):
    analyze(*make_data(200))
    with record_compilations() as names:
        result = analyze(*make_data(150))
    assert names == []
    with disable_padding():
        assert_same_leaves(result, analyze(*make_data(150)))
