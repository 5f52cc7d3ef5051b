"""Kernels that lead the chain through the strays without stopping there. See ``solvers/kron.py``."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.errors import ResourceError
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import apply_strips, sparse_matrix
from dmapdist.native.tiles.strips import Strips, find_strips
from dmapdist.native.tiles.tiling import TILE, Tiles, sort_into_tiles
from dmapdist.operators.coarse import spans_of
from dmapdist.operators.sparse import Graph, GraphRows
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Handle
from dmapdist.solvers.kron import Kron, eliminate
from dmapdist.solvers.space import Product

# Far enough below the rounding of a chance that a stray's faintest link counts.
_FLOOR = 1e-16
_LINK_BYTES = 4e9


class Border(NamedTuple):
    """G between the strays and the rows of one partition that they touch."""

    rows: Array
    matrix: Any
    """(stray, row): anything with ``@`` and ``T``."""


class _TileMatrix(NamedTuple):
    """The Gaussian from the strays to some tiles. Its entries are made again for each product."""

    kernel: Gaussian
    tiles: Tiles
    strips: Strips
    strays: Array
    order: Array
    """The strays' numbers, as their points are sorted."""
    transposed: bool = False

    @property
    def T(self) -> "_TileMatrix":
        return self._replace(transposed=True)

    def __matmul__(self, block: Array) -> Array:
        shared = self.kernel, self.tiles, self.strays, self.strips
        if self.transposed:
            return apply_strips(*shared, None, block[self.order])[0]
        return apply_strips(*shared, block, None)[1][np.argsort(self.order)]


@dataclass(frozen=True)
class Bypassed:
    """Applies G + G_·s R G_s· to partitioned blocks that are zero on the strays.

    On a stray's own row that gives K[uφ] with φ extended harmonically, as it does on every other.
    """

    space: Partitioned
    kernel: Product
    borders: Parts
    kron: Handle

    def __call__(self, block: Parts) -> Parts:
        return self.plus_sources(self.kernel(block), self.space.map(_to_strays, self.borders, block))

    def plus_sources(self, image: Parts, parts: Parts) -> Parts:
        """image + G_·s R x, where x is the sum of each partition's part."""
        sources = self.space.runner.task(_through, self.kron, parts.handles)
        return self.space.map(_add_from_strays, image, self.borders, sources)


def bypass(space: Partitioned, kernel: Product, border: tuple[Parts, Handle], mass: Parts, strays: Parts) -> Bypassed:
    """``strays`` has their places in each partition. They are numbered through the partitions in that order."""
    borders, links = border
    reached = space.map(_to_strays, borders, space.map(without, mass, strays))
    kron = space.runner.task(_eliminate, links, space.map(np.take, mass, strays).handles, reached.handles)
    return Bypassed(space, kernel, borders, kron)


def without(column: Array, strays: Array) -> Array:
    column = column.copy()
    column[strays] = 0
    return column


def stray_links(kernel: Gaussian, points: Array) -> csr_array:
    """G among the strays."""
    links = sparse_matrix(kernel._replace(floor=min(kernel.floor, _FLOOR)), points, _LINK_BYTES)
    if links is None:
        raise ResourceError(f"The links among {len(points):,} strays are too many. Lower min_cluster_size.")
    return links


def gaussian_border(space: Partitioned, tiles: Parts, kernel: Gaussian, strays: Parts) -> tuple[Parts, Handle]:
    """Each partition's ``Border``, and G among the strays."""
    points = space.runner.task(np.concatenate, space.map(_points, tiles, strays).handles)
    return space.map(tile_border, kernel, tiles, points), space.runner.task(stray_links, kernel, points)


