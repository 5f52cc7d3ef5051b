"""Nearest neighbours within one partition, by scanning Voronoi cells with matrix products.

A query scans its nearest cells, which bounds the distance r of its last neighbour. It then scans every
cell whose centre is at most ``2 × effort × r`` further than the nearest centre. An effort of 1 is exact,
by the triangle inequality; in many dimensions a fifth of that finds nearly everything.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.kernels.jit import jit
from dmapdist.kernels.simd import multiply
from dmapdist.kernels.tiling import TILE, compact_order, squared_distance

_FIRST_CELLS = 3
_LLOYD_STEPS = 2
_SHORT_LIST = 48
_BATCH = 128 * TILE
_LANES, _LINES = 128, 64
# Scaled coordinates are clipped here, so that their squares stay finite in float32.
_LARGEST = 1e15


class Cells(NamedTuple):
    """Points in order of cell."""

    points: Array
    starts: Array
    centres: Array
    scale: float
    """Brings typical distances near 1."""


class Effort(NamedTuple):
    reach: float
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
        counts = np.bincount(labels)
        members = csr_array((1 / counts[labels], (labels, np.arange(len(points)))))[counts > 0]
        centres = np.hstack([members @ points[:, axis : axis + 8] for axis in range(0, points.shape[1], 8)])
        labels = _nearest_cells(points, centres, scale, 1, _SHORT_LIST)[0][:, 0]
    counts, by_cell = np.bincount(labels, minlength=len(centres)), np.argsort(labels, kind="stable")
    order, starts = order[by_cell], np.append(0, np.cumsum(counts[counts > 0]))
    return order, Cells(source.take(order, axis=0, out=points, mode="clip"), starts, centres[counts > 0], scale)


def search_home(cells: Cells, queries: Array, count: int, effort: Effort) -> tuple[Found, Array, int]:
    """For queries in a compact order. Also gives how far each looked for centres, and the points scanned."""
    found, reach, scanned = _nothing(len(queries), count), np.empty(len(queries)), 0
    for start in range(0, len(queries), _BATCH):
        rows = slice(start, start + _BATCH)
        batch, best = queries[rows], Found(found.nodes[rows], found.squared[rows])
        first, distances = _nearest_cells(
            batch, cells.centres, cells.scale, _FIRST_CELLS, max(effort.cells // 16, _SHORT_LIST)
        )
        scanned += _scan(cells, batch, np.repeat(np.arange(len(batch)), first.shape[1]), first.ravel(), best)
        reach[rows] = np.maximum(distances[:, 0] + 2 * effort.reach * np.sqrt(best.squared[:, -1]), distances[:, -1])
        query, cell = cells_within(batch, cells.centres, cells.scale, reach[rows], effort.cells)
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


def cells_within(queries: Array, centres: Array, scale: float, reach: Array, most: int) -> tuple[Array, Array]:
    """The pairs (query, cell) whose scaled distance is within the query's reach."""
    pairs = [(np.zeros(0, np.int32),) * 2]
    for rows, near, squared in _tiles_to_centres(queries, centres, scale, most, reach):
        limit = np.minimum(reach[rows, None] * (1 + 1e-5), _LARGEST * 1e3).astype(np.float32) ** 2
        query, cell = np.divmod(np.flatnonzero(squared <= limit).astype(np.int32), len(near) or 1)
        pairs.append((query + rows.start, near[cell]))
    return np.concatenate([query for query, _ in pairs]), np.concatenate([cell for _, cell in pairs])


def _nothing(queries: int, count: int) -> Found:
    return Found(np.full((queries, count), -1, np.int32), np.full((queries, count), np.inf, np.float32))


def _nearest_cells(queries: Array, centres: Array, scale: float, count: int, most: int) -> tuple[Array, Array]:
    count = min(count, len(centres))
    cells, distances = np.empty((len(queries), count), np.int32), np.empty((len(queries), count))
    for rows, near, squared in _tiles_to_centres(queries, centres, scale, most, None):
        line = np.arange(len(squared))
        for rank in range(count):
            best = squared.argmin(axis=1)
            cells[rows, rank], distances[rows, rank] = near[best], squared[line, best]
            squared[line, best] = np.inf
    return cells, np.sqrt(np.maximum(distances, 0))


