"""Find the cell centres near each query.

Queries come in a compact order, and each tile of them is compared with a short list of the centres nearest its middle.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.tiles.tiling import TILE, squared_distance

EVERY_CELL = 2**30
SHORT_LIST = 48
# Scaled coordinates are clipped here, so that their squares stay finite in float32.
_LARGEST = 1e15
_USUAL_SPREADS = 1.6


class _Listed(NamedTuple):
    rows: slice
    cells: Array
    squared: Array
    """(query, listed cell), scaled."""
    sure: Array | float
    """No centre that is not listed is closer to the query than this."""


def nearest_cells(
    queries: Array, centres: Array, spreads: Array, scale: float, count: int, most: int
) -> tuple[Array, Array]:
    """The ``count`` nearest centres and their scaled distances. ``spreads`` are the cells' scaled radii."""
    count, doubtful = min(count, len(centres)), np.zeros(len(queries), bool)
    cells, distances = np.empty((len(queries), count), np.int32), np.empty((len(queries), count))
    for rows, near, squared, sure in _lists(queries, centres, scale, most, None):
        line = np.arange(len(squared))
        for rank in range(count):
            best = squared.argmin(axis=1)
            cells[rows, rank], distances[rows, rank] = near[best], np.sqrt(np.maximum(squared[line, best], 0))
            squared[line, best] = np.inf
        usual = _USUAL_SPREADS * np.minimum(spreads[cells[rows, 0]], spreads[near].mean())
        doubtful[rows] = distances[rows, 0] > np.maximum(sure, usual)
    # A query that lies far from the rest of its tile would get far neighbours, and short-circuit the graph.
    if doubtful.any():
        cells[doubtful], distances[doubtful] = nearest_cells(
            queries[doubtful], centres, spreads, scale, count, EVERY_CELL
        )
    return cells, distances


def cells_within(queries: Array, centres: Array, scale: float, reach: Array, most: int) -> tuple[Array, Array]:
    """The pairs (query, cell) whose scaled distance is within the query's reach."""
    pairs = [(np.zeros(0, np.int32),) * 2]
    for rows, near, squared, _ in _lists(queries, centres, scale, most, reach):
        limit = np.minimum(reach[rows, None] * (1 + 1e-5), np.sqrt(np.finfo(squared.dtype).max) / 2).astype(
            squared.dtype
        )
        query, cell = np.divmod(np.flatnonzero(squared <= limit**2).astype(np.int32), len(near) or 1)
        pairs.append((query + rows.start, near[cell]))
    return np.concatenate([query for query, _ in pairs]), np.concatenate([cell for _, cell in pairs])


def _lists(queries: Array, centres: Array, scale: float, most: int, reach: Array | None) -> Iterator[_Listed]:
    """For each tile, the ``most`` nearest centres among those that its ``reach`` allows."""
    tiles, features = -(-len(queries) // TILE), queries.shape[1]
    middles, radii = np.zeros((tiles, features)), np.zeros(tiles)
    _middles(queries, middles, radii, np.empty(TILE))
    left, right = (np.empty((count, features + 2), np.float32) for count in (TILE, min(most, len(centres))))
    for first in range(0, tiles, 256):
        origin = np.median(middles[first : first + 256], axis=0)
        some, others = scale * (middles[first : first + 256] - origin), scale * (centres - origin)
        pool: Array = np.arange(len(centres), dtype=np.int32)
        if reach is not None and len(centres) > 32 * most:
            # Or the work would grow as the square of the number of cells.
            nearest = np.argpartition(_squared_distances(some[::8], others), 3 * most)[:, : 3 * most]
            pool = np.unique(nearest).astype(np.int32)
        apart = _squared_distances(some, others[pool])
        for tile, row in enumerate(apart, first):
            rows, middle = slice(tile * TILE, min((tile + 1) * TILE, len(queries))), middles[tile]
            limit = np.inf if reach is None else (reach[rows].max() + scale * radii[tile]) ** 2 * (1 + 1e-5)
            near, rim = np.flatnonzero(row <= limit), np.inf
            if len(near) > most:
                ranked = near[np.argpartition(row[near], most)[: most + 1]]
                near, rim = ranked[:most], np.sqrt(max(row[ranked[most]], 0))
            near = pool[near]
            if most >= EVERY_CELL:
                # Such queries may be scattered, and float32 would then blur the cells.
                squared = _squared_distances(scale * (queries[rows] - middle), scale * (centres[near] - middle))
                yield _Listed(rows, near, squared, np.inf)
                continue
            augment(queries, np.arange(rows.start, rows.stop, dtype=np.int32), middle, scale, False, left)
            augment(centres, near, middle, scale, True, right)
            lines = left[: rows.stop - rows.start]
            yield _Listed(rows, near, lines @ right[: len(near)].T, rim - np.sqrt(lines[:, features]))


def _squared_distances(some: Array, others: Array) -> Array:
    squared = -2 * some @ others.T
    squared += np.einsum("ij,ij->i", others, others)
    squared += np.einsum("ij,ij->i", some, some)[:, None]
    return squared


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
def augment(points: Array, rows: Array, centre: Array, scale: float, is_right: bool, out: Array) -> None:
    """Rows about a centre, extended so that a left row times a right row is their squared distance."""
    features, factor = points.shape[1], np.float32(-2.0 if is_right else 1.0)
    for line in range(len(rows)):
        row, norm = np.uint32(rows[line]), np.float32(0.0)
        for axis in range(features):
            value = np.float32(scale * (points[row, axis] - centre[axis]))
            out[line, axis] = factor * value
            norm += value * value
        if not norm < _LARGEST**2:
            norm = np.float32(0.0)
            for axis in range(features):
                value = np.float32(min(max(out[line, axis] / factor, -_LARGEST), _LARGEST))
                out[line, axis] = factor * value
                norm += value * value
        out[line, features + is_right], out[line, features + 1 - is_right] = norm, 1.0
