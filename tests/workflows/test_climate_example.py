"""The climate example finds a travelling wave's period, and draws it."""

import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from user_files import write_ocean


def test_the_wave_is_found(tmp_path, monkeypatch, capsys):
    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    write_ocean("sst.nc")
    monkeypatch.setattr(sys, "argv", ["climate", "sst.nc", "--delays", "6"])
    runpy.run_path(str(Path(__file__).parents[2] / "workflows" / "examples" / "climate.py"), run_name="__main__")
    plt.close("all")
    words = capsys.readouterr().out.splitlines()[-1].split()
    assert float(words[3]) == pytest.approx(2 * np.pi * 7 / 12, abs=0.02)
    assert float(words[6].rstrip("%")) > 90 and plt.imread("climate.png").std() > 0.05
