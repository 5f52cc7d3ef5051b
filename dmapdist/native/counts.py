"""Loops over a block of a sparse table, such as cells by genes, in compressed rows."""

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.jit import jit

UNUSED, UNCOUNTED = -1, -2
"""In place of a gene's column: it only adds to a cell's depth, or not even that."""


def column_sums(block: csr_array, per_total: bool) -> tuple[Array, Array]:
    """Each row's total, and each column's sum and sum of squares, of the values or of their shares of the totals."""
    totals, sums = np.empty(block.shape[0]), np.zeros((block.shape[1], 2))
    _column_sums(block.indptr, block.indices, block.data, per_total, totals, sums)
    return totals, sums.T


def at_equal_depth(block: csr_array, places: Array, width: int, depth: float) -> tuple[Array, csr_array]:
    """Each row's total, and the rows scaled to ``depth``, with each column at its place."""
    totals, pointers = np.empty(block.shape[0]), np.zeros_like(block.indptr)
    columns, values = np.empty(block.nnz + 1, block.indices.dtype), np.empty(block.nnz + 1, np.float32)
    _at_equal_depth(block.indptr, block.indices, block.data, places, depth, totals, pointers, columns, values)
    return totals, csr_array((values[: pointers[-1]], columns[: pointers[-1]], pointers), (len(totals), width))


def add_products(block: csr_array, half: Array) -> None:
    """Add the product of each pair of a row's entries once, so that half + halfᵀ − its diagonal is blockᵀ block."""
    starts = np.append(0, np.cumsum(np.bincount(block.indices, minlength=block.shape[1])))
    _add_products(block.indptr, block.indices, block.data, starts, np.empty((block.nnz, 2), np.uint32), half)


@jit
def check_columns(pointers: Array, columns: Array, width: int) -> tuple[bool, bool]:
    """Whether all lie within the width, and whether they ascend within each row."""
    outside = falls = 0
    for entry in range(len(columns)):
        outside += (columns[entry] < 0) | (columns[entry] >= width)
    for entry in range(len(columns) - 1):
        falls += columns[entry + 1] <= columns[entry]
    for row in range(len(pointers) - 1):
        start = pointers[row]
        if 0 < start < pointers[row + 1]:
            falls -= columns[start] <= columns[start - 1]
    return outside == 0, falls == 0


@jit
def _column_sums(pointers: Array, columns: Array, values: Array, per_total: bool, totals: Array, sums: Array) -> None:
    for row in range(len(totals)):
        start, stop, total = np.uint64(pointers[row]), np.uint64(pointers[row + 1]), 0.0
        for entry in range(start, stop):
            total += values[entry]
        totals[row], factor = total, 1 / total if per_total else 1.0
        for entry in range(start, stop):
            column, value = np.uint64(columns[entry]), factor * values[entry]
            sums[column, 0] += value
            sums[column, 1] += value * value


@jit
def _at_equal_depth(
    pointers: Array, columns: Array, values: Array, places: Array, depth: float,
    totals: Array, new_pointers: Array, new_columns: Array, new_values: Array,
) -> None:  # fmt: skip
    used = np.uint64(0)
    for row in range(len(totals)):
        first, total = used, 0.0
        # Without branches, which would be mispredicted for every kept gene.
        for entry in range(np.uint64(pointers[row]), np.uint64(pointers[row + 1])):
            place = places[np.uint64(columns[entry])]
            new_columns[used], new_values[used] = place, values[entry]
            total += values[entry] * (place != UNCOUNTED)
            used += np.uint64(place >= 0)
        for entry in range(first, used):
            new_values[entry] *= depth / total
        totals[row], new_pointers[row + 1] = total, used


@jit
def _add_products(pointers: Array, columns: Array, values: Array, starts: Array, tails: Array, half: Array) -> None:
    """Column by column, so that the one row of ``half`` that grows stays in the fastest cache."""
    filled = starts.copy()
    for row in range(len(pointers) - 1):
        for entry in range(pointers[row], pointers[row + 1]):
            tails[filled[columns[entry]], 0], tails[filled[columns[entry]], 1] = entry, pointers[row + 1]
            filled[columns[entry]] += 1
    for column in range(len(half)):
        sums = half[column]
        for tail in range(starts[column], starts[column + 1]):
            value = np.float64(values[tails[tail, 0]])
            for entry in range(tails[tail, 0], tails[tail, 1]):
                sums[np.uint32(columns[entry])] += value * values[entry]
