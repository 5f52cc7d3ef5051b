"""The scalings u and v = 1/(Ku) that make P = diag(v) K diag(u) a Markov matrix."""

from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.solvers.space import Observer, Product, Space, Tall, combine, inner_products

_DEPTH = 6
_DAMPING = 2 / 3


class NotPositiveError(ConvergenceError):
    """Signed weights or a signed kernel gave a row sum that is not positive."""


@dataclass(frozen=True)
class Scaling:
    """Columns of one value per row. Both are 1 on rows of zero weight."""

    u: Tall
    v: Tall
    residuals: list[float]
    """max |log(u·Ku)| after each product; zeros for standard weights, which need no iteration."""


def normalise(
    space: Space,
    kernel: Product,
    weights: Tall,
    alpha: float | None,
    *,
    target: float,
    max_products: int,
    start: Tall | None = None,
    observe: Observer | None = None,
    volumes: Tall | None = None,
) -> Scaling:
    """Sinkhorn weights, u·Ku = 1, or for a numeric ``alpha`` the standard ones, u = (K1)^−α.

    ``kernel`` applies the symmetric matrix G, and K = G diag(weights). Rows of P sum to 1 however early
    the iteration stops, because v comes from the last product. Where each sample's kernel has a volume of
    its own, standard weights divide K1 by it.
    """

    def log_degree(log_u: Tall) -> Tall:
        return space.map(_log_where_weighted, kernel(space.map(_weighted, log_u, weights)), weights)

    def finish(log_u: Tall, log_ku: Tall, residuals: list[float]) -> Scaling:
        return Scaling(space.map(np.exp, log_u), space.map(_exp_of_negative, log_ku), residuals)

    log_u = space.map(np.zeros_like, weights)
    if alpha is not None:
        log_ku = log_degree(log_u)
        if alpha == 0:
            return finish(log_u, log_ku, [0.0])
        if volumes is not None:
            log_ku = space.map(np.subtract, log_ku, space.map(_log_where_weighted, volumes, weights))
        log_u = space.map(np.multiply, log_ku, -alpha)
        return finish(log_u, log_degree(log_u), [0.0, 0.0])

    if start is not None:
        log_u = space.map(_log_where_weighted, start, weights)
    iterates: list[Tall] = []
    errors: list[Tall] = []
    overlaps = np.zeros((0, 0))
    residuals: list[float] = []
    while len(residuals) < max_products:
        log_ku = log_degree(log_u)
        error = space.map(np.add, log_u, log_ku)
        residual = float(np.max(space.collect(_largest, error)))
        residuals.append(residual)
        if observe:
            observe(len(residuals), residual, target, lambda log_u=log_u: space.map(np.exp, log_u))  # type: ignore[misc]
        if residual <= target:
            return finish(log_u, log_ku, residuals)
        if residual > 1 or residual > 1.5 * min(residuals):
            # Far from the answer, or after a bad extrapolation, the geometric mean is the step that
            # contracts for every kernel, positive semi-definite or not.
            iterates, errors, overlaps = [], [], np.zeros((0, 0))
            log_u = space.map(combine, [log_u, error], np.array([[1.0], [-0.5]]))
            continue
        iterates, errors = [*iterates, log_u][-_DEPTH:], [*errors, error][-_DEPTH:]
        overlaps = np.pad(overlaps, (0, 1))[-_DEPTH:, -_DEPTH:]
        overlaps[-1] = overlaps[:, -1] = inner_products(space, errors, error)[:, 0]
        mix = _anderson_mix(overlaps)
        log_u = space.map(combine, iterates + errors, np.append(mix, -_DAMPING * mix)[:, None])
    raise ConvergenceError(
        f"Sinkhorn did not converge: residual {residuals[-1]:.1e} after {len(residuals)} products, "
        f"against a target of {target:.1e}. Raise max_products, or loosen tol."
    )


def positive_where_weighted(values: Array, weights: Array) -> Array:
    """With 1 on the rows of zero weight."""
    values = np.where(weights != 0, values, 1.0)
    if not values.min() > 0:
        raise NotPositiveError("The kernel's weighted row sums are not all positive, so it cannot be normalised.")
    return values


def _anderson_mix(overlaps: Array) -> Array:
    """Coefficients that sum to 1 and minimise the norm of the combined errors."""
    norms = np.sqrt(np.diag(overlaps))
    mix = np.linalg.solve(overlaps / np.outer(norms, norms) + 1e-10 * np.eye(len(norms)), 1 / norms) / norms
    return mix / mix.sum()


def _weighted(log_u: Array, weights: Array) -> Array:
    return weights * np.exp(log_u)


def _log_where_weighted(values: Array, weights: Array) -> Array:
    return np.log(positive_where_weighted(values, weights))


def _exp_of_negative(values: Array) -> Array:
    return np.exp(-values)


def _largest(values: Array) -> float:
    return float(np.abs(values).max())
