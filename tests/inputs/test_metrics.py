"""Every metric against scipy's distance of the same name."""

import ast
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_matches_dense, dense_solve, sphere
from scipy.spatial.distance import cdist

import dmapdist
from dmapdist import AdaptiveKernel, GaussianKernel, InputError, SettingsError, diffusion_map, transform
from dmapdist.inputs.prepare.metrics import METRICS, maps_rows

MAPPED = [name for name in METRICS if maps_rows(name)]
every_metric = pytest.mark.parametrize("metric", MAPPED)


def profiles(count, seed=0):
    """A sphere of shapes over six features, each with a gain and a small offset of its own."""
    random = np.random.default_rng(seed)
    shapes = sphere(count, seed) @ np.cos(np.outer([1, 2, 3], np.arange(6) + 0.5) * np.pi / 6)
    return random.lognormal(size=(count, 1)) * (shapes + random.uniform(-0.2, 0.2, (count, 1)))


@every_metric
@given(seed=st.integers(0, 1000), features=st.integers(3, 40), dtype=st.sampled_from(["u1", "i2", "f4", "f8"]))
def test_map_gives_the_distance_and_is_idempotent(metric, seed, features, dtype):
    rows = np.random.default_rng(seed).permuted(np.tile(np.arange(256), (9, 1)), axis=1)[:, :features].astype(dtype)
    mapped = METRICS[metric].row_map(rows)
    exact = rows.astype(float)
    np.testing.assert_allclose(cdist(mapped, mapped, "sqeuclidean"), 2 * cdist(exact, exact, metric), atol=1e-12)
    np.testing.assert_allclose(METRICS[metric].row_map(mapped), mapped, atol=1e-14)


@every_metric
def test_gaussian_fit_and_new_points_match_the_dense_solve(metric, tmp_path):
    points, new, epsilon = profiles(600), profiles(50, seed=1), 0.08
    lazy, kernel = da.from_array(points, chunks=(250, 4)), GaussianKernel(metric=metric)
    result = diffusion_map(lazy, n_modes=3, epsilon=epsilon, kernel=kernel, tol=1e-6, output=tmp_path / "out").load()
    dense = dense_solve(points, epsilon, matrix=np.exp(-cdist(points, points, metric) / epsilon))
    assert_matches_dense(result, dense)
    steps = np.exp(-cdist(new, points, metric) / epsilon) * dense.u
    expected = steps @ result.eigenvector.values / steps.sum(axis=1, keepdims=True) / dense.eigenvalues[:3]
    np.testing.assert_allclose(transform(tmp_path / "out", new).eigenvector, expected, atol=1e-4)


@every_metric
def test_adaptive_fit_matches_the_dense_solve(metric):
    points = profiles(600)
    result = diffusion_map(points, n_modes=3, kernel=AdaptiveKernel(15, metric=metric))
    squared = cdist(points, points, metric)
    ranked = np.sort(squared, axis=1)
    width, linked = np.sqrt(ranked[:, 5]), squared <= ranked[:, [15]]
    matrix = np.exp(-squared / np.outer(width, width)) * (linked | linked.T)
    assert_matches_dense(result, dense_solve(points, 1, matrix=matrix))
    new = profiles(50, seed=1)
    same = 3 * new + (5 if metric == "correlation" else 0)
    np.testing.assert_allclose(transform(result, same).eigenvector, transform(result, new).eigenvector, atol=1e-6)


@pytest.mark.parametrize(("row", "message"), [(0.1, "one value in all its features"), (np.inf, "Row 5")])
def test_a_row_without_a_correlation_is_refused(row, message):
    points = profiles(100)
    points[5] = row
    with pytest.raises(InputError, match=message):
        diffusion_map(points, kernel=GaussianKernel(metric="correlation"))


def test_periods_and_unknown_metrics_are_refused():
    with pytest.raises(SettingsError, match="period makes no sense with the correlation metric"):
        diffusion_map(profiles(100), period=1.0, kernel=GaussianKernel(metric="correlation"))
    with pytest.raises(SettingsError, match="euclidean, cosine, correlation"):
        GaussianKernel(metric="manhattan")


def test_nothing_compares_with_the_name_of_a_metric():
    for path in Path(dmapdist.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare):
                assert not set(METRICS) & {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}, (
                    path
                )
