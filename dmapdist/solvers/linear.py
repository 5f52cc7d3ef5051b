"""Conjugate gradients for (I − S) y = b, where S is a chain's symmetric form on the states that do not absorb it."""

import numpy as np

from dmapdist.errors import ConvergenceError
from dmapdist.solvers.space import Product, Space, Tall, combine, inner_products

_MOST_PRODUCTS = 5000


def solve_absorbing(
    space: Space, step: Product, right: Tall, *, tol: float, gap: float, precondition: Product | None = None
) -> Tall:
    """One column. ``step`` applies S, and ``gap`` is the whole chain's smallest 1 − μ.

    The error is at most the residual over the least eigenvalue of I − S. That is estimated by the smaller of
    ``gap``, for slow passages between the free states, and the answer's Rayleigh quotient, for slow absorption.
    """

    def add(first: Tall, second: Tall, factor: float) -> Tall:
        return space.map(combine, [first, second], np.array([[1.0], [factor]]))

    solution, residual = space.map(np.zeros_like, right), right
    if not inner_products(space, [right], right).any():
        return solution
    direction = image = None
    energy = 0.0
    for _ in range(_MOST_PRODUCTS):
        smoothed = precondition(residual) if precondition else residual
        # Orthogonalising against the last direction itself allows a preconditioner that is not linear.
        overlap = 0.0 if image is None else inner_products(space, [image], smoothed).item() / energy
        direction = smoothed if direction is None else add(smoothed, direction, -overlap)
        image = add(direction, step(direction), -1.0)
        energy, along = inner_products(space, [image, residual], direction)[:, 0]
        if not energy > 0:
            break
        solution, residual = add(solution, direction, along / energy), add(residual, image, -along / energy)
        size, work = inner_products(space, [solution, right], solution)[:, 0]
        least = min(gap, work / size)
        if inner_products(space, [residual], residual).item() <= (tol * least) ** 2 * size:
            return solution
    raise ConvergenceError(
        "The linear solve did not converge. The likely cause is a group of samples that all but never reaches "
        "the given sets. Fit more modes, so that every such group has one, or raise epsilon."
    )
