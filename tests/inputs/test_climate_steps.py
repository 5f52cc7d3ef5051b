"""Selections, anomalies, trends and gaps, against xarray and SciPy."""

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import dmapdist
from dmapdist.cli import main
from dmapdist.inputs.prepare.repeating import prepare_like


def ocean(count=96, freq="MS", calendar="standard"):
    time = xr.date_range("2001", periods=count, freq=freq, calendar=calendar)
    lat, lon, rows = np.array([40.0, 20, 0, -20]), np.arange(0.0, 360, 30), np.arange(count)[:, None, None]
    sst = 280 + rows / count + np.cos(rows / 5 - np.radians(lon)) + np.cos(rows * np.pi / 6) * lat[:, None] / 40
    sst = sst + np.random.default_rng(0).normal(0, 0.05, sst.shape)
    sst[:, 1, 1] = np.nan
    return xr.DataArray(sst, {"time": time, "lat": lat, "lon": lon}, name="sst")


def table(field):
    return field.stack(cell=["lat", "lon"]).dropna("cell", how="all").values


def prepared(source, **options):
    points = dmapdist.open_points(source, **options).resolved()
    return points.read(slice(0, points.count))[0]


@given(st.integers(-12, 12), st.integers(0, 11))
def test_a_range_of_longitudes_goes_east_across_any_seam(first, length):
    field, wanted = ocean(4), (30 * np.arange(first, first + length + 1)) % 360
    found = prepared(field, sel={"lon": slice(30 * first, 30 * (first + length)), "lat": slice(-20, 20)})
    np.testing.assert_array_equal(found, table(field.sel(lon=np.sort(wanted), lat=[20, 0, -20])))


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize(("part", "freq", "count"), [("month", "MS", 96), ("dayofyear", "D", 1500)])
def test_anomalies_and_trends_are_xarrays_and_scipys(calendar, part, freq, count):
    field = ocean(count, freq, calendar)
    expected = table(field.groupby(f"time.{part}") - field.groupby(f"time.{part}").mean())
    np.testing.assert_allclose(prepared(field, anomalies=part), expected, atol=1e-9)
    found = prepared(field.chunk(time=500), anomalies=part, detrend=True)
    np.testing.assert_allclose(found, scipy.signal.detrend(expected, axis=0), atol=2e-3)


def test_new_data_loses_the_fits_own_baselines(tmp_path, client):
    field, path = ocean(120), tmp_path / "sst.nc"
    field[50, 0, 0] = np.nan
    field.to_netcdf(path)
    options = {"anomalies": "month", "detrend": True, "missing": "fill", "pca": 3, "delays": 1}
    points = dmapdist.open_points(path, sel={"time": slice(None, "2008"), "lat": slice(0, 40)}, **options)
    result = dmapdist.diffusion_map(points, n_modes=2, epsilon=5.0, output=tmp_path / "fit", client=client)
    assert result.sizes["time"] == 95
    for source, rows in ((path, slice(0, 119)), (field[45:60], slice(45, 59))):
        again = prepare_like(result, source)
        assert again.count == rows.stop - rows.start
        np.testing.assert_allclose(again.read(slice(0, again.count))[0][:14], result.points[rows][:14], atol=1e-9)

    flags = "--sel time=..2008 lat=0..40 --anomalies month --detrend --missing fill --pca 3 --delays 1 --epsilon 5"
    assert main(["run", str(path), str(tmp_path / "other"), *flags.split(), "--n-modes", "2"]) == 0
    np.testing.assert_allclose(dmapdist.open_result(tmp_path / "other").points, result.points, atol=1e-9)


def test_dropped_samples_are_gaps_in_time():
    series = np.arange(8.0)[:, None] * [1, 10]
    series[3, 1] = np.nan
    np.testing.assert_array_equal(
        prepared(series, missing="drop", delays=1)[:, ::2], [[1, 0], [2, 1], [5, 4], [6, 5], [7, 6]]
    )


def test_filled_fields_keep_their_modes():
    field = ocean(300)
    holed = field.where(np.random.default_rng(1).random(field.shape) > 0.2)
    errors = (prepared(holed, missing="fill") - table(field))[np.isnan(table(holed))]
    assert errors.std() < 0.07  # the noise alone is 0.05
    whole, filled = (
        dmapdist.diffusion_map(dmapdist.open_points(one, missing="fill", delays=3), epsilon=40.0).eigenvector.values
        for one in (field, holed)
    )
    assert np.cos(scipy.linalg.subspace_angles(whole, filled)).min() > 0.999


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ocean(), {"sel": {"latitude": 0}}, "coordinates are: lat, lon, time"),
        (ocean(), {"sel": {"lat": 10}}, "finds nothing for lat=10"),
        (ocean(), {"sel": {"time": slice("2030", None)}}, "finds nothing for time"),
        (np.eye(3), {"sel": {"lat": 0}}, "coordinates are: none"),
        (np.eye(3), {"detrend": True}, "each sample's time"),
        (ocean(12), {"anomalies": "month"}, "two years"),
        (ocean().assign_coords(time=range(96)), {"anomalies": "month"}, "needs dates"),
        (np.where(np.eye(3), np.nan, 1), {"missing": "drop"}, "none is left"),
    ],
)
def test_what_cannot_be_done_is_named(source, options, message):
    with pytest.raises(dmapdist.InputError, match=message):
        prepared(source, **options)


@pytest.mark.parametrize("rank", [3, 150])
def test_a_large_fields_components_are_found_in_few_passes(rank, monkeypatch):
    monkeypatch.setattr("dmapdist.inputs.prepare.moments._MANY_VALUES", 0)
    random = np.random.default_rng(0)
    field = random.normal(size=(300, rank)) / np.arange(1, rank + 1) ** 0.5 @ random.normal(size=(rank, 2000))
    left, sizes, _ = np.linalg.svd(field - field.mean(axis=0), full_matrices=False)
    found = prepared((280 + field).astype(np.float32), pca=5)
    np.testing.assert_allclose(abs(found), abs(left[:, :5] * sizes[:5]), atol=0.02 * found.std())
