"""The disk cache within one process. A kernel that is jitted anew has nothing in memory."""

import contextlib
import functools
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.layout import Format, Layout

import jaxdiscrim as jd
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._execution import batching, cache_directory, precision, provenance
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.cache_key import UncacheableError, compute_cache_key, describe_static
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.platforms import use_platform
from jaxdiscrim._execution.sharding import Shards

X = np.arange(6, dtype=np.float32).reshape(2, 3)
DEVICES = jax.devices("cpu")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JAXDISCRIM_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "jaxdiscrim.cache")
    provenance._patch_detected.clear()  # Earlier tests patch constants.
    with jax.default_device(DEVICES[0]):
        yield tmp_path / "executables"
    provenance._patch_detected.set()


@pytest.fixture
def read_events(caplog):
    """Returns the log since the last read, without the names of kernels."""

    def read():
        events = [message.split(" materialize")[0] for message in caplog.messages]
        caplog.clear()
        return events

    return read


def copy_tree(tree=X):
    return jit(materialize_array)(tree)


def test_a_stored_executable_is_loaded_without_tracing(read_events):
    tree = {"a": X, "b": (Shards(("rows",)), None, 2, jax.random.key(3))}
    expected = copy_tree(tree)
    with jax.log_compiles():
        result = copy_tree(tree)
    assert read_events() == ["Stored", "Loaded"]
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    for leaf, expected_leaf in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        assert jax.typeof(leaf) == jax.typeof(expected_leaf)
        assert (leaf == expected_leaf).all() and not leaf.committed


def test_the_output_of_a_loaded_executable_can_be_transformed(read_events):
    _, loaded = copy_tree(), copy_tree()
    assert read_events() == ["Stored", "Loaded"]
    np.testing.assert_array_equal(jax.grad(lambda x: (x * X).sum())(loaded), X)
    np.testing.assert_array_equal(jax.lax.fori_loop(0, 2, lambda _, x: -X, loaded), -X)


def test_arguments_of_another_type_or_device_get_their_own_executable(read_events):
    arguments = [
        *(X, X.T, X.astype(np.int32), 2.0, np.float32(2), 2, True, jnp.asarray(2.0)),
        *(jnp.float32(2), jnp.asarray(X), (X,), [X], {"a": X}, {"b": X}),
        *(jax.device_put(X, device) for device in DEVICES[:3]),
    ]
    for expected_event in "Stored", "Loaded":
        kernel = jit(materialize_array)
        for argument in arguments * 2:
            result, expected = kernel(argument), jax.jit(materialize_array)(argument)
            assert jax.tree.structure(result) == jax.tree.structure(expected)
            (result,), (expected,) = jax.tree.leaves(result), jax.tree.leaves(expected)
            np.testing.assert_array_equal(result, expected, strict=True)
            for name in "weak_type", "sharding", "committed":
                assert getattr(result, name) == getattr(expected, name)
        # Three JAX arrays share the executables of their host equivalents.
        assert read_events() == [expected_event] * (len(arguments) - 3)


@contextlib.contextmanager
def update_config(name, value):
    previous = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, previous)


@contextlib.contextmanager
def set_xla_flags():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
        yield


