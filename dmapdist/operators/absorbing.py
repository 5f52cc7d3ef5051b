"""A preconditioner for a Gaussian chain that some states absorb: the same problem on groups of nearby states."""

import numpy as np
from scipy.sparse import diags_array

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import sparse_matrix
from dmapdist.operators.coarse import Coarse, Groups, count_groups, spans_of
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.solvers.graph_modes import GraphModes
from dmapdist.solvers.multigrid import build_multigrid, without_diagonal
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import InMemory, Product


def absorbing_correction(
    space: Partitioned, groups: Parts, free: Parts, kernel: Gaussian, memory: float
) -> Product | None:
    """``groups`` weigh the stationary law, and ``free`` is its part that does not absorb. None if they do not fit."""
    runner, spans = space.runner, spans_of(space.collect(count_groups, groups))
    masses = space.map(_free_mass, groups, free)
    model = runner.task(_model, groups.handles, masses.handles, kernel, memory)
    if not runner.fetch(bool, model):
        return None
    return Coarse(space, space.map(_labels, groups), spans, model).correction(free, np.float64)


def _labels(groups: Groups) -> Array:
    return groups.labels


def _free_mass(groups: Groups, free: Array) -> Array:
    return np.bincount(groups.labels, free[:, 0], len(groups.mass) + 1)[:-1]


def _model(groups: list[Groups], masses: list[Array], kernel: Gaussian, memory: float) -> GraphModes | None:
    mass, free = np.concatenate([part.mass for part in groups]), np.concatenate(masses)
    wider = Gaussian(kernel.epsilon + sum(part.spread for part in groups), kernel.period, 1e-5, 1e-3)
    matrix = sparse_matrix(wider, np.concatenate([part.centres for part in groups]), memory)
    if matrix is None:
        return None
    try:
        u = normalise(InMemory(), matrix.dot, mass[:, None], None, target=1e-3, max_products=100).u[:, 0]
    except ConvergenceError:
        return None
    shares = np.minimum(free / mass, 1)
    side = diags_array(mass * u * shares)
    absorbed = side @ (matrix @ (mass * u * (1 - shares)))
    # A group with nothing free gets any positive diagonal, since its right-hand side is zero.
    free = np.where(free > 1e-30 * mass, free, mass)
    inverse = build_multigrid(
        without_diagonal(side @ matrix @ side), absorbed + np.where(shares > 1e-30, 1e-9, 1) * free
    )
    return GraphModes(np.zeros(0), np.zeros((len(mass), 0)), free[:, None], inverse)
