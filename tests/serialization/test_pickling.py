"""What an earlier format version stored opens whole, and still works."""

import pickle
import pickletools
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim import results
from jaxdiscrim._core.pytree import FORMAT_VERSION, LIBRARY_TYPES
from tests.serialization.generate_fixture import describe_fields

DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="module", params=range(FORMAT_VERSION + 1))
def stored(request):
    path = DIRECTORY / f"version_{request.param}.pickle"
    return jd.load_pickle(path) if request.param == 0 else pickle.loads(path.read_bytes())


def test_every_stored_field_keeps_its_value(stored):
    objects, expected = stored
    np.testing.assert_equal(describe_fields(objects), expected)
    for value in *objects["results"][1:], *objects["fits"].values(), *objects["models"]:
        # Flattening reads the fields that are newer than the file, too.
        assert repr(jax.tree.map(lambda leaf: leaf, value)) == repr(value)


@pytest.mark.parametrize("name", results.__all__)
def test_every_result_type_is_stored_under_a_stable_name(name):
    result_type = getattr(results, name)
    assert LIBRARY_TYPES.get(name) is result_type or result_type.__module__ == results.__name__


def test_stored_fits_and_estimators_predict_as_they_did(stored):
    objects, _ = stored
    for name, expected in objects["predictions"].items():
        for fit in objects["fits"][name], objects["estimators"][name]:
            np.testing.assert_array_equal(fit.predict(objects["x"]), expected)


def test_stored_procedures_models_and_samples_can_be_used(stored):
    objects, _ = stored
    fit = objects["procedures"]["LDA"].fit(objects["sample"])
    expected = jd.LDA().fit(objects["x"], objects["y"], weights=np.arange(60) % 3)
    np.testing.assert_allclose(fit.rule.coef, expected.rule.coef)
    error = jd.error_rate(jd.NearestCenterRule([[-1.0], [1.0]]), objects["models"][-1])
    assert error == pytest.approx(0.9 * 0.158655254 + 0.1)


def test_stored_pieces_combine(stored):
    objects, _ = stored
    errors = np.concatenate([piece.errors for piece in objects["simulations"]])
    np.testing.assert_array_equal(jd.Simulation.combine(objects["simulations"]).errors, errors)
    combined = jd.MonteCarloError.combine(objects["monte_carlo"])
    assert combined.n_draws == 2000
    assert abs(combined.mean - jd.exact_error(objects["study"])) < 4 * combined.standard_error


def test_new_pickles_name_only_public_modules(stored):
    arguments = (argument for _, argument, _ in pickletools.genops(pickle.dumps(stored[0])))
    modules = {text for text in arguments if isinstance(text, str) and "jaxdiscrim" in text}
    assert modules == {"jaxdiscrim", "jaxdiscrim.results", "jaxdiscrim.sklearn"}


def test_library_types_have_distinct_names():
    pending = [jd.Pytree]
    for cls in pending:
        pending += [sub for sub in cls.__subclasses__() if sub.__module__.startswith("jaxdiscrim.")]
    assert set(pending[1:]) == set(LIBRARY_TYPES.values())


def test_a_later_format_version_is_refused():
    with pytest.raises(ValueError, match="upgrade jaxdiscrim"):
        jd.Pytree.restore(FORMAT_VERSION + 1, "LDA", {})
