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


def dense_solve(points, epsilon, *, weights=None, alpha=None, period=None, matrix=None, strays=None):
    """With the mask ``strays``, the modes are those of the chain watched outside it, and harmonic inside."""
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
        symmetric, markov = side[:, None] * gram[np.ix_(live, live)] * side, v[:, None] * kernel * u
        aside = np.zeros(len(gram), bool) if strays is None else np.asarray(strays) & live
        s, c, live = aside[live], ~aside[live], live & ~aside
        onward = np.linalg.lstsq(np.eye(s.sum()) - symmetric[np.ix_(s, s)], symmetric[np.ix_(s, c)], 1e-13)[0]
        symmetric, at_strays, root = symmetric[np.ix_(c, c)] + symmetric[np.ix_(c, s)] @ onward, root[s, None], root[c]
        symmetric -= 3 * np.outer(root, root) / (root @ root)
        values, vectors = scipy.linalg.eigh(symmetric)
        values, vectors = values[:0:-1], vectors[:, :0:-1]
        everywhere = np.zeros((len(gram), len(values)))
        everywhere[live], everywhere[aside] = vectors / root[:, None], onward @ vectors / at_strays
        live = live | aside
        everywhere[~live] = markov[np.ix_(~live, live)] @ everywhere[live] / values
        u = np.where(live, u, v if alpha is None else kernel.sum(axis=1) ** -alpha)
        return Dense(values, -np.log(np.minimum(values, 1)) / epsilon, everywhere, u, stationary, markov)


def assert_matches_dense(result, dense, tol=None):
    """The contract of ``tol``: rates, and each vector's distance from the span of nearby exact modes."""
    tol = tol or result.attrs["tol"]
    count, epsilon = result.sizes["mode"], result.attrs["epsilon"]
    rates, eigenvalues = dense.rates[:count], dense.eigenvalues[:count]
    allowed = np.maximum(np.minimum(tol * rates.max(), max(tol, 0.01) * rates), 1e-13 / (epsilon * eigenvalues))
    np.testing.assert_array_less(np.abs(result.rate.values - rates), allowed)
    vectors = result.eigenvector.values
    assert np.isfinite(vectors).all()
    np.testing.assert_allclose(result.stationary.values @ vectors**2, 1, atol=max(10 * tol, 1e-6))
    # Modes are orthogonal outside the strays.
    kept = ~result.isolated.values[:, None]
    vectors = kept * vectors / np.sqrt(result.stationary.values @ (kept * vectors**2))
    overlaps = dense.vectors.T @ (dense.stationary[:, None] * vectors)
    relative_gaps = np.abs(dense.eigenvalues[:, None] - eigenvalues) / max(1 - eigenvalues.min(), 1e-6)
    np.testing.assert_array_less(np.linalg.norm(overlaps * np.minimum(relative_gaps, 1), axis=0), np.sqrt(tol))
    gram = vectors.T @ (result.stationary.values[:, None] * vectors)
    np.testing.assert_allclose(gram, np.eye(count), atol=max(10 * tol, 1e-6))


def check_against_dense(result, points, period=None, alpha=None, weights=None):
    """Against the exact operator for the input's weights, watched outside the result's strays."""
    shares = np.ones(len(points)) if weights is None else np.asarray(weights, float)
    np.testing.assert_allclose(result.weight, shares / shares.sum(), rtol=1e-9, atol=1e-30)
    dense = dense_solve(points, result.epsilon, weights=weights, alpha=alpha, period=period, strays=result.isolated)
    assert_matches_dense(result, dense)
    return dense
