"""Tables of R's mlbench, as `pandas.read_csv` gives them, reach an error estimate in one call."""

import io
import shutil
import subprocess

import pandas as pd
import pytest

import jaxdiscrim as jd


def read_mlbench_csv(name):
    script = f'data({name}, package = "mlbench"); write.csv({name}, row.names = FALSE)'
    if shutil.which("Rscript") is None:
        pytest.skip(f"{name} needs R")
    run = subprocess.run(["Rscript", "-e", script], capture_output=True, text=True)
    if run.returncode:
        pytest.skip(f"{name} needs R's mlbench")
    return pd.read_csv(io.StringIO(run.stdout)).drop(columns="Id", errors="ignore")


@pytest.mark.parametrize(
    ("name", "label", "max_error"),
    [
        ("BreastCancer", "Class", 0.05),
        ("HouseVotes84", "Class", 0.06),
        ("PimaIndiansDiabetes2", "diabetes", 0.26),
    ],
)
def test_incomplete_table_is_cross_validated_on_every_row(name, label, max_error):
    table = read_mlbench_csv(name)
    assert table.isna().any(axis=None)
    procedure = jd.LDA(missing="marginalize")
    result = jd.cross_validate(procedure, table.drop(columns=label), table[label])
    assert result.confusion.sum() == len(table)
    assert result.error < max_error
