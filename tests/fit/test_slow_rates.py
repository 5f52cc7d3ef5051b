"""Slow rates have their own digits, and the solver says what it could not do."""

import re

import numpy as np
import pytest
from reference import check_against_dense

from dmapdist import ConvergenceError, diffusion_map


def wells(distances, features=1):
    centres = np.repeat(np.cumsum([0, *distances]), 200)
    return np.random.default_rng(0).uniform(size=(len(centres), features)) + np.outer(centres, np.eye(features)[0])


@pytest.mark.parametrize("method", ["grid", "blocks"])
def test_each_rate_is_right_to_a_hundredth_of_itself(method):
    points = wells([1.6, 1.8])
    result = diffusion_map(points, epsilon=0.02, n_modes=4, method=method)
    dense = check_against_dense(result, points)
    assert result.rate[0] < 1e-6 * result.rate[-1]
    assert not result.unresolved.any()
    assert (np.abs(result.rate - dense.rates[:4]) <= result.rate_tolerance).all()


def test_many_slow_rates_beside_fast_ones():
    points = wells(np.linspace(1.75, 1.85, 7), features=4)
    check_against_dense(diffusion_map(points, epsilon=0.04, n_modes=14), points)


def test_a_cut_through_equal_eigenvalues_is_named(caplog):
    caplog.set_level("WARNING", "dmapdist")
    side = np.arange(30) * 2 * np.pi / 30
    torus = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
    diffusion_map(torus, n_modes=4, period=2 * np.pi, epsilon=0.1)
    assert not caplog.records
    diffusion_map(torus, n_modes=3, period=2 * np.pi, epsilon=0.1)
    assert "n_modes" in caplog.text


def test_a_convergence_error_quotes_its_criterion_and_keeps_its_checkpoint(tmp_path):
    points = np.random.default_rng(0).normal(size=(3000, 10))
    settings = {"epsilon": 3.0, "n_modes": 3, "output": tmp_path / "fit.zarr"}
    with pytest.raises(ConvergenceError, match="Lanczos") as caught:
        diffusion_map(points, max_products=9, **settings)
    found, target = re.search(r"up to (\S+), against a target of (\S+)\. ", str(caught.value)).groups()
    assert float(found) > float(target)
    assert diffusion_map(points, **settings).attrs["resumed_from"] == "lanczos"
