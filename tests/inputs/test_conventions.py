"""Stored arrays are read by their format's own rules, from every store, and within the limits."""

import gzip
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import anndata
import netCDF4
import numpy as np
import pandas as pd
import pytest
import s3fs
import xarray as xr
import zarr
from faults import web_server

from dmapdist import DmapError, InputError, ResourceError, diffusion_map, open_points
from dmapdist.inputs import views
from dmapdist.inputs.formats import slabs
from dmapdist.inputs.formats.zarr_stores import StoredArray

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.random((120, 3)) + 1
FRAME = pd.DataFrame(TABLE, columns=list("xyz"))
SST = 280 + RANDOM.normal(size=(30, 2, 3))


def rows(points):
    points = points.resolved()
    return points.read(slice(0, points.count))[0]


PACKED = {"scale_factor": 0.01, "add_offset": 273.15}


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "attributes", "land"),
    [
        ("i2", PACKED, None),
        ("i2", PACKED | {"missing_value": np.int16(-999)}, None),
        ("i4", {}, None),
        ("f4", {}, None),
        ("f4", {"valid_range": np.float32([200, 350])}, -999),
        ("f8", {"valid_max": 350.0}, 1e4),
        ("i2", PACKED | {"valid_min": np.int16(-500)}, 100),
    ],
)
def test_missing_is_what_netcdf4_masks(tmp_path, kind, dtype, attributes, land):
    with netCDF4.Dataset(tmp_path / "in.nc", "w", format=kind) as file:
        for name, size in zip(("time", "lat", "lon"), (None, 2, 3), strict=True):
            file.createDimension(name, size)
        sst = file.createVariable("sst", dtype, ("time", "lat", "lon"))
        sst.setncatts(attributes)
        sst[:30, :, 1:] = SST[:, :, 1:]
        if land:
            sst[:, :, 0] = land
        expected = sst[:]
    assert expected.mask.sum() == 60
    np.testing.assert_allclose(rows(open_points(tmp_path / "in.nc")), expected.compressed().reshape(30, 4), 1e-6)
    with netCDF4.Dataset(tmp_path / "in.nc", "a") as file:  # which a reader that is left open forbids
        file["sst"][31] = expected[0]
    with pytest.raises(InputError, match="missing in some samples"):
        rows(open_points(tmp_path / "in.nc"))


def test_a_range_in_unpacked_units_masks_nothing(tmp_path):
    sst = xr.DataArray(SST, dims=("time", "y", "x"), attrs={"valid_range": np.float32([150, 350])}, name="sst")
    sst.to_netcdf(tmp_path / "in.nc", encoding={"sst": PACKED | {"dtype": "i2", "_FillValue": 32766}})
    np.testing.assert_allclose(rows(open_points(tmp_path / "in.nc")), SST.reshape(30, 6), atol=0.01)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("encoding", [{"dtype": "u2", "scale_factor": 0.01}, {}])
def test_a_fill_value_of_zero_and_months(tmp_path, zarr_format, encoding):
    time = ("time", np.arange(30.0), {"units": "months since 1960-01-01"})
    sst = xr.DataArray(SST, {"time": time, "x": [0, 1, 2]}, ("time", "y", "x"), "sst")
    encodings = {"sst": encoding | {"_FillValue": 0}}
    sst.where(sst.x > 0).to_zarr(tmp_path / "in", zarr_format=zarr_format, encoding=encodings, consolidated=False)
    points = open_points(tmp_path / "in")
    np.testing.assert_allclose(rows(points), SST[:, :, 1:].reshape(30, 4), atol=0.01)
    assert points.timeline.step == 1


@pytest.mark.parametrize("name", ["time_counter", "record"])
def test_time_and_latitude_by_their_attributes(tmp_path, name):
    degrees = np.array([[-60.0, 0, 30], [-50, 10, 40]])
    dates = xr.date_range("2000", periods=31, freq="5D", calendar="noleap").delete(20)
    variables = {"sst": ((name, "lon", "lat"), SST), "gphit": (("lon", "lat"), degrees, {"units": "degrees_north"})}
    ocean = xr.Dataset(variables, {"time_centered": (name, dates), "lat": [0, 1, 2]})
    ocean.to_netcdf(tmp_path / "in.nc")
    points = open_points(tmp_path / "in.nc", feature_weights="coslat")
    np.testing.assert_allclose(rows(points), (SST * np.cos(np.radians(degrees)) ** 0.5).reshape(30, 6))
    assert (points.timeline.edges.tolist(), points.timeline.step) == ([0, 20, 30], 5)
    with pytest.raises(InputError, match="like an index"):
        open_points(ocean.sst, feature_weights="coslat")


@pytest.mark.parametrize("place", ["start", "end"])
@pytest.mark.parametrize("part", [slice(0, 115), slice(60, 65)])
@pytest.mark.parametrize("grouped", [False, True])
def test_unwritten_inner_chunks(tmp_path, place, part, grouped):
    layout = {"shape": (115, 3), "chunks": (10, 3), "shards": {"shape": (50, 3), "index_location": place}}
    array = zarr.create_array(
        tmp_path / "in", name="v1" if grouped else None, dtype="f8", dimension_names=["a", "b"], **layout
    )
    array[:60], array[70:] = TABLE[:60], TABLE[70:115]
    with pytest.raises(InputError, match="c/1/0 is missing"):
        open_points(tmp_path / "in").read(part)
    assert not open_points(tmp_path / "in", absent_chunks="fill").read(slice(60, 70))[0].any()
    array[60:70] = TABLE[60:70]
    np.testing.assert_array_equal(open_points(tmp_path / "in").read(part)[0], TABLE[part])


