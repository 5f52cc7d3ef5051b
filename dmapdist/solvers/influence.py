"""How each sample sways each rate, to first order.

Changing the weights by w η changes a rate by −Σ π y η / ε, where y = (I + P)⁻¹(I − P)φ². The terms of that
sum are what error bars are made of.
"""

import numpy as np

from dmapdist.arrays import Array
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import Product, Space, Tall

_REFINEMENTS = 3


def influence(
    space: Space, kernel: Product, weights: Tall, u: Tall, v: Tall, vectors: Tall, given: Tall | None
) -> Tall:
    """Columns [y] for Sinkhorn weights, so that a sample's terms are w y.

    If the weights were derived from the ``given`` ones through an estimated density, the columns are
    [y, f], and the terms are w y − given × f.
    """
    mass = space.map(np.multiply, weights, u)

    def step(values: Tall) -> Tall:
        return space.map(np.multiply, kernel(space.map(np.multiply, values, mass)), v)

    squares = space.map(np.square, vectors)
    z = space.map(np.subtract, squares, step(squares))
    # z is smooth, so P acts on it nearly as one number. That saves every further product.
    energy, overlap = np.sum(space.collect(_moments, weights, z, squares), axis=0)
    y = space.map(np.divide, z, 2 - np.clip(energy / np.maximum(overlap, 1e-300), 0, 1))
    if given is None:
        return y

    # The density estimate cancels the smooth part, so here the rest must be right too.
    for _ in range(_REFINEMENTS):
        y = space.map(_refine, y, z, step(y))
    # ρ̂ = 1/(u v) for α = 1, and its derivative is (I − B)(I − A) for the chains of α = 1 and α = 0.
    density = normalise(space, kernel, given, 1.0, target=0, max_products=2)
    terms = space.map(np.multiply, y, weights)
    first = space.map(np.multiply, kernel(space.map(np.multiply, terms, density.v)), density.u)
    second = kernel(space.map(_remainder, terms, first, given, density.u))
    return space.map(_side_by_side, y, first, second)


def terms_from(columns: Array, weights: Array, given: Array | None) -> Array:
    if given is None:
        return weights * columns
    y, f = np.hsplit(columns, 2)
    return weights * y - given * f


def _moments(weights: Array, z: Array, squares: Array) -> Array:
    weighted = weights * z
    return np.array([np.einsum("ij,ij->j", weighted, other) for other in (z, squares)])


def _refine(y: Array, z: Array, stepped: Array) -> Array:
    return y + (z - y - stepped) * (2 / 3)


def _remainder(terms: Array, first: Array, given: Array, u: Array) -> Array:
    return (terms - given * first) * u


def _side_by_side(y: Array, first: Array, second: Array) -> Array:
    return np.hstack([y, first + second])
