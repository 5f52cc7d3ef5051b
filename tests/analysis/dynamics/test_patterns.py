"""Regression patterns of angles, and at every lag."""

import numpy as np
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dmapdist


@settings(max_examples=5)
@given(st.floats(-10, 10))
def test_patterns_do_not_depend_on_where_angles_wrap(seam):
    random = np.random.default_rng(0)
    angles = random.normal(0, 0.3, (600, 2)) + np.outer(random.random(600) < 0.3, [0, 2.2])
    wrapped = xr.DataArray((angles - seam) % (2 * np.pi) + seam, {"feature": ["phi", "psi"]}, ("sample", "feature"))
    result = dmapdist.diffusion_map(wrapped, period=2 * np.pi, epsilon=0.2, n_modes=2, min_cluster_size=1)
    expected = result.eigenvector.values.T @ (angles - angles.mean(axis=0)) / 600
    np.testing.assert_allclose(dmapdist.patterns(result), expected, atol=1e-6)
    np.testing.assert_allclose(dmapdist.patterns(result, "psi"), expected[:, 1], atol=1e-6)


def test_every_lag_is_the_regression_of_the_earlier_field(client):
    steps = np.delete(np.arange(200), [90, 91])
    waves = np.cos(steps[:, None] / 5 - np.arange(6)) + np.random.default_rng(0).normal(0, 0.1, (198, 6))
    field = xr.DataArray(1e4 + waves.reshape(-1, 2, 3), {"time": steps}, ("time", "lat", "lon"))
    result = dmapdist.diffusion_map(dmapdist.open_points(field, delays=2, lag=3), n_modes=3, epsilon=4.0)
    earlier = np.stack([field.sel(time=result.time.values - lag) for lag in (0, 3, 6)], axis=1)
    earlier -= earlier.mean(axis=0)
    expected = np.tensordot(result.eigenvector.values, earlier, (0, 0)) / len(earlier)
    for found in (dmapdist.patterns(result, lags=True), dmapdist.patterns(result, field, lags=True, client=client)):
        assert found.dims == ("mode", "lag", "lat", "lon") and list(found.lag) == [0, 3, 6]
        np.testing.assert_allclose(found, expected, atol=1e-6)
        shares = np.square(expected).sum(axis=(1, 2, 3)) / earlier.var(axis=0).sum()
        np.testing.assert_allclose(found.explained_variance, shares, rtol=1e-3)
