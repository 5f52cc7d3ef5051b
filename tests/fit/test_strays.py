"""Strays lose their mass in the modes, and nothing else."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_matches_dense, check_against_dense, dense_solve, every_method, kernel_matrix

import dmapdist
from dmapdist import diffusion_map


def double_well(count, seed, height=5.0):
    grid, generator = np.linspace(-2, 2, 4001), np.random.default_rng(seed)
    cumulative = np.cumsum(np.exp(-height * (grid**2 - 1) ** 2))
    along = np.interp(generator.random(count), cumulative / cumulative[-1], grid)
    return np.c_[along, 0.22 * generator.normal(size=count)]


def bump(distance):
    return np.maximum(1 - distance**2 / 36, 0) ** 16


POINTS = np.vstack([double_well(1200, 2), [[1.0, 1.1], [1.02, 1.12], [90.0, 90.0]]])
WAYS = {
    "blocks": {"epsilon": 0.008, "method": "blocks"},
    "grid": {"epsilon": 0.008, "method": "grid"},
    "landmarks": {"epsilon": 0.008, "method": "landmarks"},
    "alpha": {"epsilon": 0.008, "alpha": 0.5, "method": "grid"},
    "adaptive": {"kernel": dmapdist.AdaptiveKernel(8)},
    "variable": {"kernel": dmapdist.VariableKernel(beta=-0.1), "epsilon": 0.004},
    "radial": {"kernel": dmapdist.RadialKernel(bump, 6.0), "epsilon": 0.008},
    "precomputed": {"kernel": "precomputed"},
}


@pytest.fixture(scope="module", params=WAYS)
def pair(request):
    """The fit with strays, and the one that keeps every sample."""
    data, settings = POINTS, WAYS[request.param] | {"n_modes": 6}
    if request.param == "precomputed":
        matrix = kernel_matrix(POINTS, POINTS, 0.008)
        data = scipy.sparse.csr_array(matrix * (matrix > 1e-12))
    return diffusion_map(data, min_cluster_size=8, **settings), diffusion_map(data, min_cluster_size=1, **settings)


def test_only_the_modes_change(pair):
    result, literal = pair
    assert result.isolated[-1] and (result.isolated_count > 1 or result.kernel == "adaptive")
    for name in ("weight", "stationary", "scaling"):
        np.testing.assert_allclose(result[name], literal[name], rtol=1e-3)
    assert (result.rate.values >= literal.rate.values - 2 * literal.rate_tolerance.values).all()
    vectors, aside = result.eigenvector.values, result.isolated.values
    assert (np.abs(vectors[aside]).max(axis=0) <= np.abs(vectors[~aside]).max(axis=0)).all()


@pytest.mark.parametrize("lattice", [False, True])
def test_the_chain_is_that_of_every_sample(pair, lattice, monkeypatch, partitions):
    if lattice and pair[0].kernel != "gaussian":
        pytest.skip("only the Gaussian has a lattice")
    monkeypatch.setattr("dmapdist.reopened.on_lattice._FEWEST_SAMPLES", 0 if lattice else np.inf)
    monkeypatch.setattr("dmapdist.reopened.on_lattice._MOST_NODES_PER_SAMPLE", np.inf)
    partitions(3)
    source, sink = POINTS[:, 0] < -1, (POINTS[:, 0] > 1.05) & (POINTS[:, 0] < 2)
    chances, times, evolved = zip(
        *(
            (
                dmapdist.committor(fit, source, sink),
                dmapdist.passage_time(fit, sink),
                dmapdist.evolve(fit, POINTS[:, 1], steps=5),
            )
            for fit in pair
        ),
        strict=True,
    )
    assert np.isnan(chances[0][-1]) and np.isinf(times[0][-1])
    np.testing.assert_allclose(*chances, atol=2e-3)
    np.testing.assert_allclose(*times, rtol=3e-3)
    np.testing.assert_allclose(*evolved, atol=1e-3)


@every_method
@pytest.mark.parametrize("settings", [{}, {"period": [4.0, 2.6]}, {"tol": 1e-7}])
def test_modes_are_those_of_the_reduced_chain(method, settings, partitions):
    partitions(2)
    points, weights = POINTS[:-1], np.random.default_rng(0).uniform(1, 2, len(POINTS) - 1)
    result = diffusion_map(points, n_modes=5, epsilon=0.008, weights=weights, method=method, **settings)
    dense, aside = check_against_dense(result, points, settings.get("period"), weights=weights), result.isolated.values
    assert aside.sum() > 2
    vectors = result.eigenvector.values
    np.testing.assert_allclose((dense.markov @ vectors)[aside], vectors[aside], atol=5e-3)
    np.testing.assert_allclose(dmapdist.transform(result, points).eigenvector, vectors, atol=5e-3)


@given(seed=st.integers(0, 1000), features=st.integers(1, 3), method=st.sampled_from(["blocks", "grid"]))
def test_any_cloud_with_tails(seed, features, method):
    points = np.random.default_rng(seed).standard_t(8, size=(500, features))
    result = diffusion_map(points, n_modes=3, epsilon=0.1 * features**2, method=method, min_cluster_size=4)
    check_against_dense(result, points)


@pytest.mark.parametrize("seed", range(4))
def test_a_barrier_keeps_its_rate(seed):
    points = double_well(2000, seed)
    result = diffusion_map(points)
    literal = dense_solve(points, result.epsilon)
    across = np.abs(literal.stationary @ (np.sign(points[:, :1]) * literal.vectors)).argmax()
    np.testing.assert_allclose(result.rate[0], literal.rates[across], rtol=0.02)


def test_a_chain_of_strays_may_be_the_only_bridge(client, partitions):
    partitions(3)
    generator = np.random.default_rng(0)
    points = np.r_[generator.uniform(-2, -1, 600), np.linspace(-0.6, 0.6, 4), generator.uniform(1, 2, 600)][:, None]
    for settings in ({"method": "blocks", "client": client}, {"method": "grid", "client": client}):
        result = diffusion_map(points, n_modes=3, epsilon=0.01, **settings)
        assert result.isolated[600:604].all() and not result.unresolved.any()
        check_against_dense(result, points)


@pytest.mark.parametrize(("size", "spread"), [(20, 0), (36, 0), (36, 1.5)])
@pytest.mark.parametrize("settings", [{"method": "grid"}, {"method": "blocks"}, {"kernel": "adaptive"}])
def test_a_separate_group_stays(size, spread, settings):
    generator = np.random.default_rng(0)
    points = np.r_[generator.normal(size=(4000, 2)), 0.1 * generator.normal(size=(size, 2)) + [7, 0]]
    weights = np.r_[np.ones(4000), generator.lognormal(sigma=spread, size=size)]
    result = diffusion_map(points, weights=weights, **settings)
    assert result.min_cluster_size == min(20, result.effective_sample_size // 200) and not result.isolated[4000:].any()
    labels = dmapdist.cluster(result, 2).label.values
    assert np.flatnonzero(labels == 1).tolist() == list(range(4000, 4000 + size))


def test_any_sample_is_a_root_or_a_sink():
    points = np.vstack([double_well(1000, 1, 2.0), [[1.0, 1.25], [30.0, 0.0], [30.0, 0.05]]])
    result, rows = diffusion_map(points, epsilon=0.01, n_modes=4), np.arange(1003)
    assert result.isolated[1000:].all() and result.island[1000:].values.tolist() == [0, 1, 1]
    markov = dense_solve(points[:1001], 0.01).markov[:1000, :1000]
    expected = np.linalg.solve(np.eye(1000) - markov, np.full(1000, 0.01))
    np.testing.assert_allclose(dmapdist.passage_time(result, rows == 1000)[:1000], expected, rtol=1e-3)
    assert np.isfinite(dmapdist.passage_time(result, rows == 1002)).values.nonzero()[0].tolist() == [1001, 1002]
    assert np.isnan(dmapdist.pseudotime(result, 1000)).values.nonzero()[0].tolist() == [1001, 1002]
    assert np.isfinite(dmapdist.pseudotime(result, 1001)).values.nonzero()[0].tolist() == [1001, 1002]
    found = dmapdist.cluster(result, 2)
    assert found.label[1001:].values.tolist() == [-1, -1] and found.membership[1001:].isnull().all()


def test_affinities_have_no_units():
    matrix = kernel_matrix(POINTS, POINTS, 0.008)
    plain, scaled = (diffusion_map(factor * matrix, kernel="precomputed", n_modes=4) for factor in (1, 100))
    assert plain.isolated_count > 1
    assert_matches_dense(scaled, dense_solve(None, 1, matrix=matrix, strays=plain.isolated))
