"""The chain on a lattice's sites. Samples are visited once on the way in and once on the way out.

With G = A Aᵀ and D = diag(w u v), Pⁿx = v A Tⁿ⁻¹ Aᵀ(w u x) for the small matrix T = Aᵀ D A.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.lattice.bricks import Field
from dmapdist.operators.absorbing import absorbing_correction
from dmapdist.operators.grid import Factor, Grid, group_sites
from dmapdist.operators.grid_bypass import BypassedFactor, bypass_on_grid
from dmapdist.reopened.chains.spectral import Spectral
from dmapdist.reopened.on_lattice import Covering, OnLattice
from dmapdist.runtime.partitioned import Parts, on_arrays
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.staging import StagedArray
from dmapdist.runtime.tables import Derived, Stored, Table, side_by_side
from dmapdist.solvers.linear import solve_absorbing
from dmapdist.solvers.space import InMemory, Product


class _Steps(NamedTuple):
    on_sites: Array
    """Aᵀ(w u), which T leaves as it is."""
    degree: Array
    """Ku on the nodes. Recomputing it there makes rows sum to 1 whatever the lattice's error."""


class LatticeChain:
    def __init__(self, lattice: OnLattice) -> None:
        self._lattice, self._session = lattice, lattice.session
        self._steps = self._session.runner.task(_steps, lattice.covering)
        self.most_columns = self._session.spare_values / lattice.nodes

    def apply(self, spectral: Spectral, values: Table, width: int) -> Stored:
        session, measure = self._session, self._lattice.measure(values, width)
        solved = session.runner.task(
            _apply, self._lattice.covering, self._steps, spectral, measure, 4 * session.spare_values
        )
        return self._at_samples(solved, values, width)

    def absorb(self, free: Table, source: Table, gap: float) -> Stored:
        session, runner, covering = self._session, self._session.runner, self._lattice.covering
        columns, strays = Derived(side_by_side, free, source), None
        if session.fitted.has_strays:
            chosen = Derived(np.multiply, session.table("isolated"), free)
            found = np.vstack(session.each(_rows_where, chosen, session.mass, source, session.table("points")))
            if len(found):
                columns, strays = Derived(_outside, chosen, columns), runner.task(np.asarray, found)
        measures = self._lattice.measure(columns, 2 if strays is None else 3)
        limits = session.fitted.tol, gap, runner.memory / 5
        return self._at_samples(runner.task(_absorb, covering, self._steps, measures, strays, *limits), None, 1)

    def _at_samples(self, solved: Handle, values: Table | None, width: int) -> Stored:
        session, pieces = self._session, self._session.pieces(width)
        target = session.new_array(session.fitted.count, width, pieces)
        shared = target, self._lattice.covering, solved, session.table("points"), values
        session.runner.run(_read_off, [(piece, *shared) for piece in pieces])
        return Stored(target)


def _steps(covering: Covering) -> _Steps:
    on_sites = covering.grid.factor.to_sites(covering.grid.weights)
    return _Steps(on_sites, np.maximum(covering.grid.factor.to_nodes(on_sites), 1e-300))


def _field(grid: Grid, steps: _Steps, on_sites: Array) -> Field:
    return grid.field(np.hstack([steps.degree, grid.factor.to_nodes(on_sites)]))


def _apply(covering: Covering, steps: _Steps, spectral: Spectral, measure: Array, spare: float) -> tuple[float, Field]:
    grid, null = covering.grid, steps.on_sites / np.linalg.norm(steps.on_sites)
    step, block = partial(grid.factor.weighted_gram, grid.weights / steps.degree), grid.factor.to_sites(measure)
    constant, block = spectral.factored(InMemory(), step, null, block, spare / block.size)
    return constant, _field(grid, steps, block)


def _rows_where(chosen: Array, *columns: Array) -> Array:
    return np.hstack([column[chosen[:, 0] > 0] for column in columns])


def _outside(chosen: Array, columns: Array) -> Array:
    """The columns and 1, outside the chosen samples."""
    return np.column_stack([columns, np.ones(len(columns))]) * (chosen == 0)


def _absorb(
    covering: Covering, steps: _Steps, measures: Array, strays: Array | None, tol: float, gap: float, memory: float
) -> tuple[float, Field]:
    """Each row of ``strays`` has the mass, the source and the point of one that is free."""
    grid, (free, source, *kept) = covering.grid, np.hsplit(measures, measures.shape[1])
    factor: Factor | BypassedFactor = grid.factor
    right = grid.factor.to_sites(source)
    if strays is not None:
        mass, gains, points = np.hsplit(strays, [1, 2])
        factor = bypassed = bypass_on_grid(grid, grid.factor, kept[0], np.ascontiguousarray(points), mass[:, 0])
        right = bypassed.lift(right)
        right[bypassed.rows.shape[1] :] += bypassed.kron.inward(gains * (bypassed.rows @ steps.on_sites))
        steps = _Steps(grid.factor.to_sites(kept[0]), np.maximum(bypassed.kernel(kept[0]), 1e-300))
    precondition = _preconditioner(grid, steps.on_sites, grid.factor.to_sites(free), memory)
    solved = solve_absorbing(
        InMemory(), partial(factor.weighted_gram, free / steps.degree), right,
        tol=tol, gap=gap, precondition=precondition and factor.precondition(precondition),
    )  # fmt: skip
    return 0.0, grid.field(np.hstack([steps.degree, factor.to_nodes(solved)]))


def _preconditioner(grid: Grid, whole: Array, free: Array, memory: float) -> Product | None:
    """The sites stand in for samples, with the square of T's leading vector as their stationary law."""
    total = np.square(whole).sum()
    space, groups, kernel = group_sites(grid.resolution, grid.factor, np.square(whole[:, 0]) / total)
    correct = absorbing_correction(space, groups, Parts([np.square(free) / total]), kernel, memory)
    return correct and on_arrays(correct)


def _read_off(
    piece: slice,
    target: StagedArray,
    covering: Covering,
    solved: tuple[float, Field],
    points: Table,
    values: Table | None,
) -> None:
    (constant, field), width = solved, target.shape[1]
    rows, sums = covering.read(field, points[piece])
    block = np.full((piece.stop - piece.start, width), np.nan)
    # Where an island's mass is left out, nothing remains to divide by.
    degrees = np.where(sums[:, :1] > 0, sums[:, :1], np.nan)
    block[rows if len(rows) < len(block) else slice(None)] = sums[:, 1 : width + 1] / degrees
    target[piece,] = block if values is None else block + constant * values[piece]
