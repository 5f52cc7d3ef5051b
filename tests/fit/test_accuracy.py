"""Every method gives the exact operator's answer within ``tol``."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    assert_matches_dense,
    box,
    check_against_dense,
    circle,
    dense_solve,
    even_circle,
    every_method,
    sphere,
)
from scipy.special import ive

from dmapdist import ResourceError, Resources, diffusion_map

WEIGHTS = np.random.default_rng(1).lognormal(size=900) * (np.arange(900) % 7 > 0)
CASES = {
    "open": (box(900), {"epsilon": 0.02}),
    "sphere": (sphere(900), {"epsilon": 0.1}),
    "line": (box(900, [5.0]), {"epsilon": 0.01}),
    "weighted with zeros": (box(900), {"epsilon": 0.03, "weights": WEIGHTS}),
    "alpha 0": (box(900), {"epsilon": 0.02, "alpha": 0.0}),
    "alpha 1, weighted": (box(900), {"epsilon": 0.03, "alpha": 1.0, "weights": WEIGHTS}),
    "one periodic axis": (box(900) - 7, {"epsilon": 0.01, "period": [3.0, None]}),
    "images matter": (box(900), {"epsilon": 0.3, "period": [3.0, 1.7]}),
}


@every_method
@pytest.mark.parametrize("tol", [1e-4, 1e-9])
@pytest.mark.parametrize("case", CASES)
def test_matches_a_dense_solve(case, tol, method):
    points, settings = CASES[case]
    if (case, method, tol) == ("sphere", "grid", 1e-9):
        tol = 1e-6  # a finer grid in three dimensions is correct but slow
    result = diffusion_map(points, n_modes=6, tol=tol, method=method, min_cluster_size=1, **settings)
    dense = dense_solve(points, **settings)
    # So few samples may leave the landmarks nothing to compress. test_landmarks.py has enough.
    assert result.attrs["method"] == ("blocks" if method == "landmarks" and "landmark" not in result.dims else method)
    assert_matches_dense(result, dense)
    np.testing.assert_allclose(result.scaling, dense.u, rtol=10 * tol)
    np.testing.assert_allclose(result.stationary, dense.stationary, rtol=10 * tol)
    first = result.eigenvector.values[:, 0]
    if dense.rates[1] > 1.5 * dense.rates[0]:
        exact = dense.vectors[:, 0] * np.sign(first @ dense.vectors[:, 0])
        np.testing.assert_allclose(first, exact, atol=3 * np.sqrt(tol))


@every_method
@given(
    seed=st.integers(0, 10**6),
    count=st.integers(12, 300),
    features=st.integers(1, 3),
    epsilon=st.floats(0.05, 0.5),
    alpha=st.sampled_from([None, 0.5, 1.0]),
    period=st.sampled_from([None, 4.0]),
)
def test_any_small_cloud(method, seed, count, features, epsilon, alpha, period):
    points = np.random.default_rng(seed).normal(size=(count, features))
    result = diffusion_map(
        points, n_modes=3, epsilon=epsilon, alpha=alpha, period=period, method=method, min_cluster_size=1
    )
    check_against_dense(result, points, period, alpha)


@pytest.mark.parametrize("tol", [1e-4, 1e-9])
@pytest.mark.parametrize(("count", "memory"), [(1, None), (3, None), (7, None), (2, "12MB")])
def test_partitions_and_memory_do_not_matter(partitions, count, memory, tol):
    partitions(count)
    points = box(1500) @ np.linalg.qr(np.random.default_rng(0).normal(size=(12, 2)))[0].T
    resources = Resources(memory_limit=memory)
    check_against_dense(diffusion_map(points, epsilon=0.004, tol=tol, method="blocks", resources=resources), points)


@pytest.mark.parametrize("settings", [{"kernel": "adaptive"}, {"method": "blocks", "epsilon": 1e-3}])
def test_double_precision_keeps_to_the_memory_limit(settings):
    settings = settings | {"resources": Resources(memory_limit="7.5MB")}
    assert diffusion_map(box(5000), tol=1e-3, **settings).sizes["mode"] == 10
    with pytest.raises(ResourceError, match=r"double precision, and so about .* limit is"):
        diffusion_map(box(5000), tol=1e-9, **settings)


@every_method
def test_cluster_gives_the_same_answer(client, partitions, tmp_path, method):
    partitions(4)
    points, weights = box(900), WEIGHTS
    settings = {"epsilon": 0.02, "weights": weights, "method": method}
    remote = diffusion_map(points, client=client, output=tmp_path / "out.zarr", **settings)
    check_against_dense(remote, points, weights=weights)
    np.testing.assert_allclose(remote.eigenvector, diffusion_map(points, **settings).eigenvector, atol=1e-3)
    assert [path.name for path in tmp_path.iterdir()] == ["out.zarr"]


@every_method
def test_row_order_changes_nothing_and_reruns_give_the_same_bits(method):
    points, order = box(5000), np.random.default_rng(2).permutation(5000)
    first, again, shuffled = (diffusion_map(rows, n_modes=3, method=method) for rows in (points, points, points[order]))
    assert first.identical(again)
    assert shuffled.attrs["epsilon"] == pytest.approx(first.attrs["epsilon"], rel=1e-12)
    np.testing.assert_allclose(shuffled.rate, first.rate, rtol=1e-4)
    np.testing.assert_allclose(shuffled.eigenvector, first.eigenvector[order], atol=0.02)


@every_method
class TestClosedForms:
    def test_flat_torus(self, method):
        axis = np.arange(30) / 30 * 2.0
        points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
        result = diffusion_map(points, n_modes=8, epsilon=0.02, period=2.0, method=method)
        np.testing.assert_allclose(result.rate, np.pi**2 / 2 * np.repeat([1, 2], 4), rtol=1e-4)

    def test_circle(self, method):
        result = diffusion_map(even_circle(64), n_modes=6, epsilon=0.1, method=method)
        np.testing.assert_allclose(result.eigenvalue, ive(np.repeat([1, 2, 3], 2), 10) / ive(0, 10), rtol=2e-5)

    def test_sphere(self, method):
        height, weights = np.polynomial.legendre.leggauss(20)
        ring = even_circle(40)
        points = np.array([[*(np.sqrt(1 - z * z) * xy), z] for z in height for xy in ring])
        result = diffusion_map(points, n_modes=8, epsilon=0.2, weights=np.repeat(weights, 40), method=method)
        np.testing.assert_allclose(result.eigenvalue, ive(np.repeat([1.5, 2.5], [3, 5]), 5) / ive(0.5, 5), rtol=5e-5)

    def test_normal_density(self, method):
        x = np.linspace(-7, 7, 800)
        result = diffusion_map(x[:, None], n_modes=4, epsilon=0.2, weights=np.exp(-(x**2) / 2), method=method)
        np.testing.assert_allclose(result.rate, np.arange(1, 5) * np.arcsinh(0.1) / 0.2, rtol=1e-4)

    @pytest.mark.parametrize(("alpha", "bias"), [(None, 3.0e-5), (0.5, 5.7e-3)])
    def test_bias_on_an_uneven_circle(self, method, alpha, bias):
        x = np.arange(1000) / 1000
        density = np.exp(0.8 * np.cos(2 * np.pi * x) + 0.4 * np.sin(4 * np.pi * x))
        settings = {"epsilon": 4e-4, "period": 1, "alpha": alpha, "tol": 1e-7, "method": method}
        rates = diffusion_map(x[:, None], n_modes=4, weights=density, **settings).rate.values
        assert np.abs(rates / [14.724964, 31.110509, 82.504153, 83.081069] - 1).max() == pytest.approx(bias, rel=0.03)


def test_many_periodic_features():
    angles = np.arctan2(*circle(400).T)[:, None] * np.arange(1, 13) % 1.0
    check_against_dense(diffusion_map(angles, n_modes=4, epsilon=0.08, period=1.0, min_cluster_size=1), angles, 1.0)
