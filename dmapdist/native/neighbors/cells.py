"""Nearest neighbours within one partition, by scanning Voronoi cells with matrix products.

A query scans its nearest cells, which bounds the distance r of its last neighbour. It then scans every
cell whose centre is at most ``2 × effort × r`` further than the nearest centre. An effort of 1 is exact,
by the triangle inequality; in many dimensions a fifth of that finds nearly everything.
"""

from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.neighbors.centres import EVERY_CELL, SHORT_LIST, augment, cells_within, nearest_cells
from dmapdist.native.simd import multiply
from dmapdist.native.tiles.tiling import TILE, compact_order, squared_distance

_FIRST_CELLS = 3
_LLOYD_STEPS = 2
_BATCH = 128 * TILE
_LANES, _LINES = 128, 64


class Cells(NamedTuple):
    """Points in order of cell."""

    points: Array
    starts: Array
    centres: Array
    spreads: Array
    """Each cell's root mean square radius, scaled."""
    scale: float
    """Brings typical distances near 1."""


class Effort(NamedTuple):
    thoroughness: float
    cells: int
    """How many cells near a tile of queries are considered at all."""


class Found(NamedTuple):
    """Per query, ascending. A missing neighbour is node −1, at an infinite distance."""

    nodes: Array
    squared: Array

    def merged(self, other: "Found") -> "Found":
        index, squared = np.hstack([self.nodes, other.nodes]), np.hstack([self.squared, other.squared])
        order = np.argsort(squared, axis=1, kind="stable")[:, : self.nodes.shape[1]]
        return Found(np.take_along_axis(index, order, 1), np.take_along_axis(squared, order, 1))


def build_cells(source: Array, rows: Array, scale: float) -> tuple[Array, Cells]:
    """Cells of some rows, and their order there. Cells are tiles, improved by a few steps of k-means."""
    order = compact_order(source, rows)
    points, labels = source[order], np.arange(len(order)) // TILE
    for _ in range(_LLOYD_STEPS):
        centres, spreads = np.zeros((labels.max() + 1, points.shape[1])), np.zeros(labels.max() + 1)
        counts = np.bincount(labels)
        _describe(points, labels, counts, centres, spreads)
        centres, spreads = centres[counts > 0], scale * np.sqrt(spreads[counts > 0])
        labels = nearest_cells(points, centres, spreads, scale, 1, SHORT_LIST)[0][:, 0].astype(np.int64)
    counts, by_cell = np.bincount(labels, minlength=len(centres)), np.argsort(labels, kind="stable")
    order, starts, used = order[by_cell], np.append(0, np.cumsum(counts[counts > 0])), counts > 0
    points = source.take(order, axis=0, out=points, mode="clip")
    return order, Cells(points, starts, centres[used], spreads[used], scale)


