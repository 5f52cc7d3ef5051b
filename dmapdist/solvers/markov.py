"""The symmetric form S = diag(s) G diag(s) of the Markov matrix, as an eigenproblem."""

from dataclasses import dataclass, replace

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.blockwise import add_scaled, scale_rows
from dmapdist.solvers.lanczos import Eigenproblem
from dmapdist.solvers.sinkhorn import Scaling, positive_where_weighted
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
    slowness: Tall | None = None
    """If given, each sample takes a step only once in this many, and L = (I − S) / slowness."""

    def with_kernel(self, kernel: Product) -> "Markov":
        return replace(self, kernel=kernel)

    def reduced(self, kernel: Product, weights: Tall) -> "Markov":
        """For the same u, with less weight and a kernel that makes up for it. Rows sum to 1 whatever its error."""
        space, u = self.space, self.scaling.u
        v = space.map(_reciprocal_where_weighted, kernel(space.map(np.multiply, weights, u)), weights)
        return make_markov(space, kernel, weights, replace(self.scaling, v=v), self.slowness)

    def eigenproblem(self, dtype: type[np.floating], precondition: Product | None = None) -> Eigenproblem:
        space = self.space
        pace = None if self.slowness is None else space.map(np.reciprocal, self.slowness)

        def apply(block: Tall) -> Tall:
            image = self.kernel(space.map(scale_rows, block, self.s))
            paced = block if pace is None else space.map(scale_rows, block, pace)
            return space.map(add_scaled, paced, image, self.s, -1.0)

        return Eigenproblem(space, apply, space.map(root_in, self.stationary, dtype), precondition)


def make_markov(space: Space, kernel: Product, weights: Tall, scaling: Scaling, slowness: Tall | None = None) -> Markov:
    factor = 1.0 if slowness is None else slowness
    mass = space.map(_mass, weights, scaling.u, scaling.v, factor)
    stationary = space.map(np.divide, mass, sum(space.collect(np.sum, mass)))
    return Markov(
        space, kernel, weights, scaling, space.map(_s, weights, scaling.u, scaling.v, factor), stationary, slowness
    )


def interpolate(shift: Array, sums: Array, eigenvalues: Array, alpha: float | None) -> tuple[Array, Array]:
    """u and φ anywhere, from the columns exp(shift) × sums of Ku, K1 and K(uφ)."""
    with np.errstate(divide="ignore"):
        log_u = -(shift + np.log(sums[:, 0])) if alpha is None else -alpha * (shift + np.log(sums[:, 1]))
    return np.exp(np.minimum(log_u, _LARGEST_LOG_SCALING)), sums[:, 2:] / (sums[:, :1] * eigenvalues)


def root_in(values: Array, dtype: type[np.floating]) -> Array:
    return np.sqrt(values).astype(dtype)


def _reciprocal_where_weighted(degrees: Array, weights: Array) -> Array:
    return 1 / positive_where_weighted(degrees, weights)


def _mass(weights: Array, u: Array, v: Array, slowness: Array | float) -> Array:
    return weights * u / v * slowness


def _s(weights: Array, u: Array, v: Array, slowness: Array | float) -> Array:
    return np.sqrt(weights * u * v / slowness)
