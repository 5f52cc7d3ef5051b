"""Sort points into compact tiles, each with a bounding ball."""

from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import helper, jit

TILE = 128
_LEAF = 16


class Tiles(NamedTuple):
    """Points in tile order: tile ``t`` is the ``TILE`` rows from ``t * TILE``."""

    points: Array
    centres: Array
    radii: Array


def make_tiles(points: Array) -> Tiles:
    """Bound the tiles of float64 points that are already in a compact order."""
    count = -(-len(points) // TILE)
    tiles = Tiles(points, np.zeros((count, points.shape[1])), np.zeros(count))
    _bound(*tiles)
    return tiles


def sort_into_tiles(points: Array) -> tuple[Array, Tiles]:
    """The order that makes float64 points compact, and their tiles in that order."""
    order = compact_order(points)
    return order, make_tiles(points[order])


def compact_order(points: Array, rows: Array | None = None) -> Array:
    """Rows, by default all, in the order of a tree that halves them along their longest direction."""
    order = np.arange(len(points)) if rows is None else rows.astype(np.int64)
    _bisect(points, order, np.empty(len(order)), np.empty((2, points.shape[1])), np.empty((64, 2), np.int64))
    return order


def gather_groups(points: Array, radius: float, largest: int) -> Array:
    """Label tile-ordered points by group: at most ``largest`` consecutive rows, near the group's first."""
    labels = np.empty(len(points), np.int32)
    _follow_leaders(points, radius**2, largest, labels, np.empty(largest, np.int64))
    return labels


@helper
def squared_distance(a: Array, i: int, b: Array, j: int) -> float:
    total = 0.0
    for axis in range(a.shape[1]):
        total += (np.float64(a[i, axis]) - b[j, axis]) ** 2
    return total


@jit
def _bound(points: Array, centres: Array, radii: Array) -> None:
    for tile in range(len(radii)):
        start, stop = tile * TILE, min((tile + 1) * TILE, len(points))
        for i in range(start, stop):
            for axis in range(points.shape[1]):
                centres[tile, axis] += points[i, axis] / (stop - start)
        for i in range(start, stop):
            radii[tile] = max(radii[tile], squared_distance(points, i, centres, tile))
        radii[tile] = np.sqrt(radii[tile])


@helper
def _project(points: Array, order: Array, start: int, stop: int, keys: Array, work: Array) -> None:
    """Project a range onto a long direction: the line between the two-means centres of a few of its rows."""
    features = points.shape[1]
    step = max(1, (stop - start) // 64)
    first = second = order[start]
    for _ in range(2):
        first, farthest = second, -1.0
        for i in range(start, stop, 2 * step):
            distance = squared_distance(points, order[i], points, first)
            if distance > farthest:
                second, farthest = order[i], distance
    for axis in range(features):
        work[0, axis] = np.float64(points[second, axis]) - points[first, axis]
        work[1, axis] = 0.0
    mean = 0.0
    for refined in range(2):
        for i in range(start, stop, 1 if refined else step):
            key = 0.0
            for axis in range(features):
                key += work[refined, axis] * (np.float64(points[order[i], axis]) - points[first, axis])
            keys[i] = key
            mean += key
        if not refined:
            mean /= -(-(stop - start) // step)
            above = 0
            for i in range(start, stop, step):
                above += keys[i] > mean
            below = -(-(stop - start) // step) - above
            for i in range(start, stop, step):
                share = 1.0 / above if keys[i] > mean else -1.0 / below
                for axis in range(features):
                    work[1, axis] += share * (np.float64(points[order[i], axis]) - points[first, axis])


@helper
def _select(keys: Array, order: Array, low: int, high: int, rank: int) -> None:
    """Hoare's selection, which splits by rank and so ends even when all keys are equal."""
    while low < high:
        a, b, c = keys[low], keys[(low + high) // 2], keys[high]
        pivot = max(min(a, b), min(max(a, b), c))
        i, j = low, high
        while i <= j:
            while keys[i] < pivot:
                i += 1
            while keys[j] > pivot:
                j -= 1
            if i <= j:
                keys[i], keys[j] = keys[j], keys[i]
                order[i], order[j] = order[j], order[i]
                i += 1
                j -= 1
        if rank <= j:
            high = j
        elif rank >= i:
            low = i
        else:
            return


@jit
def _bisect(points: Array, order: Array, keys: Array, work: Array, stack: Array) -> None:
    stack[0, 0], stack[0, 1] = 0, len(order)
    depth = 1
    while depth:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        if stop - start <= _LEAF:
            continue
        unit = TILE if stop - start > TILE else _LEAF
        middle = start + unit * ((stop - start + unit - 1) // unit // 2)
        _project(points, order, start, stop, keys, work)
        _select(keys, order, start, stop - 1, middle)
        stack[depth, 1] = middle
        stack[depth + 1, 0], stack[depth + 1, 1] = middle, stop
        depth += 2


@jit
def _follow_leaders(points: Array, squared_radius: float, largest: int, labels: Array, leaders: Array) -> None:
    total = 0
    for start in range(0, len(points), largest):
        count = 0
        for i in range(start, min(start + largest, len(points))):
            nearest, least = count, squared_radius
            for leader in range(count):
                distance = squared_distance(points, i, points, leaders[leader])
                if distance <= least:
                    nearest, least = leader, distance
            if nearest == count:
                leaders[count] = i
                count += 1
            labels[i] = total + nearest
        total += count