def search_home(cells: Cells, queries: Array, count: int, effort: Effort) -> tuple[Found, Array, int]:
    """For queries in a compact order. Also gives how far each looked for centres, and the points scanned."""
    found, reach, scanned = _nothing(len(queries), count), np.empty(len(queries)), 0
    centres, scale, listed = cells.centres, cells.scale, max(effort.cells // 16, SHORT_LIST)
    # A tile of sparse queries spans more cells than a short list holds.
    most = effort.cells if 8 * len(queries) >= len(cells.points) else EVERY_CELL
    for start in range(0, len(queries), _BATCH):
        rows = slice(start, start + _BATCH)
        batch, best = queries[rows], Found(found.nodes[rows], found.squared[rows])
        first, distances = nearest_cells(
            batch, centres, cells.spreads, scale, _FIRST_CELLS, most if most == EVERY_CELL else listed
        )
        scanned += _scan(cells, batch, np.repeat(np.arange(len(batch)), first.shape[1]), first.ravel(), best)
        reach[rows] = np.maximum(
            distances[:, 0] + 2 * effort.thoroughness * np.sqrt(best.squared[:, -1]), distances[:, -1]
        )
        query, cell = cells_within(batch, centres, scale, reach[rows], most)
        known = first[query, 0] == cell
        # Those whose list lacked even their own cell.
        lost = np.flatnonzero(np.bincount(query[known], minlength=len(batch)) == 0)
        if len(lost):
            kept, (again, more) = (
                ~np.isin(query, lost),
                cells_within(batch[lost], centres, scale, reach[rows][lost], EVERY_CELL),
            )
            query, cell = np.append(query[kept], lost[again]), np.append(cell[kept], more)
        fresh = np.logical_and.reduce([column[query] != cell for column in first.T])
        scanned += _scan(cells, batch, query[fresh], cell[fresh], best)
    return _exact(cells, queries, found), reach, scanned


def search_away(
    cells: Cells, queries: Array, reach: Array, bound: Array, count: int, effort: Effort
) -> tuple[Found, int]:
    """For another partition's queries: the neighbours here whose squared distance is below ``bound``."""
    found, scanned = _nothing(len(queries), count), 0
    found.squared[:] = np.minimum(bound * cells.scale**2, np.finfo(np.float32).max)[:, None]
    for start in range(0, len(queries), _BATCH):
        rows = slice(start, start + _BATCH)
        pairs = cells_within(queries[rows], cells.centres, cells.scale, reach[rows], effort.cells)
        scanned += _scan(cells, queries[rows], *pairs, Found(found.nodes[rows], found.squared[rows]))
    return _exact(cells, queries, found), scanned


def _nothing(queries: int, count: int) -> Found:
    return Found(np.full((queries, count), -1, np.int32), np.full((queries, count), np.inf, np.float32))


def _scan(cells: Cells, queries: Array, query: Array, cell: Array, best: Found) -> int:
    order = np.argsort(cell.astype(np.min_scalar_type(len(cells.centres))), kind="stable")
    visits, features = np.bincount(cell, minlength=len(cells.centres)), queries.shape[1]
    # Any point near a cell serves as its origin, and one of the points' own type is quicker to subtract.
    kind = np.result_type(cells.points, queries).type
    _scan_cells(
        cells.points, cells.starts, cells.centres.astype(kind), kind(cells.scale), queries,
        query[order].astype(np.int32), np.append(0, np.cumsum(visits)), *best,
        np.zeros((_LANES, features + 2), np.float32), np.zeros(_LANES * (features + 2), np.float32),
        np.zeros((_LINES, features + 2), np.float32), np.zeros(_LINES * _LANES, np.float32), np.empty(_LANES, np.int32),
    )  # fmt: skip
    return int(visits @ np.diff(cells.starts))


def _exact(cells: Cells, queries: Array, found: Found) -> Found:
    """With unscaled float64 distances, so that equal points are exactly 0 apart."""
    squared = np.empty(found.nodes.shape)
    _measure(cells.points, queries, found.nodes, squared)
    return Found(found.nodes, squared)


@jit
def _describe(points: Array, labels: Array, counts: Array, centres: Array, spreads: Array) -> None:
    """Each cell's mean, and the mean squared distance to it."""
    for i in range(len(points)):
        for axis in range(points.shape[1]):
            centres[labels[i], axis] += points[i, axis] / counts[labels[i]]
    for i in range(len(points)):
        spreads[labels[i]] += squared_distance(points, i, centres, labels[i]) / counts[labels[i]]


@jit
def _scan_cells(
    points: Array, starts: Array, centres: Array, scale: float, queries: Array, visitors: Array, pointers: Array,
    index: Array, squared: Array, members: Array, packed: Array, lines: Array, buffer: Array, rows: Array,
) -> None:  # fmt: skip
    depth, last = lines.shape[1], index.shape[1] - 1
    for cell in range(len(centres)):
        for start in range(starts[cell], starts[cell + 1] if pointers[cell] < pointers[cell + 1] else 0, _LANES):
            size = min(_LANES, starts[cell + 1] - start)
            width = (size + 7) // 8 * 8
            right, products = (
                packed[: depth * width].reshape(depth, width),
                buffer[: _LINES * width].reshape(_LINES, width),
            )
            for i in range(size):
                rows[i] = start + i
            augment(points, rows[:size], centres[cell], scale, True, members)
            for axis in range(depth):
                for i in range(width):
                    right[axis, i] = members[i, axis] if i < size else (1e37 if axis == depth - 1 else 0.0)
            for first in range(pointers[cell], pointers[cell + 1], _LINES):
                batch = visitors[first : min(first + _LINES, pointers[cell + 1])]
                augment(queries, batch, centres[cell], scale, False, lines)
                multiply(products, lines, depth, 1, right, (len(batch) + 7) // 8 * 8, depth)
                for line in range(len(batch)):
                    query = np.uint32(batch[line])
                    bound, closer = squared[query, last], False
                    for i in range(width):
                        closer |= products[line, i] < bound
                    for i in range(size if closer else 0):
                        value = products[line, i]
                        if value < bound:
                            rank = last
                            while rank and squared[query, rank - 1] > value:
                                squared[query, rank], index[query, rank] = (
                                    squared[query, rank - 1],
                                    index[query, rank - 1],
                                )
                                rank -= 1
                            squared[query, rank], index[query, rank] = value, start + i
                            bound = squared[query, last]


@jit
def _measure(points: Array, queries: Array, index: Array, squared: Array) -> None:
    for query in range(len(queries)):
        for found in range(index.shape[1]):
            point, rank = index[query, found], found
            value = squared_distance(queries, query, points, point) if point >= 0 else np.inf
            while rank and squared[query, rank - 1] > value:
                squared[query, rank], index[query, rank] = squared[query, rank - 1], index[query, rank - 1]
                rank -= 1
            squared[query, rank], index[query, rank] = value, point
