"""Distinct points as the nodes of a neighbour graph, and the self-tuning entries between them."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.distances import squared_distances
from dmapdist.native.neighbors.cells import Cells, Found, build_cells
from dmapdist.native.rows import scan_rows
from dmapdist.native.sparse import compact
from dmapdist.native.tiles.tiling import compact_order
from dmapdist.operators.samples import Samples
from dmapdist.runtime.shuffle import Layout

# Entries stop falling here, so that an outlier still has neighbours to interpolate from.
LARGEST_EXPONENT = 50.0
_SCALE_PROBES, _SCALE_ROWS = 32, 1024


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

    @property
    def of_rows(self) -> Array:
        """Each row's node."""
        return np.append(np.arange(self.size), self.copies)


def sort_nodes(samples: Samples, searched: bool = True) -> Layout:
    """Each partition is arranged in ``Nodes``. Unless they are to be searched, none is put in a cell."""
    guide = unrolled(samples.guide[:: -(-len(samples.guide) // _SCALE_ROWS)], samples.period)
    squared = squared_distances(guide[:: -(-len(guide) // _SCALE_PROBES)], guide, np.zeros(guide.shape[1]))
    # The search works in float32, and so in units of a typical short distance.
    scale = float(np.quantile(squared[squared > 0], 0.01)) ** -0.5 if squared.any() else 1.0
    return samples.sort(partial(arrange_nodes, samples.period, scale if searched else None))


def unrolled(points: Array, period: Array) -> Array:
    """Each periodic axis as a circle, whose chords are close to arcs between neighbours."""
    if not period.any():
        return points
    radius = period[period > 0] / (2 * np.pi)
    angles = points[:, period > 0] % period[period > 0] / radius
    return np.hstack([points[:, period == 0], radius * np.cos(angles), radius * np.sin(angles)])


def arrange_nodes(period: Array, scale: float | None, points: Array, weights: Array) -> tuple[Array, Nodes]:
    """The order of the rows, and their nodes. Sorting by hash makes both independent of the input's order."""
    points = np.require(unrolled(points, period), requirements=["C", "W"])
    _, first, distinct = np.unique(scan_rows(points, weights, 0).hashes, return_index=True, return_inverse=True)
    has_weight = (np.bincount(distinct, weights) > 0) & (scale is not None)
    weighted, weightless, cells = first[has_weight], first[~has_weight], None
    if scale and len(weighted):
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
