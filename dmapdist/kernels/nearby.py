"""Exact kernel rows for a few queries among unsorted points, looking closely only at the points nearby."""

import numpy as np

from dmapdist.arrays import Array
from dmapdist.kernels.gaussian import Gaussian, scaled_rows
from dmapdist.kernels.jit import jit
from dmapdist.kernels.tiling import make_tiles, wrap

_BATCH = 256


def nearby_rows(
    kernel: Gaussian, queries: Array, reaches: Array, points: Array, mass: Array, values: Array
) -> tuple[Array, Array]:
    """As ``scaled_rows``, without the points that lie beyond each query's reach."""
    shift, sums = np.full(len(queries), -np.inf), np.zeros((len(queries), values.shape[1] + 1))
    near = np.empty((len(queries), len(points)), bool)
    _mark(
        np.require(points, np.float64, ["C", "W"]),
        queries,
        reaches**2,
        kernel.period,
        near,
        np.empty((points.shape[1] + 1, _BATCH)),
    )
    for query, rows in enumerate(map(np.flatnonzero, near)):
        if len(rows):
            tiles = make_tiles(wrap(points.take(rows, axis=0), kernel.period))
            (shift[query],), (sums[query],) = scaled_rows(
                kernel, queries[[query]], tiles, mass[rows], values.take(rows, axis=0)
            )
    return shift, sums


@jit
def _mark(points: Array, queries: Array, limits: Array, period: Array, near: Array, work: Array) -> None:
    squared = work[-1]
    for start in range(0, len(points), _BATCH):
        count = min(_BATCH, len(points) - start)
        for i in range(count):
            for axis in range(len(period)):
                work[axis, i] = points[start + i, axis]
        for query in range(len(queries)):
            for i in range(count):
                squared[i] = 0.0
            for axis in range(len(period)):
                x, y, turns = work[axis], queries[query, axis], 1 / period[axis] if period[axis] else 0.0
                for i in range(count):
                    squared[i] += (x[i] - y - period[axis] * np.rint((x[i] - y) * turns)) ** 2
            marks = near[query, start : start + count]
            for i in range(count):
                marks[i] = squared[i] <= limits[query]
