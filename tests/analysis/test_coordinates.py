"""Coordinates, clusters, patterns, free energies and sweeps."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from reference import box, circle, dense_solve, even_circle
from scipy.special import ive

import dmapdist


@pytest.fixture(scope="module")
def strip():
    return dmapdist.diffusion_map(box(8000, (5, 1)), n_modes=9, epsilon=0.01)


def blobs(sizes, apart, seed=0):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centres = apart * even_circle(len(sizes)) / (2 * np.sin(np.pi / len(sizes)))
    return centres[labels] + np.random.default_rng(seed).normal(size=(len(labels), 2)), labels


def test_embedded_distances_are_diffusion_distances(tmp_path):
    points = circle(200)
    result, dense = dmapdist.diffusion_map(points, n_modes=12, epsilon=0.05), dense_solve(points, 0.05)
    rows = np.linalg.matrix_power(dense.markov, 10)
    for coordinates in (dmapdist.embed(result, 0.5), dmapdist.embed(result, 0.5, output=tmp_path / "out")):
        found = np.square(coordinates.values - coordinates.values[0]).sum(axis=1)
        np.testing.assert_allclose(found, np.square(rows - rows[0]) @ (1 / dense.stationary), atol=1e-3)


def test_a_strip_has_one_long_and_one_short_independent_mode(strip):
    chosen = dmapdist.independent_modes(strip, 2)
    along, across = strip.eigenvector.sel(mode=chosen).values.T
    assert abs(np.corrcoef(along, np.cos(np.pi * strip.points[:, 0] / 5))[0, 1]) > 0.99
    assert abs(np.corrcoef(across, np.cos(np.pi * strip.points[:, 1]))[0, 1]) > 0.7
    with pytest.raises(dmapdist.InputError, match="Only 2"):
        dmapdist.independent_modes(strip, 3)


def test_coordinates_map_back_to_the_data_in_its_own_units(client):
    def data(count, seed):
        return circle(count, seed) @ [[3.0, 0, 1], [0, 20, 5]] + [100, -7, 0]

    points = dmapdist.open_points(data(1500, 0), standardize=True, pca=2)
    result, new = dmapdist.diffusion_map(points, n_modes=2, epsilon=0.02), data(50, 1)
    back = dmapdist.inverse_transform(result, dmapdist.transform(result, new), client=client)
    np.testing.assert_allclose(back, new, atol=0.01)


def test_angles_map_back_across_their_seam():
    angles = np.linspace(0, 1, 400, endpoint=False)[:, None]
    result = dmapdist.diffusion_map(angles, n_modes=2, epsilon=1e-3, period=1)
    back = dmapdist.inverse_transform(result, result.eigenvector.values)
    np.testing.assert_allclose((back - angles + 0.5) % 1, 0.5, atol=1e-3)


@given(st.lists(st.integers(2, 12), min_size=2, max_size=5, unique=True), st.sampled_from([8, 50]))
def test_blobs_are_counted_found_and_ordered_by_weight(sizes, apart):
    points, labels = blobs(40 * np.sort(sizes)[::-1], apart)
    result = dmapdist.diffusion_map(points, n_modes=8, epsilon=1.0)
    found = dmapdist.cluster(result)
    assert found.sizes["cluster"] == len(sizes)
    assert (found.label == labels).mean() > 0.995
    np.testing.assert_allclose(found.membership.sum("cluster"), 1)
    np.testing.assert_allclose(found.cluster_weight, np.bincount(found.label, result.stationary))


def test_a_rare_cluster_survives_subsampling_on_workers(client, tmp_path):
    points, labels = blobs([50_000, 20_000, 60], 12)
    result = dmapdist.diffusion_map(points, n_modes=4, epsilon=0.5, output=tmp_path / "fit")
    found = dmapdist.cluster(result, 3, output=tmp_path / "out", client=client)
    np.testing.assert_array_equal(found.label, labels)
    assert found.membership.min() >= 0 and found.cluster_weight.dims == ("cluster",)


def test_pseudotime_follows_a_curve_from_a_row_a_name_or_a_mask():
    arc = np.linspace(0, 4, 300)
    names = [f"cell{i}" for i in range(300)]
    cells = xr.DataArray(np.c_[np.cos(arc), np.sin(arc)], {"cell": names}, ("cell", "gene"))
    result, dense = dmapdist.diffusion_map(cells, n_modes=6, epsilon=0.005), dense_solve(cells.values, 0.005)
    scaled = 0.005 * dense.vectors[:, :6] * dense.eigenvalues[:6] / (1 - dense.eigenvalues[:6])
    for root in (0, "cell0", arc == 0):
        found = dmapdist.pseudotime(result, root)
        np.testing.assert_allclose(found, np.linalg.norm(scaled - scaled[0], axis=1), atol=1e-2)
    assert (np.diff(found) > 0).all() and found.cell[5] == "cell5"


def test_patterns_are_regressions_on_the_fields_own_grid(client):
    shapes = np.random.default_rng(0).normal(size=(2, 4, 5))
    shapes[:, 0, 0] = np.nan
    coords = {"time": np.arange(300), "lat": [10, 20, 30, 40]}
    field = xr.DataArray(290 + np.tensordot(circle(300), shapes, 1), coords, ("time", "lat", "lon"))
    result = dmapdist.diffusion_map(dmapdist.open_points(field, standardize=True, pca=2), n_modes=2, epsilon=0.5)
    design = np.c_[np.ones(300), result.eigenvector.values]
    expected = np.tensordot(np.linalg.pinv(design)[1:], field.values, 1)
    shuffled = field.isel(time=slice(None, None, -1)).transpose("lat", "lon", "time").chunk(time=70)
    for found in (dmapdist.patterns(result), dmapdist.patterns(result, shuffled, client=client)):
        assert found.dims == ("mode", "lat", "lon") and found.lat[1] == 20
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_free_energy_recovers_a_reweighted_potential():
    x = (np.arange(4000) + 0.5) / 1000 - 2
    result = dmapdist.diffusion_map(x[:, None], n_modes=1, epsilon=0.01, weights=np.exp(-((x**2 - 1) ** 2)))
    for bins in (100, np.r_[np.linspace(-2, 0, 100, endpoint=False), np.linspace(0, 2, 51)]):
        found = dmapdist.free_energy(result, xr.DataArray(x, dims="sample", name="x"), bins)
        np.testing.assert_allclose(found - found.min(), (found.x**2 - 1) ** 2, atol=0.04)
    plane = dmapdist.free_energy(result, [x, x**2], (8, 3))
    assert plane.shape == (8, 3) and np.isinf(plane[4, 2])
    np.testing.assert_allclose(np.exp(-plane).sum(), 1)


def test_sweep_estimates_the_bias_on_a_circle(tmp_path):
    for output in (None, tmp_path):
        swept = dmapdist.sweep(even_circle(300), [0.04, 0.01, 0.02], n_modes=2, output=output)
        exact = -np.log(ive(1, 1 / swept.epsilon) / ive(0, 1 / swept.epsilon)) / swept.epsilon
        np.testing.assert_allclose(swept.rate[:, 0], exact, rtol=1e-4)
        np.testing.assert_allclose(swept.rate_bias[:, 0], exact - 0.5, rtol=0.02)
        assert swept.eigenvector.dims == ("epsilon", "sample", "mode") and swept.points.ndim == 2
    one = swept.sel(epsilon=0.02)
    np.testing.assert_allclose(dmapdist.transform(one, one.points).eigenvector, one.eigenvector, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: dmapdist.cluster(fit, 11), "from 1 to 10"),
        (lambda fit: dmapdist.embed(fit, np.nan), "finite"),
        (lambda fit: dmapdist.pseudotime(fit, "stem"), "No sample is called"),
        (lambda fit: dmapdist.pseudotime(fit, 8000), "8,000 samples"),
        (lambda fit: dmapdist.inverse_transform(fit, np.ones((2, 12))), "modes that the result"),
        (lambda fit: dmapdist.free_energy(fit, None, [1.0, 0.5, 0.7]), "rising"),
        (lambda fit: dmapdist.free_energy(fit, "eigenvector", 50), "too large"),
        (lambda fit: dmapdist.sweep(fit.points, [0.1, -1]), "positive"),
    ],
)
def test_bad_input_is_named(strip, call, message):
    with pytest.raises(dmapdist.DmapError, match=message):
        call(strip)
