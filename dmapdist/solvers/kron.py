"""Kron reduction: watch a chain only while it is outside a few of its states, the strays.

With the masses m = w u, the flows are m_i G_ij m_j. The chain on the other states then has the kernel
G + G_·s R G_s·, where R = M (Laplacian of the flows among the strays)⁻¹ M and M = diag(m_s). So the strays
lose their mass and keep their conductance.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.sparse.linalg import splu, spsolve_triangular

from dmapdist.arrays import Array
from dmapdist.native.sparse import compact
from dmapdist.solvers.accuracy import ROUNDING
from dmapdist.solvers.multigrid import without_diagonal

# Keeps the pivots positive where a tight group is all but never left.
_LEAK = 2e-15


class Kron(NamedTuple):
    """R = Q Qᵀ."""

    islands: Array
    """For each stray, 0 if the chain goes from it to the other states. Otherwise its group's number, from 1."""
    order: Array
    """The strays that are not on islands, as they are eliminated."""
    scale: Array
    lower: csr_array
    roots: Array
    """The scaled Laplacian is lower × diag(roots²) × lowerᵀ."""

    def inward(self, values: Array) -> Array:
        """Qᵀ times values on the strays."""
        scaled = self.scale * values[self.order]
        return spsolve_triangular(self.lower, scaled, unit_diagonal=True) / self.roots if len(scaled) else scaled

    def outward(self, inner: Array) -> Array:
        """Q times what ``inward`` gives."""
        values = np.zeros((len(self.islands), inner.shape[1]))
        if len(inner):
            values[self.order] = self.scale * spsolve_triangular(
                self.lower.T, inner / self.roots, False, unit_diagonal=True
            )
        return values

    def __call__(self, values: Array) -> Array:
        """R times values. From K[uφ] over the other states, this gives m φ for the harmonic extension of φ."""
        return self.outward(self.inward(values))


def eliminate(links: csr_array, mass: Array, reached: Array) -> Kron:
    """From G among the strays, their masses, and the part of Ku at each that comes from the other states."""
    count, reached = len(mass), np.maximum(reached, 0)
    steps = diags_array(1 / (reached + links @ mass).clip(1e-300)) @ scipy.sparse.hstack(
        [without_diagonal(links) @ diags_array(mass), reached[:, None]]
    )
    # The last state stands for all the others.
    possible = csr_array(steps > ROUNDING)
    possible.resize((count + 1, count + 1))
    attached = np.sort(breadth_first_order(possible.T, count, return_predecessors=False)[1:])
    apart, islands = np.setdiff1d(np.arange(count), attached), np.zeros(count, np.int32)
    islands[apart] = 1 + connected_components(possible[apart][:, apart], directed=False)[1]
    if not len(attached):
        return Kron(islands, attached, np.zeros((0, 1)), csr_array((0, 0)), np.zeros((0, 1)))

    # The diagonal is a sum of flows, not a difference from 1, so the faintest ones keep their digits.
    mass, links = mass[attached], without_diagonal(links[attached][:, attached])
    scale = np.sqrt(mass / (reached[attached] + links @ mass))
    laplacian = diags_array(np.full(len(mass), 1 + _LEAK)) - diags_array(scale) @ links @ diags_array(scale)
    factors = splu(compact(laplacian).tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    order, roots = np.argsort(factors.perm_c), np.sqrt(np.maximum(factors.U.diagonal(), _LEAK))
    return Kron(islands, attached[order], scale[order, None], compact(csr_array(factors.L)), roots[:, None])
