"""Rates in physical time, against exact ones."""

import numpy as np
import pytest
import xarray as xr
from motion import hopping, passage_in_double_well, well

import dmapdist
from dmapdist import InputError, SettingsError, transition_rate

GRID = np.linspace(-2, 2, 1500)


def on_grid(height, **settings):
    weights = np.exp(-well(GRID, height))
    return dmapdist.diffusion_map(GRID[:, None], weights=weights, n_modes=2, min_cluster_size=1, **settings)


@pytest.fixture(scope="module")
def runs():
    """Four runs in a double well with D = 1, beside a fast coordinate."""
    x, step = hopping(np.random.default_rng(0), lambda x: well(x, 2), 4, 10_000)
    points = np.column_stack([x.ravel(), np.random.default_rng(1).normal(0, 0.2, x.size)])
    time = xr.DataArray(np.tile(np.arange(10_000) * step, 4), dims="sample")
    return dmapdist.open_points(points, time=time, trajectory=np.repeat(np.arange(4), 10_000)), x.ravel()


@pytest.mark.parametrize(("height", "method"), [(3, "grid"), (8, "grid"), (12, "blocks")])
def test_diffusion_gives_the_exact_rate(height, method):
    found = transition_rate(on_grid(height, epsilon=0.003, method=method), GRID < -0.8, GRID > 0.8, diffusion=0.25)
    assert float(found.passage_time) == pytest.approx(4 * passage_in_double_well(height), rel=0.01)
    assert float(found.flux.sum()) == pytest.approx(float(found.rate) / 2, rel=1e-3)
    assert abs(GRID[found.flux.values.argmax()]) < 0.05
    assert not found.unresolved


@pytest.mark.parametrize("kernel", ["gaussian", "adaptive"])
def test_trajectories_are_the_clock(runs, kernel):
    points, x = runs
    found = transition_rate(dmapdist.diffusion_map(points, kernel=kernel, n_modes=3), x < -0.8, x > 0.8, lag=10)
    assert abs(found.passage_time - passage_in_double_well(2)) < 2.5 * found.passage_time_stderr
    assert 0.02 < found.stderr / found.rate < 0.15
    assert not found.unresolved


def test_workers_store_the_same_rate(runs, client, tmp_path):
    points, x = runs
    result = dmapdist.diffusion_map(points, epsilon=0.01, n_modes=3)
    here = transition_rate(result, x < -0.8, x > 0.8, lag=7)
    for _ in range(2):
        stored = transition_rate(
            result, x < -0.8, x > 0.8, lag=7, client=client, output=tmp_path / "rate.zarr", overwrite=True
        )
    xr.testing.assert_allclose(stored.load(), here, rtol=1e-5, atol=1e-12)


def test_runs_too_short_to_cross_still_give_the_rate():
    x, step = hopping(np.random.default_rng(2), lambda x: well(x, 2), 20_000, 5)
    points = dmapdist.open_points(x.reshape(-1, 1), time=step, trajectory=np.repeat(np.arange(20_000), 5))
    found = transition_rate(dmapdist.diffusion_map(points, n_modes=3), x.ravel() < -0.8, x.ravel() > 0.8, lag=4)
    assert float(found.passage_time) == pytest.approx(passage_in_double_well(2), rel=0.15)


def test_states_that_the_kernel_keeps_apart_are_timed_by_their_jumps():
    """The middle state leads to the sink nine times in ten, which its place does not show."""
    rng, moves = np.random.default_rng(0), np.array([[0.98, 0.02, 0], [0.002, 0.98, 0.018], [0, 0.02, 0.98]])
    states, thresholds = [0], moves.cumsum(axis=1)
    for draw in rng.random(100_000):
        states.append(int((draw > thresholds[states[-1]]).sum()))
    states = np.array(states)
    points = dmapdist.open_points((10.0 * states + rng.uniform(size=len(states)))[:, None], time=1)
    found = transition_rate(dmapdist.diffusion_map(points, epsilon=0.1, n_modes=4), states == 0, states == 2, lag=4)
    exact = np.linalg.solve(np.eye(2) - moves[:2, :2], np.ones(2))[0]
    assert abs(found.passage_time - exact) < 2.5 * found.passage_time_stderr < 0.35 * exact


def test_what_the_data_cannot_tell_is_unresolved():
    rng = np.random.default_rng(0)
    assert transition_rate(on_grid(12, epsilon=0.06), GRID < -0.8, GRID > 0.8, diffusion=1).unresolved
    weights = np.exp(-well(GRID, 6))
    x = rng.choice(GRID, 3000, p=weights / weights.sum())
    result = dmapdist.diffusion_map(x[:, None], epsilon=0.004, n_modes=2, min_cluster_size=1)
    assert transition_rate(result, x < -0.8, x > 0.8, diffusion=1).unresolved
    assert transition_rate(result, x < -0.8, x > 0.8, lag=2).unresolved  # the rows are independent
    x = np.append(x[x < 0], x[x > 0])
    result = dmapdist.diffusion_map(x[:, None], epsilon=0.05, n_modes=2)
    assert transition_rate(result, x < -0.8, x > 0.8, lag=2).unresolved  # one crossing


def test_wrong_clocks_are_refused():
    result, ends = on_grid(3, epsilon=0.01), (GRID < -0.8, GRID > 0.8)
    for clock in ({}, {"lag": 1, "diffusion": 1}, {"lag": 0}, {"diffusion": -1}):
        with pytest.raises(SettingsError):
            transition_rate(result, *ends, **clock)
    with pytest.raises(InputError, match="weights change"):
        transition_rate(result, *ends, lag=1)
    with pytest.raises(SettingsError, match="no length"):
        transition_rate(on_grid(3, kernel="adaptive"), *ends, diffusion=1)
    scaled = dmapdist.diffusion_map(dmapdist.open_points(GRID[:, None], standardize=True), n_modes=2)
    with pytest.raises(SettingsError, match="own units"):
        transition_rate(scaled, *ends, diffusion=1)
    with pytest.raises(InputError, match="time steps apart"):
        transition_rate(scaled, *ends, lag=1500)