def test_zarr_groups_and_stores_as_objects(tmp_path):
    xr.Dataset({"x": (("time", "f"), TABLE)}).to_zarr(tmp_path / "in", group="run", consolidated=False)
    for source in (zarr.open_group(tmp_path / "in")["run"], zarr.storage.LocalStore(tmp_path / "in/run")):
        np.testing.assert_array_equal(rows(open_points(source)), TABLE)


def test_parquet_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_IN_MEMORY_BYTES", 100)
    parts = {
        "trajectory=2/a": FRAME[:50].astype("f4"),
        "trajectory=10/a": FRAME[50:][list("zyx")],
        "_temporary/0/a": FRAME,
    }
    for name, part in parts.items():
        (tmp_path / name).parent.mkdir(parents=True)
        part.to_parquet(tmp_path / f"{name}.parquet", index=False)
    points = open_points(tmp_path)
    np.testing.assert_array_equal(rows(points), np.vstack([TABLE[:50].astype("f4"), TABLE[50:]]))
    assert points.timeline.edges.tolist() == [0, 50, 120]


def test_rows_of_different_types_are_collected_exactly(monkeypatch):
    monkeypatch.setattr(views, "_IN_MEMORY_BYTES", 100)
    pieces = [TABLE.astype(kind) for kind in ("i2", "f4", "f8", "f4", "i8")]
    np.testing.assert_array_equal(views.spool(pieces), np.vstack(pieces))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, group = tmp_path_factory.mktemp("files"), xr.Dataset({"x": (("time", "f"), TABLE)})
    np.save(folder / "a.npy", TABLE), np.savez(folder / "a.npz", x=TABLE)
    FRAME.to_parquet(folder / "a.parquet"), FRAME.to_csv(folder / "a.csv.gz", index=False)
    zarr.create_array(folder / "a.zarr", data=TABLE)
    group.to_zarr(folder / "group.zarr", zarr_format=2, consolidated=True)
    group.to_netcdf(folder / "3.nc", format="NETCDF3_CLASSIC"), group.to_netcdf(folder / "4.nc")
    anndata.AnnData(obs=pd.DataFrame(index=list(map(str, range(120)))), obsm={"X_pca": TABLE}).write_h5ad(
        folder / "a.h5ad"
    )
    return folder


@pytest.mark.parametrize("server", [{}, {"query": "sig=1", "absent": 403}, {"ranges": False, "listings": True}])
def test_every_format_from_the_web(files, server):
    with web_server(files, **server) as url:
        for name in os.listdir(files):
            points = open_points(f"{url}/{name}" + "?sig=1" * ("query" in server))
            np.testing.assert_array_equal(rows(pickle.loads(pickle.dumps(points.unlabelled()))), TABLE, name)


def test_every_format_from_s3(files, s3):
    filesystem = s3fs.S3FileSystem(**s3)
    filesystem.put(str(files), "bucket/formats", recursive=True)
    filesystem.put(str(files / "a.parquet"), "bucket/formats/parts/run=1/a.parquet")
    for name in [*os.listdir(files), "parts", "a.np*y"]:
        np.testing.assert_array_equal(rows(open_points(f"s3://bucket/formats/{name}", storage_options=s3)), TABLE, name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.txt", b"%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 1.5\n2 2 2.5\n", "Matrix Market|sparse"),
        (
            "m.gz",
            gzip.compress(b"%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 1.5\n"),
            "Matrix Market|sparse",
        ),
        ("a.pkl", pickle.dumps(TABLE), "pickle"),
        ("a.bin", np.arange(100.0).tobytes(), "binary file"),
    ],
    ids=range(4),
)
def test_other_files_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_points(tmp_path / name)


def test_an_object_is_not_taken_apart():
    class Endless:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            raise AssertionError

    for arguments in ({"source": Endless()}, {"source": [[Endless()]]}, {"source": TABLE, "weights": Endless()}):
        with pytest.raises(InputError, match="type Endless"):
            open_points(**arguments)


def test_limits(tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "bare", shape=(10**12, 3), chunks=(1000, 3), dtype="f4")
    zarr.create_array(tmp_path / "group", name="time", shape=(10**12,), dtype="f4", dimension_names=["time"])
    for name in ("bare", "group"):
        with pytest.raises(InputError, match="1,000,000,000,000 rows"):
            diffusion_map(tmp_path / name)
    series = np.zeros((200_000, 1))
    with pytest.raises(DmapError, match="delays must be"):
        open_points(series, delays=100_000)
    disk = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(ResourceError, match="TMPDIR"):
        open_points(series, delays=10_000)


@pytest.mark.parametrize(("chunks", "reads"), [((120, 3), 4), ((100, 1), 6), ((20, 2), 6)])
def test_tall_chunks_are_decoded_once(monkeypatch, chunks, reads):
    monkeypatch.setattr(slabs, "_LEAST_BYTES", 100)
    monkeypatch.setattr(slabs, "_SMALL_BYTES", 500)
    monkeypatch.setattr(slabs, "HUGE_BYTES", 2000)
    calls, read = [], StoredArray._read
    monkeypatch.setattr(StoredArray, "_read", lambda *given: calls.append(1) or read(*given))
    values = open_points(zarr.array(TABLE, chunks=chunks)).values
    with ThreadPoolExecutor(1) as thread:
        parts = list(thread.map(values.__getitem__, [slice(at, at + 6) for at in range(0, 120, 6)]))
    np.testing.assert_array_equal(np.vstack(parts), TABLE)
    assert len(calls) == reads
