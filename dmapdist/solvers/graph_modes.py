"""Rough modes of a Markov chain that fits in memory, with an approximate inverse of its Laplacian."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from dmapdist.arrays import Array
from dmapdist.native.sparse import compact, multiply
from dmapdist.solvers.lanczos import Eigenproblem, Targets, block_width, lowest_modes
from dmapdist.solvers.multigrid import Multigrid, build_multigrid, laplacian, without_diagonal
from dmapdist.solvers.space import InMemory

SMALL_GAP = 0.05
"""Preconditioning pays when every wanted 1 − μ is below this. Above it, Lanczos needs few steps anyway."""


class GraphModes(NamedTuple):
    gaps: Array
    vectors: Array
    """Eigenvectors of P, as wide as a Lanczos block."""
    stationary: Array
    inverse: Multigrid
    """Of diag(π)(I − P + σ), with σ a small part of the largest gap."""


def graph_modes(flows: csr_array, n_modes: int, error: float = 0.4) -> GraphModes:
    """For the chain whose symmetric flows π_i P_ij are given, up to a factor.

    ``error`` is the share of the largest gap by which any may be off.
    """
    stationary = flows.sum(axis=1)
    flows, stationary = without_diagonal(flows / stationary.sum()), stationary / stationary.sum()
    root = np.sqrt(stationary)[:, None]
    side = diags_array(1 / root[:, 0])
    matrix = compact(side @ laplacian(flows, np.zeros_like(stationary)) @ side)
    inverse = build_multigrid(flows, 1e-9 * stationary)

    def precondition(block: Array) -> Array:
        return root * inverse.solve(root * block)

    # Where most eigenvalues lie close together, plain noise would pass for rough modes at the first step.
    noise = np.random.default_rng(0).normal(size=(len(root), block_width(n_modes)))
    start = precondition(noise - root * (root.T @ noise))
    problem = Eigenproblem(InMemory(), partial(multiply, matrix), root, precondition)
    modes = lowest_modes(
        problem, n_modes, partial(_rough_targets, error), max_products=200, seed=0, start=start, basis_blocks=3
    )
    inverse = build_multigrid(flows, max(0.05 * modes.gaps.max(), 1e-9) * stationary)
    return GraphModes(modes.gaps, modes.vectors / root, stationary[:, None], inverse)


def _rough_targets(error: float, gaps: Array) -> Targets:
    allowed = np.full(len(gaps), max(error * min(gaps.max(), 1 - gaps.max()), 1e-8))
    return Targets(allowed, allowed)
