"""Forecasts against the Ornstein–Uhlenbeck process, Lorenz-63, a double well and a travelling wave."""

import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter
from scipy.spatial import KDTree
from scipy.stats import norm

import dmapdist
from dmapdist.cli import main

STEP = 0.25


def ornstein_uhlenbeck(runs, length):
    """dX = −X/2 dt + dW, sampled exactly."""
    decay, noise = np.exp(-STEP / 2), np.random.default_rng(0).normal(size=(runs, length))
    noise[:, 1:] *= np.sqrt(1 - decay**2)
    coords = {
        "run": ("row", np.repeat(np.arange(runs), length)),
        "clock": ("row", np.tile(np.arange(length) * STEP, runs)),
    }
    series = xr.DataArray(lfilter([1], [1, -decay], noise).reshape(-1, 1), coords, ("row", "x"))
    return dmapdist.open_points(series, trajectory="run", time="clock")


@pytest.fixture(scope="module")
def short_runs():
    """A fifth of all consecutive rows belong to different runs."""
    return dmapdist.diffusion_map(ornstein_uhlenbeck(30_000, 5), n_modes=15, epsilon=0.05)


def test_mean_spread_and_density_follow_the_closed_form(short_runs, client, tmp_path):
    start, edges = np.array([[-1.5], [0.0], [1.0]]), np.linspace(-4, 4, 41)
    found = dmapdist.forecast(
        short_runs, short_runs.points + 1e6, start, 12, bins=edges + 1e6, output=tmp_path / "out", client=client
    )
    times = found.lead_time.values
    np.testing.assert_allclose(times, STEP * np.arange(1, 13))
    mean, spread = start * np.exp(-times / 2), np.sqrt(1 - np.exp(-times))
    np.testing.assert_allclose(found["mean"] - 1e6, mean, atol=0.03)
    np.testing.assert_allclose(found["std"], np.tile(spread, (3, 1)), atol=0.03)
    expected = np.diff(norm.cdf(edges, mean[..., None], spread[:, None])) / 0.2
    np.testing.assert_allclose(found.density[:, 2:], expected[:, 2:], atol=0.03)


def test_timescales_are_in_the_trajectories_own_time_at_every_lag(short_runs):
    found = dmapdist.timescales(short_runs, [1, 3])
    np.testing.assert_allclose(found[:, :2], [[2, 1], [2, 1]], rtol=0.06)
    np.testing.assert_allclose(dmapdist.timescales(short_runs, 3), found.sel(lag=3))
    with pytest.raises(dmapdist.InputError, match="5 time steps apart"):
        dmapdist.timescales(short_runs, 5)


def test_a_delayed_scalar_series_forecasts_its_own_oscillation():
    phase = np.cumsum(0.3 + 0.02 * np.random.default_rng(0).normal(size=3100))
    series = np.sin(phase)[:, None]
    result = dmapdist.diffusion_map(dmapdist.open_points(series[:3000], delays=1, lag=5), n_modes=10, epsilon=0.02)
    found = dmapdist.forecast(result, series[:3000, 0], series[3000:3050], 4)
    truth = series[3000 + found.input_row.values[:, None] + found.lead.values, 0]
    assert np.sqrt(np.mean((found["mean"].values - truth) ** 2)) < 0.06
    np.testing.assert_allclose(dmapdist.timescales(result, 1).period[0], 2 * np.pi / 0.3, rtol=0.02)


def lorenz(states, steps):
    """States every 0.1, by five Runge–Kutta steps."""

    def velocity(x, y, z):
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    path, state = [], states.T
    for _ in range(5 * steps):
        a = velocity(*state)
        b = velocity(*(state + 0.01 * a))
        c = velocity(*(state + 0.01 * b))
        state = state + 0.02 / 6 * (a + 2 * b + 2 * c + velocity(*(state + 0.02 * c)))
        path.append(state.T)
    return np.stack(path[4::5], axis=1)


def test_lorenz_forecasts_agree_with_an_ensemble():
    runs = lorenz(np.random.default_rng(0).normal(size=(200, 3)) * 8 + [0, 0, 25], 180)[:, 100:]
    points, unseen = runs[:100].reshape(-1, 3), runs[100:].reshape(-1, 3)
    opened = dmapdist.open_points(points, trajectory=np.repeat(np.arange(100), 80))
    result = dmapdist.diffusion_map(opened, n_modes=100, epsilon=1.0, tol=1e-2, min_cluster_size=1)
    # Each ensemble is a cloud of unseen states, and its forecast is the mixture of its members'.
    clouds = unseen[np.argsort(np.linalg.norm(unseen - unseen[::400, None], axis=2), axis=1)[:, :150]]
    found = dmapdist.forecast(result, points[:, 2], clouds.reshape(-1, 3), 8)
    mean, std = (found[name].values.reshape(20, 150, 8) for name in ("mean", "std"))
    ensemble, climate = lorenz(clouds.reshape(-1, 3), 8)[:, :, 2].reshape(20, 150, 8), points[:, 2].std()
    assert np.sqrt(np.mean((mean - ensemble).mean(axis=1) ** 2)) < 0.2 * climate
    assert np.abs(np.sqrt(mean.var(axis=1) + (std**2).mean(axis=1)) - ensemble.std(axis=1)).mean() < 0.15 * climate


