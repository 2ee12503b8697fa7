import io
import os
import signal
import sys

import jax
import numpy as np
import pytest

from jaxdiscrim._execution import batching as module
from jaxdiscrim._execution import progress
from jaxdiscrim._execution.batching import map_batches
from jaxdiscrim._execution.platforms import use_platform
from tests.devices import make_cpu_mesh

ITEMS = np.arange(21, dtype=np.float32)


def scale_batch(factor, batch):
    return {"scaled": factor * batch, "is_odd": batch % 2 == 1}


def square_batch(factor, batch):
    return (factor * batch) ** 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


def capture_progress_output(stream, monkeypatch, call):
    monkeypatch.setattr(sys, "stderr", stream)
    call()
    return stream.getvalue()


def run_batches(factor=2.0):
    return map_batches(square_batch, factor, ITEMS, batch_size=4, unit="thing")


@pytest.mark.parametrize("wrap", [lambda call: call, jax.jit])
@pytest.mark.parametrize("axes", [None, (4,), (2, 2)])
def test_map_batches_handles_uneven_batches_on_any_mesh(wrap, axes):
    mesh = axes and make_cpu_mesh(axes, tuple("ab"[: len(axes)]))
    result = wrap(lambda factor: map_batches(scale_batch, factor, ITEMS, batch_size=4, mesh=mesh))(
        2.0
    )
    np.testing.assert_array_equal(result["scaled"], 2 * ITEMS)
    np.testing.assert_array_equal(result["is_odd"], ITEMS % 2 == 1)


@pytest.mark.parametrize("wrap", [lambda call: call, jax.jit])
def test_map_batches_sums_consecutive_items(wrap):
    result = wrap(
        lambda factor: map_batches(square_batch, factor, ITEMS, batch_size=4, n_summed=7)
    )(2.0)
    np.testing.assert_array_equal(result, (4 * ITEMS**2).reshape(3, 7).sum(axis=1))


def test_gradient_on_a_mesh_ignores_the_padding():
    mesh = make_cpu_mesh()
    gradient = jax.grad(
        lambda a: map_batches(square_batch, a, ITEMS, batch_size=4, mesh=mesh).sum()
    )(2.0)
    assert gradient == 4 * (ITEMS**2).sum()


def test_a_gpu_dispatches_the_next_batch_before_it_copies_the_last(monkeypatch):
    events = []

    class Result:
        def __init__(self, _, batch):
            self.batch = batch
            events.append(("dispatch", batch[0]))

        def __array__(self, *_, **__):
            events.append(("copy", self.batch[0]))
            return self.batch

    monkeypatch.setattr(module, "_compile_kernel", lambda kernel, *options: kernel)
    with use_platform("gpu"):
        np.testing.assert_array_equal(map_batches(Result, None, ITEMS, batch_size=7), ITEMS)
    assert [first for _, first in events] == [0, 7, 0, 14, 7, 14]


@pytest.mark.parametrize("item_count", [1601, 2500, 16_001])
def test_gpu_batch_padding_is_bounded(item_count, monkeypatch):
    sizes = []

    def record_size(_, batch):
        sizes.append(len(batch))
        return batch

    monkeypatch.setattr(module, "_compile_kernel", lambda kernel, *options: kernel)
    with use_platform("gpu"):
        map_batches(record_size, None, np.arange(item_count), batch_size=1600)
    assert max(sizes) <= 1600
    assert item_count <= sum(sizes) <= 1.13 * item_count


def test_map_batches_rejects_an_invalid_mesh():
    with pytest.raises(TypeError, match=r"jax\.make_mesh"):
        map_batches(square_batch, 2.0, ITEMS, batch_size=4, mesh=4)


def test_progress_bar_appears_only_for_a_long_eager_call_on_a_terminal(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2, raising=False)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1e9)
    assert capture_progress_output(Terminal(), monkeypatch, run_batches) == ""
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    bar = capture_progress_output(Terminal(), monkeypatch, run_batches)
    assert "/21" in bar and "thing" in bar
    assert capture_progress_output(io.StringIO(), monkeypatch, run_batches) == ""
    assert capture_progress_output(Terminal(), monkeypatch, jax.jit(run_batches)) == ""


@pytest.mark.parametrize("n_cores", [1, 2])
def test_keyboard_interrupt_stops_after_the_running_batches(monkeypatch, n_cores, on_cpu):
    monkeypatch.setattr(os, "process_cpu_count", lambda: n_cores, raising=False)
    started = []

    def interrupt_third_batch(shared, batch):
        started.append(batch[0])
        if batch[0] == 8:  # Always on the main thread, which is where Ctrl-C arrives.
            signal.raise_signal(signal.SIGINT)
        return batch

    monkeypatch.setattr(module, "_compile_kernel", lambda kernel, *options: kernel)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            map_batches(interrupt_third_batch, None, ITEMS, batch_size=4)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert {0, 4, 8} <= set(started) <= set(range(0, 8 + 4 * n_cores, 4))