def _tiles_to_centres(
    queries: Array, centres: Array, scale: float, most: int, reach: Array | None
) -> Iterator[tuple[slice, Array, Array]]:
    """For each tile of queries, the ``most`` nearest centres and the scaled squared distances to them."""
    middles, radii = np.zeros((-(-len(queries) // TILE), queries.shape[1])), np.zeros(-(-len(queries) // TILE))
    _middles(queries, middles, radii, np.empty(TILE))
    left, right = (
        np.empty((TILE, queries.shape[1] + 2), np.float32),
        np.empty((min(most, len(centres)), queries.shape[1] + 2), np.float32),
    )
    for first in range(0, len(middles), 64):
        origin = np.median(middles[first : first + 64], axis=0)
        some, others = scale * (middles[first : first + 64] - origin), scale * (centres - origin)
        apart = np.einsum("ij,ij->i", others, others) - 2 * some @ others.T + np.einsum("ij,ij->i", some, some)[:, None]
        for tile, row in enumerate(apart, first):
            rows = slice(tile * TILE, min((tile + 1) * TILE, len(queries)))
            limit = np.inf if reach is None else (reach[rows].max() + scale * radii[tile]) ** 2 * (1 + 1e-5)
            near = np.flatnonzero(row <= limit)
            near = (near[np.argpartition(row[near], most)[:most]] if len(near) > most else near).astype(np.int32)
            _augment(queries, np.arange(rows.start, rows.stop, dtype=np.int32), middles[tile], scale, False, left)
            _augment(centres, near, middles[tile], scale, True, right)
            yield rows, near, left[: rows.stop - rows.start] @ right[: len(near)].T


def _scan(cells: Cells, queries: Array, query: Array, cell: Array, best: Found) -> int:
    order = np.argsort(cell.astype(np.min_scalar_type(len(cells.centres))), kind="stable")
    visits, features = np.bincount(cell, minlength=len(cells.centres)), queries.shape[1]
    _scan_cells(
        *cells, queries, query[order].astype(np.int32), np.append(0, np.cumsum(visits)), *best,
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
def _middles(points: Array, middles: Array, radii: Array, distances: Array) -> None:
    """Each tile's mean without its outliers, and the radius about that of all its points."""
    for tile in range(len(radii)):
        start, count = tile * TILE, min(TILE, len(points) - tile * TILE)
        anchor, mean_log = start + count // 2, 0.0
        for i in range(count):
            distances[i] = squared_distance(points, start + i, points, anchor)
            mean_log += np.log(distances[i]) / max(count - 1, 1) if distances[i] > 0 else 0.0
        limit, inliers = 30 * np.exp(mean_log), 0
        for i in range(count):
            if distances[i] <= limit:
                inliers += 1
                for axis in range(points.shape[1]):
                    middles[tile, axis] += points[start + i, axis]
        for axis in range(points.shape[1]):
            middles[tile, axis] /= inliers
        for i in range(count):
            radii[tile] = max(radii[tile], np.sqrt(squared_distance(points, start + i, middles, tile)))


@jit
def _augment(points: Array, rows: Array, centre: Array, scale: float, is_right: bool, out: Array) -> None:
    """Rows about a centre, extended so that a left row times a right row is their squared distance."""
    features, factor = points.shape[1], np.float32(-2.0 if is_right else 1.0)
    for line in range(len(rows)):
        row, norm = np.uint32(rows[line]), np.float32(0.0)
        for axis in range(features):
            value = np.float32(min(max(scale * (points[row, axis] - centre[axis]), -_LARGEST), _LARGEST))
            out[line, axis] = factor * value
            norm += value * value
        out[line, features + is_right], out[line, features + 1 - is_right] = norm, 1.0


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
            _augment(points, rows[:size], centres[cell], scale, True, members)
            for axis in range(depth):
                for i in range(width):
                    right[axis, i] = members[i, axis] if i < size else (1e37 if axis == depth - 1 else 0.0)
            for first in range(pointers[cell], pointers[cell + 1], _LINES):
                batch = visitors[first : min(first + _LINES, pointers[cell + 1])]
                _augment(queries, batch, centres[cell], scale, False, lines)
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