SETTINGS = {
    "x64": lambda: jax.enable_x64(True),
    "precision": lambda: jax.default_matmul_precision("bfloat16"),
    "threefry": lambda: jax.threefry_partitionable(False),
    "device": lambda: jax.default_device(DEVICES[1]),
    "strategies": lambda: batching.target(batching.target.value._replace(is_batched=True)),
    "optimization": lambda: update_config("jax_disable_most_optimizations", False),
    "flags": set_xla_flags,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_changed_setting_never_loads_the_stored_executable(name, read_events):
    for _ in range(2):
        copy_tree()
        with SETTINGS[name]():
            copy_tree()
    assert read_events() == ["Stored", "Stored", "Loaded", "Loaded"]


def test_a_changed_setting_never_reuses_the_executable_in_memory(read_events):
    kernel, x = jit(materialize_array), np.ones(2)
    with use_platform("cpu"):
        assert kernel(x).dtype == np.float32
        with jax.enable_x64(True):
            assert kernel(x).dtype == np.float64
        with jax.default_device(DEVICES[2]):
            assert kernel(x).devices() == {DEVICES[2]}
        with use_platform("gpu"):
            kernel(x)
    assert read_events() == ["Stored"] * 4


def test_debug_nans_applies_to_an_executable_in_memory():
    kernel = jit(mask_failed_result)
    assert np.isnan(kernel(X, False)).all()
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        kernel(X, False)


def test_compiler_options_are_in_the_key(read_events):
    copy_tree()
    jit(materialize_array, serial=True)(X)
    assert read_events() == ["Stored", "Stored"]


def test_static_settings_of_a_procedure_are_in_the_key_and_its_leaves_are_not():
    def compute_key(procedure):
        leaves, structure = jax.tree.flatten(procedure)
        return compute_cache_key((structure,), leaves)

    assert compute_key(jd.TClust(2, 0.1)) == compute_key(jd.TClust(2, 0.2))
    procedures = jd.TClust(2), jd.TClust(3), jd.TClust(2, equal_weights=True), jd.TrimmedKMeans(2)
    assert len(set(map(compute_key, procedures))) == len(procedures)


STATIC_VALUES = st.recursive(
    st.sampled_from([None, 0, 0.0, -0.0, False, 1, 1.0, True, "1", b"1", np.int32(1), "leaf"]),
    lambda values: st.lists(values, max_size=2).map(tuple),
    max_leaves=3,
)


@given(st.lists(STATIC_VALUES, min_size=10, max_size=30))
def test_static_values_that_differ_in_type_or_sign_have_different_descriptions(values):
    descriptions = {repr(describe_static(value)) for value in values}
    assert len(descriptions) == len(set(map(repr, values)))


@pytest.mark.parametrize("base", [jd.LDA, jd.GaussianMixture, jd.Rule, jd.Fit, Shards])
def test_a_subclass_is_uncacheable_even_under_the_name_of_its_base(base):
    subclass = type(base.__name__, (base,), {"__qualname__": base.__qualname__})
    subclass.__module__ = base.__module__
    fields = dict.fromkeys(base.__dataclass_fields__)
    describe_static(jax.tree.structure(base.assemble(**fields)))
    with pytest.raises(UncacheableError, match=base.__name__):
        describe_static(jax.tree.structure([{"nested": subclass.assemble(**fields)}]))


def test_user_functions_are_never_stored(directory):
    for factor in 2, 3:

        @functools.wraps(mask_failed_result)
        def scale(shared, batch, factor=factor):
            return factor * batch

        def apply_first(function, batch):
            return function(None, batch)

        results = [
            jit(scale)(None, X),
            jit(batching._run_batch, static_argnums=0)(scale, None, X),
            jit(batching._run_batch, static_argnums=0)(functools.partial(scale), None, X),
            copy_tree(jax.tree_util.Partial(scale, None, X))(),
            copy_tree((Shards(scale), X))[0].axes(None, X),
            jit(apply_first)(jax.tree_util.Partial(scale), X),
        ]
        np.testing.assert_array_equal(results, [factor * X] * len(results))
    assert not directory.exists()


def test_a_patched_constant_neither_loads_nor_stores(directory, monkeypatch):
    def is_resolvable():
        return jit(precision.is_resolvable)(np.float32(1), np.float32(1))

    assert is_resolvable()
    (entry,) = directory.iterdir()
    monkeypatch.setattr(precision, "_MIN_ULPS_PER_SPREAD", 2**30)
    assert not is_resolvable()
    assert list(directory.iterdir()) == [entry]


def test_a_patch_that_was_traced_and_undone_keeps_the_cache_off(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "_MIN_ULPS_PER_SPREAD", 2**30)
        jax.eval_shape(jit(precision.is_resolvable), X, X)
    copy_tree()
    assert not directory.exists()


@pytest.mark.parametrize("name", ["fit_sample", "replace"], ids=["replaced", "inherited"])
def test_a_patched_method_is_detected(name, monkeypatch):
    assert not provenance.detect_patch()
    monkeypatch.setattr(jd.LDA, name, lambda *_: None)
    assert provenance.detect_patch()


def test_sharded_arguments_keep_their_sharding_and_are_not_stored(read_events):
    kernel = jit(materialize_array)
    kernel(X)
    mesh = jax.make_mesh((2,), ("rows",), devices=DEVICES[:2])
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    assert kernel(sharded).sharding.is_equivalent_to(sharded.sharding, 2)
    assert read_events() == ["Stored", "Did not cache"]


def test_an_array_in_another_layout_gives_the_same_values():
    row_major = jax.device_put(X, DEVICES[0])
    column_major = jax.device_put(row_major, Format(Layout((1, 0)), row_major.sharding))
    for array in column_major, row_major:
        kernel = jit(materialize_array)
        for argument in array, column_major, row_major:
            np.testing.assert_array_equal(kernel(argument), X)


def test_threads_compile_one_executable_once(read_events):
    kernel, barrier = jit(materialize_array), threading.Barrier(4)
    kernel(X.astype(np.int32))

    def call_kernel(_):
        barrier.wait()
        return kernel(X)

    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal(list(executor.map(call_kernel, range(4))), [X] * 4)
    assert read_events() == ["Stored"] * 2


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "swapped", "unpicklable"])
def test_a_damaged_entry_is_compiled_and_replaced(damage, directory, read_events):
    copy_tree(X.T)
    (other_entry,) = directory.iterdir()
    copy_tree()
    (entry,) = set(directory.iterdir()) - {other_entry}
    content = entry.read_bytes()
    contents = {
        "empty": b"",
        "truncated": content[:-100],
        "flipped": content[:-100] + bytes([content[-100] ^ 1]) + content[-99:],
        "swapped": other_entry.read_bytes(),
        "unpicklable": cache_directory._compute_checksum(entry.name, b"?") + b"?",
    }
    entry.write_bytes(contents[damage])
    read_events()
    np.testing.assert_array_equal([copy_tree(), copy_tree()], [X, X])
    assert read_events() == ["Did not load", "Stored", "Loaded"]


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")
def test_only_private_entries_are_loaded(directory, read_events, monkeypatch):
    copy_tree()
    (entry,) = directory.iterdir()
    assert [path.stat().st_mode & 0o777 for path in (directory, entry)] == [0o700, 0o600]
    read_events()
    entry.chmod(0o666)
    copy_tree()
    assert read_events() == ["Did not load", "Stored"]
    directory.chmod(0o777)
    copy_tree()
    assert read_events() == ["Did not load", "Did not cache"]
    directory.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    np.testing.assert_array_equal(copy_tree(), X)
    assert read_events() == ["Did not load", "Did not cache"]


