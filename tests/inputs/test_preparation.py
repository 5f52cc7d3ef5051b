"""Time order, delays, scaling and PCA, against plain NumPy, and their repetition on new data."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

from dmapdist import InputError, SettingsError, diffusion_map, open_points
from dmapdist.inputs import views
from dmapdist.inputs.prepare import moments
from dmapdist.inputs.prepare.repeating import on_grid, prepare_like

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(300, 5)) * [5, 3, 2, 1, 0.1] + [1e6, 0, 3, 0, 0]
FIT = {"n_modes": 2, "min_cluster_size": 1, "kernel": "gaussian"}


def rows(points):
    points = points.resolved()
    return points.read(slice(0, points.count))[0]


def principal_components(table, count):
    centred = table - table.mean(axis=0)
    axes = np.linalg.svd(centred, full_matrices=False)[2][:count]
    return centred @ (axes * np.sign(axes[np.arange(count), np.abs(axes).argmax(axis=1)])[:, None]).T


@pytest.fixture(params=["numpy", "dask", "zarr"])
def container(request, tmp_path):
    return {
        "numpy": np.asarray,
        "dask": lambda table: dask.array.from_array(table, chunks=(70, 2)),
        "zarr": lambda table: zarr.create_array(tmp_path / "in.zarr", data=table, chunks=(70, 2)),
    }[request.param]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 3), st.integers(1, 3), st.data())
def test_delays_stay_inside_a_trajectory(lengths, delays, lag, data):
    trajectory = np.repeat(np.arange(len(lengths) + 1), [*lengths, 12])
    table, reach = DATA[: len(trajectory), :2], delays * lag
    newest = [t for t in range(reach, len(table)) if trajectory[t - reach] == trajectory[t]]
    expected = np.array([np.concatenate([table[t - k * lag] for k in range(delays + 1)]) for t in newest])
    points = open_points(table, trajectory=trajectory, delays=delays, lag=lag, weights=np.arange(len(table)))
    np.testing.assert_array_equal(rows(points), expected)
    np.testing.assert_array_equal(points.weights, newest)
    start = data.draw(st.integers(0, len(newest)))
    np.testing.assert_array_equal(points.delayed[start : start + 5], expected[start : start + 5])


def test_every_step_in_order(container, monkeypatch):
    monkeypatch.setattr(views, "_STEP_BYTES", 2000)
    monkeypatch.setattr(views, "_IN_MEMORY_BYTES", 3000)
    weights = np.array([9.0, 4, 1, 0.25, 0])
    reduced = principal_components((DATA - DATA.mean(axis=0)) / DATA.std(axis=0) * np.sqrt(weights), 3)
    points = open_points(container(DATA), standardize=True, feature_weights=weights, pca=3, delays=1, lag=2)
    np.testing.assert_allclose(rows(points), np.hstack([reduced[2:], reduced[:-2]]), atol=1e-8)


def test_wide_pca_needs_no_covariance_matrix(monkeypatch):
    monkeypatch.setattr(moments, "WHOLE_COVARIANCE", 10)
    table = RANDOM.normal(size=(200, 400)) / np.arange(1, 401) ** 0.5
    np.testing.assert_allclose(rows(open_points(table, pca=4)), principal_components(table, 4), atol=2e-3)


def test_preparation_on_a_cluster_is_stored_and_repeated(container, client, tmp_path):
    points = open_points(container(DATA), standardize=True, pca=2, delays=1)
    result = diffusion_map(points, epsilon=2.0, client=client, output=tmp_path / "out.zarr", **FIT)
    reduced = principal_components((DATA - DATA.mean(axis=0)) / DATA.std(axis=0), 2)
    np.testing.assert_allclose(result.points, np.hstack([reduced[1:], reduced[:-1]]), atol=1e-8)
    np.testing.assert_array_equal(result.input_row, np.arange(1, 300))
    again = prepare_like(result, DATA[100:110])
    for new in (again, prepare_like(result, again), prepare_like(result, result.points[100:109])):
        np.testing.assert_array_equal(rows(new), result.points[100:109])


def test_segments_end_at_gaps_and_trajectories():
    time = np.r_[0:100, 105:205, 0:100] * 0.1
    result = diffusion_map(open_points(DATA, time=time, trajectory=np.arange(300) >= 250), epsilon=20.0, **FIT)
    np.testing.assert_array_equal(result.segment, np.repeat([0, 1, 2, 3], [100, 100, 50, 50]))
    assert result.attrs["time_step"] == pytest.approx(0.1)
    assert "segment" not in diffusion_map(DATA, epsilon=20.0, **FIT).coords


def test_months_are_even_steps_and_a_missing_one_is_a_gap():
    months = pd.date_range("2000-01-01", periods=301, freq="MS").delete(200)
    timeline = open_points(xr.DataArray(DATA, {"time": months}, ("time", "x"))).timeline
    assert (timeline.edges.tolist(), timeline.units) == ([0, 200, 300], "days")
    assert timeline.step == pytest.approx(365.25 / 12, rel=1e-3)


def test_features_are_matched_by_name():
    frame = pd.DataFrame(DATA, columns=list("abcde"))
    points = open_points(frame, columns=["d", "b"], standardize=True, feature_weights={"b": 4, "d": 1})
    result = diffusion_map(points, epsilon=2.0, **FIT)
    np.testing.assert_allclose(result.points.std("sample"), [1, 2])
    np.testing.assert_array_equal(rows(prepare_like(result, frame[list("edcb")][:5])), result.points[:5])
    with pytest.raises(InputError, match="no column 'd'"):
        prepare_like(result, frame[list("ab")])
    with pytest.raises(InputError, match="5 features"):
        prepare_like(result, DATA)


def test_columns_by_position_are_repeated():
    result = diffusion_map(open_points(DATA, columns=[3, 1]), epsilon=2.0, **FIT)
    for new in (DATA, DATA[:, [3, 1]]):
        np.testing.assert_array_equal(rows(prepare_like(result, new)), DATA[:, [3, 1]])


@pytest.fixture
def field():
    values = RANDOM.normal(size=(3, 60, 4))
    values[1, :, 2] = np.nan
    coords = {"lat": [-60.0, 0, 30], "time": pd.date_range("2000", periods=60), "lon": [0.0, 90, 180, 270]}
    return xr.DataArray(values, coords, ("lat", "time", "lon"), "sst")


@pytest.mark.parametrize("lazy", [False, True])
def test_field(field, lazy, tmp_path):
    areas = np.cos(np.radians(field.lat))
    expected = (field * np.sqrt(areas)).stack(cell=("lat", "lon")).dropna("cell")
    source = field.chunk(time=25, lon=3) if lazy else field
    np.testing.assert_allclose(rows(open_points(source, feature_weights="coslat")), expected)
    points = open_points(source, feature_weights=areas[::-1])
    result = diffusion_map(points, epsilon=10.0, output=tmp_path / "out.zarr", **FIT)
    np.testing.assert_allclose(result.points, expected)
    np.testing.assert_array_equal(result.time, field.time)
    xr.testing.assert_allclose(
        on_grid(result, result.points).transpose(*field.dims).drop_vars("segment"), field * areas**0.5
    )

    reordered = field.transpose("lon", "lat", "time").isel(lat=[2, 1, 0]).fillna(7)
    for new in (reordered, field.transpose("time", ...).values):
        np.testing.assert_array_equal(rows(prepare_like(result, new)), result.points)
    np.testing.assert_array_equal(rows(prepare_like(result, field.isel(time=5))), result.points[5:6])
    with pytest.raises(InputError, match="differ along 'lon'"):
        prepare_like(result, field.assign_coords(lon=field.lon - 180))


@pytest.mark.parametrize("step", [0, 30])
def test_a_cell_that_is_sometimes_missing_is_named(field, step):
    field[2, step, 1] = np.nan
    with pytest.raises(InputError, match=r"lat=30\.0, lon=90\.0"):
        open_points(field)


def test_tasks_get_no_labels(tmp_path):
    source = zarr.create_array(tmp_path / "in.zarr", data=np.ones((50_000, 2)))
    points = open_points(source, time=np.arange(50_000), delays=2)
    assert len(pickle.dumps(points.unlabelled())) < 10_000


def test_log_weights_do_not_overflow():
    np.testing.assert_allclose(open_points(DATA[:3], log_weights=[5000, 4999, -np.inf]).weights, [1, np.exp(-1), 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delays": 300}, "longest run has 300"),
        ({"delays": 1, "time": -np.arange(300)}, "does not increase"),
        ({"lag": 2}, "needs delays"),
        ({"pca": 6}, "5 features"),
        ({"time": np.arange(5)}, "shape"),
        ({"time": 0}, "positive step"),
        ({"feature_weights": [1, 1, 1, 1, -1]}, "not negative"),
        ({"feature_weights": "coslat"}, "latitude"),
        ({"weights": np.ones(300), "log_weights": np.ones(300)}, "only one"),
        ({"log_weights": np.full(300, np.nan)}, "finite"),
        ({"columns": [7]}, "no feature '7'"),
    ],
)
def test_bad_preparation(arguments, message):
    with pytest.raises((InputError, SettingsError), match=message):
        open_points(DATA, **arguments)
