"""Independent answers: data with known spectra, and a dense float64 solve that shares no code with the package."""

from typing import NamedTuple

import numpy as np
import pytest
import scipy.linalg

every_method = pytest.mark.parametrize("method", ["blocks", "grid", "landmarks"])


def circle(count, seed=0):
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, count)
    return np.c_[np.cos(angles), np.sin(angles)]


def even_circle(count):
    angles = 2 * np.pi * np.arange(count) / count
    return np.c_[np.cos(angles), np.sin(angles)]


def sphere(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def box(count, sides=(3.0, 1.7), seed=0):
    return np.random.default_rng(seed).uniform(size=(count, len(sides))) * sides


def kernel_matrix(a, b, epsilon, period=None):
    a, b = np.asarray(a, float), np.asarray(b, float)
    periods = period if isinstance(period, list | tuple) else [period] * a.shape[1]
    matrix = np.ones((len(a), len(b)))
    for axis, length in enumerate(periods):
        difference = a[:, axis, None] - b[:, axis]
        if length:
            reach = int(9 * np.sqrt(epsilon) / length) + 1
            shifts = length * np.arange(-reach - 1, reach + 1)
            matrix *= sum(np.exp(-((difference % length + shift) ** 2) / (2 * epsilon)) for shift in shifts)
        else:
            matrix *= np.exp(-(difference**2) / (2 * epsilon))
    return matrix


class Dense(NamedTuple):
    eigenvalues: np.ndarray
    """All but the constant mode's, descending."""
    rates: np.ndarray
    vectors: np.ndarray
    u: np.ndarray
    stationary: np.ndarray
    markov: np.ndarray


def dense_solve(points, epsilon, *, weights=None, alpha=None, period=None, matrix=None):
    gram = kernel_matrix(points, points, epsilon, period) if matrix is None else matrix
    weights = np.ones(len(gram)) if weights is None else np.asarray(weights, float)
    weights = weights / weights.sum()
    kernel, live = gram * weights, weights > 0
    with np.errstate(all="ignore"):
        u = np.where(live, kernel.sum(axis=1) ** -(0.5 if alpha is None else alpha), 0)
        for _ in range(70 if alpha is None else 0):
            u = np.where(live, np.sqrt(u / (kernel @ u)), 0)
        v = 1 / (kernel @ u)
        stationary = np.where(live, weights * u / v, 0)
        stationary /= stationary.sum()
        side, root = np.sqrt(weights * u * v)[live], np.sqrt(stationary[live])
        symmetric = side[:, None] * gram[np.ix_(live, live)] * side - 3 * np.outer(root, root)
        values, vectors = scipy.linalg.eigh(symmetric)
        values, vectors = values[:0:-1], vectors[:, :0:-1] / root[:, None]
        markov = v[:, None] * kernel * u
        everywhere = np.zeros((len(gram), len(values)))
        everywhere[live] = vectors
        everywhere[~live] = markov[np.ix_(~live, live)] @ vectors / values
        u = np.where(live, u, v if alpha is None else kernel.sum(axis=1) ** -alpha)
        return Dense(values, -np.log(np.minimum(values, 1)) / epsilon, everywhere, u, stationary, markov)


def assert_matches_dense(result, dense, tol=None):
    """The contract of ``tol``: rates, and each vector's distance from the span of nearby exact modes."""
    tol = tol or result.attrs["tol"]
    count, epsilon = result.sizes["mode"], result.attrs["epsilon"]
    rates, eigenvalues = dense.rates[:count], dense.eigenvalues[:count]
    allowed = np.maximum(tol * rates.max(), 1e-13 / (epsilon * eigenvalues))
    np.testing.assert_array_less(np.abs(result.rate.values - rates), allowed)
    vectors = result.eigenvector.values
    assert np.isfinite(vectors).all()
    overlaps = dense.vectors.T @ (dense.stationary[:, None] * vectors)
    relative_gaps = np.abs(dense.eigenvalues[:, None] - eigenvalues) / max(1 - eigenvalues.min(), 1e-6)
    np.testing.assert_array_less(np.linalg.norm(overlaps * np.minimum(relative_gaps, 1), axis=0), np.sqrt(tol))
    gram = vectors.T @ (result.stationary.values[:, None] * vectors)
    np.testing.assert_allclose(gram, np.eye(count), atol=max(10 * tol, 1e-6))


def check_against_dense(result, points, period=None, alpha=None):
    """Against the exact operator with the weights that the result says it used."""
    dense = dense_solve(points, result.attrs["epsilon"], weights=result.weight.values, alpha=alpha, period=period)
    assert_matches_dense(result, dense)
    return dense
