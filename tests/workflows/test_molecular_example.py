"""The molecular example, from trajectory files to rates."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib
import numpy as np
from motion import hopping, passage_in_double_well, peptide, relaxing, well

matplotlib.use("agg")
EXAMPLE = Path(__file__).parents[2] / "workflows" / "examples" / "molecular_dynamics.py"


def test_a_hopping_dihedral_is_found_and_timed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    runs, step = hopping(rng, lambda x: well(x, 3), 3, 8000, step=0.03)
    for number, x in enumerate(runs):
        angles = np.pi + 0.1 * relaxing(rng, (6, len(x)), 2).T
        angles[:, 2] = 1.6 + 0.7 * x
        peptide(angles, step).save(f"{number}.xtc")
    peptide(angles[:1]).save("top.pdb")
    options = ["*.xtc", "--topology", "top.pdb", "--features", "dihedrals", "--states", "2"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out

    assert "follows phi_GLY2" in printed
    typical = [runs[int(file), int(frame)] for frame, file in re.findall(r"frame (\d+) of file (\d)", printed)]
    np.testing.assert_allclose(sorted(typical), [-1, 1], atol=0.15)
    times, errors = np.array(re.findall(r"([\d.]+) ± ([\d.]+) ps", printed), float).T
    assert len(times) == 2 and (abs(times - passage_in_double_well(3)) < 3 * errors).all() and errors.max() < 2.5
