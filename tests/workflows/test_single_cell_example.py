import runpy
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from branching import write_branching_counts
from scipy.stats import spearmanr

EXAMPLE = Path(__file__).parents[2] / "workflows" / "examples" / "single_cell.py"
matplotlib.use("agg")


@pytest.mark.parametrize(
    "options, fates", [(["stem", "--labels", "cell_type"], ["red", "white"]), (["c0"], ["end_1", "end_2"])]
)
def test_from_counts_to_fates(options, fates, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_branching_counts("counts.h5ad")
    monkeypatch.setattr(sys, "argv", ["single_cell", "counts.h5ad", "--save", "fates.csv", "--root", *options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    plt.close("all")
    table = pd.read_csv("fates.csv", index_col=0)
    assert sorted(table.filter(like="fate ")) == [f"fate {name}" for name in fates]
    for name in fates:
        times = table["pseudotime"][table[f"fate {name}"] > 0.9]
        assert spearmanr(times, np.arange(len(times))).statistic > 0.85
    assert table["entropy"][:100].min() > 0.5 > table["entropy"][-100:].max()
    assert plt.imread("single_cell.png").std() > 0.05
