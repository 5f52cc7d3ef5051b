"""An approximate inverse of a shifted graph Laplacian, for preconditioning.

Plain aggregation with two conjugate-gradient steps on each coarser level, on blocks of vectors. It
holds only arrays, so Dask can move and spill it.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.sparse import aggregate, compact, multiply

_DIRECT_SIZE = 400
_DAMPING = 0.75
_LARGEST_AGGREGATE = 8


class Level(NamedTuple):
    matrix: csr_array
    smoother: Array
    restrict: csr_array
    prolong: csr_array


class Multigrid(NamedTuple):
    levels: list[Level]
    scale: Array
    factor: Array
    """Cholesky factor of the coarsest matrix, scaled on both sides by ``scale``."""

    def solve(self, right: Array, depth: int = 0) -> Array:
        if depth == len(self.levels):
            return self.scale * scipy.linalg.cho_solve((self.factor, True), self.scale * right, check_finite=False)
        matrix = self.levels[depth].matrix
        first = self._cycle(right, depth)
        first_image = multiply(matrix, first)
        first_energy = _dots(first, first_image)
        step = _ratio(_dots(first, right), first_energy)
        remainder = right - step * first_image
        second = self._cycle(remainder, depth)
        second -= _ratio(_dots(second, first_image), first_energy) * first
        return step * first + _ratio(_dots(second, remainder), _dots(second, multiply(matrix, second))) * second

    def _cycle(self, right: Array, depth: int) -> Array:
        matrix, smoother, restrict, prolong = self.levels[depth]
        guess = smoother * right
        guess += multiply(prolong, self.solve(multiply(restrict, right - multiply(matrix, guess)), depth + 1))
        return guess + smoother * (right - multiply(matrix, guess))


def laplacian(flows: csr_array, shift: Array) -> csr_array:
    """diag(row sums + shift) − flows, for flows with an empty diagonal."""
    return compact(scipy.sparse.diags_array(flows.sum(axis=1) + shift) - flows)


def without_diagonal(matrix: csr_array) -> csr_array:
    return compact(matrix - scipy.sparse.diags_array(matrix.diagonal()))


def build_multigrid(flows: csr_array, shift: Array) -> Multigrid:
    """For ``laplacian(flows, shift)``, with symmetric flows and a positive shift."""
    levels = []
    while len(shift) > _DIRECT_SIZE:
        matrix = laplacian(flows, shift)
        # Smoothing alone settles a node that its shift dominates, so it joins no aggregate.
        labels = aggregate(flows, matrix.diagonal() > 2 * shift, _LARGEST_AGGREGATE)
        members = np.flatnonzero(labels >= 0)
        prolong = csr_array((np.ones(len(members)), (members, labels[members])), shape=(len(shift), labels.max() + 1))
        prolong, restrict = compact(prolong), compact(prolong.T)
        levels.append(Level(matrix, _DAMPING / matrix.diagonal()[:, None], restrict, prolong))
        shift = restrict @ (shift + flows @ (labels < 0))
        flows = without_diagonal(restrict @ flows @ prolong)
    dense = laplacian(flows, shift).toarray() if len(shift) else np.zeros((0, 0))
    scale = 1 / np.sqrt(np.diag(dense))[:, None]
    return Multigrid(levels, scale, np.linalg.cholesky(scale * dense * scale.T + 1e-13 * np.eye(len(dense))))


def _dots(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->j", a, b)


def _ratio(a: Array, b: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(a), where=b > 0)
