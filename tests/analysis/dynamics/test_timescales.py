"""Relaxation times of Ornstein–Uhlenbeck processes, whose answers are known."""

import numpy as np
import pytest
from scipy.signal import lfilter

import dmapdist


def relaxing(count, time, seed=0):
    """Of variance 1, with this relaxation time in steps."""
    decay = np.exp(-1 / time)
    return lfilter([np.sqrt(1 - decay**2)], [1, -decay], np.random.default_rng(seed).normal(size=count + 500))[500:]


def fit(series, weights=None, **settings):
    points = dmapdist.open_points(series[:, None], time=0.25, weights=weights)
    return dmapdist.diffusion_map(points, **{"n_modes": 5, "epsilon": 0.2, "kernel": "gaussian"} | settings)


@pytest.mark.parametrize("seed", range(2))
def test_weights_leave_the_recorded_time_alone(seed, client):
    series = 2 * relaxing(20_000, 32, seed)
    result = fit(series, np.exp(-3 * series**2 / 8), n_modes=10)
    found = dmapdist.timescales(result, [1, 8], client=client)[:, 0]
    assert (abs(found - 8) < 3 * found.stderr).all() and (found.stderr < 0.8).all()


def test_a_biased_run_is_refused_unless_its_own_clock_is_asked_for(tmp_path):
    series = relaxing(5000, 8)
    rows = np.c_[np.arange(5000), series, -(series**2)]
    np.savetxt(tmp_path / "COLVAR", rows, header="#! FIELDS time x opes.bias", comments="")
    result = dmapdist.diffusion_map(dmapdist.open_points(tmp_path / "COLVAR", kt=1.0), n_modes=5, epsilon=0.1)
    with pytest.raises(dmapdist.SettingsError, match="biased"):
        dmapdist.timescales(result, 1)
    assert dmapdist.timescales(result, 1, dynamics="recorded")[0] == pytest.approx(8, rel=0.2)


def test_the_standard_error_is_the_spread_over_repeats():
    found = [dmapdist.timescales(fit(relaxing(2000, 8, seed), n_modes=3), 2)[0] for seed in range(24)]
    times, errors = np.array([[one, one.stderr] for one in found]).T
    assert np.mean(errors) == pytest.approx(np.std(times), rel=0.3)
    assert np.mean(abs(times - 2) < 2 * errors) > 0.85


def test_a_record_that_ends_in_an_excursion_has_no_growing_process():
    series = np.append(relaxing(400, 3), [3, 3.5, 4, 4.5, 5])
    assert np.isfinite(dmapdist.timescales(fit(series, epsilon=0.5, min_cluster_size=1), 1)).all()


def test_rows_that_were_dropped_or_moved_are_refused():
    result = dmapdist.diffusion_map(relaxing(600, 8)[:, None], n_modes=3, epsilon=0.5)
    for rows in (slice(None, None, 2), np.random.default_rng(0).permutation(600)):
        with pytest.raises(dmapdist.InputError, match=r"reordered|whole result"):
            dmapdist.timescales(result.isel(sample=rows), 1)