def test_a_directory_that_cannot_be_created_only_compiles(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXDISCRIM_CACHE_DIR", str(tmp_path / "file"))
    np.testing.assert_array_equal(copy_tree(), X)


def test_a_failed_write_leaves_no_file(directory, monkeypatch, read_events):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    np.testing.assert_array_equal(copy_tree(), X)
    assert read_events() == ["Did not store"] and not list(directory.iterdir())


def test_the_variable_turns_off_the_default_directory(tmp_path, monkeypatch, read_events):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name, **_: str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXDISCRIM_CACHE_DIR", "off")
    copy_tree()
    assert not read_events() and not list(tmp_path.iterdir())
    monkeypatch.delenv("JAXDISCRIM_CACHE_DIR")
    copy_tree()
    assert len(list(tmp_path.glob("jaxdiscrim/executables/*"))) == 1


def test_eviction_removes_the_least_recently_used_entries_only(directory, monkeypatch):
    monkeypatch.setattr(cache_directory, "_MAX_TOTAL_BYTES", 3500)
    cache_directory.prepare_directory(directory)
    (directory / "notes.txt").write_bytes(bytes(5000))
    keys = [letter * 64 for letter in "abcd"]
    for seconds, key in enumerate(keys[:3]):
        cache_directory.write_entry(directory, key, bytes(1000))
        os.utime(directory / key, (seconds, seconds))
    cache_directory.read_entry(directory, keys[0])
    cache_directory.write_entry(directory, keys[3], bytes(1000))
    assert set(os.listdir(directory)) == {keys[0], keys[2], keys[3], "notes.txt"}
