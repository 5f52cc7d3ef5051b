"""Kernels that are a function of d²/(r_i r_j) and vanish past a cut-off, assembled as sparse blocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.native.distances import squared_distances
from dmapdist.native.sparse import compact
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.strips import find_strips, strip_columns
from dmapdist.native.tiles.tiling import TILE, Tiles
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.sparse import Graph, build_graph, side_by_side
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Partitioned, Parts


@dataclass(frozen=True)
class Formula:
    """G_ij = profile(d / √(r_i r_j)), where that argument is at most ``cutoff``."""

    profile: Callable[[Array], Array]
    cutoff: float
    period: Array

    def links(self, rows: Tiles, row_widths: Array, columns: Tiles, column_widths: Array) -> csr_array:
        """The entries whose column is no wider than their row. The transpose holds the rest."""
        blocks = []
        for tile in range(len(rows.radii)):
            points, widths = (values[tile * TILE : (tile + 1) * TILE] for values in (rows.points, row_widths))
            # A Gaussian that ends where this kernel does finds the columns within reach.
            stand_in = Gaussian((self.cutoff * widths.max()) ** 2 / 2, self.period, floor=1 / math.e)
            near = strip_columns(find_strips(stand_in, rows, columns, tiles=np.array([tile])))
            scaled = squared_distances(points, columns.points[near], self.period) / (widths * column_widths[near, 0])
            row, column = np.nonzero((scaled <= self.cutoff**2) & (column_widths[near, 0] <= widths))
            values = np.asarray(self.profile(np.sqrt(scaled[row, column])), np.float64)
            if values.shape != row.shape or not np.all((values >= 0) & (values < np.inf)):
                raise InputError("A kernel's profile must map an array to finite values that are not negative.")
            pointers = np.searchsorted(row, np.arange(len(points) + 1))
            blocks.append(
                compact(csr_array((values, near[column], pointers), shape=(len(points), len(columns.points))))
            )
        return scipy.sparse.vstack(blocks, format="csr")


def build_formula_graph(space: Partitioned, tiles: Parts, widths: Parts, formula: Formula) -> Graph:
    """``widths`` is a column of r, in the data's units."""
    sides = list(zip(tiles.handles, widths.handles, strict=True))
    with stage("assemble") as progress:
        blocks = [
            space.runner.map(formula.links, [(*own, *other) for other in sides], [p] * space.count)
            for p, own in enumerate(sides)
        ]
        spans = spans_of(space.collect(len, widths))
        graph = build_graph(space, space.map(side_by_side, Parts(blocks)), spans)
        progress.status = f"{graph.entries / spans.handles[-1].stop:,.0f} entries per sample"
    return graph
