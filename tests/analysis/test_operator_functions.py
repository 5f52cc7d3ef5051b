"""Functions of the operator, against the dense Markov matrix and closed forms."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from reference import box, circle, dense_solve

import dmapdist
from dmapdist.analysis.kinetics import evolution
from dmapdist.reopened import on_lattice


@pytest.fixture(scope="module", params=[None, 1.0], ids=["sinkhorn", "alpha"])
def problem(request):
    """Uneven weights, some of them zero, on a strip that is periodic across."""
    points = box(900, (3, 1))
    weights = np.exp(np.sin(2 * points[:, 0])) * (np.arange(900) % 60 > 0)
    settings = {"weights": weights, "alpha": request.param, "period": [None, 1]}
    result = dmapdist.diffusion_map(points, n_modes=3, epsilon=0.01, min_cluster_size=1, **settings)
    return result, dense_solve(points, 0.01, **settings)


@pytest.fixture(params=["lattice", "tiles"])
def way(request, monkeypatch, partitions):
    if request.param == "lattice":
        monkeypatch.setattr(on_lattice, "_FEWEST_SAMPLES", 0)
        monkeypatch.setattr(on_lattice, "_MOST_NODES_PER_SAMPLE", 1e4)
    partitions(2)


@pytest.fixture(scope="module")
def ring():
    points = circle(300)
    return dmapdist.diffusion_map(points, n_modes=2, epsilon=0.02), dense_solve(points, 0.02)


def dense_function(dense, function, values, epsilon):
    """At the samples with weight."""
    exponents = np.log(np.maximum(dense.eigenvalues, 1e-10)) / epsilon
    amplitudes = dense.vectors.T @ (dense.stationary * values)
    live = dense.stationary > 0
    return function(0.0) * (dense.stationary @ values) + dense.vectors[live] @ (function(exponents) * amplitudes), live


def dense_absorbed(markov, free, right):
    solution = np.zeros(len(free))
    solution[free] = np.linalg.solve(np.eye(free.sum()) - markov[np.ix_(free, free)], right[free])
    return solution


def test_evolve_is_a_power_of_the_markov_matrix(problem, way):
    result, dense = problem
    values = np.random.default_rng(0).normal(size=(900, 2))
    for steps in (0, 1, 3, 200):
        expected = np.linalg.matrix_power(dense.markov, steps) @ values
        np.testing.assert_allclose(dmapdist.evolve(result, values, steps=steps), expected, atol=1e-4)
    np.testing.assert_allclose(dmapdist.evolve(result, values, 2.0), expected, atol=1e-4)
    settled = dmapdist.evolve(result, values[:, 0], 1e6)
    np.testing.assert_allclose(settled, dense.stationary @ values[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [lambda x: 1 / (1 - x), lambda x: np.exp(0.004 * x), lambda x: x > -3],
    ids=["resolvent", "part of a step", "low pass"],
)
def test_apply_function_matches_the_dense_spectrum(problem, way, function, partitions):
    partitions(1)
    result, dense = problem
    x, y = result.points.values.T
    values = np.cos(np.pi * x) + 0.3 * np.sin(2 * np.pi * y) + 2
    expected, live = dense_function(dense, function, values, 0.01)
    found = dmapdist.apply_function(result, function, values).values
    assert np.isfinite(found).all()
    assert dense.stationary[live] @ (found[live] - expected) ** 2 < 2e-4**2 * (dense.stationary[live] @ expected**2)


def test_the_generator_itself_can_be_applied_without_room_for_a_basis(ring, partitions):
    partitions(2)
    result, dense = ring
    values = np.exp(result.points.values[:, 0])
    found = dmapdist.apply_function(result, lambda x: x, values, resources=dmapdist.Resources(memory_limit="200kB"))
    expected = dense_function(dense, lambda x: x, values, 0.02)[0]
    assert np.linalg.norm(found - expected) < 2e-4 * np.linalg.norm(expected)


def test_committor_and_passage_time_match_dense_solves(problem, way):
    result, dense = problem
    source, sink = result.points.values[:, 0] < 0.3, np.hypot(*(result.points.values - [2.5, 0.5]).T) < 0.2
    expected = sink + dense_absorbed(dense.markov, ~(source | sink), dense.markov @ sink)
    np.testing.assert_allclose(dmapdist.committor(result, source, sink), expected, atol=1e-4)
    expected = dense_absorbed(dense.markov, ~sink, np.full(900, 0.01))
    np.testing.assert_allclose(dmapdist.passage_time(result, sink), expected, rtol=2e-4)


@pytest.mark.parametrize("features", [1, 4])
def test_a_double_well_committor_has_its_closed_form_on_workers(client, partitions, tmp_path, features):
    partitions(2)
    x = np.linspace(-1.5, 1.5, 6000)
    density = np.exp(-6 * (x**2 - 1) ** 2)
    points = x[:, None] * np.full(features, features**-0.5)
    result = dmapdist.diffusion_map(points, n_modes=2, epsilon=1e-3, weights=density, output=tmp_path / "fit")
    found = dmapdist.committor(
        result, result.points[:, 0] < points[1000, 0], x > 1, output=tmp_path / "q", client=client
    )
    expected = np.cumsum((np.abs(x) < 1) / density)
    np.testing.assert_allclose(found, expected / expected[-1], atol=1e-3)


def test_separate_parts_are_unreachable_and_so_is_a_far_stray(way):
    points = np.vstack([circle(300), circle(300, 1) + 100, [[5, 0]]])
    result = dmapdist.diffusion_map(points, n_modes=4, epsilon=0.02)
    source, sink = points[:, 0] < -0.9, (points[:, 1] > 0.9) & (points[:, 1] < 2)
    chances, times = dmapdist.committor(result, source, sink).values, dmapdist.passage_time(result, sink).values
    assert np.isnan(chances[300:600]).all() and np.isinf(times[300:600]).all()
    markov = dense_solve(points[:300], 0.02).markov
    np.testing.assert_allclose(times[:300], dense_absorbed(markov, ~sink[:300], np.full(300, 0.02)), rtol=2e-4)
    assert np.isnan(chances[-1]) and np.isinf(times[-1])
    values = np.random.default_rng(0).normal(size=601)
    np.testing.assert_allclose(dmapdist.evolve(result, values, steps=2).values[-1], values[-1], atol=1e-4)
    distances = dmapdist.pseudotime(result, 0).values
    assert np.isnan(distances[300:]).all() and np.isfinite(distances[:300]).all()


def test_a_rare_passage_is_slow_and_not_unreachable():
    x = np.linspace(-1.4, 1.4, 700)
    weights = np.exp(-14 * (x**2 - 1) ** 2)
    result = dmapdist.diffusion_map(x[:, None], n_modes=3, epsilon=1e-3, weights=weights)
    assert result.rate[0] < 1e-4 * result.rate[-1]
    expected = dense_absorbed(dense_solve(x[:, None], 1e-3, weights=weights).markov, x < 1, np.full(700, 1e-3))
    np.testing.assert_allclose(dmapdist.passage_time(result, x >= 1)[:300], expected[:300], rtol=1e-3)


def test_many_sparse_columns_go_in_batches_and_keep_labels(ring, client, tmp_path, monkeypatch):
    (result, dense), counts = ring, scipy.sparse.random_array((300, 70), density=0.05, rng=0, format="csc")
    monkeypatch.setattr(evolution, "_MOST_COLUMNS", 32)
    expected = np.linalg.matrix_power(dense.markov, 3) @ counts
    stored = dmapdist.evolve(result, counts, steps=3, output=tmp_path / "out", client=client)
    assert stored.chunks[1] == (32, 32, 6)
    np.testing.assert_allclose(stored, expected, atol=1e-5)
    genes = xr.DataArray(counts.toarray().T, {"gene": np.arange(70) * 3}, ("gene", "sample")).chunk(gene=20)
    np.testing.assert_allclose(dmapdist.evolve(result, genes, steps=3).sel(gene=9), expected[:, 3], atol=1e-5)


@given(st.floats(0.03, 3), st.floats(0.03, 3), st.integers(0, 99), st.sampled_from([1e-60, 1, 1e60]))
def test_evolution_is_a_semigroup_that_keeps_the_mean(ring, first, second, seed, unit):
    result, values = ring[0], np.random.default_rng(seed).uniform(size=300) * unit
    at_once = dmapdist.evolve(result, values, first + second)
    in_turn = dmapdist.evolve(result, dmapdist.evolve(result, values, first), second)
    np.testing.assert_allclose(in_turn, at_once, rtol=1e-4)
    np.testing.assert_allclose(at_once.mean(), values.mean(), rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, half: dmapdist.evolve(fit, half), "either t or steps"),
        (lambda fit, half: dmapdist.evolve(fit, half, -1.0), "0 or more"),
        (lambda fit, half: dmapdist.evolve(fit, half, steps=1.5), "whole number"),
        (lambda fit, half: dmapdist.evolve(fit, np.where(half, 1, np.nan), 1.0), "Row 150"),
        (lambda fit, half: dmapdist.apply_function(fit, lambda x: 1 / x, half), "not finite at 0"),
        (lambda fit, half: dmapdist.apply_function(fit, lambda x: x[:2], half), "as many"),
        (lambda fit, half: dmapdist.committor(fit, half, half), "in common"),
        (lambda fit, half: dmapdist.committor(fit, half, half & ~half), "no sample"),
        (lambda fit, half: dmapdist.passage_time(fit, np.arange(300) / 2), "boolean mask"),
    ],
)
def test_bad_input_is_named(ring, call, message):
    with pytest.raises(dmapdist.DmapError, match=message):
        call(ring[0], np.arange(300) < 150)
