"""The diffusion forecast against the Ornstein–Uhlenbeck process and a Lorenz-63 ensemble."""

import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter
from scipy.stats import norm

import dmapdist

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
