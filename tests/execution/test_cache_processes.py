"""The disk cache across processes, which run a private copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxdiscrim as jd

SCRIPT = """
import json, logging.handlers, pathlib, sys
import jax
import numpy as np
import jaxdiscrim as jd
from jaxdiscrim._execution import compilation, precision

handler, stages = logging.handlers.BufferingHandler(1000), []
logging.getLogger("jaxdiscrim.cache").addHandler(handler)
logging.getLogger("jaxdiscrim.cache").setLevel("INFO")
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: stages.append(name))
y = np.arange(40) % 2
x = np.random.default_rng(0).normal(size=(40, 8)) + y[:, None]

def is_resolvable():
    return compilation.jit(precision.is_resolvable)(np.float32(1), np.float32(1))

def edit_source():
    path = pathlib.Path(precision.__file__)
    path.write_text(path.read_text().replace("SPREAD = 16", "SPREAD = 2**30"))

{body}
print(json.dumps(dict(
    result=jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), result),
    events=[record.getMessage() for record in handler.buffer],
    compilation_count=sum(name.endswith("backend_compile_duration") for name in stages),
)))
"""
FITS = """
fits = jd.LDA().fit(x, y), jd.TrimmedKMeans(2).fit(x)
result = [(jax.tree.leaves(fit), fit.predict(x)) for fit in fits]
result.append(jd.expansion_error(jd.Study(np.ones(2), np.eye(2), n0=20, n1=30)))
"""
USER_PROCEDURE = """
class Constant(jd.Procedure):
    def solve(self, sample, key):
        return sample.x[:2] * 0 + {value}

    def rule(self, params):
        return jd.NearestCenterRule(params)

result = Constant().fit(x, y).params[0, 0]
"""


@pytest.fixture
def start_process(tmp_path):
    shutil.copytree(Path(jd.__file__).parent, tmp_path / "jaxdiscrim")
    environment = os.environ | {
        "JAXDISCRIM_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def start(body, **variables):
        return subprocess.Popen(
            [sys.executable, "-W", "error", "-c", SCRIPT.format(body=body)],
            cwd=tmp_path,
            env=environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    return start


def read_report(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return json.loads(output)


def get_actions(report):
    return {event.split()[0] for event in report["events"]}


def test_two_processes_fill_the_cache_at_once_and_the_next_compiles_nothing(
    start_process, tmp_path
):
    processes = [start_process(f"print(flush=True); input(){FITS}") for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    first, second = map(read_report, processes)
    assert "Stored" in get_actions(first) & get_actions(second)
    assert get_actions(first) | get_actions(second) <= {"Stored", "Loaded"}

    third = read_report(start_process(FITS))
    assert get_actions(third) == {"Loaded"} and third["compilation_count"] == 0
    assert repr(third["result"]) == repr(first["result"]) == repr(second["result"])
    assert len(os.listdir(tmp_path / "cache/executables")) == len(third["events"])


def test_a_changed_source_file_never_gets_a_stored_executable(start_process):
    original = read_report(start_process("result = is_resolvable()"))
    assert original["result"] is True and get_actions(original) == {"Stored"}

    # This process runs the old code, which it must not store under the new source.
    editor = read_report(start_process("edit_source(); result = is_resolvable()"))
    assert editor["result"] is True and "edited" in editor["events"][0]

    edited = read_report(start_process("result = is_resolvable()"))
    assert edited["result"] is False and get_actions(edited) == {"Stored"}


def test_a_changed_user_procedure_never_gets_a_stored_executable(start_process):
    for value in 1, 2:
        report = read_report(start_process(USER_PROCEDURE.format(value=value)))
        assert report["result"] == value
        (event,) = report["events"]
        assert event.startswith("Did not cache _run_fit_kernel: it depends on Constant")


def test_a_program_that_is_in_the_cache_of_jax_is_stored_with_its_code(start_process):
    body = "result = is_resolvable()"
    read_report(start_process(body, JAXDISCRIM_CACHE_DIR="off"))
    for action in "Stored", "Loaded":
        report = read_report(start_process(body))
        assert report["result"] is True and get_actions(report) == {action}
