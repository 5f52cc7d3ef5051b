"""Koopman processes of a rotation, and the parts of a field that they explain."""

import numpy as np
import pytest
import xarray as xr

import dmapdist

SPEEDS = np.array([0.05 * 2**0.5, 0.11 * 3**0.5])


def test_a_rotation_on_a_torus_has_its_own_frequencies_and_characters(client, tmp_path):
    angles = np.outer(np.arange(4000), SPEEDS) % 1
    result = dmapdist.diffusion_map(dmapdist.open_points(angles, time=0.5), n_modes=4, epsilon=0.003, period=1)
    found = dmapdist.koopman(result, 2)
    np.testing.assert_allclose(np.sort(found.frequency), np.sort(np.r_[SPEEDS, -SPEEDS]) / 0.5, rtol=1e-5)
    assert (found.timescale > 1e4).all()
    new = np.random.default_rng(0).random((50, 2))
    there = dmapdist.koopman(result, 2, new, output=tmp_path / "out", client=client).eigenfunction.values
    for axis, speed in enumerate(SPEEDS):
        process = np.argmin(abs(found.frequency.values - speed / 0.5))
        both = np.r_[found.eigenfunction[:, process], there[:, process]]
        phases = both / np.exp(2j * np.pi * np.r_[angles[:, axis], new[:, axis]])
        np.testing.assert_allclose(phases, phases[0] / abs(phases[0]), atol=0.02)


def two_waves(steps, shift=0.0):
    """A slow wave, and a field that also has a fast one, a mean, noise and an island."""
    time, cells = steps[:, None] + shift, np.arange(12)
    slow = np.cos(2 * np.pi * SPEEDS[0] * time - cells)
    field = 280 + slow + np.cos(2 * np.pi * SPEEDS[1] * time - 2 * cells)
    field += np.random.default_rng(0).normal(0, 0.1, field.shape)
    slow[:, 4] = field[:, 4] = np.nan
    coords = {"time": xr.date_range("2000", periods=steps.max() + 1)[steps], "lat": [0.0, 30, 60]}
    return [xr.DataArray(part.reshape(-1, 3, 4), coords, ("time", "lat", "lon"), "sst") for part in (slow, field)]


def slow_pair(points, **settings):
    result = dmapdist.diffusion_map(points, **{"n_modes": 4, "epsilon": 20.0} | settings)
    found = dmapdist.koopman(result, 1)
    return result, found.isel(process=np.argmin(abs(found.frequency.values - SPEEDS[0])))


@pytest.mark.parametrize("pca", [None, 4])
def test_a_process_is_reconstructed_on_every_date(pca, client, tmp_path):
    slow, field = two_waves(np.delete(np.arange(700), np.r_[300:305, 308]))
    result, process = slow_pair(dmapdist.open_points(field, feature_weights="coslat", pca=pca, delays=3, lag=2))
    found = dmapdist.reconstruct(result, process, output=tmp_path / "out", client=client)
    # Three dates between two gaps are in no window.
    xr.testing.assert_allclose(found, slow.drop_isel(time=[300, 301, 302]), atol=0.08)
    assert found.explained_variance == pytest.approx(0.5, abs=0.03)
    xr.testing.assert_allclose(dmapdist.reconstruct(result, process, 2 * field[:, 0, 0]), 2 * found[:, 0, 0], atol=0.05)
    parts = [dmapdist.reconstruct(result, modes) for modes in ([1, 2], [3, 4], range(1, 5))]
    xr.testing.assert_allclose(parts[0] + parts[1], parts[2], atol=1e-4)
    assert dmapdist.inverse_transform(result, result.eigenvector[:5]).shape == (5, 3, 4)


def test_members_and_variables_come_back_as_they_went_in():
    slow, field = (
        xr.concat(parts, "member") for parts in zip(*(two_waves(np.arange(300), s) for s in (0, 300)), strict=True)
    )
    both = xr.Dataset({"sst": field, "u": 50 * field[:, :, 0].drop_vars("lat")}).assign_coords(member=[7, 8])
    points = dmapdist.open_points(both, variable=["sst", "u"], trajectory="member", delays=5)
    found = dmapdist.reconstruct(*slow_pair(points, epsilon=3.0))
    assert found.sst.dims == field.dims and found.u.dims == both.u.dims
    np.testing.assert_allclose(found.sst, slow, atol=0.15)
    np.testing.assert_allclose(found.u / 50, slow[:, :, 0], atol=0.15)


def test_a_wide_field_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr("dmapdist.fit.wide._LEAST_VALUES", 0)
    slow, field = two_waves(np.arange(200))
    field.to_dataset().to_zarr(tmp_path / "in", consolidated=False)
    result, process = slow_pair(dmapdist.open_points(tmp_path / "in", delays=40), epsilon=150.0)
    assert "reduced" in result.preparation
    xr.testing.assert_allclose(dmapdist.reconstruct(result, process), slow, atol=0.15)
    (2 * field).to_dataset().to_zarr(tmp_path / "in", mode="w", consolidated=False)
    with pytest.raises(dmapdist.InputError, match="has changed"):
        dmapdist.patterns(result)
    with pytest.raises(dmapdist.SettingsError, match="among the result's"):
        dmapdist.reconstruct(result, [9])
