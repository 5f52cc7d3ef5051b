"""Modes, gradients and values at new points, against dense sums."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from reference import box, circle, kernel_matrix, sphere

import dmapdist
from dmapdist.cli import main
from dmapdist.reopened import new_points as interpolation
from dmapdist.reopened import smoothing

CASES = {
    "tiles": (lambda count, seed: box(count, (3, 1.7, 0.4, 0.3), seed), 600, {"epsilon": 0.05}),
    "alpha": (circle, 400, {"epsilon": 0.02, "alpha": 1.0}),
    "images": (lambda count, seed: box(count, (1, 2), seed), 300, {"epsilon": 0.04, "period": [1, None]}),
    "lattice": (sphere, 5000, {"epsilon": 0.06, "method": "blocks"}),
    "torus": (lambda count, seed: box(count, (2, 0, 3), seed), 4500, {"epsilon": 0.03, "period": [2, None, 3]}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    make, count, settings = CASES[request.param]
    weights = np.random.default_rng(5).uniform(0.5, 2, count) * (np.arange(count) % 50 > 0)
    new = make(200, 1)
    new[:40] += np.random.default_rng(2).normal(size=new[:40].shape) * 0.25
    return dmapdist.diffusion_map(make(count, 0), n_modes=4, weights=weights, **settings), new, settings.get("period")


@pytest.fixture(scope="module")
def ring():
    return dmapdist.diffusion_map(circle(500), n_modes=2, epsilon=0.02)


def dense_step(result, points, period=None):
    rows = kernel_matrix(points, result.points.values, result.epsilon, period) * (result.weight * result.scaling).values
    return rows / rows.sum(axis=1, keepdims=True)


def dense_modes(result, points, period=None):
    return dense_step(result, points, period) @ result.eigenvector.values / result.eigenvalue.values


def test_transform_matches_dense_sums_and_the_fit(case):
    result, new, period = case
    np.testing.assert_allclose(dmapdist.transform(result, new).eigenvector, dense_modes(result, new, period), atol=1e-4)
    again = dmapdist.transform(result, result.points[:-1])
    np.testing.assert_allclose(again.eigenvector, result.eigenvector[:-1], atol=2e-3)
    assert not again.isolated.any()


def test_gradient_matches_differences_of_dense_sums(case):
    result, new, period = case
    new = new[20:60]
    steps = 1e-5 * np.eye(new.shape[1])
    slopes = [(dense_modes(result, new + h, period) - dense_modes(result, new - h, period)) / 2e-5 for h in steps]
    found = dmapdist.gradient(result, new)
    assert found.dims == ("sample", "mode", "feature")
    np.testing.assert_allclose(found, np.stack(slopes, axis=2), atol=1e-4 * np.abs(slopes).max())


def test_a_row_does_not_depend_on_its_batch(case):
    result, new, _ = case
    together = dmapdist.transform(result, new).eigenvector.values
    for row in (0, 150):
        np.testing.assert_allclose(dmapdist.transform(result, new[[row]]).eigenvector[0], together[row], atol=1e-6)


@given(st.floats(0, 6.28), st.floats(0.4, 8))
def test_a_far_point_is_marked_and_takes_the_nearest_samples_values(ring, angle, decades):
    direction = np.array([[np.cos(angle), np.sin(angle)]])
    far = dmapdist.transform(ring, np.vstack([direction, direction * 10**decades]))
    assert far.isolated.values.tolist() == [False, True]
    np.testing.assert_allclose(far.eigenvector[1], far.eigenvector[0], atol=0.15)


def test_extend_keeps_labels_and_takes_sparse_or_lazy_columns_in_batches(ring, monkeypatch):
    monkeypatch.setattr(interpolation, "_MOST_COLUMNS", 16)
    values, new = scipy.sparse.random_array((500, 40), density=0.1, rng=0), circle(30, 1)
    frame = pd.DataFrame(values.toarray(), columns=[f"gene{i}" for i in range(40)])
    for form in (values, dask.array.from_array(values.toarray(), (130, 7)), frame):
        found = dmapdist.extend(ring, form, new)
        np.testing.assert_allclose(found, dense_step(ring, new) @ values, atol=1e-6)
    assert found.column.values.tolist() == list(frame.columns)


def test_workers_write_zarr_from_a_stored_result(client, tmp_path):
    result = dmapdist.diffusion_map(sphere(20_000), n_modes=3, epsilon=0.05, output=tmp_path / "fit")
    new = sphere(40_000, 1)
    new[::100] *= 1.8
    labelled = xr.DataArray(new, {"frame": np.arange(40_000) * 2}, ("frame", "axis")).chunk(frame=7000)
    found = dmapdist.transform(tmp_path / "fit", labelled, output=tmp_path / "new", client=client)
    assert found.eigenvector.chunks and found.frame.values[-1] == 79_998
    np.testing.assert_allclose(found.eigenvector[::250], dense_modes(result, new[::250]), atol=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit", "new"]


def test_samples_that_do_not_fit_in_memory_are_streamed():
    result = dmapdist.diffusion_map(box(3000, (3, 2, 1, 1)), n_modes=2, epsilon=0.1)
    new = box(50, (3, 2, 1, 6), 1)
    found = dmapdist.transform(result, new, resources=dmapdist.Resources(memory_limit="100kB"))
    np.testing.assert_allclose(found.eigenvector, dense_modes(result, new), atol=1e-5)


def test_the_command_appends_only_new_rows(ring, tmp_path, monkeypatch, capsys):
    fit, source, output = (str(tmp_path / name) for name in ("fit", "in", "out"))
    dmapdist.diffusion_map(circle(500), n_modes=2, epsilon=0.02, output=fit)
    new = circle(100, 3)
    array = zarr.create_array(source, data=new[:70], chunks=(32, 2))
    command = ["transform", fit, source, output, "--quiet"]
    assert main([*command, "--append"]) == 0
    assert main(command) == 2
    array.append(new[70:])
    seen, original = [], smoothing._tile_sums
    monkeypatch.setattr(smoothing, "_tile_sums", lambda *call: seen.append(len(call[1])) or original(*call))
    assert main([*command, "--append"]) == main([*command, "--append"]) == 0
    assert seen == [30]
    np.testing.assert_allclose(xr.open_zarr(output, consolidated=False).eigenvector, dense_modes(ring, new), atol=1e-6)
    array[3] = 0
    assert main([*command, "--append"]) == 65
    assert "do not begin with" in capsys.readouterr().err
    assert main(["transform", fit, source, fit, "--overwrite"]) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: dmapdist.transform(fit, np.ones((3, 5))), "5 features"),
        (lambda fit: dmapdist.transform(fit, [[0, 1], [np.nan, 1]]), "Row 1"),
        (lambda fit: dmapdist.transform(fit, np.ones((0, 2))), "no (points|samples|rows)"),
        (lambda fit: dmapdist.transform(fit.eigenvector, [[0, 1]]), "must come from"),
        (lambda fit: dmapdist.extend(fit, np.ones(7), [[0, 1]]), "7 rows"),
        (lambda fit: dmapdist.extend(fit, np.full(500, np.inf), [[0, 1]]), "finite"),
        (lambda fit: dmapdist.extend(fit, "colour", [[0, 1]]), "no such variable"),
    ],
)
def test_bad_input_is_named(ring, call, message):
    with pytest.raises(dmapdist.DmapError, match=message):
        call(ring)


def test_modes_that_like_has_rotated_still_agree_with_the_fit(ring):
    result = dmapdist.diffusion_map(circle(1500, 4), n_modes=2, epsilon=0.3, like=ring, tol=1e-8)
    assert np.abs(result.rotation).max() < 0.999
    np.testing.assert_allclose(dmapdist.transform(result, result.points).eigenvector, result.eigenvector, atol=1e-4)
