import importlib
import inspect
import re
import subprocess
import sys
from typing import Any

import pytest

import jaxdiscrim as jd


def run_without(modules, script):
    hidden = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    return subprocess.run([sys.executable, "-c", hidden + script], capture_output=True, text=True)


def test_the_core_works_without_the_extras_and_loads_its_slow_dependencies_late():
    script = "import jaxdiscrim as jd; print(jd.LDA().fit([0, 1, 4, 5], list('aabb')).predict([5]))"
    run = run_without(["matplotlib", "pandas", "polars", "sklearn", "optax", "tqdm"], script)
    assert run.stdout == "['b']\n", run.stderr


@pytest.mark.parametrize(("extra", "module"), [("plot", "matplotlib"), ("sklearn", "sklearn")])
def test_a_missing_extra_names_the_install_command(extra, module):
    assert f'pip install ".[{extra}]"' in run_without([module], f"import jaxdiscrim.{extra}").stderr


@pytest.mark.parametrize("name", ["", ".results", ".plot", ".sklearn"])
def test_every_public_name_is_documented(name):
    module = importlib.import_module(f"jaxdiscrim{name}")
    for public in module.__all__:
        # A dataclass with no docstring gets its name and signature as one.
        assert not (getattr(module, public).__doc__ or f"{public}(").startswith(f"{public}("), (
            public
        )


@pytest.mark.parametrize("name", ["", ".plot"])
def test_every_public_function_documents_and_types_its_arguments(name):
    module = importlib.import_module(f"jaxdiscrim{name}")
    for function in filter(inspect.isfunction, map(vars(module).get, module.__all__)):
        if function is jd.static:  # It passes its options to `dataclasses.field`.
            continue
        assert "Returns:" in function.__doc__, function
        for parameter in inspect.signature(function).parameters.values():
            assert re.search(rf"^ +\**{parameter.name}:", function.__doc__, re.M), (
                function,
                parameter,
            )
            assert parameter.annotation not in (Any, parameter.empty), (function, parameter)


def test_the_changelog_covers_this_version(pytestconfig):
    assert f"## {jd.__version__}" in (pytestconfig.rootpath / "CHANGELOG.md").read_text("utf-8")
