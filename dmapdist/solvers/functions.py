"""Functions of a symmetric operator whose largest eigenvalue is 1, applied to blocks of vectors.

A Chebyshev series needs no inner products and three blocks of memory, so it serves wherever it converges
quickly. Functions with a kink or a singularity go to Lanczos, which adapts to each vector's own spectrum.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import scipy.fft
import scipy.linalg
from numpy.polynomial import chebyshev

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.solvers.space import Product, Space, Tall

Scalar = Callable[[Array], Array]
"""A function of the eigenvalues."""

_MOST_STEPS = 4000


def chebyshev_series(function: Scalar, lowest: float, tol: float, most: float) -> Array | None:
    """Coefficients on [lowest, 1], good to ``tol`` × the function's size and exact at 1. None past degree ``most``."""
    intervals = 2 ** int(np.log2(8 * most))
    nodes = lowest + (1 - lowest) * np.cos(np.linspace(0, np.pi / 2, intervals + 1)) ** 2
    values = function(nodes)
    series = scipy.fft.dct(values, type=1) / intervals
    series[[0, -1]] /= 2
    tails = np.cumsum(np.abs(series[::-1]))[::-1]
    count = max(int(np.count_nonzero(tails > tol * np.abs(values).max())), 2)
    if count > most:
        return None
    series[0] += series[count:].sum()
    return series[:count]


def factor_series(series: Array, lowest: float) -> tuple[float, Array]:
    """p(0) and the series of q, where p(μ) = p(0) + μ q(μ)."""
    quotient, remainder = map(np.asarray, chebyshev.chebdiv(series, np.array([1 + lowest, 1 - lowest]) / 2))
    return float(remainder[0]), quotient


def apply_series(space: Space, apply: Product, block: Tall, series: Array, lowest: float) -> Tall:
    """By Clenshaw's recurrence, one product per degree."""
    scale, centre = 2 / (1 - lowest), (1 + lowest) / 2
    current, previous = space.map(np.multiply, block, series[-1]), 0.0
    for degree in range(len(series) - 2, -1, -1):
        terms = (2 * scale if degree else scale), centre, series[degree]
        current, previous = space.map(_clenshaw_step, apply(current), current, previous, block, *terms), current
        if degree % 16 == 1:
            space.collect(len, current)  # or a cluster would be sent every step at once
    return current


def apply_by_lanczos(
    space: Space,
    apply: Product,
    null: Tall,
    block: Tall,
    function: Scalar,
    *,
    tol: float,
    least_steps: int,
    kept_blocks: float,
    weight: Scalar = np.ones_like,
) -> Tall:
    """Each column has its own recurrence. Past ``kept_blocks`` steps it is run twice, instead of being stored.

    ``null`` is the unit eigenvector at 1. Errors are measured after ``weight`` of the operator, against the answer.
    """
    along = _dots(space, null, block)
    block = space.map(_add_multiple, block, null, -along)
    norms, constant = np.sqrt(_dots(space, block, block)), along * function(np.ones(1))
    basis: list[Tall] = []
    diagonal, beside = [], []
    coefficients, due = np.zeros((0, len(norms))), 4
    for steps, (vector, alpha, beta) in enumerate(_recurrence(space, apply, null, block, norms), 1):
        basis = [*basis, vector] if steps <= kept_blocks else []
        diagonal.append(alpha)
        beside.append(beta)
        if steps < due and beta.any():
            continue
        due = steps + max(steps // 4, 4)
        coefficients, change, size = _project(np.array(diagonal), np.array(beside), coefficients, function, weight)
        allowed = tol * np.hypot(size * norms, constant)
        if not beta.any() or (steps >= least_steps and (change * norms <= allowed).all()):
            break
        if due > _MOST_STEPS:
            raise ConvergenceError(
                f"The function of the operator did not converge in {steps} products. The likely cause is a jump in "
                "it, or rough values under a function that is steep at large rates. Smooth either, or refit with a "
                "looser tol."
            )
    vectors = basis or (vector for vector, _, _ in islice(_recurrence(space, apply, null, block, norms), steps))
    total = space.map(np.multiply, null, constant)
    for vector, row in zip(vectors, coefficients, strict=True):
        total = space.map(_add_multiple, total, vector, row * norms)
    return total


def _recurrence(
    space: Space, apply: Product, null: Tall, block: Tall, norms: Array
) -> Iterator[tuple[Tall, Array, Array]]:
    """Lanczos vectors with their coefficients. A column whose space is exhausted goes on as zeros."""
    vector = previous = space.map(np.multiply, block, _reciprocal(norms))
    beta = np.zeros_like(norms)
    while True:
        image = space.map(_add_multiple, apply(vector), previous, -beta)
        alpha = _dots(space, vector, image)
        image = space.map(_add_multiple, image, vector, -alpha)
        image = space.map(_add_multiple, image, null, -_dots(space, null, image))
        beta = np.sqrt(_dots(space, image, image))
        beta[beta < 1e-14] = 0
        yield vector, alpha, beta
        vector, previous = space.map(np.multiply, image, _reciprocal(beta)), vector


def _project(
    diagonal: Array, beside: Array, earlier: Array, function: Scalar, weight: Scalar
) -> tuple[Array, Array, Array]:
    """function(T) e₁ for each column's tridiagonal T; its distance from the earlier one; and its size."""
    coefficients = np.zeros_like(diagonal)
    change, size = np.zeros((2, diagonal.shape[1]))
    for column in range(diagonal.shape[1]):
        values, vectors = scipy.linalg.eigh_tridiagonal(diagonal[:, column], beside[:-1, column])
        amplitudes = function(values) * vectors[0]
        coefficients[:, column] = vectors @ amplitudes
        change[column] = np.linalg.norm(weight(values) * (amplitudes - earlier[:, column] @ vectors[: len(earlier)]))
        size[column] = np.linalg.norm(weight(values) * amplitudes)
    return coefficients, change, size


def _clenshaw_step(
    image: Array, current: Array, previous: Array, block: Array, scale: float, centre: float, coefficient: float
) -> Array:
    result = current * -centre
    result += image
    result *= scale
    result -= previous
    result += coefficient * block
    return result


def _add_multiple(block: Array, other: Array, factors: Array) -> Array:
    return block + other * factors


def _dots(space: Space, left: Tall, right: Tall) -> Array:
    return np.sum(space.collect(np.einsum, "ij,ij->j", left, right), axis=0)


def _reciprocal(values: Array) -> Array:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)
