"""Inner products of very long rows, and coordinates that have the same ones."""

from collections.abc import Iterable

import numpy as np
from scipy.linalg import lapack

from dmapdist.arrays import Array

_BAND = 1024


def inner_product_bands(slabs: Iterable[Array], count: int, dtype: np.dtype) -> list[Array]:
    """The upper triangle of a Gram matrix, as bands of rows, from slabs of columns, which are overwritten.

    Centring keeps an offset from costing digits, and adding slabs up in float64 keeps their number from doing so.
    """
    starts = range(0, count, _BAND)
    bands = [np.zeros((min(_BAND, count - start), count - start)) for start in starts]
    # Fresh memory for each product would cost a tenth as much again in page faults.
    work = np.empty(bands[0].size, dtype)
    for slab in slabs:
        slab -= slab.mean(axis=0, dtype=np.float64).astype(dtype)
        size = float(max(slab.max(initial=0), -slab.min(initial=0)))
        if size == 0:
            continue
        scale = 1.0 if 1e-9 < size < 1e9 else size
        if scale != 1:
            slab /= scale
        for start, band in zip(starts, bands, strict=True):
            rows, height = slab[start : start + _BAND], len(band)
            for target, others in ((band[:, :height], rows), (band[:, height:], slab[start + height :])):
                product = np.matmul(rows, others.T, out=work[: target.size].reshape(target.shape))
                target += product if scale == 1 else product * np.float64(scale) ** 2
    return bands


def upper_triangle(parts: list[list[Array]]) -> Array:
    """The sum of several sets of bands. Only entries on and above the diagonal mean anything."""
    count = parts[0][0].shape[1]
    gram = np.zeros((count, count))
    for bands in parts:
        for start, band in zip(range(0, count, _BAND), bands, strict=True):
            gram[start : start + _BAND, start:] += band
    return gram


def with_delays(gram: Array, delays: int, lag: int, rows: Array) -> Array:
    """For the given rows, each followed by its delayed copies: sums along diagonals. ``gram`` is overwritten."""
    count, span = len(gram), (delays + 1) * lag
    for row in range(lag, count):
        gram[row, row:] += gram[row - lag, row - lag : count - lag]
    for row in range(count - 1, span - 1, -1):
        gram[row, row:] -= gram[row - span, row - span : count - span]
    kept = gram.reshape(-1)[: len(rows) ** 2].reshape(len(rows), len(rows))
    for place, row in enumerate(rows):
        kept[place] = gram[row].take(rows)
    return kept


def coordinates(gram: Array, precision: float, dtype: type[np.floating]) -> Array:
    """Points with these inner products, by pivoted Cholesky. ``gram`` is overwritten.

    A last column of zeros is where a new point's distance from their span will go.
    """
    factor, pivots, rank, _ = lapack.dpstrf(
        gram.T, tol=precision * np.median(np.diag(gram)), lower=True, overwrite_a=True
    )
    points = np.zeros((len(gram), rank + 1), dtype)
    for start in range(0, len(gram), _BAND):
        points[pivots[start : start + _BAND] - 1, :rank] = np.tril(factor[start : start + _BAND, :rank], start)
    return points
