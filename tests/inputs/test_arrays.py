"""Every form of input gives the plain array's result, and bad input a clear error."""

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr
from reference import box

from dmapdist import InputError, Resources, SettingsError, diffusion_map, open_points, open_result

POINTS = np.round(box(600) * 20)
SETTINGS = {"epsilon": 10.0, "n_modes": 3}


@pytest.fixture(scope="module")
def plain():
    return diffusion_map(POINTS, **SETTINGS)


def assert_same(result, plain):
    np.testing.assert_allclose(result.rate, plain.rate, rtol=1e-4)
    np.testing.assert_allclose(result.eigenvector, plain.eigenvector, atol=1e-2)
    np.testing.assert_array_equal(result.points, POINTS)


@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2, "chunks": (64, 1)},
        {"zarr_format": 3, "chunks": (600, 2)},
        {"zarr_format": 3, "chunks": (25, 2), "shards": (250, 2)},
    ],
)
def test_bare_zarr(tmp_path, plain, layout):
    array = zarr.create_array(tmp_path / "in.zarr", data=POINTS, **layout)
    assert_same(diffusion_map(tmp_path / "in.zarr", **SETTINGS), plain)
    assert_same(diffusion_map(array, **SETTINGS), plain)


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", ">f8"])
def test_any_real_type(plain, dtype):
    assert_same(diffusion_map(POINTS.astype(dtype), **SETTINGS), plain)


def test_other_containers(plain, client):
    lazy = dask.array.from_array(POINTS, chunks=((7, 500, 93), (1, 1)))
    for source in (POINTS.tolist(), np.asfortranarray(POINTS), lazy, xr.DataArray(lazy)):
        assert_same(diffusion_map(source, **SETTINGS), plain)
    assert_same(diffusion_map(lazy, client=client, **SETTINGS), plain)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("stored", [False, True])
def test_xarray_labels_survive(tmp_path, plain, zarr_format, stored):
    time = np.datetime64("2020-01-01", "ns") + np.arange(600) * np.timedelta64(1, "D")
    names = np.array([f"cell {i}" for i in range(600)], object)
    coords = {"time": time, "name": ("time", names), "axis": np.array(["x", "y"], object)}
    group = xr.Dataset({"position": (("axis", "time"), POINTS.T), "weight": ("time", np.full(600, 2.0))}, coords)
    group.to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format, consolidated=False)
    source = open_points(tmp_path / "in.zarr", sample_dim="time", weights="weight")
    result = diffusion_map(source, output=tmp_path / "out.zarr" if stored else None, **SETTINGS)
    assert_same(result, plain)
    assert result.eigenvector.dims == ("time", "mode")
    np.testing.assert_array_equal(result.time, time)
    assert result.name.values.tolist() == names.tolist()
    assert result.feature.values.tolist() == ["x", "y"]


def test_zero_is_not_missing_in_format_2(tmp_path, plain):
    group = zarr.create_group(tmp_path / "in.zarr", zarr_format=2)
    group.create_array("x", data=POINTS, attributes={"_ARRAY_DIMENSIONS": ["sample", "feature"]})
    assert (POINTS == 0).any()
    assert_same(diffusion_map(tmp_path / "in.zarr", **SETTINGS), plain)


@pytest.mark.parametrize("grouped", [False, True])
def test_missing_and_corrupt_chunks(tmp_path, grouped):
    path = tmp_path / "in.zarr"
    if grouped:
        xr.Dataset({"x": (("a", "b"), POINTS.astype(int))}).to_zarr(
            path, consolidated=False, encoding={"x": {"chunks": (100, 2)}}
        )
    else:
        zarr.create_array(path, data=POINTS, chunks=(100, 2))
    chunk = path / ("x" if grouped else "") / "c/3/0"
    chunk.write_bytes(b"not a chunk")
    with pytest.raises(InputError, match="corrupt"):
        diffusion_map(path, **SETTINGS)
    chunk.unlink()
    with pytest.raises(InputError, match="c/3/0 is missing"):
        diffusion_map(path, **SETTINGS)
    assert not diffusion_map(open_points(path, absent_chunks="fill"), **SETTINGS).points[300:400].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e200])
def test_a_bad_value_is_named(value):
    points = box(100_000)
    points[77_777, 1] = value
    with pytest.raises(InputError, match=r"Row 77777 .* column 1"):
        diffusion_map(points)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": POINTS[:, 0]}, "two dimensions"),
        ({"points": POINTS + 0j}, "real numbers"),
        ({"points": "no/such.zarr"}, "nothing at"),
        ({"weights": np.ones(5)}, "shape"),
        ({"weights": np.zeros(600)}, "Every weight is zero"),
        ({"weights": np.where(np.arange(600) == 17, -1.0, 1.0)}, "Row 17 has the weight -1"),
        ({"epsilon": 0}, "epsilon must be"),
        ({"epsilon": np.nan}, "epsilon must be"),
        ({"n_modes": 2.5}, "n_modes must be"),
        ({"period": [1.0]}, "1 entries"),
        ({"period": -1}, "period must be"),
        ({"method": "fast"}, "method must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((InputError, SettingsError), match=message):
        diffusion_map(**{"points": POINTS, **arguments})


def test_stored_result(tmp_path):
    points, output = box(40_000), tmp_path / "out.zarr"
    resources = Resources(scratch=tmp_path / "scratch")
    stored = diffusion_map(points, epsilon=1e-3, n_modes=2, output=output, resources=resources)
    assert stored.eigenvector.chunks
    assert stored.identical(diffusion_map(points, epsilon=1e-3, n_modes=2))
    assert stored.equals(xr.open_zarr(output, consolidated=False))
    assert stored.attrs["format_version"] == 2
    assert all({"long_name", "units"} <= set(variable.attrs) for variable in stored.data_vars.values())
    assert not list((tmp_path / "scratch").iterdir())
    (output / "eigenvector/c/0/0").unlink()
    with pytest.raises(InputError, match="eigenvector"):
        open_result(output)


def test_output_is_never_replaced_unasked(tmp_path):
    output = tmp_path / "out.zarr"
    diffusion_map(POINTS, output=output, **SETTINGS)
    with pytest.raises(SettingsError, match="overwrite"):
        diffusion_map(POINTS, output=output)
    assert diffusion_map(POINTS, output=output, n_modes=2, overwrite=True).sizes["mode"] == 2
    with pytest.raises(SettingsError, match="not a dmapdist result"):
        diffusion_map(POINTS, output=tmp_path, overwrite=True)


def test_one_huge_chunk_is_shared_between_threads(tmp_path):
    points = np.random.default_rng(0).uniform(size=(1_200_000, 1)).astype(np.float32)
    zarr.create_array(tmp_path / "in", data=points, chunks=points.shape, compressors=None)
    assert len(open_points(tmp_path / "in").pieces(2)) == 2
    stored = diffusion_map(tmp_path / "in", n_modes=1, epsilon=1e-3, output=tmp_path / "out")
    np.testing.assert_allclose(
        stored.eigenvector, diffusion_map(points, n_modes=1, epsilon=1e-3).eigenvector, atol=1e-6
    )
