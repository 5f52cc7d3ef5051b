"""The grid's factor of the kernel that leads the chain through the strays. See ``solvers/kron.py``."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.lattice.bricks import label_rows
from dmapdist.operators.bypass import stray_links
from dmapdist.operators.grid import Factor, Grid, site_taps
from dmapdist.solvers.kron import Kron, eliminate
from dmapdist.solvers.space import Product

_STRAYS_AT_ONCE = 1024


class BypassedFactor(NamedTuple):
    """[A, A A_sᵀ Q], where A_s goes from the sites to the strays. Each stray is one more site."""

    plain: Factor
    rows: csr_array
    """A_s."""
    kron: Kron

    def lift(self, on_sites: Array) -> Array:
        return np.vstack([on_sites, self.kron.inward(self.rows @ on_sites)], dtype=on_sites.dtype)

    def lower(self, lifted: Array) -> Array:
        on_sites, inner = np.split(lifted, [self.rows.shape[1]])
        return on_sites + (self.rows.T @ self.kron.outward(inner)).astype(lifted.dtype)

    def to_sites(self, on_nodes: Array) -> Array:
        return self.lift(self.plain.to_sites(on_nodes))

    def to_nodes(self, lifted: Array) -> Array:
        return self.plain.to_nodes(self.lower(lifted))

    def kernel(self, on_nodes: Array) -> Array:
        return self.to_nodes(self.to_sites(on_nodes))

    def weighted_gram(self, diagonal: Array, lifted: Array) -> Array:
        return self.lift(self.plain.weighted_gram(diagonal, self.lower(lifted)))

    def precondition(self, on_sites: Product) -> Product:
        """From a preconditioner on the plain sites. What that adds is smooth, and must be so on the strays too."""

        def correct(residual: Array) -> Array:
            lowered = self.lower(residual)
            return residual + self.lift(on_sites(lowered) - lowered)

        return correct


def bypass_on_grid(grid: Grid, factor: Factor, kept: Array, points: Array, mass: Array) -> BypassedFactor:
    """For strays at ``points``. ``kept`` is the other samples' mass on the nodes of ``factor``."""
    resolution, sites = grid.resolution, factor.transfer.coordinates
    # Interpolation is exact for the nodes' own coordinates, in which the empty stretches are closed up.
    places = grid.field(grid.coordinates.astype(float)).at(points)[1][:, 3 - len(resolution.axes) : 3]
    parts = [_rows(grid, sites, places[at : at + _STRAYS_AT_ONCE]) for at in range(0, len(places), _STRAYS_AT_ONCE)]
    data, columns, counts = map(np.concatenate, zip(*parts, strict=True))
    rows = csr_array((data, columns, np.append(0, np.cumsum(counts))), (len(points), len(sites)))
    reached = (rows @ factor.to_sites(kept))[:, 0]
    return BypassedFactor(factor, rows, eliminate(stray_links(resolution.kernel, points), mass, reached))


def _rows(grid: Grid, sites: Array, places: Array) -> tuple[Array, Array, Array]:
    """The entries of A_s, their columns, and how many each row has."""
    resolution, count = grid.resolution, len(places)
    taps, coordinates = np.ones((count, 1)), np.zeros((count, 1, 3), np.int64)
    for axis, (period, step) in enumerate(zip(resolution.lattice.period, resolution.site_steps(), strict=True)):
        starts, along, _ = site_taps(resolution, step, places[:, axis] * resolution.lattice.spacing, resolution.cut)
        numbers = starts[:, None] + np.arange(along.shape[1])
        numbers = np.tile(numbers % round(period / step) if period else numbers, taps.shape[1])
        taps = (taps[:, :, None] * along[:, None]).reshape(count, -1)
        coordinates = np.repeat(coordinates, along.shape[1], axis=1)
        coordinates[:, :, axis - places.shape[1]] = numbers
    columns = label_rows(coordinates.reshape(-1, 3), known=sites)[0].reshape(taps.shape)
    found = columns < len(sites)
    return taps[found], columns[found], found.sum(axis=1)