def tile_border(kernel: Gaussian, tiles: Tiles, points: Array) -> Border:
    kernel, (order, strays) = kernel._replace(floor=min(kernel.floor, _FLOOR)), sort_into_tiles(np.array(points))
    strips = find_strips(kernel, tiles, strays)
    rows = (strips.tiles[:, None] * TILE + np.arange(TILE)).ravel()
    rows = rows[rows < len(tiles.points)]
    if not len(rows):
        return Border(rows, csr_array((len(points), 0)))
    touched = Tiles(tiles.points[rows], tiles.centres[strips.tiles], tiles.radii[strips.tiles])
    strips = strips._replace(tiles=np.arange(len(strips.tiles)))
    return Border(rows, _TileMatrix(kernel, touched, strips, strays.points, order))


def graph_border(graph: Graph, strays: Parts) -> tuple[Parts, Handle]:
    """As ``gaussian_border``."""
    rows, spans, links = _graph_rows(graph, strays)
    return graph.space.map(_graph_border, graph.rows, rows, spans), links


def graph_links(graph: Graph, chosen: Parts) -> Handle:
    """G among a few of each partition's rows."""
    return _graph_rows(graph, chosen)[2]


def _graph_rows(graph: Graph, chosen: Parts) -> tuple[Handle, Parts, Handle]:
    """G from those rows to all nodes, each partition's span of the nodes, and G among the rows."""
    space = graph.space
    spans = spans_of(space.collect(_count_nodes, graph.rows))
    firsts = np.array([0, *(span.stop for span in spans.handles)])
    rows = space.runner.task(_stack, space.map(_whole_rows, graph.rows, chosen, firsts, space.numbers).handles)
    return rows, spans, space.runner.task(_columns, rows, space.map(_numbered_nodes, graph.rows, chosen, spans).handles)


def _points(tiles: Tiles, strays: Array) -> Array:
    return tiles.points[strays]


def _to_strays(border: Border, block: Array) -> Array:
    return border.matrix @ block[border.rows]


def _eliminate(links: csr_array, masses: list[Array], reached: list[Array]) -> Kron:
    return eliminate(links, np.concatenate(masses), np.sum(reached, axis=0)[:, 0])


def _through(kron: Kron, parts: list[Array]) -> Array:
    return kron(np.sum(np.array(parts, np.float64), axis=0))


def _add_from_strays(image: Array, border: Border, sources: Array) -> Array:
    image = image.copy()
    image[border.rows] += border.matrix.T @ sources
    return image


def _count_nodes(graph: GraphRows) -> int:
    return graph.inner.shape[0]


def _nodes(graph: GraphRows) -> Array:
    return np.append(np.arange(_count_nodes(graph)), graph.copies)


def _numbered_nodes(graph: GraphRows, chosen: Array, span: slice) -> Array:
    return span.start + _nodes(graph)[chosen]


def _whole_rows(graph: GraphRows, chosen: Array, firsts: Array, number: int) -> csr_array:
    """With the nodes of all partitions as columns."""
    nodes = _nodes(graph)[chosen]
    on_border = np.flatnonzero(np.isin(nodes, graph.border))
    inner, outer = graph.inner[nodes].tocoo(), graph.outer[np.searchsorted(graph.border, nodes[on_border])].tocoo()
    halo = np.concatenate([first + wanted for first, wanted in zip(firsts, graph.halo, strict=False)])
    places = np.append(inner.row, on_border[outer.row]), np.append(firsts[number] + inner.col, halo[outer.col])
    return csr_array((np.append(inner.data, outer.data), places), (len(nodes), firsts[-1]), np.float64)


def _stack(parts: list[csr_array]) -> csr_array:
    return scipy.sparse.vstack(parts, format="csr")


def _columns(rows: csr_array, nodes: list[Array]) -> csr_array:
    return rows[:, np.concatenate(nodes)]


def _graph_border(graph: GraphRows, rows: csr_array, span: slice) -> Border:
    own, nodes = rows[:, span], _nodes(graph)
    touched = np.flatnonzero((np.bincount(own.indices, minlength=own.shape[1]) > 0)[nodes])
    return Border(touched, own[:, nodes[touched]])
