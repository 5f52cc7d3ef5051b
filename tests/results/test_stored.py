"""Results that earlier releases stored must open, whole, in every later one.

Each file in ``stored/`` is a zipped result of ``FITS`` on ``POINTS``, made by the release that introduced its format.
Never regenerate them: add files for a new format.
"""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from reference import check_against_dense, dense_solve, even_circle

import dmapdist
from dmapdist.cli import main

POINTS = even_circle(80) * [1.5, 1.0]
FITS = {
    "blocks": {"epsilon": 0.1, "method": "blocks"},
    "grid": {"epsilon": 0.1, "method": "grid"},
    "landmarks": {"epsilon": 0.1, "method": "landmarks"},
    "adaptive": {"kernel": "adaptive"},
}


@pytest.mark.parametrize("name", FITS)
def test_format_1_opens_and_serves(tmp_path, name):
    zipfile.ZipFile(Path(__file__).parent / "stored" / f"format-1-{name}.zip").extractall(tmp_path)
    result = dmapdist.open_result(tmp_path).load()
    assert result.attrs["format_version"] == 1
    np.testing.assert_array_equal(result.points, POINTS)
    np.testing.assert_allclose(dmapdist.transform(tmp_path, POINTS).eigenvector, result.eigenvector, atol=1e-3)
    if name != "adaptive":
        check_against_dense(result, POINTS)


@pytest.mark.parametrize("name", ["1-strays", "2-strays", "2-adaptive"])
def test_strays_keep_the_weights_that_their_format_stored(tmp_path, name):
    """Made from ``POINTS`` with a near and a far sample more."""
    zipfile.ZipFile(Path(__file__).parent / "stored" / f"format-{name}.zip").extractall(tmp_path)
    result, points = dmapdist.open_result(tmp_path).load(), np.vstack([POINTS, [[2.6, 0.0], [40.0, 0.0]]])
    assert result.attrs["format_version"] == int(name[0])
    assert result.isolated[-1]
    weights = ~result.isolated.values if name[0] == "1" else np.ones(82)
    np.testing.assert_allclose(result.weight, weights / weights.sum())
    np.testing.assert_allclose(dmapdist.transform(result, POINTS).eigenvector, result.eigenvector[:80], atol=1e-3)
    if "strays" in name:
        dense, sink = dense_solve(points[:81], 0.1, weights=weights[:81]), points[:, 0] < -1
        times = np.linalg.solve(np.eye(81) - dense.markov * ~sink[:81, None], 0.1 * ~sink[:81])
        np.testing.assert_allclose(dmapdist.passage_time(result, sink)[:81], times, rtol=1e-3)


def test_format_1_with_the_cosine_metric_still_ignores_length(tmp_path):
    """Made from ``POINTS`` with ``GaussianKernel(metric="cosine")`` and an epsilon of 0.1."""
    zipfile.ZipFile(Path(__file__).parent / "stored" / "format-1-cosine.zip").extractall(tmp_path)
    result = dmapdist.open_result(tmp_path).load()
    check_against_dense(result, POINTS / np.linalg.norm(POINTS, axis=1, keepdims=True))
    np.testing.assert_allclose(dmapdist.transform(tmp_path, 7 * POINTS).eigenvector, result.eigenvector, atol=1e-3)
    np.testing.assert_allclose(
        dmapdist.diffusion_map(7 * POINTS, n_modes=2, like=result).points, result.points, atol=1e-15
    )


def test_format_1_stores_and_dated_folders_go_on_growing(tmp_path, monkeypatch):
    """The archive has the first 60 rows as ingest, refresh and transform stored them, and ten biased ones."""
    zipfile.ZipFile(Path(__file__).parent / "stored" / "format-1-growing.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"time": np.arange(80) * 0.5, "x": POINTS[:, 0], "y": POINTS[:, 1], "site": "north"})
    table[60:].to_csv("more.csv", index=False)
    assert main(["ingest", "more.csv", "points.zarr", "--append", "--trajectory", "none"]) == 0
    assert main(["transform", "dated", "points.zarr", "moved.zarr", "--append"]) == 0
    moved = dmapdist.open_result("moved.zarr")
    np.testing.assert_allclose(moved.eigenvector[:60], dmapdist.open_result("dated").eigenvector, atol=1e-3)
    np.testing.assert_array_equal(moved.time, table.time)
    assert main(["refresh", "points.zarr", "dated", "--n-modes", "2", "--keep", "1"]) == 0
    assert len(list(Path("dated").iterdir())) == 1
    check_against_dense(dmapdist.open_result("dated"), POINTS)

    Path("COLVAR").write_text("#! FIELDS time a m.bias\n0 0.5 1\n1 0.7 2\n")
    assert main(["ingest", "COLVAR", "biased.zarr", "--kt", "2.5", "--append"]) == 0
    assert dmapdist.open_points("biased.zarr").count == 12


@pytest.mark.parametrize("name", FITS)
def test_format_1_is_replaced_unless_it_has_gained_a_variable(tmp_path, name):
    zipfile.ZipFile(Path(__file__).parent / "stored" / f"format-1-{name}.zip").extractall(tmp_path / "out")
    zarr.create_array(tmp_path / "out/mine", data=np.ones(80), dimension_names=["sample"])
    with pytest.raises(dmapdist.SettingsError, match="holds 'mine', which"):
        dmapdist.diffusion_map(POINTS, n_modes=1, epsilon=0.1, output=tmp_path / "out", overwrite=True)
    shutil.rmtree(tmp_path / "out/mine")
    dmapdist.diffusion_map(POINTS, n_modes=1, epsilon=0.1, output=tmp_path / "out", overwrite=True)
