"""A two-dimensional histogram of any number of samples, in one pass.

Each block is binned on cells whose sides are powers of two. Such grids nest, so the blocks need no common range.
"""

from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np

from dmapdist.arrays import Array

_BLOCK_ROWS = 2**19


class Bins(NamedTuple):
    first: Array
    """Per axis, where the first cell begins, in cells."""
    side: Array
    totals: Array
    """(2, x, y): the number of samples in each cell, and the sum of their values."""

    @property
    def extent(self) -> tuple[float, ...]:
        low = self.first * self.side
        high = low + self.side * self.totals.shape[1:]
        return low[0], high[0], low[1], high[1]


def bin_samples(x: Any, y: Any, values: Any, cells: int) -> Bins:
    """On between half of ``cells`` and ``cells`` + 1 a side. Without ``values`` the sums are zero."""
    arrays = [array for array in (x, y, values) if array is not None]
    chunks = next((array.chunks for array in arrays if isinstance(array, dask.array.Array)), _BLOCK_ROWS)
    # Left unoptimised, columns of one stored array share its reads.
    blocks = [_lazy(array, chunks).to_delayed(optimize_graph=False) for array in arrays]
    parts = [dask.delayed(_bin_block)(cells, *block) for block in zip(*blocks, strict=True)]
    while len(parts) > 1:
        parts = [dask.delayed(_merge)(cells, *parts[first : first + 8]) for first in range(0, len(parts), 8)]
    return parts[0].compute()


def _lazy(array: Any, chunks: Any) -> dask.array.Array:
    lazy = isinstance(array, dask.array.Array)
    return array.rechunk(chunks) if lazy else dask.array.from_array(array, chunks, name=False)


def _sides(low: Array, high: Array, cells: int) -> Array:
    span = np.maximum(high - low, np.maximum(np.abs(high) * 1e-12, 1e-300))
    return 2.0 ** np.ceil(np.log2(span / cells))


def _bin_block(cells: int, x: Array, y: Array, values: Array | None = None) -> Bins:
    axes = np.array([x, y], np.float64)
    known = np.isfinite(axes).all(axis=0) & (values is None or np.isfinite(values))
    if not known.all():
        axes, values = axes[:, known], None if values is None else values[known]
    if not axes.size:
        return Bins(np.zeros(2), np.zeros(2), np.zeros((2, 0, 0)))
    low, high = axes.min(axis=1), axes.max(axis=1)
    side = _sides(low, high, cells)
    first = np.floor(low / side)
    shape = (np.floor(high / side) - first + 1).astype(int)
    axes /= side[:, None]
    np.floor(axes, out=axes)
    axes -= first[:, None]
    index, size = (axes[0] * shape[1] + axes[1]).astype(np.intp), int(shape.prod())
    sums = np.zeros(size) if values is None else np.bincount(index, values, size)
    return Bins(first, side, np.stack([np.bincount(index, minlength=size), sums]).reshape(2, *shape))


def _merge(cells: int, *parts: Bins) -> Bins:
    parts = tuple(part for part in parts if part.totals.size) or parts[:1]
    if len(parts) == 1:
        return parts[0]
    low = np.min([part.first * part.side for part in parts], axis=0)
    high = np.max([(part.first + part.totals.shape[1:] - 1) * part.side for part in parts], axis=0)
    side = np.max([_sides(low, high, cells + 1), *(part.side for part in parts)], axis=0)
    first = np.floor(low / side)
    totals = np.zeros((2, *(np.floor(high / side) - first + 1).astype(int)))
    for part in parts:
        starts = [(part.first[axis] + np.arange(part.totals.shape[1 + axis])) * part.side[axis] for axis in (0, 1)]
        across, up = ((np.floor(starts[axis] / side[axis]) - first[axis]).astype(int) for axis in (0, 1))
        index = (across[:, None] * totals.shape[2] + up).ravel()
        for total, values in zip(totals, part.totals, strict=True):
            total += np.bincount(index, values.ravel(), total.size).reshape(total.shape)
    return Bins(first, side, totals)
