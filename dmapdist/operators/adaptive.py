"""The self-tuning kernel on the graph of nearest neighbours."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.neighbors.cells import Cells, Found, build_cells
from dmapdist.native.rows import scan_rows
from dmapdist.native.sparse import compact
from dmapdist.native.tiles.tiling import compact_order

# Entries stop falling here, so that an outlier still has neighbours to interpolate from.
LARGEST_EXPONENT = 50.0


class Nodes(NamedTuple):
    """A partition's distinct points: those with weight, in cells, then those without."""

    cells: Cells | None
    weightless: Array
    copies: Array
    """For each row after the nodes, the node it equals."""

    @property
    def size(self) -> int:
        return len(self.weightless) + (len(self.cells.points) if self.cells else 0)

    @property
    def points(self) -> Array:
        if self.cells is None:
            return self.weightless
        return np.concatenate([self.cells.points, self.weightless]) if len(self.weightless) else self.cells.points


def unrolled(points: Array, period: Array) -> Array:
    """Each periodic axis as a circle, whose chords are close to arcs between neighbours."""
    if not period.any():
        return points
    radius = period[period > 0] / (2 * np.pi)
    angles = points[:, period > 0] % period[period > 0] / radius
    return np.hstack([points[:, period == 0], radius * np.cos(angles), radius * np.sin(angles)])


def arrange_nodes(period: Array, scale: float, points: Array, weights: Array) -> tuple[Array, Nodes]:
    """The order of the rows, and their nodes. Sorting by hash makes both independent of the input's order."""
    points = np.require(unrolled(points, period), requirements=["C", "W"])
    _, first, distinct = np.unique(scan_rows(points, weights, 0).hashes, return_index=True, return_inverse=True)
    has_weight = np.bincount(distinct, weights) > 0
    weighted, weightless, cells = first[has_weight], first[~has_weight], None
    if len(weighted):
        weighted, cells = build_cells(points, weighted, scale)
    weightless = compact_order(points, weightless)
    nodes = np.append(weighted, weightless)
    node_of = np.empty(len(nodes), np.int32)
    node_of[distinct[nodes]] = np.arange(len(nodes))
    copies = np.flatnonzero(first[distinct] != np.arange(len(points)))
    return np.append(nodes, copies), Nodes(cells, points[weightless], node_of[distinct[copies]])


def without_self(found: Found) -> Found:
    """From a search for one neighbour more than wanted."""
    is_self = found.squared[:, :1] == 0
    return Found(*(np.where(is_self, part[:, 1:], part[:, :-1]) for part in found))


def widths(found: Found) -> Array:
    """Columns: the kernel's width r, and the distance to the last neighbour."""
    known = np.isfinite(found.squared).sum(axis=1)
    ranks = np.column_stack([np.minimum(max(round(found.nodes.shape[1] / 3), 1), known), known]) - 1
    return np.sqrt(np.take_along_axis(found.squared, ranks, axis=1)).clip(1e-150)


def entries(squared: Array, width: Array, other_width: Array) -> Array:
    return np.exp(-np.minimum(squared / (width * other_width), LARGEST_EXPONENT))


def neighbour_links(found: Found, all_widths: Array, span: slice, dtype: type[np.floating]) -> csr_array:
    """A partition's rows of the kernel before it is made symmetric, with the unit diagonal."""
    count, k = found.nodes.shape
    data, columns = (
        np.ones((count, k + 1), dtype),
        np.empty((count, k + 1), np.min_scalar_type(-max(len(all_widths), 2**16))),
    )
    columns[:, 0] = np.arange(span.start, span.stop)
    for start in range(0, count, 4096):
        rows = slice(start, start + 4096)
        index = found.nodes[rows]
        columns[rows, 1:] = np.where(index < 0, columns[rows, :1], index)
        data[rows, 1:] = (index >= 0) * entries(found.squared[rows], all_widths[span][rows, None], all_widths[index])
    links = compact(
        csr_array((data.ravel(), columns.ravel(), (k + 1) * np.arange(count + 1)), shape=(count, len(all_widths)))
    )
    links.sum_duplicates()
    return links
