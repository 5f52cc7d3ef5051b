"""Choose landmarks by pivoted Cholesky of the Gaussian kernel on a patch of points."""

import math
from itertools import pairwise

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.simd import exp2, multiply_1x4
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import TILE


def choose_pivots(kernel: Gaussian, points: Array, residual: float, most: int) -> tuple[Array, float]:
    """Rows that explain every point to within ``residual`` of its unit diagonal, and the worst left.

    Each pivot is the point explained worst so far, give or take a random factor that keeps noise on the
    fringe from taking them all. So sparse regions are covered, and dense ones cost no more for being dense.
    """
    count, padding = len(points), -len(points) % 16
    offsets = points - points[0]
    offsets -= kernel.period * np.rint(offsets / np.where(kernel.period > 0, kernel.period, np.inf))
    scale = math.sqrt(math.log2(math.e) / (2 * kernel.epsilon))
    by_axis = np.ascontiguousarray(np.pad(offsets * scale, [(0, padding), (0, 0)], mode="edge").T)
    priorities = np.pad(np.random.default_rng(0).uniform(0.3, 1, count), (0, padding))
    pivots, left = np.empty(min(most, count), np.int64), np.ones(count + padding)
    factor, work = np.empty((len(pivots), len(left))), np.empty((2, len(left)))
    rank = _cholesky(by_axis, kernel.period * scale, priorities, residual, factor, left, pivots, work)
    return pivots[:rank], float(left.max())


def split_patches(centres: Array, radii: Array, radius: float, most_tiles: int, least_tiles: int) -> Array:
    """The first tile of each patch, then the number of tiles. Patches are nodes of the tiles' own tree."""
    starts, ranges = [], [(0, len(radii))]
    while ranges:
        start, stop = ranges.pop()
        off_centre = np.linalg.norm(centres[start:stop] - centres[start:stop].mean(axis=0), axis=1)
        # The median radius, so that an outlier does not shatter its patch. It just becomes a landmark.
        compact = off_centre.max() + np.median(radii[start:stop]) <= radius
        if stop - start <= least_tiles or (compact and stop - start <= most_tiles):
            starts.append(start)
        else:
            middle = (start + stop) // 2
            ranges += [(middle, stop), (start, middle)]
    return np.array([*starts, len(radii)])


def patch_rows(tiles: Array, count: int) -> list[slice]:
    return [slice(start * TILE, min(stop * TILE, count)) for start, stop in pairwise(tiles)]


@jit
def _cholesky(
    by_axis: Array, period: Array, priorities: Array, residual: float,
    factor: Array, left: Array, pivots: Array, work: Array,
) -> int:  # fmt: skip
    count, exponent, explained = len(left), work[0], work[1]
    for rank in range(len(pivots)):
        pivot, best = -1, 0.0
        for i in range(count):
            if left[i] > residual and left[i] * priorities[i] > best:
                pivot, best = i, left[i] * priorities[i]
        if pivot < 0:
            return rank
        pivots[rank] = pivot
        for i in range(count):
            exponent[i] = 0.0
        for axis in range(len(by_axis)):
            x, length = by_axis[axis], period[axis]
            y = x[pivot]
            for i in range(count):
                exponent[i] -= min(abs(x[i] - y), abs(length - abs(x[i] - y))) ** 2
        for i in range(0, count, 16):
            multiply_1x4(explained, (i, 0), factor, (pivot, 0, count), factor, (i, count), rank)
        scale, row = 1 / math.sqrt(left[pivot]), factor[rank]
        for i in range(count):
            row[i] = (exp2(max(exponent[i], -500.0)) - explained[i]) * scale
            left[i] -= row[i] * row[i]
        left[pivot] = 0.0
    return len(pivots)
