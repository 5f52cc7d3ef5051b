"""Several files, variables and members, and some of their rows, against plain NumPy."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

from dmapdist import InputError, SettingsError, diffusion_map, open_points, open_result, patterns
from dmapdist.cli import main
from dmapdist.inputs.prepare.repeating import on_grid, prepare_like

RANDOM = np.random.default_rng(0)
MONTHS = pd.date_range("1991", periods=96, freq="MS")
FIT = {"n_modes": 2, "min_cluster_size": 1, "kernel": "gaussian", "epsilon": 3.0}


def rows(points):
    points = points.resolved()
    return points.read(slice(0, points.count))[0]


def field(name, phase=0.0, lat=(0.0, 30, 60), time=MONTHS):
    wave = np.cos(np.arange(len(time))[:, None, None] / 7 + phase + np.arange(4 * len(lat)).reshape(-1, 4))
    coords = {"time": time, "lat": list(lat), "lon": [0.0, 90, 180, 270]}
    return xr.DataArray(wave + 0.1 * RANDOM.normal(size=wave.shape), coords, ("time", "lat", "lon"), name)


def flat(array):
    return array.values.reshape(len(array), -1)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_dates_that_continue_are_one_series(tmp_path, calendar):
    sst = field("sst", time=xr.date_range("1991", periods=96, freq="MS", calendar=calendar))
    for year, part in sst.groupby("time.year"):
        part.to_netcdf(tmp_path / f"sst_{year}.nc")
    files = str(tmp_path / "sst_*.nc")
    np.testing.assert_array_equal(rows(open_points(files, delays=6)), rows(open_points(sst, delays=6)))
    assert open_points(files, delays=6, trajectory="file").count == 48
    (tmp_path / "sst_1994.nc").unlink()
    assert open_points(files).timeline.edges.tolist() == [0, 36, 84]


def test_transform_joins_files_as_the_fit_did():
    parts = np.split(flat(field("a")), 8)
    result = diffusion_map(open_points(parts, delays=15, trajectory=False), **FIT)
    np.testing.assert_array_equal(rows(prepare_like(result, parts)), result.points)


def test_different_quantities_never_follow_one_another():
    with pytest.raises(InputError, match=r"variable=\['tas', 'psl'\]"):
        open_points([field("tas"), field("psl")])
    with pytest.raises(InputError, match="units"):
        open_points([field("tas").assign_attrs(units=units) for units in ("K", "degC")])
    with pytest.raises(InputError, match="cells where"):
        open_points([field("tas").where(lambda tas: tas.lat > 0), field("tas")])


def test_variables_from_several_files_and_grids(tmp_path):
    sst = field("sst").where(lambda sst: (sst.lat > 0) | (sst.lon > 0))
    later = pd.date_range("1992", periods=96, freq="ME")
    wind = xr.Dataset({name: 50 * field(name, 1.0, (10.0, 50), later) for name in "uv"})
    sst[:50].to_netcdf(tmp_path / "sst_1.nc"), sst[50:].to_netcdf(tmp_path / "sst_2.nc")
    wind.to_netcdf(tmp_path / "wind.nc")
    files, arrays = str(tmp_path / "*.nc"), {"sst": sst[12:], "u": wind.u[:84], "v": wind.v[:84]}
    shares, expected = {"sst": 1, "u": 1, "v": 4}, {}
    for name, array in arrays.items():
        weighted = (array - array.mean("time")) * np.cos(np.radians(array.lat)) ** 0.5
        expected[name] = weighted * np.sqrt(shares[name] / weighted.var("time").sum())
    points = open_points(files, variable=list(arrays), feature_weights="coslat", variable_weights={"v": 4})
    result = diffusion_map(points, output=tmp_path / "out.zarr", **FIT)
    maps = on_grid(result, result.points)
    assert (maps.sst.dims, maps.v.dims) == (("time", "lat", "lon"), ("time", "lat_u", "lon"))
    for name in arrays:
        np.testing.assert_allclose(maps[name], expected[name], atol=1e-12)
    np.testing.assert_array_equal(result.time, MONTHS[12:])
    for new in (files, [wind.isel(lat=[1, 0]), sst], np.hstack([flat(a) for a in arrays.values()])[:, 1:]):
        np.testing.assert_array_equal(rows(prepare_like(result, new)), result.points)
    np.testing.assert_allclose(patterns(result)["u"], patterns(result, wind.u[:84].values), atol=1e-9)
    again = diffusion_map(points, like=result, n_modes=2)
    np.testing.assert_array_equal(again.points, result.points)
    assert main(["ingest", files, str(tmp_path / "in.zarr"), "--variable", "sst,u,v"]) == 0
    ingested = open_points(tmp_path / "in.zarr", feature_weights="coslat", variable_weights=[1, 1, 4])
    for stored in (ingested, prepare_like(result, tmp_path / "in.zarr")):
        np.testing.assert_allclose(rows(stored), result.points, atol=1e-12)


def test_variables_in_their_own_units_and_refusals():
    both = xr.Dataset({"a": field("a"), "index": ("time", RANDOM.random(96))})
    points = open_points(both.chunk(time=40), variable=["index", "a"], variable_weights=False)
    np.testing.assert_array_equal(rows(points), np.column_stack([both["index"], flat(both.a)]))
    with pytest.raises(InputError, match="no variable 'b'"):
        open_points(both, variable=["a", "b"])
    with pytest.raises(InputError, match="same time step"):
        open_points([field("a"), field("b", time=pd.date_range("1991", periods=96))], variable=["a", "b"])
    with pytest.raises(SettingsError, match="variable_weights"):
        open_points(both, variable=["a", "index"], variable_weights=[1])


@pytest.fixture
def ensemble():
    return xr.concat([field("sst", 2.1 * k) for k in range(3)], "member")


@pytest.mark.parametrize("labelled", [False, True])
def test_members_are_trajectories_and_are_matched(ensemble, tmp_path, labelled):
    ensemble = ensemble.assign_coords(member=["r1", "r10", "r2"]) if labelled else ensemble
    group = ensemble.to_dataset().assign(w=(("member", "time"), RANDOM.random((3, 96))))
    for name, part in (("a", slice(40)), ("b", slice(40, None))):
        group.isel(time=part).to_netcdf(tmp_path / f"{name}.nc")
    with pytest.raises(InputError, match="trajectory='member'"):
        open_points(ensemble)
    assert open_points(ensemble, trajectory=False).features == 36
    points = open_points(tmp_path / "*.nc", trajectory="member", delays=2, weights="w")
    listed = open_points(list(ensemble), delays=2, weights=group.w.values.ravel())
    np.testing.assert_array_equal(rows(points), rows(listed))
    np.testing.assert_array_equal(points.read(slice(0, 282))[1], group.w[:, 2:].values.ravel())
    given = open_points(ensemble, trajectory="member", delays=2, weights=group.w.T)
    np.testing.assert_array_equal(given.weights, listed.weights)
    for source in (points, listed):
        result = diffusion_map(source, **FIT | {"epsilon": 10.0})
        given = ensemble.isel(member=[2, 0, 1]) if labelled else ensemble
        np.testing.assert_allclose(patterns(result, given), patterns(result), atol=1e-9)
        np.testing.assert_array_equal(rows(prepare_like(result, ensemble)), result.points)


TABLE = RANDOM.random((60, 2))


@given(st.builds(slice, st.integers(-25, 9), st.none() | st.integers(19, 70), st.integers(1, 4)), st.integers(0, 2))
def test_rows_of_each_source(kept, kind):
    container = [np.asarray, zarr.array, lambda table: xr.DataArray(table).chunk(7)][kind]
    index = np.concatenate([np.arange(20)[kept], np.arange(20, 60)[kept]])
    if range(20)[kept] and range(40)[kept]:
        points = open_points([container(TABLE[:20]), container(TABLE[20:])], rows=kept, weights=np.arange(60), time=0.5)
        np.testing.assert_array_equal(rows(points), TABLE[index])
        np.testing.assert_array_equal(points.weights, index)
        np.testing.assert_array_equal(points.sample_labels["input_row"], index)
        assert points.timeline.step == 0.5 * kept.step


def test_rows_in_a_job_file_and_on_the_command_line(tmp_path):
    np.save(tmp_path / "in.npy", TABLE)
    settings = "[settings]\nn_modes = 1\nepsilon = 0.5\nmin_cluster_size = 1\n"
    (tmp_path / "job.toml").write_text(
        f'input = "in.npy"\noutput = "out"\n[points]\nrows = "10::2"\ndelays = 1\n{settings}'
    )
    assert main(["run", "--config", str(tmp_path / "job.toml")]) == 0
    result = open_result(tmp_path / "out")
    np.testing.assert_array_equal(result.points, np.hstack([TABLE[12::2], TABLE[10:-2:2]]))
    np.testing.assert_array_equal(rows(prepare_like(result, TABLE))[5:], result.points)
    places = [str(tmp_path / name) for name in ("out", "in.npy", "in.npy", "new")]
    assert main(["transform", *places, "--rows", "10::2"]) == 0
    new = xr.open_zarr(tmp_path / "new", consolidated=False)
    np.testing.assert_allclose(new.eigenvector, np.tile(result.eigenvector, (2, 1)), atol=1e-3)
    assert main(["ingest", str(tmp_path / "in.npy"), str(tmp_path / "in.zarr"), "--rows", "5:50:3"]) == 0
    np.testing.assert_array_equal(rows(open_points(tmp_path / "in.zarr")), TABLE[5:50:3])
    for bad in (5, "1.5:", slice(None, None, -1), slice(70, None)):
        with pytest.raises((InputError, SettingsError), match="rows"):
            open_points(TABLE, rows=bad)
