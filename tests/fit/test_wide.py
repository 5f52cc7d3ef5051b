"""Fields with far more features than samples: the same answer from kept distances, in one read."""

from collections import Counter

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr
from reference import assert_matches_dense, dense_solve
from scipy.spatial.distance import cdist

from dmapdist import InputError, diffusion_map, open_points, sweep, transform
from dmapdist.fit import wide
from dmapdist.native import gram

SETTINGS = {"epsilon": 150.0, "n_modes": 4, "min_cluster_size": 1}


@pytest.fixture(autouse=True)
def small_counts_as_wide(monkeypatch):
    monkeypatch.setattr(wide, "_LEAST_VALUES", 0)
    monkeypatch.setattr(wide, "_SLAB_BYTES", 2**16)
    monkeypatch.setattr(wide, "_LEAST_SLAB_COLUMNS", 64)


def waves(count=150, cells=900):
    generator = np.random.default_rng(0)
    phase = np.cumsum(generator.uniform(0.1, 0.5, count))[:, None]
    return (280 + np.sin(phase + np.linspace(0, 20, cells)) + 0.2 * generator.normal(size=(count, cells))).astype("f4")


def check(result, points, epsilon=SETTINGS["epsilon"]):
    matrix = np.exp(-cdist(points, points, "sqeuclidean") / (2 * epsilon))
    assert_matches_dense(result, dense_solve(None, epsilon, matrix=matrix))
    assert result.sizes["feature"] <= len(points) + 1


@pytest.fixture
def reads(monkeypatch):
    counts, get = Counter(), zarr.storage.LocalStore.get

    async def counted(self, key, *arguments, **options):
        counts.update([key] if "c/" in key and self.root.name == "in.zarr" else [])
        return await get(self, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted)
    return counts


@pytest.mark.parametrize("chunks", [(1, 900), (150, 50), (40, 333), (150, 900)])
def test_every_chunk_is_read_once(tmp_path, monkeypatch, reads, chunks):
    monkeypatch.setattr(gram, "_BAND", 64)
    zarr.create_array(tmp_path / "in.zarr", data=waves(), chunks=chunks)
    reads.clear()
    check(diffusion_map(tmp_path / "in.zarr", **SETTINGS), waves())
    assert set(reads.values()) == {1}


@pytest.mark.parametrize("tol", [1e-4, 1e-9])
def test_arrays_on_threads_and_workers(client, tol):
    check(diffusion_map(waves(), tol=tol, **SETTINGS), waves())
    check(diffusion_map(dask.array.from_array(waves(), (50, 100)), tol=tol, client=client, **SETTINGS), waves())


def test_delays_stay_within_trajectories():
    field, run = waves(), np.arange(150) // 80
    result = diffusion_map(open_points(field, trajectory=run, delays=3, lag=2), **SETTINGS | {"epsilon": 600.0})
    rows = np.array([row for row in range(6, 150) if run[row - 6] == run[row]])
    check(result, np.hstack([field[rows - 2 * delay] for delay in range(4)]), 600.0)


def test_a_weighted_field_with_land_and_new_days(tmp_path):
    values = waves().reshape(150, 30, 30).copy()
    values[:, :4, :9] = np.nan
    field = xr.DataArray(
        values, {"time": np.arange(150), "lat": np.linspace(-60, 60, 30)}, ("time", "lat", "lon"), "sst"
    )
    field[:140].to_zarr(tmp_path / "in.zarr", consolidated=False, encoding={"sst": {"chunks": (70, 7, 10)}})
    result = diffusion_map(
        open_points(tmp_path / "in.zarr", feature_weights="coslat"), output=tmp_path / "out", **SETTINGS
    )
    prepared = open_points(field, feature_weights="coslat").read(slice(0, 150))[0]
    check(result, prepared[:140])
    pull = np.exp(-cdist(prepared[130:], prepared[:140], "sqeuclidean") / 300) * result.scaling.values
    expected = pull @ result.eigenvector.values / pull.sum(axis=1, keepdims=True) / result.eigenvalue.values
    np.testing.assert_allclose(transform(result, field[130:]).eigenvector, expected, atol=2e-3)


def test_sweep_reads_the_field_once(tmp_path, reads):
    zarr.create_array(tmp_path / "in.zarr", data=waves(), chunks=(150, 100))
    reads.clear()
    swept = sweep(tmp_path / "in.zarr", [150.0, 300.0], n_modes=4, min_cluster_size=1)
    assert set(reads.values()) == {1}
    np.testing.assert_allclose(swept.rate[0], diffusion_map(waves(), **SETTINGS).rate, rtol=2e-4)


def test_bad_value_and_missing_field():
    field = waves()
    with pytest.raises(InputError, match="needs that input again"):
        transform(diffusion_map(field, **SETTINGS), field[:3])
    field[17, 500] = np.nan
    with pytest.raises(InputError, match="Row 17"):
        diffusion_map(field)
