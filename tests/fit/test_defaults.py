"""With no settings, the modes are the ones a scientist was after."""

import logging

import numpy as np
import pytest
from reference import circle, sphere
from scipy.stats import spearmanr
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

from dmapdist import cluster, diffusion_map, pseudotime

GENERATOR = np.random.default_rng(0)


def spread_over(result):
    """The fewest samples that hold half of any mode."""
    shares = np.sort(result.stationary.values[:, None] * result.eigenvector.values**2, axis=0)[::-1]
    return (np.cumsum(shares, axis=0) < 0.5).sum(axis=0).min() + 1


@pytest.mark.parametrize(
    ("points", "rates", "error"),
    [
        (circle(3000), [0.5, 0.5, 2, 2], 0.08),
        (sphere(20_000), [1, 1, 1, 3], 0.04),
        (GENERATOR.normal(size=(5000, 2)), [0.5, 0.5], 0.08),
        (GENERATOR.uniform(size=(200_000, 1)), [np.pi**2 / 2, 2 * np.pi**2], 0.01),
        (np.pad(circle(2000), [(0, 0), (0, 8)]) + 0.02 * GENERATOR.normal(size=(2000, 10)), [0.5, 0.5], 0.15),
    ],
)
def test_known_spectra(points, rates, error):
    result = diffusion_map(points)
    assert result.attrs["kernel"] == "gaussian"
    np.testing.assert_allclose(result.rate[: len(rates)], rates, rtol=error)


@pytest.mark.parametrize(
    "points",
    [
        GENERATOR.standard_t(3, size=(4000, 12)),
        GENERATOR.standard_cauchy(size=(4000, 2)),
        np.vstack([1e-3 * GENERATOR.normal(size=(3000, 2)), 9 + GENERATOR.normal(size=(400, 2))]),
    ],
)
def test_uneven_data_gets_the_adaptive_kernel(points, caplog):
    with caplog.at_level(logging.INFO, "dmapdist"):
        result = diffusion_map(points)
    assert result.attrs["kernel"] == "adaptive"
    assert result.attrs["kernel_reason"] in caplog.text
    assert spread_over(result) >= 8


def test_a_numeric_epsilon_means_the_gaussian():
    assert diffusion_map(GENERATOR.normal(size=(500, 30)), epsilon=20).attrs["kernel"] == "gaussian"


def test_many_clusters_and_a_rare_state_stay():
    blobs = [0.1 * GENERATOR.normal(size=(size, 2)) + [5 * place, 0] for place, size in enumerate([*[400] * 12, 60])]
    result = diffusion_map(np.vstack(blobs), n_modes=14)
    assert int(result.unresolved.sum()) == 12
    assert result.isolated.mean() <= 0.01
    assert result.isolated[-60:].mean() < 0.2


@pytest.mark.parametrize("count", [12, 30, 200])
def test_small_data_and_many_modes(count):
    result = diffusion_map(circle(count), n_modes=max(count // 3, 10))
    assert result.eigenvalue.min() > 1e-10
    assert not result.unresolved.any()


@pytest.mark.parametrize(("count", "noise"), [(1000, 0.0), (3000, 0.3)])
def test_default_width_does_not_bridge_a_swiss_roll(count, noise):
    generator = np.random.default_rng(0)
    turn, height = generator.uniform([4.7, 0], [14.1, 21], (count, 2)).T
    points = np.c_[turn * np.cos(turn), height, turn * np.sin(turn)] + noise * generator.normal(size=(count, 3))
    assert abs(spearmanr(diffusion_map(points, n_modes=2).eigenvector[:, 0], turn).statistic) > 0.99


def test_default_width_keeps_concentric_rings_apart():
    radius = np.where(np.arange(1500) % 2, 1.0, 0.5)
    points = radius[:, None] * circle(1500) + 0.03 * np.random.default_rng(1).normal(size=(1500, 2))
    assert abs(np.corrcoef(diffusion_map(points, n_modes=2).eigenvector[:, 0], radius)[0, 1]) > 0.99


def test_heavy_tails_go_to_the_adaptive_kernel_without_a_solve(caplog):
    with caplog.at_level("INFO", "dmapdist"):
        result = diffusion_map(np.random.default_rng(0).standard_t(2.5, (40_000, 3)), n_modes=3)
    assert result.attrs["kernel"] == "adaptive"
    assert "kernel: gaussian" not in caplog.text


@pytest.mark.parametrize("count", [300, 1500, 20_000])
@pytest.mark.parametrize("shape", ["circles", "moons"])
def test_curved_clusters_are_not_bridged(shape, count):
    for seed in range(3):
        arguments = {"factor": 0.5} if shape == "circles" else {}
        points, truth = getattr(datasets, f"make_{shape}")(count, noise=0.05, random_state=seed, **arguments)
        assert adjusted_rand_score(truth, cluster(diffusion_map(points), 2).label) > 0.97


def test_digits():
    points, truth = datasets.load_digits(return_X_y=True)
    assert adjusted_rand_score(truth, cluster(diffusion_map(points), 10).label) > 0.73
    assert {diffusion_map(points[half::2]).attrs["kernel"] for half in (0, 1)} == {"adaptive"}


@pytest.mark.parametrize("count", [1000, 10_000])
def test_a_chance_gap_on_a_curve_is_no_reason_to_narrow(count):
    for seed in range(8):
        np.testing.assert_allclose(diffusion_map(circle(count, seed), n_modes=2).rate, 0.5, rtol=0.15)


@pytest.mark.parametrize("features", [1, 2, 3])
def test_a_feature_of_faint_noise_changes_nothing(features):
    points = np.random.default_rng(features).normal(size=(3000, features + 1)) * [*[1] * features, 1e-9]
    plain, noisy = diffusion_map(points[:, :-1], n_modes=2), diffusion_map(points, n_modes=2)
    np.testing.assert_allclose([noisy.epsilon, *noisy.rate], [plain.epsilon, *plain.rate], rtol=1e-3)


@pytest.mark.parametrize("spacing", [5, 12, 40])
@pytest.mark.parametrize("count", [12, 20])
def test_more_separate_blobs_than_modes(count, spacing, caplog):
    caplog.set_level("WARNING", "dmapdist")
    centres = spacing * np.stack(np.divmod(np.arange(count), 5), axis=1)
    points, truth = datasets.make_blobs(100 * count, centers=centres, cluster_std=0.5, random_state=0)
    result = diffusion_map(points)
    assert spacing < 40 or f"{count} separate pieces" in caplog.text
    assert adjusted_rand_score(truth, cluster(result, count).label) > 0.99


@pytest.mark.parametrize("others", [1, 12])
def test_a_trajectory_is_ordered_however_many_pieces_lie_apart(others):
    generator = np.random.default_rng(others)
    along = generator.random(1000)
    points = 0.2 * generator.normal(size=(1000 + 100 * others, 5))
    points[:1000, 0] += 20 * along
    points[1000:, 1] += 15 * (1 + np.arange(100 * others) // 100)
    times = pseudotime(diffusion_map(points), int(along.argmin())).values
    assert spearmanr(times[:1000], along).statistic > 0.98
    assert np.isnan(times[1000:]).all()
