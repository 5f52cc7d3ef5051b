"""The adaptive, variable, radial and precomputed kernels against dense solves of their definitions."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_matches_dense, box, circle, dense_solve, kernel_matrix, sphere
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from scipy.stats import norm

from dmapdist import (
    AdaptiveKernel,
    GaussianKernel,
    InputError,
    RadialKernel,
    SettingsError,
    VariableKernel,
    diffusion_map,
    transform,
)
from dmapdist.inputs.prepare.repeating import prepare_like
from dmapdist.native.neighbors import cells as neighbors
from dmapdist.operators import search


def self_tuning(points, k=15):
    distances = cdist(points, points)
    ranked = np.sort(distances, axis=1)
    width, linked = ranked[:, round(k / 3)], distances <= ranked[:, [k]]
    return np.exp(-(distances**2) / np.outer(width, width)) * (linked | linked.T)


def noisy_sphere(count, features=20, noise=0.03):
    return np.pad(sphere(count), [(0, 0), (0, features - 3)]) + noise * np.random.default_rng(1).normal(
        size=(count, features)
    )


@pytest.mark.parametrize(("count", "tol", "alpha"), [(1, 1e-4, None), (3, 1e-4, 1.0), (4, 1e-9, None)])
def test_adaptive_matches_its_definition(partitions, count, tol, alpha):
    partitions(count)
    points, weights = noisy_sphere(1500), np.random.default_rng(0).uniform(1, 2, 1500)
    result = diffusion_map(points, kernel="adaptive", weights=weights, tol=tol, alpha=alpha)
    assert_matches_dense(result, dense_solve(points, 1, weights=weights, alpha=alpha, matrix=self_tuning(points)))
    distances, rows = cKDTree(points).query(points, 16)
    np.testing.assert_array_equal(result.neighbor, rows[:, 1:])
    np.testing.assert_allclose(np.c_[result.width, result.radius], distances[:, [5, 15]])
    assert result.attrs["neighbor_recall"] == 1


@given(seed=st.integers(0, 1000), count=st.integers(40, 400), features=st.integers(1, 30), k=st.integers(6, 30))
def test_adaptive_on_any_small_cloud(seed, count, features, k):
    points = 1e4 + np.random.default_rng(seed).normal(size=(count, features))
    result = diffusion_map(points, n_modes=2, kernel=AdaptiveKernel(k), min_cluster_size=1)
    assert_matches_dense(result, dense_solve(points, 1, matrix=self_tuning(points, k)))


def test_adaptive_on_a_cluster(client, partitions, tmp_path):
    partitions(3)
    points = noisy_sphere(1200)
    result = diffusion_map(points, kernel="adaptive", client=client, output=tmp_path / "out")
    assert_matches_dense(result, dense_solve(points, 1, matrix=self_tuning(points)))


def test_approximate_search_reports_its_true_recall(monkeypatch, partitions):
    monkeypatch.setattr(search, "_EXACT_WORK", 0)
    monkeypatch.setattr(search, "_WORK_PER_MISS", 0)
    partitions(3)
    points = np.random.default_rng(0).normal(size=(12_000, 8))
    result = diffusion_map(points, n_modes=3, kernel="adaptive")
    exact = cKDTree(points).query(points, 16)[1][:, 1:]
    recall = (result.neighbor.values[:, :, None] == exact[:, None]).any(axis=2).mean()
    assert 0.95 <= recall < 1
    assert result.attrs["neighbor_recall"] == pytest.approx(recall, abs=0.01)


def test_approximate_search_links_no_far_branches(monkeypatch):
    """Sorting leaves a few samples of one branch in a tile of another. Lists are shortened as if cells were many."""
    monkeypatch.setattr(neighbors, "SHORT_LIST", 6)
    monkeypatch.setattr(search, "_SPARE_CELLS", 0)
    generator = np.random.default_rng(0)
    points = generator.normal(size=(40, 12))[generator.integers(40, size=20_000)]
    points += 0.1 * generator.normal(size=points.shape)
    result = diffusion_map(points, n_modes=2, kernel="adaptive")
    widest = np.argsort(result.radius.values)[-200:]
    assert (result.radius.values[widest] < 1.3 * cKDTree(points).query(points[widest], 16)[0][:, -1]).all()
    scattered = transform(result, points[::97]).eigenvector
    np.testing.assert_allclose(scattered, result.eigenvector[::97], atol=1e-9)


def test_copies_and_weightless_samples(partitions):
    partitions(2)
    distinct, copies = noisy_sphere(500), np.random.default_rng(0).integers(1, 30, 500)
    points = np.vstack([np.repeat(distinct, copies, axis=0), 1.01 * distinct[:50]])
    result = diffusion_map(points, kernel="adaptive", weights=np.arange(len(points)) < copies.sum(), min_cluster_size=1)
    dense = dense_solve(distinct, 1, weights=copies, matrix=self_tuning(distinct))
    np.testing.assert_allclose(result.rate, dense.rates[:10], atol=1e-4 * dense.rates[9])
    vectors = result.eigenvector.values
    np.testing.assert_allclose(vectors, vectors[result.representative.values], atol=1e-5)
    np.testing.assert_allclose(vectors[-50:, :3], vectors[np.cumsum(copies)[:50] - 1, :3], atol=0.5)


def test_binary_rows():
    points = np.random.default_rng(0).integers(0, 2, (3000, 8))
    vectors = diffusion_map(points, kernel="adaptive", n_modes=3).eigenvector.values
    _, first, group = np.unique(points, axis=0, return_index=True, return_inverse=True)
    np.testing.assert_allclose(vectors, vectors[first[group]], atol=1e-5)


@pytest.mark.parametrize("far", [1e3, 1e30])
def test_adaptive_sets_outliers_aside(far):
    bulk = noisy_sphere(6000)
    outliers = far * np.random.default_rng(0).normal(size=(40, 20))
    plain, result = (
        diffusion_map(points, kernel="adaptive", n_modes=3) for points in (bulk, np.vstack([bulk, outliers]))
    )
    assert np.flatnonzero(result.isolated).tolist() == list(range(6000, 6040))
    np.testing.assert_allclose(result.rate, plain.rate, rtol=2e-3)
    assert np.isfinite(result.eigenvector).all()


def test_adaptive_ignores_units_order_and_the_seam():
    points, order = box(2000), np.random.default_rng(0).permutation(2000)
    settings = {"kernel": "adaptive", "n_modes": 3}
    plain = diffusion_map(points, **settings)
    for factor in (1e-9, 1e9):
        np.testing.assert_allclose(
            diffusion_map(factor * points[order], **settings).eigenvector, plain.eigenvector[order], atol=0.02
        )
    here, shifted = (diffusion_map(points + shift, period=[3.0, None], **settings) for shift in (0, 1.3))
    np.testing.assert_allclose(here.rate, shifted.rate, rtol=2e-4)
    assert here.rate[0] > 2 * plain.rate[0]


def test_adaptive_keeps_separate_clusters():
    points = np.vstack([noisy_sphere(60) + 10 * shift for shift in range(25)])
    result = diffusion_map(points, kernel="adaptive", n_modes=26)
    assert int(result.unresolved.sum()) == 24
    assert not result.isolated.any()


def test_variable_bandwidth_recovers_the_ornstein_uhlenbeck_rates():
    points = norm.ppf((np.arange(10_000) + 0.5) / 10_000)[:, None]
    np.testing.assert_allclose(diffusion_map(points, kernel="variable", n_modes=2).rate, [0.5, 1], rtol=0.03)
    # The third mode feels where the samples end, so its answer is that of a process reflected there.
    edges = np.linspace(points.min(), points.max(), 801)
    steps, mass = np.diff(np.eye(800), axis=0) / (edges[1] - edges[0]), norm.pdf((edges[1:] + edges[:-1]) / 2)
    reflected = scipy.linalg.eigvalsh(steps.T * norm.pdf(edges[1:-1]) @ steps / 2, np.diag(mass))[1:4]
    result = diffusion_map(points, kernel="variable", epsilon=1e-4, n_modes=3)
    np.testing.assert_allclose(result.rate, reflected, rtol=0.03)
    assert abs(np.corrcoef(result.eigenvector[:, 0], points[:, 0])[0, 1]) > 0.999


def test_variable_bandwidth_matches_its_definition(partitions):
    partitions(2)
    points, epsilon = np.random.default_rng(0).normal(size=(900, 1)), 0.005
    result = diffusion_map(points, kernel=VariableKernel(dimension=1), epsilon=epsilon, n_modes=4, min_cluster_size=1)
    density = kernel_matrix(points, points, 16 * epsilon).mean(axis=1)
    r = (density / density.max()) ** -0.5
    gram = np.exp(-((points - points.T) ** 2) / (2 * epsilon * np.outer(r, r)))
    steps = gram * (gram.sum(axis=1) / r) ** 0.25
    generator = (np.eye(900) - steps / steps.sum(axis=1, keepdims=True)) / (epsilon * r[:, None] ** 2)
    rates = np.sort(scipy.linalg.eigvals(generator).real)[1:5]
    np.testing.assert_allclose(result.rate, rates, atol=1e-4 * rates.max())


def bump(r):
    return np.maximum(1 - r**2 / 11, 0) ** 4


@pytest.mark.parametrize("count", [1, 3])
def test_radial_profile(partitions, count):
    partitions(count)
    points = circle(1000)
    result = diffusion_map(points, kernel=RadialKernel(bump, np.sqrt(11)), epsilon=0.004, tol=1e-7)
    assert_matches_dense(result, dense_solve(points, 0.004, matrix=bump(cdist(points, points) / np.sqrt(0.004))))


def test_precomputed_affinities(client, tmp_path):
    matrix = self_tuning(noisy_sphere(700))
    with_a_loner = scipy.sparse.block_diag([scipy.sparse.csr_array(matrix), np.zeros((1, 1))])
    result = diffusion_map(with_a_loner, kernel="precomputed", client=client, output=tmp_path / "out")
    assert np.flatnonzero(result.isolated).tolist() == [700]
    whole = scipy.linalg.block_diag(matrix, 1)
    assert_matches_dense(result, dense_solve(None, 1, matrix=whole, strays=result.isolated))


def test_scanpy_connectivities_give_scanpys_eigenvalues():
    import anndata
    import scanpy

    cells = anndata.AnnData(noisy_sphere(500).astype(np.float32))
    scanpy.pp.neighbors(cells, method="gauss")
    scanpy.tl.diffmap(cells, n_comps=9)
    result = diffusion_map(cells.obsp["connectivities"], kernel="precomputed", alpha=1, n_modes=8)
    np.testing.assert_allclose(result.eigenvalue, cells.uns["diffmap_evals"][1:], atol=1e-5)


@pytest.mark.parametrize(
    ("points", "settings", "message"),
    [
        (box(99), {"kernel": "adaptive", "epsilon": 0.1}, "no epsilon"),
        (box(99), {"kernel": "adaptive", "method": "grid"}, "only the Gaussian"),
        (box(99), {"kernel": "cubic"}, "kernel must be"),
        (box(99), {"kernel": "precomputed"}, "square"),
        (box(99), {"kernel": RadialKernel(np.cos, 3), "epsilon": 0.1}, "not negative"),
        (scipy.sparse.csr_array(np.tri(99)), {"kernel": "precomputed"}, "symmetric"),
        (-scipy.sparse.eye_array(99), {"kernel": "precomputed"}, "Row 0"),
    ],
)
def test_refusals(points, settings, message):
    with pytest.raises((InputError, SettingsError), match=message):
        diffusion_map(points, **settings)


@pytest.mark.parametrize("kind", [AdaptiveKernel, GaussianKernel])
def test_cosine_metric_ignores_length_in_fit_and_transform(kind):
    directions, lengths = sphere(800), np.random.default_rng(0).lognormal(size=(800, 1))
    plain, result = (
        diffusion_map(directions, kernel=kind()),
        diffusion_map(directions * lengths, kernel=kind(metric="cosine")),
    )
    np.testing.assert_allclose(result.rate, plain.rate, rtol=2e-4)
    np.testing.assert_allclose(prepare_like(result, 7 * directions).read(slice(0, 800))[0], directions)
    with pytest.raises(InputError, match="all zeros"):
        diffusion_map(directions * (np.arange(800) != 5)[:, None], kernel=kind(metric="cosine"))
