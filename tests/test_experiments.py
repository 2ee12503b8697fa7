"""The quickstart and the other scripts run to their figures."""

import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.mark.filterwarnings("ignore::jaxdiscrim.FitWarning")
@pytest.mark.parametrize(
    "command", ["quickstart", "barra", "heuchenne", "ruwet_haesbroeck", "robust_efficiency --quick"]
)
def test_a_script_prints_numbers_and_draws_its_figure(command, tmp_path, monkeypatch, capsys):
    path, (name, *options) = tmp_path / "figure.png", command.split()
    monkeypatch.setattr(sys, "argv", [name, str(path), *options])
    runpy.run_path(str(EXPERIMENTS / f"{name}.py"), run_name="__main__")
    assert "nan" not in capsys.readouterr().out.split()
    assert plt.imread(path).std() > 0
