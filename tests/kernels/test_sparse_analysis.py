"""The analysis functions with each sparse kernel, against dense matrices made from the definitions."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from reference import box, circle, kernel_matrix
from scipy.spatial.distance import cdist

import dmapdist

POINTS = np.vstack([box(460), box(460)[:20], box(460)[:20]])
WEIGHTS = 1 + POINTS[:, 0] * (np.arange(500) % 7) * 0.1
WEIGHTS[[40, 300]] = 0


def bump(distance):
    return np.maximum(1 - distance**2 / 9, 0) ** 4


def affinities():
    matrix = kernel_matrix(POINTS, POINTS, 0.02)
    return matrix * (matrix > 1e-3)


def adaptive_matrix():
    distinct, copies = np.unique(POINTS, axis=0, return_inverse=True)
    distances = cdist(distinct, distinct)
    candidates = np.where((distances > 0) & (np.bincount(copies, WEIGHTS) > 0), distances, np.inf)
    ranked = np.sort(candidates, axis=1)
    linked = (candidates <= ranked[:, 14:15]) | (distances == 0)
    matrix = (linked | linked.T) * np.exp(-(distances**2) / np.outer(ranked[:, 4], ranked[:, 4]))
    return matrix[np.ix_(copies, copies)]


@pytest.fixture(scope="module", params=["adaptive", "precomputed", "radial", "variable"])
def case(request):
    kernel, data, settings = request.param, POINTS, {"epsilon": 0.02}
    if kernel == "radial":
        kernel = dmapdist.RadialKernel(bump, 3.0)
    elif kernel != "variable":
        data, settings = POINTS if kernel == "adaptive" else scipy.sparse.csr_array(affinities()), {}
    result = dmapdist.diffusion_map(data, n_modes=3, kernel=kernel, weights=WEIGHTS, min_cluster_size=1, **settings)
    matrix = {
        "adaptive": adaptive_matrix,
        "precomputed": affinities,
        "radial": lambda: bump(cdist(POINTS, POINTS) / 0.02**0.5),
        "variable": lambda: np.exp(-cdist(POINTS, POINTS, "sqeuclidean") / (2 * np.outer(result.width, result.width))),
    }[request.param]() * (result.weight * result.scaling).values
    waits = result.width.values**2 if request.param == "variable" else np.full(500, result.epsilon)
    return result, matrix / matrix.sum(axis=1, keepdims=True), waits


def test_functions_of_the_operator(case, partitions, client):
    partitions(2)
    result, markov, waits = case
    values, live, sink = np.sin(5 * POINTS), WEIGHTS > 0, POINTS[:, 0] > 2.5
    if result.kernel == "variable":
        expected = scipy.linalg.expm(0.3 * (markov - np.eye(500)) / waits[:, None]) @ values
        np.testing.assert_allclose(dmapdist.evolve(result, values, 0.3)[live], expected[live], atol=1e-4)
    else:
        expected = np.linalg.matrix_power(markov, 40) @ values
        np.testing.assert_allclose(dmapdist.evolve(result, values, steps=40), expected, atol=1e-4)
        np.testing.assert_allclose(dmapdist.evolve(result, values, steps=1, client=client), markov @ values, atol=1e-4)
        with pytest.raises(dmapdist.SettingsError, match="steps="):
            dmapdist.evolve(result, values, 0.3)
    expected = np.linalg.solve(np.eye(500) - markov * ~sink[:, None], waits * ~sink)
    np.testing.assert_allclose(dmapdist.passage_time(result, sink), expected, rtol=2e-4, atol=1e-9)
    assert np.corrcoef(dmapdist.cluster(result, 2).label, POINTS[:, 0])[0, 1] ** 2 > 0.6


def test_interpolation_agrees_with_the_fit_or_is_refused(case, partitions, client):
    partitions(2)
    result = case[0]
    with pytest.raises(dmapdist.SettingsError, match="Gaussian"):
        dmapdist.gradient(result, POINTS)
    if result.kernel in ("precomputed", "variable"):
        with pytest.raises(dmapdist.SettingsError, match="new points"):
            dmapdist.transform(result, POINTS)
        return
    found = dmapdist.transform(result, np.vstack([POINTS, [[40, 1]]]), client=client)
    np.testing.assert_allclose(found.eigenvector[:-1][WEIGHTS > 0], result.eigenvector[WEIGHTS > 0], atol=2e-3)
    assert np.flatnonzero(found.isolated).tolist() == [500] and np.isfinite(found.eigenvector).all()


def test_a_new_point_links_to_its_neighbours_and_to_samples_whose_radius_holds_it(partitions):
    partitions(3)
    points, new = circle(400), circle(30, 1) * 1.01
    result = dmapdist.diffusion_map(points, n_modes=2, kernel="adaptive", min_cluster_size=1)
    distances = cdist(new, points)
    ranked = np.sort(distances, axis=1)
    linked = (distances <= ranked[:, 14:15]) | (distances <= result.radius.values)
    rows = linked * np.exp(-(distances**2) / np.outer(ranked[:, 4], result.width)) * result.scaling.values
    expected = rows @ result.eigenvector.values / np.outer(rows.sum(axis=1), result.eigenvalue)
    np.testing.assert_allclose(dmapdist.transform(result, new).eigenvector, expected, atol=1e-5)
    np.testing.assert_allclose(dmapdist.transform(result, new[[7]]).eigenvector, expected[[7]], atol=1e-5)
