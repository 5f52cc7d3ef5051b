"""Inputs that break spectral tools, for every method."""

import numpy as np
import pytest
from reference import box, check_against_dense, circle, dense_solve, even_circle, every_method

from dmapdist import BandwidthError, ConvergenceError, InputError, ResourceError, Resources, diffusion_map

pytestmark = every_method


def test_separate_clusters(method):
    points = np.vstack([circle(500), circle(500, 1) + 100])
    result = check_and_fit(points, epsilon=0.02, method=method, n_modes=3)
    assert result.unresolved.values.tolist() == [True, False, False]
    np.testing.assert_allclose(np.abs(result.eigenvector[:, 0]), 1, atol=1e-3)
    assert not result.isolated.any()


@pytest.mark.parametrize("n_modes", [4, 33])
def test_more_clusters_than_the_block_is_wide(method, n_modes):
    points = np.vstack([0.2 * circle(40, seed) + [20 * seed, 0] for seed in range(30)])
    result = check_and_fit(points, epsilon=0.05, method=method, n_modes=n_modes)
    assert int(result.unresolved.sum()) == min(n_modes, 29)
    assert not result.isolated.any()


def test_hundreds_of_small_clusters_stay(method):
    points = np.vstack([0.1 * circle(12, seed) + [20 * seed, 0] for seed in range(400)])
    result = diffusion_map(points, epsilon=0.05, method=method, n_modes=4)
    assert not result.isolated.any()
    assert result.rate.max() < 1e-11


def test_a_cut_through_equal_eigenvalues(method):
    axis = np.arange(40) / 40
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    three, four = (diffusion_map(points, n_modes=n, epsilon=0.002, period=1, method=method) for n in (3, 4))
    np.testing.assert_allclose(three.rate, 2 * np.pi**2, rtol=1e-4)
    assert three.attrs["lanczos_products"] <= four.attrs["lanczos_products"] + 1


@pytest.mark.parametrize("far", [50.0, -9999.0, 1e30])
def test_a_stray_sample(method, far):
    points = np.vstack([circle(1000), [[far, far]]])
    result = diffusion_map(points, epsilon=0.02, n_modes=4, method=method)
    assert np.flatnonzero(result.isolated).tolist() == [1000]
    np.testing.assert_allclose(result.rate, dense_solve(points[:-1], 0.02).rates[:4], rtol=2e-4)
    assert all(np.isfinite(result[name]).all() for name in ("eigenvector", "scaling", "weight"))
    if far == 50:
        exponents = -((points[:-1] - far) ** 2).sum(axis=1) / 0.04
        pull = np.exp(exponents - exponents.max()) * result.scaling.values[:-1]
        expected = pull @ result.eigenvector.values[:-1] / pull.sum()
        np.testing.assert_allclose(result.eigenvector[-1], expected, atol=0.01)


def test_many_strays_cost_no_more_solves_than_one(method):
    far = 100 + 1000 * np.random.default_rng(0).uniform(size=(100, 2))
    bulk = box(20_000)
    one, many = (
        diffusion_map(np.vstack([bulk, extra]), epsilon=0.002, n_modes=3, method=method)
        for extra in (far[:1], np.vstack([far, far[:40] + 0.03]))
    )
    assert int(many.isolated.sum()) == many.attrs["isolated_count"] == 140
    np.testing.assert_allclose(many.rate, one.rate, rtol=2e-4)
    assert many.attrs["lanczos_products"] <= 1.5 * one.attrs["lanczos_products"]


def test_thin_tails(method):
    result = diffusion_map(np.random.default_rng(0).normal(size=(5000, 2)), epsilon=0.1, n_modes=3, method=method)
    np.testing.assert_allclose(result.rate[:2], 0.5, rtol=0.1)
    assert 0 < result.isolated.mean() <= 0.01
    np.testing.assert_allclose(result.weight, 1 / 5000)


def test_keeping_strays_gives_the_literal_operator(method):
    points = np.random.default_rng(0).normal(size=(1200, 2))
    assert not check_and_fit(points, epsilon=0.03, min_cluster_size=1, method=method).isolated.any()


