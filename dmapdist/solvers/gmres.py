"""GMRES for the fixed point of an affine map, which need not be symmetric."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.blas import daxpy

from dmapdist.arrays import Array
from dmapdist.solvers.space import Product, Space, Tall


def improve_fixed_point(
    space: Space, linear: Product, guess: Tall, change: Tall, steps: int, enough: Callable[[float], bool]
) -> Tall:
    """A better x for x = Tx + c, from at most ``steps`` products with T. ``change`` is T guess + c − guess.

    All columns count as one vector. ``enough`` is told by what factor the change has shrunk.
    """
    size = _norm(space, change)
    basis, hessenberg = [space.map(np.divide, change, size)], np.zeros((steps + 1, steps))
    for step in range(steps):
        image = linear(basis[-1])
        overlaps = np.sum(space.collect(_overlaps, basis, image), axis=0)
        image = space.map(_add, image, basis, -overlaps)
        hessenberg[: step + 2, step] = *overlaps, (rest := _norm(space, image))
        identity = np.eye(step + 2, step + 1)
        matrix = identity - hessenberg[: step + 2, : step + 1]
        shares = np.linalg.lstsq(matrix, identity[:, 0])[0]
        if enough(float(np.linalg.norm(matrix @ shares - identity[:, 0]))) or not rest or step == steps - 1:
            break
        basis.append(space.map(np.divide, image, rest))
    return space.map(_add, guess, basis, size * shares)


def _norm(space: Space, block: Tall) -> float:
    return float(np.sqrt(sum(space.collect(np.vdot, block, block))))


def _overlaps(blocks: list[Array], other: Array) -> list[float]:
    return [float(np.vdot(block, other)) for block in blocks]


def _add(start: Array, blocks: list[Array], factors: Array) -> Array:
    total = start.flatten()
    for block, factor in zip(blocks, factors, strict=True):
        total = daxpy(block.ravel(), total, a=factor)
    return total.reshape(start.shape)
