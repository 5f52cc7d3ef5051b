"""The symmetric form S = diag(s) G diag(s) of the Markov matrix, as an eigenproblem."""

from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.solvers.lanczos import Eigenproblem
from dmapdist.solvers.sinkhorn import Scaling
from dmapdist.solvers.space import Product, Space, Tall

# Far from the data u overflows. This cap leaves its square finite.
_LARGEST_LOG_SCALING = 345.0


@dataclass(frozen=True)
class Markov:
    """P = diag(v) G diag(w u). The eigenvectors of S are √π times those of P."""

    space: Space
    kernel: Product
    weights: Tall
    scaling: Scaling
    s: Tall
    """√(w u v)."""
    stationary: Tall

    def eigenproblem(self, dtype: type[np.floating], precondition: Product | None = None) -> Eigenproblem:
        def apply(block: Tall) -> Tall:
            image = self.kernel(self.space.map(_scaled, block, self.s))
            return self.space.map(_less_scaled, block, image, self.s)

        return Eigenproblem(self.space, apply, self.space.map(_root, self.stationary, dtype), precondition)


def make_markov(space: Space, kernel: Product, weights: Tall, scaling: Scaling) -> Markov:
    mass = space.map(_mass, weights, scaling.u, scaling.v)
    stationary = space.map(np.divide, mass, sum(space.collect(np.sum, mass)))
    return Markov(space, kernel, weights, scaling, space.map(_s, weights, scaling.u, scaling.v), stationary)


def interpolate(shift: Array, sums: Array, eigenvalues: Array, alpha: float | None) -> tuple[Array, Array]:
    """u and φ anywhere, from the columns exp(shift) × sums of Ku, K1 and K(uφ)."""
    with np.errstate(divide="ignore"):
        log_u = -(shift + np.log(sums[:, 0])) if alpha is None else -alpha * (shift + np.log(sums[:, 1]))
    return np.exp(np.minimum(log_u, _LARGEST_LOG_SCALING)), sums[:, 2:] / (sums[:, :1] * eigenvalues)


def _mass(weights: Array, u: Array, v: Array) -> Array:
    return weights * u / v


def _s(weights: Array, u: Array, v: Array) -> Array:
    return np.sqrt(weights * u * v)


def _root(values: Array, dtype: type[np.floating]) -> Array:
    return np.sqrt(values).astype(dtype)


def _scaled(block: Array, s: Array) -> Array:
    return np.multiply(block, s, out=np.empty_like(block, order="C"))


def _less_scaled(block: Array, image: Array, s: Array) -> Array:
    # The difference is taken in the image's precision, before rounding to the block's.
    result = np.empty_like(block, order="C")
    for start in range(0, len(block), 4096):
        rows = slice(start, start + 4096)
        result[rows] = block[rows] - s[rows] * image[rows]
    return result