def test_modes_hold_at_samples_of_almost_no_weight(method):
    points = box(1500, [6.0, 0.5])
    weights = np.exp(-5 * points[:, 0].clip(1))
    result = diffusion_map(points, epsilon=0.02, weights=weights, method=method, n_modes=3)
    vectors = result.eigenvector.values
    residuals = (
        check_against_dense(result, points, weights=weights).markov @ vectors - result.eigenvalue.values * vectors
    )
    assert (np.abs(residuals) / np.maximum(np.abs(vectors), 1)).max() < 5e-3


def test_duplicates(method):
    points = np.tile(even_circle(20), (500, 1))
    result = diffusion_map(points, n_modes=4, method=method)
    copies = result.eigenvector.values.reshape(500, 20, 4)
    np.testing.assert_allclose(copies, np.broadcast_to(copies[0], copies.shape), atol=1e-5)
    np.testing.assert_allclose(result.rate, dense_solve(points[:20], result.attrs["epsilon"]).rates[:4], rtol=1e-4)


def test_large_offset(method):
    points = (circle(1000) + 1e4).astype(np.float32)
    result = diffusion_map(points, epsilon=0.01, method=method)
    check_against_dense(result, points.astype(float) - 1e4)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_units(method, factor):
    plain, scaled = (diffusion_map(box(1500) * unit, n_modes=3, method=method) for unit in (1, factor))
    assert scaled.attrs["epsilon"] == pytest.approx(plain.attrs["epsilon"] * factor**2, rel=1e-6)
    np.testing.assert_allclose(scaled.rate * factor**2, plain.rate, rtol=2e-4)
    np.testing.assert_allclose(scaled.eigenvector, plain.eigenvector, atol=0.02)


def test_tiny_gaps(method):
    result = diffusion_map(np.arange(10_000)[:, None], epsilon=4, n_modes=3, method=method)
    steps = np.diff(result.eigenvector[:, 0])
    assert (steps > 0).all() or (steps < 0).all()
    np.testing.assert_allclose(result.rate, (np.pi * np.arange(1, 4) / 1e4) ** 2 / 2, rtol=5e-4)


@pytest.mark.parametrize("epsilon", [0.002, 0.03])
def test_many_modes(method, epsilon):
    check_and_fit(circle(200), n_modes=60, epsilon=epsilon, method=method)


def test_modes_lost_in_rounding(method):
    with pytest.raises(BandwidthError, match=r"epsilon=1 is too large.*at most \d+ modes"):
        diffusion_map(circle(200), n_modes=60, epsilon=1.0, method=method)


@pytest.mark.parametrize(("epsilon", "fault"), [(1.0, "small"), (1e22, "large")])
def test_absurd_epsilon(method, epsilon, fault):
    points = 1e3 * np.random.default_rng(0).normal(size=(2000, 50 if method == "blocks" else 3))
    with pytest.raises(BandwidthError, match=rf"too {fault}.*[Tt]ry epsilon=\d"):
        diffusion_map(points, epsilon=epsilon, method=method)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros((0, 2)), "there are 0"),
        (np.zeros((1, 2)), "there are 1"),
        (np.ones((100, 2)), "same point"),
        (circle(10), "there are 10"),
        (np.tile(circle(5), (9, 1)), "distinct"),
    ],
)
def test_too_little_data(method, points, message):
    with pytest.raises(InputError, match=message):
        diffusion_map(points, method=method)


def test_as_many_modes_as_there_are(method):
    check_and_fit(circle(11), epsilon=0.1, method=method)


@pytest.mark.parametrize(("alpha", "solver"), [(None, "Sinkhorn"), (1.0, "Lanczos")])
def test_no_convergence_publishes_nothing(method, tmp_path, alpha, solver):
    with pytest.raises(ConvergenceError, match=rf"{solver} did not converge.*residual.*Raise max_products"):
        diffusion_map(box(500), epsilon=0.02, alpha=alpha, max_products=2, method=method, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_job_too_big_for_its_memory_is_refused(method):
    with pytest.raises(ResourceError, match=r"needs about .* limit is"):
        diffusion_map(box(50_000), epsilon=1e-4, method=method, resources=Resources(memory_limit="1MB"))


def check_and_fit(points, **settings):
    result = diffusion_map(points, **settings)
    check_against_dense(result, points)
    return result
