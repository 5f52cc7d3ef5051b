"""Binary files, and the stores that ``ingest`` makes of any file."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dmapdist import InputError, diffusion_map, open_points
from dmapdist.cli import main
from dmapdist.jobs import ingesting

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.random((120, 3))


def rows(points):
    return points.read(slice(0, points.count))[0]


@pytest.mark.parametrize("order", "CF")
def test_numpy_files(tmp_path, order):
    table = np.asarray(TABLE, ">f8", order)
    np.save(tmp_path / "a.npy", table)
    np.testing.assert_array_equal(open_points(tmp_path / "a.npy").read(slice(17, 90))[0], TABLE[17:90])
    np.savez_compressed(
        tmp_path / "a.npz", x=table, w=TABLE[:, 0], trajectory=np.arange(120) // 50, columns=list("abc")
    )
    points = open_points(tmp_path / "a.npz", weights="w", columns=["c", "a"])
    np.testing.assert_array_equal(rows(points), TABLE[:, [2, 0]])
    np.testing.assert_array_equal(points.weights, TABLE[:, 0])
    assert points.timeline.edges.tolist() == [0, 50, 100, 120]
    both = open_points([tmp_path / "a.npy"] * 2)
    np.testing.assert_array_equal(both.read(slice(110, 130))[0], np.vstack([TABLE[110:], TABLE[:10]]))


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_numpy_files_that_cannot_be_used(tmp_path, name, save):
    path = tmp_path / name
    save(path, TABLE)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=name):
        rows(open_points(path))
    save(path, TABLE.astype(object))
    with pytest.raises(InputError, match="numbers"):
        open_points(path)


@pytest.fixture
def ocean():
    sst = RANDOM.normal(size=(40, 3, 4)).round(2)
    sst[:, 0, 1] = np.nan
    time = xr.date_range("2000", periods=40, freq="MS", calendar="noleap")
    variables = {
        "sst": (("time", "lat", "lon"), sst),
        "area": (("lon", "lat"), RANDOM.random((4, 3))),
        "time_bnds": (("time", "side"), np.zeros((40, 2))),
    }
    return xr.Dataset(variables, {"time": time, "lat": [0.0, 30, 60], "lon": [0, 1, 2, 3]})


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4", "zarr"])
def test_packed_field(tmp_path, ocean, kind, client):
    path, packed = tmp_path / "in", {"sst": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -999}}
    if kind == "zarr":
        ocean.to_zarr(path, encoding=packed, consolidated=False)
    else:
        ocean.to_netcdf(path, format=kind, encoding=packed)
    points = open_points(path, feature_weights="area")
    result = diffusion_map(points, epsilon=5.0, n_modes=2, output=tmp_path / "out.zarr", client=client)
    expected = (ocean.sst * ocean.area**0.5).stack(cell=("lat", "lon")).dropna("cell")
    np.testing.assert_allclose(result.points, expected, atol=1e-6)
    np.testing.assert_array_equal(result.lat, expected.lat)
    np.testing.assert_array_equal(result.time, ocean.time)
    assert not result.segment.any()


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_truncated_netcdf(tmp_path, ocean, kind):
    ocean.to_netcdf(tmp_path / "in.nc", format=kind)
    (tmp_path / "in.nc").write_bytes((tmp_path / "in.nc").read_bytes()[:-1000])
    with pytest.raises(InputError, match="cut short"):
        open_points(tmp_path / "in.nc")


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("kind", ["h5ad", "zarr", "memory"])
def test_anndata(tmp_path, kind):
    obs = pd.DataFrame({"type": pd.Categorical(["B", "T"] * 60), "time": TABLE[:, 1]}, [f"c{i}" for i in range(120)])
    source = anndata.AnnData(np.ones((120, 9)), obs, obsm={"X_pca": TABLE, "X_umap": TABLE[:, :2]})
    if kind == "h5ad":
        source.write_h5ad(source := tmp_path / "in.h5ad")
        with h5py.File(source, "r+") as file:
            file["X"].attrs["encoding-type"] = "unreadable"
    elif kind == "zarr":
        source.write_zarr(source := tmp_path / "in.zarr")
    points = open_points(source, labels="type")
    np.testing.assert_array_equal(rows(points), TABLE)
    assert points.sample_labels["cell"].values.tolist() == obs.index.tolist()
    assert points.sample_labels["type"].values.tolist() == obs["type"].tolist()
    assert points.timeline is None
    with pytest.raises(InputError, match="X_pca, X_umap"):
        open_points(source, variable="X_tsne")


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr(ingesting, "_CHUNK_ROWS", 32)
    frame = pd.DataFrame(TABLE * [1, 1, 3], columns=["x", "y", "lw"])
    frame = frame.assign(date=pd.date_range("2020", periods=120), **{"site name": "north"})
    frame[:50].to_csv(tmp_path / "a.csv", index=False)
    frame[50:].iloc[:, ::-1].to_csv(tmp_path / "b.csv", index=False)
    return frame, *(str(tmp_path / name) for name in ("a.csv", "b.csv", "all.zarr"))


@pytest.mark.parametrize(("options", "edges"), [([], [0, 50, 120]), (["--trajectory", "none"], [0, 120])])
def test_ingest_appends(parts, options, edges):
    frame, first, second, store = parts
    for part in (first, second):
        assert main(["ingest", part, store, "--append", "--log-weights", "lw", *options]) == 0
    points = open_points(store, trajectory="file")
    np.testing.assert_array_equal(rows(points), frame[["x", "y"]])
    np.testing.assert_allclose(points.read(slice(0, 120))[1], np.exp(frame.lw - frame.lw.max()))
    np.testing.assert_array_equal(points.sample_labels["date"], frame.date)
    assert set(points.sample_labels["site_name"].values) == {"north"}
    assert (points.timeline.edges.tolist(), points.chunk_rows) == (edges, 32)


def test_a_failed_ingest_changes_nothing(parts, tmp_path, capsys):
    _, first, _, store = parts
    good, bad = str(tmp_path / "good.npy"), str(tmp_path / "bad.npy")
    np.save(good, TABLE)
    np.save(bad, np.vstack([TABLE, [np.nan] * 3]))
    assert main(["ingest", bad, store]) == 65
    assert main(["ingest", good, store]) == 0
    assert main(["ingest", good, store]) == 2
    assert main(["ingest", bad, store, "--append"]) == 65
    assert main(["ingest", first, store, "--append"]) == 65
    assert main(["ingest", good, str(tmp_path), "--append"]) == 2
    assert "Row 120 has the value nan" in capsys.readouterr().err
    np.testing.assert_array_equal(rows(open_points(store)), TABLE)


def test_ingest_keeps_grids_and_periods(tmp_path, ocean):
    ocean.to_netcdf(tmp_path / "in.nc")
    (tmp_path / "COLVAR").write_text("#! FIELDS time a\n#! SET min_a 0\n#! SET max_a 2*pi\n0 1\n1 2\n")
    for name in ("in.nc", "COLVAR"):
        assert main(["ingest", str(tmp_path / name), str(tmp_path / f"{name}.zarr")]) == 0
    assert open_points(tmp_path / "COLVAR.zarr").period == (2 * np.pi,)
    stored, direct = (open_points(tmp_path / name, feature_weights="coslat") for name in ("in.nc.zarr", "in.nc"))
    np.testing.assert_array_equal(rows(stored), rows(direct))
    np.testing.assert_array_equal(stored.sample_labels["time"], ocean.time)
    xr.testing.assert_identical(stored.recipe.to_dataset(), direct.recipe.to_dataset())
