"""Target densities against their formula and known bias, and error bars against repeats."""

import numpy as np
import pytest
from reference import assert_matches_dense, box, dense_solve, kernel_matrix
from scipy.signal import lfilter

from dmapdist import InputError, SettingsError, diffusion_map, open_points
from dmapdist.fit import survey

both_methods = pytest.mark.parametrize("method", ["blocks", "grid"])


def target_weights(gram, given, log_p):
    given = given / given.sum()
    q = gram @ given
    weights = given * np.exp(log_p) / (q * (gram @ (given / q)))
    return weights / weights.sum()


@both_methods
@pytest.mark.parametrize("form", ["uniform", "array", "function", "cluster"])
def test_target_matches_its_formula(method, form, client):
    points, given = box(800) ** 1.5, np.random.default_rng(0).uniform(1, 2, 800)
    log_p = np.zeros(800) if form == "uniform" else -points[:, 0] / 2
    target = {"uniform": "uniform", "function": lambda x: 1000 - x[:, 0] / 2}.get(form, log_p)
    result = diffusion_map(
        points, epsilon=0.08, weights=given, target=target, method=method, min_cluster_size=1,
        client=client if form == "cluster" else None,
    )  # fmt: skip
    weights = target_weights(kernel_matrix(points, points, 0.08), given, log_p)
    np.testing.assert_allclose(result.weight, weights, rtol=2e-4)
    assert_matches_dense(result, dense_solve(points, 0.08, weights=weights))
    assert result.attrs["effective_sample_size"] == pytest.approx(1 / (weights @ weights), rel=1e-3)


@both_methods
@pytest.mark.parametrize(("epsilon", "bias"), [(4e-4, 3.9e-4), (1e-4, 2.5e-5)])
def test_uniform_target_has_second_order_bias(method, epsilon, bias):
    x = np.arange(1000) / 1000
    density = np.exp(0.8 * np.cos(2 * np.pi * x) + 0.4 * np.sin(4 * np.pi * x))
    settings = {"epsilon": epsilon, "period": 1, "target": "uniform", "tol": 1e-7, "method": method}
    rates = diffusion_map(x[:, None], n_modes=4, weights=density, **settings).rate.values
    assert np.abs(rates / (2 * np.pi**2 * np.array([1, 1, 4, 4])) - 1).max() == pytest.approx(bias, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "flat"}, "target must be"),
        ({"target": "uniform", "alpha": 1}, "no alpha"),
        ({"target": "uniform", "kernel": "adaptive"}, "Gaussian"),
        ({"target": np.zeros(7)}, "shape"),
        ({"target": np.where(np.arange(200) == 9, np.nan, 0)}, "Row 9"),
        ({"target": lambda x: x}, "one log density per point"),
    ],
)
def test_bad_targets(settings, message):
    with pytest.raises((InputError, SettingsError), match=message):
        diffusion_map(box(200), **settings)


def interval(seed, count=1500):
    return np.random.default_rng(seed).beta(1.2, 1.0, (count, 1))


def reflected_series(seed, count=12_000):
    walk = lfilter([0.12], [1, -1], np.random.default_rng(seed).normal(size=count + 200))[200:]
    return np.abs(walk % 2 - 1)[:, None]


REPEATS = {
    "plain": lambda seed: {"points": interval(seed)},
    "weighted": lambda seed: {"points": interval(seed), "weights": np.exp(2 * interval(seed)[:, 0])},
    "target": lambda seed: {"points": interval(seed), "target": lambda x: x[:, 0]},
    "series": lambda seed: {"points": open_points(reflected_series(seed), time=1.0)},
}


@pytest.mark.parametrize("case", REPEATS)
def test_error_bars_match_the_spread_over_repeats(case):
    fits = [diffusion_map(**REPEATS[case](seed), epsilon=0.004, n_modes=2, method="grid") for seed in range(100)]
    spread = np.std([fit.rate for fit in fits], axis=0, ddof=1)
    np.testing.assert_allclose(np.sqrt(np.mean([fit.rate_stderr**2 for fit in fits], axis=0)), spread, rtol=0.2)


@pytest.mark.parametrize("case", REPEATS)
def test_methods_agree_on_error_bars(case):
    grid, blocks = (
        diffusion_map(**REPEATS[case](0), epsilon=0.004, n_modes=2, method=name) for name in ("grid", "blocks")
    )
    assert np.isfinite(grid.rate_stderr).all()
    np.testing.assert_allclose(grid.rate_stderr, blocks.rate_stderr, rtol=0.02)


def test_two_errors_cover_every_rate_of_a_series_with_thin_tails():
    def series(seed):
        return lfilter([0.19**0.5], [1, -0.9], np.random.default_rng(seed).normal(size=11_000))[1000:, None]

    fits = [diffusion_map(series(seed), n_modes=3, epsilon=0.1) for seed in range(100)]
    rates, errors = np.array([[fit.rate, fit.rate_stderr] for fit in fits]).transpose(1, 0, 2)
    covered = (np.abs(rates - rates.mean(axis=0)) < 2 * errors).mean(axis=0)
    assert np.isfinite(errors).all()
    assert ((covered >= 0.9) & (covered <= 0.99)).all(), covered


def test_two_errors_cover_a_double_rate():
    fits = [diffusion_map(box(2000, [1.0], seed), n_modes=2, epsilon=1e-3, period=1) for seed in range(60)]
    rates, errors = np.array([[fit.rate, fit.rate_stderr] for fit in fits]).transpose(1, 0, 2)
    assert 0.9 <= (np.abs(rates - 2 * np.pi**2) < 2 * errors).mean() <= 0.99


def test_error_bars_match_the_dense_formula():
    points = box(1500, [3.0, 0.5])
    result, dense = diffusion_map(points, epsilon=0.03, n_modes=3), dense_solve(points, 0.03)
    squares = dense.vectors[:, :3] ** 2
    y = np.linalg.solve(np.eye(1500) + dense.markov, squares - dense.markov @ squares)
    np.testing.assert_allclose(result.rate_stderr, np.linalg.norm(y, axis=0) / 1500 / 0.03, rtol=0.03)


@pytest.mark.parametrize(
    "arguments",
    [
        {"points": interval(0), "alpha": 0.5},
        {"points": box(500), "kernel": "adaptive"},
        {"points": np.sort(interval(0), axis=0)},
        {"points": np.random.default_rng(0).permutation(np.vstack([interval(0) + 9 * i for i in range(3)]))},
    ],
    ids=["standard weights", "adaptive", "never mixes", "zero rates"],
)
def test_no_error_bar_where_it_would_be_wrong(arguments):
    assert np.isnan(diffusion_map(**arguments, n_modes=2).rate_stderr).all()


def test_target_when_many_modes_shorten_the_pieces(monkeypatch):
    points, settings = box(40_000) ** 1.5, {"n_modes": 3, "epsilon": 0.05, "target": "uniform"}
    usual = diffusion_map(points, **settings)
    monkeypatch.setattr(survey, "_MODE_VALUES", 10_000)
    np.testing.assert_allclose(diffusion_map(points, **settings).weight, usual.weight, rtol=1e-8)
