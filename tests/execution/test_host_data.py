"""Large NumPy arrays, which are read without a copy or copied to an aligned buffer."""

import numpy as np
import pandas as pd
import pytest

import jaxdiscrim as jd
from jaxdiscrim._core.memory import align_buffer, allocate_aligned
from jaxdiscrim._data import row_map
from jaxdiscrim._data.tables import is_all_finite, read_table

RULE = jd.LinearRule([[1.0, 0], [10, 0], [100, 1]], [0.0, 0.0])


@pytest.fixture
def small_chunks(monkeypatch, on_cpu):
    monkeypatch.setattr(row_map, "_BLOCK_BYTES", 64)


def make_rows_at_offset(n, offset):
    x = allocate_aligned((3 * n + offset,), float)[offset:].reshape(n, 3)
    x[...] = np.random.default_rng(0).integers(10, size=(n, 3))
    return x


@pytest.mark.parametrize("offset", [0, 2, 7])
@pytest.mark.parametrize("n", [193, 288, 301])
@pytest.mark.parametrize("view", [np.asarray, np.asfortranarray, np.flipud])
def test_chunked_scores_keep_row_order_at_any_alignment(small_chunks, n, offset, view):
    x = view(make_rows_at_offset(n, offset))
    np.testing.assert_array_equal(RULE.scores(x), x @ RULE.coef)


@pytest.mark.parametrize("row", [0, 100, 300])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_value_in_any_chunk_is_reported(small_chunks, row, value):
    x = make_rows_at_offset(301, 2)
    x[row, 2] = value
    with pytest.raises(ValueError, match=f"row {row}, column 'c'"):
        RULE.predict(pd.DataFrame(x, columns=list("abc")))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_is_all_finite_matches_numpy(dtype):
    largest = np.finfo(dtype).max
    for value in (0.0, -0.0, largest, -largest, np.inf, -np.inf, np.nan, -np.nan):
        assert is_all_finite(np.array([[1, value], [-1, 0]], dtype)) == np.isfinite(value)


def test_only_buffers_that_xla_cannot_share_are_copied():
    aligned, shifted = make_rows_at_offset(50_000, 0), make_rows_at_offset(50_000, 2)
    assert align_buffer(aligned) is aligned
    for x in (shifted, np.asfortranarray(aligned)):
        copy = align_buffer(x)
        assert copy.ctypes.data % 64 == 0 and copy.flags.c_contiguous
        np.testing.assert_array_equal(copy, x)


def test_read_table_converts_a_long_frame_of_mixed_dtypes():
    frame = pd.DataFrame({"a": np.arange(10_000), "b": np.arange(10_000) % 2 == 0, "c": 0.5})
    np.testing.assert_array_equal(read_table(frame)[0], frame.to_numpy(float))
