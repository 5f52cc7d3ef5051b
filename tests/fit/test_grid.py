"""What is particular to the grid method: its passes, its size, its audit and its place in the plan."""

import json
import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import zarr
from reference import box, check_against_dense, circle

from dmapdist import ConvergenceError, ResourceError, SettingsError, diffusion_map
from dmapdist.cli import main
from dmapdist.fit.methods import grid as grid_fit
from dmapdist.inputs.points import Points
from dmapdist.jobs import Job, plan_job
from dmapdist.operators import grid


def test_two_passes_over_the_input(monkeypatch):
    reads, read = Counter(), Points.read
    monkeypatch.setattr(Points, "read", lambda self, rows: reads.update([rows.start]) or read(self, rows))
    result = diffusion_map(box(200_000), epsilon=0.01)
    assert result.attrs["method"] == "grid"
    assert set(reads.values()) == {2}
    assert result.attrs["audit_rate_difference"] <= 1e-4
    assert result.attrs["audit_scaling_residual"] < 1e-4


def test_constant_columns_are_not_dimensions():
    points = np.insert(box(700), [0, 1, 2], [7.0, -1.0, 0.5], axis=1)
    period = [None, None, 0.4, None, None]
    result = diffusion_map(points, epsilon=0.03, period=period, method="grid")
    np.testing.assert_allclose(result.scaling, check_against_dense(result, points, period).u, rtol=1e-3)
    with pytest.raises(SettingsError, match="up to 3 features"):
        diffusion_map(box(700, [1] * 4), method="grid")


def test_sentinels_and_far_clusters_do_not_inflate_the_grid(caplog):
    points = np.vstack([circle(600), circle(600, 1) + 1e6, np.c_[np.full(300, -9999.0), np.linspace(0, 1, 300)]])
    with caplog.at_level(logging.INFO, "dmapdist"):
        result = diffusion_map(points, epsilon=0.02, method="grid")
    check_against_dense(result, points)
    nodes = [int(line.split("(")[1].split()[0].replace(",", "")) for line in caplog.messages if "nodes" in line]
    assert max(nodes) < 20_000


def test_a_grid_that_misses_is_refined(monkeypatch, caplog):
    monkeypatch.setitem(grid._SPACING, 2, 0.6)
    generator = np.random.default_rng(0)
    points, weights = generator.normal(size=(1000, 2)), generator.lognormal(sigma=3, size=1000)
    with caplog.at_level(logging.INFO, "dmapdist"):
        result = diffusion_map(points, epsilon=0.1, weights=weights, method="grid", min_cluster_size=1)
    assert "audit: missed" in caplog.text
    check_against_dense(result, points, weights=weights)


def test_exact_rows_catch_what_both_grids_share(monkeypatch, tmp_path):
    build = grid_fit.build_grid

    def with_wrong_width(resolution, bricks):
        built = build(resolution, bricks)
        kernel = resolution.kernel._replace(epsilon=1.1 * resolution.kernel.epsilon)
        wrong = grid.Resolution(kernel, resolution.axes, resolution.accuracy)
        return built._replace(
            factor=grid._build_factor(wrong, built.coordinates, resolution.lattice.spacing, wrong.cut)
        )

    monkeypatch.setattr(grid_fit, "build_grid", with_wrong_width)
    monkeypatch.setattr(grid_fit.solves, "second_opinion", lambda *_: 0.0)
    points = box(6000, [2.0])
    with pytest.raises(ConvergenceError, match="exact rows"):
        diffusion_map(points, epsilon=0.01, n_modes=3, method="grid", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert diffusion_map(points, epsilon=0.01, n_modes=3).attrs["method"] == "blocks"


def test_plan_prints_the_choice_and_writes_nothing(tmp_path, capsys):
    source, output = str(tmp_path / "in.zarr"), str(tmp_path / "out.zarr")
    zarr.create_array(source, data=box(100_000))
    assert main(["plan", source, "--quiet"]) == 0
    assert "method   grid" in capsys.readouterr().out
    assert main(["plan", source, output, "--epsilon", "1e-6", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["method"] == "blocks"
    assert plan["scratch_bytes"] > 100_000 * 80
    assert main(["plan", source, output, "--memory-limit", "1MB"]) == 65
    assert "needs about" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]


def test_plan_foresees_the_grid_that_heavy_tails_need(tmp_path):
    """Most occupied cells hold samples that the survey never sees."""
    np.save(tmp_path / "in.npy", np.random.default_rng(0).standard_t(2.5, (2_000_000, 3)))
    job = Job(str(tmp_path / "in.npy"), "unused", resources={"memory_limit": "8GB"})
    assert plan_job(job)["kernel"] == "adaptive"
    with pytest.raises(ResourceError):
        plan_job(replace(job, settings={"method": "grid"}))
