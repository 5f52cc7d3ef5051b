"""A result's Gaussian kernel on a lattice, rebuilt from its samples whatever method made the fit."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.choice.costs import grid_memory
from dmapdist.fit.methods.grid_passes import Spreader
from dmapdist.native.lattice.bricks import ORDER, Bricks, Field, touched_nodes, widen
from dmapdist.operators.grid import FAINT_GAP, GRID_DIMENSIONS, Grid, Resolution, build_grid, unseen_range, varying_axes
from dmapdist.reopened.session import Session
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.tables import Table, runs_of

_FEWEST_SAMPLES = 4000
_MOST_NODES_PER_SAMPLE = 40
_QUERIES_PER_SAMPLE = 8
# New points this many kernel widths from a sample are still on the lattice.
_MARGIN = 0.4


class Covering(NamedTuple):
    """A grid whose weights are the mass w u, and the region in which it can be read."""

    grid: Grid
    occupied: Array
    corner: Array
    """A point that has the samples' values in the features that do not vary."""

    def read(self, field: Field, points: Array) -> tuple[Array, Array]:
        """The rows of ``points`` that the grid covers, and the field's values there."""
        rows, values = field.where_known(points, self.occupied)
        constant = np.delete(np.arange(len(self.corner)), self.grid.resolution.axes)
        apart = np.abs(points[:, constant] - self.corner[constant])
        level = (apart <= unseen_range(self.grid.resolution.kernel.epsilon)).all(axis=1)[rows]
        return (rows, values) if level.all() else (rows[level], values[level])


@dataclass(frozen=True)
class OnLattice:
    session: Session
    covering: Handle
    nodes: int

    def measure(self, values: Table, width: int) -> Handle:
        """w u × values, on the nodes."""
        session = self.session
        shared = self.covering, session.table("points"), session.mass, values, width
        runs = runs_of(session.pieces(width), session.runner.threads)
        return session.runner.task(sum, session.runner.map(_deposit, [(*shared, run) for run in runs]))


def open_lattice(session: Session, queries: int = 0) -> OnLattice | None:
    """None where tiles are cheaper. Only a great many ``queries`` affect that, so that small batches agree exactly."""
    fitted, runner = session.fitted, session.runner
    served = max(session.fitted.count, queries // _QUERIES_PER_SAMPLE)
    audited_spacing = fitted.result.attrs.get("grid_spacing")
    if fitted.gaussian is None or served < _FEWEST_SAMPLES:
        return None
    points = session.table("points")
    if len(varying_axes(_bounds(points[0:64]), fitted.epsilon)) > GRID_DIMENSIONS:
        return None
    bounds = _bounds(np.vstack(session.each(_bounds, points)))
    if len(axes := varying_axes(bounds, fitted.epsilon)) > GRID_DIMENSIONS:
        return None
    # A fit on the grid has shown which spacing is enough. For any other, take a margin.
    resolution = Resolution(fitted.gaussian, axes, min(fitted.tol, 1e-4))
    finer = min(audited_spacing / resolution.lattice.spacing, 1) ** ORDER if audited_spacing else 0.25
    resolution = Resolution(
        fitted.gaussian, axes, resolution.accuracy * finer, 1 - fitted.eigenvalues.max() < FAINT_GAP
    )

    spreader = Spreader(resolution.lattice, runner.memory)
    calls = [(spreader, points, session.mass, run) for run in runs_of(session.pieces(), runner.threads)]
    bricks = session.runner.task(_with_margin, resolution, spreader.reduce(runner, runner.map(_spread, calls)))
    nodes = session.runner.fetch(_count_nodes, resolution, bricks)
    too_many = not audited_spacing and nodes > _MOST_NODES_PER_SAMPLE * served
    if too_many or grid_memory(nodes, 0, 0) > runner.memory:
        return None
    return OnLattice(session, session.runner.task(_cover, resolution, bricks, bounds[0]), int(nodes))


def _bounds(points: Array) -> Array:
    return np.array([(column.min(), column.max()) for column in points.T]).T


def _weighted(mass: Array, *arrays: Array) -> tuple[Array, ...]:
    """Samples without weight are not on the lattice."""
    return tuple(array if mass.all() else array.compress(mass[:, 0] > 0, axis=0) for array in (mass, *arrays))


def _spread(spreader: Spreader, points: Table, mass: Table, pieces: list[slice]) -> Bricks | None:
    total = None
    for piece in pieces:
        amounts, places = _weighted(mass[piece], points[piece])
        if (total := spreader.add(total, places, amounts.ravel())) is None:
            break
    return total


def _with_margin(resolution: Resolution, bricks: Bricks | None) -> Bricks | None:
    lattice = resolution.lattice
    return bricks and widen(lattice, bricks, max(round(_MARGIN * resolution.width / lattice.spacing), 1))


def _count_nodes(resolution: Resolution, bricks: Bricks | None) -> float:
    """An upper bound, since bricks share the nodes on their faces."""
    return math.inf if bricks is None else int(touched_nodes(resolution.lattice, bricks.occupied).sum())


def _cover(resolution: Resolution, bricks: Bricks, corner: Array) -> Covering:
    return Covering(build_grid(resolution, bricks), bricks.occupied, corner)


def _deposit(covering: Covering, points: Table, mass: Table, values: Table, width: int, pieces: list[slice]) -> Array:
    grid = covering.grid
    field = Field(grid.resolution.lattice, grid.keys, grid.slots, np.zeros((len(grid.weights), width)))
    for piece in pieces:
        amounts, places, columns = _weighted(mass[piece], points[piece], values[piece])
        field.deposit(places, amounts * columns)
    return field.values