def coverage(found, truth):
    return (abs(found["mean"].values - truth) <= 2 * found["std"].values).mean(axis=0)


def test_noisy_lorenz_starts_beat_five_analogs_and_have_an_honest_spread():
    path = lorenz(np.array([[2.0, -1, 22]]), 7200)[0, 200:]
    result = dmapdist.diffusion_map(dmapdist.open_points(path[:5000], time=0.1), epsilon=4.0, tol=1e-2)
    rows, leads = np.arange(5000, 6980), np.arange(1, 21)
    starts = path[rows] + np.random.default_rng(0).normal(0, 0.1, (len(rows), 3))
    found, truth = dmapdist.forecast(result, path[:5000, 0], starts, 20), path[rows[:, None] + leads, 0]
    analogs = path[KDTree(path[:4980]).query(starts, 5)[1][:, :, None] + leads, 0].mean(axis=1)
    ratios = np.square(found["mean"].values - truth).mean(axis=0) / np.square(analogs - truth).mean(axis=0)
    assert (ratios[[4, 9, 19]] < 1).all()
    assert ((coverage(found, truth) > 0.9) & (coverage(found, truth) < 0.99)).all()

    far = dmapdist.forecast(result, path[:5000, 0], [[1e4, -1e6, 0.0]], 20)
    assert far.isolated.all() and (abs(far["mean"]) < 40).all() and ((far["std"] > 7) & (far["std"] < 40)).all()


def test_a_double_wells_spread_holds_its_outcomes():
    x, kicks = np.ones(40), np.random.default_rng(0).normal(0, 0.6 * 0.1**0.5, (500, 40))
    runs = np.array([x := x + 0.1 * (x - x**3) + kick for kick in kicks])[100:].T
    points = dmapdist.open_points(runs[:12].reshape(-1, 1), trajectory=np.repeat(np.arange(12), 400))
    result = dmapdist.diffusion_map(points, epsilon=0.02)
    windows = np.lib.stride_tricks.sliding_window_view(runs[12:], 41, axis=1)[:, ::4].reshape(-1, 41)
    held = coverage(dmapdist.forecast(result, "points", windows[:, :1], 40), windows[:, 1:])
    assert ((held > 0.9) & (held < 0.99)).all()


@pytest.fixture(scope="module")
def ocean():
    waves = np.cos(np.arange(330)[:, None] / 5 - np.arange(6)) + np.random.default_rng(0).normal(0, 0.05, (330, 6))
    waves[:, 1] = np.nan
    coords = {"time": xr.date_range("1990", periods=330, freq="MS"), "lat": [0.0, 5]}
    return xr.DataArray(waves.reshape(-1, 2, 3), coords, ("time", "lat", "lon"), "sst")


def test_a_field_is_forecast_as_each_of_its_cells(ocean, client, monkeypatch):
    result = dmapdist.diffusion_map(dmapdist.open_points(ocean[:300], delays=2), n_modes=6, epsilon=2.0)
    monkeypatch.setattr("dmapdist.analysis.dynamics.forecasting._OUTCOMES_AT_ONCE", 4000)
    found = dmapdist.forecast(result, ocean, ocean[298:327], 3, client=client)
    assert found["std"].dims == ("time", "lead", "lat", "lon") and found["std"][:, :, 0, 1].isnull().all()
    assert float(np.square(found["mean"].sel(lead=3) - ocean.shift(time=-3)).mean()) < 0.06**2
    cell = dmapdist.forecast(result, ocean[:, 1, 2], ocean[298:327], 3)
    for name in ("mean", "std"):
        np.testing.assert_allclose(found[name][:, :, 1, 2], cell[name], atol=1e-6)
    with pytest.raises(dmapdist.InputError, match="always missing"):
        dmapdist.forecast(result, ocean.where(ocean < 1), ocean[-3:], 1)


def test_the_command_forecasts_from_the_newest_data(ocean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ocean.to_dataset().assign(index=ocean[:, 0, 0].drop_vars("lat")).to_netcdf("sst.nc")
    np.savetxt("index.csv", ocean[:, 0, 0], header="index", comments="")
    result = dmapdist.diffusion_map(dmapdist.open_points("sst.nc", delays=2), n_modes=6, epsilon=2.0, output="fit")
    expected = dmapdist.forecast(result, ocean, ocean[-3:], 2)["mean"]
    index = ["--observable", "index"]
    for options in ([], ["--observable", "sst"], index, [*index, "--observed", "index.csv"]):
        assert main(["forecast", "fit", "sst.nc", "out", "--steps", "2", "--overwrite", *options]) == 0
        found = dmapdist.open_result("out")
        assert found.time.values == ocean.time.values[-1:]
        np.testing.assert_allclose(found["mean"], expected[..., 0, 0] if "index" in options else expected, atol=1e-5)
    assert main(["forecast", "fit", "sst.nc", "other", "--steps", "2", "--observable", "absent"]) == 65
