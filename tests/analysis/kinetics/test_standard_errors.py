"""Errors from blocks of rows, against closed forms and the spread of repeats."""

import numpy as np
import pytest
from motion import relaxing
from scipy.stats import norm

import dmapdist
from dmapdist.analysis.kinetics import free_energy
from dmapdist.reopened.blocks_of_time import BLOCKS, standard_error


@pytest.mark.parametrize(("runs", "memory"), [(1, 0.01), (1, 5), (1, 30), (10, 100), (160, 1000)])
def test_two_errors_cover_a_mean(runs, memory):
    series = relaxing(np.random.default_rng(0), (1000, runs, 1600 // runs), memory)
    means = series.reshape(1000, BLOCKS, -1).mean(axis=2).T
    errors = standard_error((means.sum(axis=0) - means) / (BLOCKS - 1))
    assert 0.9 < np.mean(abs(means.mean(axis=0)) < 2 * errors) < 0.98
    assert np.mean(errors) == pytest.approx(means.mean(axis=0).std(), rel=0.15)


def test_free_energy_of_weighted_samples(client, monkeypatch):
    x = np.random.default_rng(0).normal(0, 1.5, 4000)
    weights, edges = norm.pdf(x) / norm.pdf(x, 0, 1.5), np.linspace(-2, 2, 21)
    result = dmapdist.diffusion_map(x[:, None], weights=weights, epsilon=0.3, n_modes=2)
    found = dmapdist.free_energy(result, bins=[edges])
    shares, inside = np.diff(norm.cdf(edges)), np.digitize(x, edges)[:, None] == np.arange(1, 21)
    expected = np.linalg.norm(weights[:, None] * (inside - shares), axis=0) / weights.sum() / shares
    assert np.mean(found.stderr / expected) == pytest.approx(1, abs=0.15)
    assert (abs(found + np.log(shares)) < 3.5 * found.stderr).all()
    monkeypatch.setattr(free_energy, "_BINS_AT_ONCE", 7)
    in_parts = dmapdist.free_energy(result, bins=[edges], client=client)
    np.testing.assert_allclose([in_parts, in_parts.stderr], [found, found.stderr], rtol=1e-9)


def test_errors_of_a_series_follow_its_time_even_if_the_result_is_shuffled():
    rng = np.random.default_rng(0)
    sides = np.cumsum(rng.random(20_000) < 0.01) % 2
    result = dmapdist.diffusion_map((4 * sides + rng.uniform(-1, 1, 20_000))[:, None], epsilon=0.2, n_modes=2)
    # The sides' correlation decays by 0.98 a step.
    expected = np.sqrt(0.25 * (1.98 / 0.02) / 20_000)
    for given in (result, result.isel(sample=rng.permutation(20_000))):
        np.testing.assert_allclose(dmapdist.cluster(given, 2).stderr, expected, rtol=0.3)
        np.testing.assert_allclose(dmapdist.free_energy(given, bins=2).stderr, 2 * expected, rtol=0.3)
